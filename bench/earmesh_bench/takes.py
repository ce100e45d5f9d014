"""Takes with a known truth: simulated rooms, and measured ones."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr
from scipy.spatial.transform import Rotation

from earmesh_bench.cases import excerpt
from earmesh_center.geometry import distances_m
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.site import Area, Node, Site
from earmesh_sim.acoustics import add_noise, impulse_responses, reverberate
from earmesh_sim.scene import box_site

_LEAD_IN = RATE_HZ // 4  # a take starts in mid-speech, with the room already ringing
_LEVEL = 0.03


@dataclass(frozen=True, eq=False)
class Take:
    site: Site
    audio: Floats  # (n_samples, n_mics) at 16 kHz
    truth_m: Floats  # (n_sources, 3)


def with_mics(site: Site, mics_m: list[Floats]) -> Site:
    """The site with each node's microphones somewhere else."""
    nodes = (Node(name=n.name, mics=m.tolist()) for n, m in zip(site.nodes, mics_m, strict=True))
    return site.model_copy(update={"nodes": tuple(nodes)})


def random_site(rng: np.random.Generator, rt60_s: float | None = None) -> Site:
    """A room of 4.5 to 7.5 by 4 to 6 m, RT60 0.3 to 0.4 s, with corner nodes at mixed heights."""
    size_m = rng.uniform([4.5, 4, 2.5], [7.5, 6, 3.2])
    site = box_site(tuple(size_m), rt60_s or rng.uniform(0.3, 0.4))
    lifts_m = rng.uniform(-0.5, 0.8, (len(site.nodes), 1)) * [0, 0, 1]
    return with_mics(site, [n.mics_m + lift for n, lift in zip(site.nodes, lifts_m, strict=True)])


def misplaced(site: Site, rng: np.random.Generator, off_m: float, degrees: float) -> Site:
    """Every node shifted by exactly ``off_m`` in the plane, and turned one way or the other."""
    moved_m = []
    for node in site.nodes:
        centre_m, heading = node.mics_m.mean(axis=0), rng.uniform(0, 2 * np.pi)
        turn = Rotation.from_euler("z", degrees * rng.choice([-1, 1]), degrees=True)
        shift_m = off_m * np.array([np.cos(heading), np.sin(heading), 0])
        moved_m.append(turn.apply(node.mics_m - centre_m) + centre_m + shift_m)
    return with_mics(site, moved_m)


def random_places(site: Site, rng: np.random.Generator, count: int) -> Floats:
    """``(count, 3)``: 0.5 m from the walls, 0.3 m from the microphones and 0.7 m apart."""
    low_m, high_m = site.area.bounds_m + np.array([[0.5, 0.5, 0], [-0.5, -0.5, 0]])
    while True:
        places_m = rng.uniform(low_m, high_m, (count, 3))
        apart_m = distances_m(places_m, places_m) + np.eye(count)
        if apart_m.min() > 0.7 and distances_m(places_m, site.mics_m).min() > 0.3:
            return places_m


def talkers(
    site: Site,
    speech: list[Floats],
    rng: np.random.Generator,
    *,
    duration_s: float = 1.0,
    snr_db: float = 20.0,
    places_m: Floats | None = None,
) -> Take:
    """Different speakers, equally loud, all at once; by default one, anywhere."""
    assert site.room is not None
    places_m = random_places(site, rng, 1) if places_m is None else places_m
    clips = rng.choice(len(speech), len(places_m), replace=len(speech) < len(places_m))
    responses = [impulse_responses(site.room, place_m, site.mics_m) for place_m in places_m]
    audio = _heard([speech[clip] for clip in clips], responses, duration_s, snr_db, rng)
    return Take(site, audio, places_m)


def dechorate(
    folder: Path, speech: list[Floats], rng: np.random.Generator, repeats: int
) -> Iterator[Take]:
    """One second of speech at 30 dB through each of dEchorate's measured responses."""
    survey = json.loads((folder / "geometry.json").read_text())
    for file in survey["files"]:
        responses, rate_hz = soundfile.read(folder / file["file"])
        responses = soxr.resample(responses, rate_hz, RATE_HZ)
        length_m, width_m, _ = survey["room_size"]
        site = Site(
            area=Area(x=(0, length_m), y=(0, width_m), z=file["source"][2]),
            speed_of_sound=survey["speed_of_sound"],
            nodes=tuple(
                Node(name=name, mics=[file["mics"][channel] for channel in channels])
                for name, channels in file["nodes"].items()
            ),
        )
        for clip in rng.integers(len(speech), size=repeats):
            audio = _heard([speech[clip]], [responses], 1.0, 30.0, rng)
            yield Take(site, audio, np.array([file["source"]]))


def _heard(
    clips: list[Floats],
    responses: list[Floats],
    duration_s: float,
    snr_db: float,
    rng: np.random.Generator,
) -> Floats:
    n_samples = _LEAD_IN + round(duration_s * RATE_HZ)
    pairs = zip(clips, responses, strict=True)
    parts = [reverberate(excerpt(clip, n_samples, rng), response) for clip, response in pairs]
    audio = add_noise(np.sum(parts, axis=0)[_LEAD_IN:], snr_db, rng)
    return (audio * (_LEVEL / audio.std())).astype(np.float32)
