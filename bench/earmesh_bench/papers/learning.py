"""What online learning does for the fingerprint model. The truth only scores; fixes teach."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from earmesh_bench.cases import Errors
from earmesh_bench.papers import setups
from earmesh_center.clock.base import ClockMap
from earmesh_center.fingerprint.model import FingerprintModel
from earmesh_center.geometry import Geometry
from earmesh_center.model import Feed, Model, Step
from earmesh_center.models import Models
from earmesh_center.options import Options
from earmesh_center.state import State
from earmesh_center.stream import Stream
from earmesh_protocol.arrays import Floats
from earmesh_protocol.codec import Encoder, Payload, decode
from earmesh_protocol.constants import BLOCK_S, BLOCK_SAMPLES, RATE_HZ
from earmesh_protocol.site import Site

_WINDOW_SAMPLES = 4 * BLOCK_SAMPLES  # the default, so an update is one of a live center's
_SNR_DB = 10
_LESSON_ORDER = 12  # later echoes are drawn at random, which is faster
_MARKS = (0, 1000, 3000, 5000, 10_000)
_SEED = 2024


class _Nodes:
    """Turns takes into the steps of one endless stream."""

    def __init__(self, geometry: Geometry, payload: Payload = "sketch") -> None:
        self._geometry, self._end_s = geometry, 0.0
        counts = np.bincount(geometry.node_of_mic).tolist()
        self._encoders = [Encoder("node", count, payload=payload) for count in counts]
        self._feeds = tuple(Feed(Stream(count, 0), ClockMap()) for count in counts)

    def play(self, audio: Floats, models: list[Model]) -> None:
        for part in audio.reshape(-1, BLOCK_SAMPLES, audio.shape[1]):
            nodes = zip(self._encoders, self._feeds, self._geometry.mics_of_node, strict=True)
            for encoder, feed, mics in nodes:
                (block,) = encoder.push(part[:, mics])
                feed.stream.add(block.first_sample, decode(block))
            self._end_s += BLOCK_S
            polarity = np.ones(audio.shape[1], np.float32)
            step = Step(self._end_s, self._feeds, polarity > 0, polarity)
            for model in models:
                model.push(step)


def run(speech: list[Floats], out: Path, trials: int, updates: int) -> None:
    """Teach three dictionaries, and score them on takes that they never learn from."""
    rng = np.random.default_rng(_SEED)
    site, (reference,) = setups.paper_site(), setups.clips(speech, rng, 1)
    geometry, options = Geometry.of(site), Options(n_sources=1, references={"clip": reference})
    teacher = Models(site, geometry, Options(model="timing"))
    rooms = {"no room": None, "wrong room": setups.WRONG_ROOM, "right room": site.room}
    sites = {name: setups.with_room(site, room) for name, room in rooms.items()}
    students = {name: FingerprintModel(s, geometry, options, "clip") for name, s in sites.items()}
    tests = list(setups.trials_of(site, [reference], _SNR_DB, trials, rng))
    nodes, taught, played = _Nodes(geometry), 0, 0
    marks = [mark for mark in _MARKS if mark < updates] + [updates]
    curves: dict[str, list[float]] = {name: [] for name in students}
    print(f"\nLearning: mean error (failures) of {trials} takes")
    for mark in marks:
        while taught < mark and played < updates:
            audio = setups.play(site, reference, _SNR_DB, rng, _LESSON_ORDER).audio
            played += 1
            for window in audio.reshape(-1, _WINDOW_SAMPLES, audio.shape[1]):
                nodes.play(window, [teacher, *students.values()])
                fixes = teacher.locate()
                if len(fixes) == 1 and fixes[0].confirmed:
                    taught += max([s.teach(fixes[0].position_m) for s in students.values()])
        errors = {name: _score(sites[name], students[name].state(), tests) for name in students}
        cells = [f"{name} {e.mean_m:.3f} m ({e.failures:.0%})" for name, e in errors.items()]
        print(f"{taught:>6} updates from {played:>4} places: {', '.join(cells)}", flush=True)
        for name, error in errors.items():
            curves[name].append(error.mean_m)

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.semilogy(marks, curve, "o-", label=name)
    axes.axhline(0.097, color="grey", linestyle=":", label="published")
    axes.set(xlabel="updates", ylabel="mean error (m)")
    axes.legend()
    figure.savefig(out / "learning.png")


def _score(site: Site, learned: State, tests: list[setups.Trial]) -> Errors:
    """Whole takes, through a fresh model that has restored what was learned."""
    geometry, errors_m = Geometry.of(site), []
    options = Options(setups.TAKE_SAMPLES / RATE_HZ, 1, {"clip": tests[0].reference})
    model, nodes = FingerprintModel(site, geometry, options, "clip"), _Nodes(geometry, "feature")
    model.restore(learned)
    for trial in tests:
        nodes.play(trial.audio, [model])
        found = [setups.error_m(fix.position_m, trial) for fix in model.locate()]
        errors_m.append(min(found, default=math.inf))
    return Errors.of(errors_m)
