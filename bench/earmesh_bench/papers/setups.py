"""The rooms and takes of Ke et al.'s experiments, and how a method is scored on them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import earmesh
from earmesh_bench.cases import excerpt
from earmesh_center.options import Options
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import BLOCK_SAMPLES, RATE_HZ
from earmesh_protocol.site import Room, Site
from earmesh_sim import acoustics
from earmesh_sim.scene import box_site

CLIP_SAMPLES = 65_536
TAKE_SAMPLES = CLIP_SAMPLES + 4 * BLOCK_SAMPLES
N_CLIPS = 5
WRONG_ROOM = Room(size=(5.6, 5.4, 2.6), rt60=0.45)
_MARGIN_M = 0.2
_LEVEL = 0.02


@dataclass(frozen=True, eq=False)
class Trial:
    reference: Floats
    source_m: Floats
    audio: Floats  # (TAKE_SAMPLES, n_mics)
    start: int
    """The sample at which the source begins. Only the printed methods are told it."""


def paper_site(rt60_s: float = 0.3) -> Site:
    return box_site(size=(5, 5, 3), rt60=rt60_s)


def with_room(site: Site, room: Room | None) -> Site:
    """The site as a center that is told of another room sees it."""
    return site.model_copy(update={"room": room})


def clips(speech: list[Floats], rng: np.random.Generator, count: int = N_CLIPS) -> list[Floats]:
    """4.096 s each of different speakers, as far as there are any."""
    speakers = np.resize(rng.permutation(len(speech)), count)
    return [excerpt(speech[speaker], CLIP_SAMPLES, rng) for speaker in speakers]


def random_place_m(site: Site, rng: np.random.Generator) -> Floats:
    low_m, high_m = site.area.bounds_m
    margin_m = _MARGIN_M * (high_m > low_m)
    return rng.uniform(low_m + margin_m, high_m - margin_m)


def play(
    site: Site, reference: Floats, snr_db: float, rng: np.random.Generator, max_order: int = 50
) -> Trial:
    """The reference from a random place at a random time, rendered by pyroomacoustics."""
    assert site.room is not None
    source_m, start = random_place_m(site, rng), int(rng.integers(1000, 2 * BLOCK_SAMPLES))
    responses = acoustics.impulse_responses(site.room, source_m, site.mics_m, max_order=max_order)
    signal = np.pad(reference, (start, TAKE_SAMPLES - start - len(reference)))
    clean = acoustics.reverberate(signal.astype(np.float32), responses.astype(np.float32))
    scale = _LEVEL / clean[start : start + len(reference)].std()
    noise = rng.standard_normal(clean.shape, np.float32) * _LEVEL * 10 ** (-snr_db / 20)
    return Trial(reference, source_m, clean * scale + noise, start + acoustics.LATE_SAMPLES)


def trials_of(
    site: Site, references: list[Floats], snr_db: float, count: int, rng: np.random.Generator
) -> Iterator[Trial]:
    """Takes, one reference after another, so that each dictionary is built once."""
    for index in range(count):
        yield play(site, references[index * len(references) // count], snr_db, rng)


def locate_m(site: Site, trial: Trial, options: Options) -> Floats:
    """Where earmesh puts the reference, or else the strongest source; infinitely far if nowhere."""
    (location,) = earmesh.locate(site, trial.audio, RATE_HZ, options)
    sources = sorted(location.sources, key=lambda source: source.name is None)
    return np.array([(s.x, s.y, s.z) for s in sources] or [(math.inf, 0.0, 0.0)])[0]


def error_m(position_m: Floats, trial: Trial) -> float:
    return float(np.linalg.norm(position_m - trial.source_m))
