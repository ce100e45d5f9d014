"""Talkers who tour a room, and the files that free-running nodes make of them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import soundfile
import soxr

from earmesh_bench.takes import random_places
from earmesh_center.clock.base import ClockMap
from earmesh_center.geometry import Geometry
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.messages import Location
from earmesh_protocol.site import Site
from earmesh_sim.scene import Scene
from earmesh_sim.sources import Source

STAY_S = 2.0
_DRIFT = 100e-6
_TALK_S = 60


def tour(
    site: Site, speech: list[Floats], rng: np.random.Generator, n_places: int, start_s: float = 0.0
) -> list[Source]:
    """Two seconds of speech from each of some random places. Without clips, a synthetic voice."""
    return [
        Source(
            position=tuple(random_places(site, rng, 1)[0]),
            start=start_s + index * STAY_S,
            stop=start_s + (index + 1) * STAY_S,
            signal=_talk(speech, rng, STAY_S),
        )
        for index in range(n_places)
    ]


def walk(site: Site, speech: list[Floats], rng: np.random.Generator, n_places: int) -> list[Source]:
    """A talker who never stops, at 1 m/s through some random places."""
    path = tuple(tuple(random_places(site, rng, 1)[0]) for _ in range(n_places))
    return [Source(path=path, speed=1, loop=True, signal=_talk(speech, rng, _TALK_S))]


def _talk(speech: list[Floats], rng: np.random.Generator, duration_s: float) -> Floats | None:
    if not speech:
        return None
    clips = [speech[index] / speech[index].std() for index in rng.permutation(len(speech))]
    n_samples = round(duration_s * RATE_HZ)
    return np.resize(np.roll(np.concatenate(clips), -rng.integers(len(clips[0]))), n_samples)


def free_running(
    site: Site, audio: Floats, rng: np.random.Generator, latest_s: float = 0.15
) -> list[tuple[Floats, ClockMap]]:
    """Each node's channels from its own start and at its own rate, with its true line."""
    nodes = []
    for mics in Geometry.of(site).mics_of_node:
        first = int(rng.integers(round(latest_s * RATE_HZ)))
        line = ClockMap(first / RATE_HZ, RATE_HZ * (1 + rng.uniform(-_DRIFT, _DRIFT)))
        nodes.append((soxr.resample(audio[first:, mics], RATE_HZ, line.rate_hz, "MQ"), line))
    return nodes


def write_files(
    site: Site, audio: Floats, rng: np.random.Generator, folder: Path, latest_s: float = 0.15
) -> tuple[dict[str, Path], float]:
    """`free_running` as files by node, and the time at which the first begins."""
    nodes = free_running(site, audio, rng, latest_s)
    paths = {node.name: folder / f"{node.name}.wav" for node in site.nodes}
    for path, (channels, _) in zip(paths.values(), nodes, strict=True):
        soundfile.write(path, channels, RATE_HZ, "PCM_24")
    return paths, nodes[0][1].origin_s


def errors_m(scene: Scene, locations: Iterable[Location], start_s: float = 0.0) -> list[float]:
    """The strongest source's error, for each window that holds one talker throughout."""
    errors = []
    for location in locations:
        time_s = location.time + start_s
        ends = [{true.name for true in scene.truth(time_s + half)} for half in (-0.5, 0.5)]
        if ends[0] and ends[0] == ends[1]:
            true_m = scene.truth(time_s)[0].position_m
            found_m = [(source.x, source.y, source.z) for source in location.sources[:1]]
            errors.append(float(np.linalg.norm(true_m - found_m[0])) if found_m else np.inf)
    return errors
