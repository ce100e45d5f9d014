"""What the timing model's echo dictionary adds, for talkers who return to their seats."""

from pathlib import Path

import click
import numpy as np

from earmesh.takes import Take
from earmesh_bench import takes
from earmesh_bench.accuracy import places_of
from earmesh_bench.cases import FOLDER, Errors, read_speech
from earmesh_center.geometry import distances_m
from earmesh_center.options import Options
from earmesh_center.state import State
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ

_SEATS, _WARM_UP = 4, 24
_HEAD_M = 0.03


def errors_m(turns: list[takes.Take], *, learn: bool) -> Floats:
    """Each turn's error; what is learned carries over from one to the next."""
    state: State = {}
    errors = []
    for turn in turns:
        take = Take(turn.site, RATE_HZ, Options(window_s=None, learn=learn))
        take.pipeline.models.restore(state)
        (location,) = take.run([turn.audio])
        state = take.pipeline.models.state()
        found_m = places_of(location.sources[:1])
        errors.append(distances_m(found_m, turn.truth_m).min(initial=np.inf))
    return np.array(errors)


@click.command()
@click.argument("speech_folder", metavar="SPEECH", type=FOLDER)
@click.option("--rooms", type=click.IntRange(1), default=3, show_default=True)
@click.option("--turns", type=click.IntRange(4), default=48, show_default=True)
def command(speech_folder: Path, rooms: int, turns: int) -> None:
    """Turns of 1 s at 15 dB, with learning on and off. One turn in four is from a new place."""
    speech, rng = read_speech(speech_folder), np.random.default_rng(2000)
    is_seated = np.arange(turns) % 4 != 3
    for rt60_s in (0.35, 0.7):
        results: dict[bool, list[Floats]] = {False: [], True: []}
        for _ in range(rooms):
            site = takes.random_site(rng, rt60_s)
            seats_m = takes.random_places(site, rng, _SEATS)
            places_m = [
                rng.normal(rng.choice(seats_m), _HEAD_M, (1, 3)) if seated else None
                for seated in [*[True] * _WARM_UP, *is_seated]
            ]
            cases = [takes.talkers(site, speech, rng, snr_db=15, places_m=p) for p in places_m]
            for learn, result in results.items():
                result.append(errors_m(cases, learn=learn)[_WARM_UP:])
        for title, which in ("seats", is_seated), ("new places", ~is_seated):
            for learn, result in results.items():
                errors = Errors.of(np.array(result)[:, which])
                switch = "on " if learn else "off"
                click.echo(f"RT60 {rt60_s} s, {title}, learning {switch}: {errors}")
