"""Gives fixes their ids and velocities; `docs/tracking.md` has the rules.

Windows overlap, so their fixes are not independent and are never averaged for a source that
stands still. A moving source is placed on a line through its fixes, at the window's middle.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from earmesh_center.model import Fix
from earmesh_center.options import Options
from earmesh_protocol.arrays import Floats
from earmesh_protocol.messages import Source

MEMORY_S = 300.0
"""How long a silent source keeps its id."""
MOST_TRACKS = 128

_ACTIVE_S = 2.5  # after this long unheard, a source is expected where it was last
_HISTORY_S = 2.0
_SAME_SOUND_S = 0.07
_EVENT_S = 0.15
_SLOWEST_M_S, _FASTEST_M_S = 0.08, 3.0
_JITTER_M = 0.1  # of a head, and of a fix beyond its sigma
_WANDER_M_S = {"still": 0.3, "moving": 0.45, "unknown": 0.7}
_ON_PATH_M = 0.3
_PLACE_S, _HEADING_S = 0.3, 0.8  # how far the lines for the place and for the heading look


class _Sample(NamedTuple):
    time_s: float
    position_m: tuple[float, ...]
    sigma_m: float

    @classmethod
    def of(cls, fix: Fix) -> "_Sample":
        return cls(fix.time_s, tuple(fix.position_m.tolist()), fix.sigma_m)


class _Line(NamedTuple):
    time_s: float
    position_m: Floats
    velocity_m_s: Floats
    scatter_m: float
    spread_s: float

    def at(self, time_s: float) -> Floats:
        return self.position_m + self.velocity_m_s * (time_s - self.time_s)


@dataclass(eq=False)
class _Track:
    id: int
    born_s: float
    name: str | None = None
    samples: list[_Sample] = field(default_factory=list)
    """In the order of their sound; each sound once."""
    is_still: bool = False
    heading: _Line | None = None
    """Only while it moves."""

    def add(self, sample: _Sample) -> None:
        kept = [
            s for s in self.samples if _SAME_SOUND_S < abs(sample.time_s - s.time_s) < _HISTORY_S
        ]
        self.samples = samples = sorted([*kept, sample])
        self.is_still, self.heading = False, None
        for index in range(len(samples) - 1, 0, -1):
            if _is_standing(samples[index - 1], samples[index]):
                self.is_still = index == len(samples) - 1
                samples = self.samples = samples[index - 1 if self.is_still else index :]
                break
        if len(samples) > 2 and not self.is_still:
            line = _line_through(samples, samples[-1].time_s, _HEADING_S)
            speed_m_s = math.hypot(*line.velocity_m_s)
            noise_m = max(1.5 * line.scatter_m, min(s.sigma_m for s in samples))
            if speed_m_s * line.spread_s > noise_m and _SLOWEST_M_S < speed_m_s < _FASTEST_M_S:
                self.heading = line
            else:
                self.is_still = line.scatter_m < _JITTER_M

    def cost(self, sample: _Sample, name: str | None) -> float:
        """Minus the log likelihood that a sample is this source; infinite if it cannot be."""
        last = self.samples[-1]
        unheard_s = abs(sample.time_s - last.time_s)
        if self.name and (name or unheard_s > _ACTIVE_S):
            return -math.inf if name == self.name else math.inf
        expected_m, wander_m, rarity = last.position_m, 1.4 * _JITTER_M, 2.0
        if unheard_s < _ACTIVE_S:
            motion = "moving" if self.heading else "still" if self.is_still else "unknown"
            wander_m, rarity = _WANDER_M_S[motion] * min(unheard_s, 0.8), unheard_s / 2
            if self.heading:
                expected_m = tuple(self.heading.at(sample.time_s).tolist())
        sigma_m = math.hypot(sample.sigma_m, last.sigma_m)
        spread_m = math.hypot(_JITTER_M, wander_m, sigma_m)
        miss_m = math.dist(sample.position_m, expected_m)
        if miss_m > min(3 * spread_m, 1.2 + 2 * sigma_m):
            return math.inf
        return (miss_m / spread_m) ** 2 / 2 + 2 * math.log(spread_m) + rarity

    def passes(self, sample: _Sample) -> bool:
        """Whether it was on its way through that place at that time."""
        if self.heading is None or abs(sample.time_s - self.heading.time_s) > _HISTORY_S:
            return False
        return math.dist(sample.position_m, self.heading.at(sample.time_s)) < _ON_PATH_M


class Tracker:
    """Reports only sources that have a fix in the window, and each from its first fix on."""

    def __init__(self, options: Options) -> None:
        self._is_counted = options.n_sources is not None
        self._tracks: list[_Track] = []
        self._ids = itertools.count(1)

    def update(self, time_s: float, end_s: float, fixes: list[Fix]) -> tuple[Source, ...]:
        """The sources at ``time_s``, the middle of the window that ends at ``end_s``."""
        if not fixes:
            return ()
        self._forget(end_s)
        samples = [_Sample.of(fix) for fix in fixes]
        owners = self._assign(samples, fixes)
        reported: dict[_Track, Fix] = {}
        for index, (sample, fix) in enumerate(zip(samples, fixes, strict=True)):
            track = owners.get(index)
            if not self._is_counted and not fix.name:
                track = self._walker_behind(sample, track) or track
            if track is None:
                track = _Track(next(self._ids), sample.time_s)
                self._tracks.append(track)
            if self._is_counted or not _is_echo_of_event(track, sample, fix):
                reported.setdefault(track, fix)
            track.name = track.name or fix.name
            track.add(sample)
        return tuple(_source(track, fix, time_s) for track, fix in reported.items())

    def _forget(self, now_s: float) -> None:
        self._tracks.sort(key=lambda track: (not track.name, -track.samples[-1].time_s))
        self._tracks = [
            track
            for track in self._tracks[:MOST_TRACKS]
            if track.name or now_s - track.samples[-1].time_s < MEMORY_S
        ]

    def _assign(self, samples: list[_Sample], fixes: list[Fix]) -> dict[int, _Track]:
        """A track for each sample that can have one, the likeliest pairs first."""
        pairs = [
            (cost, index, track)
            for index, (sample, fix) in enumerate(zip(samples, fixes, strict=True))
            for track in self._tracks
            if (cost := track.cost(sample, fix.name)) < math.inf
        ]
        owners: dict[int, _Track] = {}
        for _, index, track in sorted(pairs, key=lambda pair: pair[0]):
            if index not in owners and track not in owners.values():
                owners[index] = track
        return owners

    def _walker_behind(self, sample: _Sample, track: _Track | None) -> _Track | None:
        """The older track whose path explains a new source: a walker's words are places apart."""
        if track and sample.time_s - track.born_s > _HISTORY_S / 2:
            return None
        older = (other for other in self._tracks if not track or other.id < track.id)
        return next((other for other in older if other.passes(sample)), None)


def _is_standing(before: _Sample, after: _Sample) -> bool:
    reach_m = _SLOWEST_M_S * (after.time_s - before.time_s)
    return math.dist(before.position_m, after.position_m) < reach_m


def _is_echo_of_event(track: _Track, sample: _Sample, fix: Fix) -> bool:
    """Whether this is a lone, short sound that an earlier window has reported."""
    if fix.name or fix.duration_s > _EVENT_S or not track.samples:
        return False
    *earlier, last = track.samples
    return (
        abs(sample.time_s - last.time_s) < _SAME_SOUND_S
        and math.dist(sample.position_m, last.position_m) < _JITTER_M
        and not (earlier and last.time_s - earlier[-1].time_s < 0.9)
    )


def _line_through(samples: list[_Sample], time_s: float, reach_s: float) -> _Line:
    """Weighted least squares, in which samples count less the farther they are from a time."""
    times_s, positions_m, sigmas_m = map(np.array, zip(*samples, strict=True))
    weights = 1 / ((1 + ((times_s - time_s) / reach_s) ** 2) ** 2 * (sigmas_m**2 + 0.05**2))
    weights /= weights.sum()
    mean_s, mean_m = weights @ times_s, weights @ positions_m
    times_s, positions_m = times_s - mean_s, positions_m - mean_m
    variance_s2 = weights @ times_s**2
    velocity_m_s = (weights * times_s) @ positions_m / variance_s2
    residuals_m = positions_m - times_s[:, None] * velocity_m_s
    scatter_m = math.sqrt(weights @ np.vecdot(residuals_m, residuals_m))
    return _Line(mean_s, mean_m, velocity_m_s, scatter_m, math.sqrt(variance_s2))


def _source(track: _Track, fix: Fix, time_s: float) -> Source:
    position_m, sigma_m = fix.position_m, fix.sigma_m
    velocity_m_s = (0.0, 0.0, 0.0) if track.is_still else None
    if track.heading:
        line = _line_through(track.samples, time_s, _PLACE_S)
        position_m, velocity_m_s = line.at(time_s), tuple(line.velocity_m_s.round(3).tolist())
        unsure_s = math.hypot(0.03, 0.15 * (time_s - line.time_s))
        sigma_m = math.hypot(sigma_m, line.scatter_m / 2, math.hypot(*velocity_m_s) * unsure_s)
    x, y, z = position_m.round(4).tolist()
    return Source(
        id=track.id,
        x=x,
        y=y,
        z=z,
        sigma=max(round(sigma_m, 4), 1e-4),
        strength=round(fix.strength, 1),
        velocity=velocity_m_s,
        name=fix.name,
        ambiguous=fix.ambiguous,
    )
