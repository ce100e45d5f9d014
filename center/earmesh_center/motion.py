"""The recent path of one source: whether it stands or moves, and where it is at any time."""

import math
from typing import NamedTuple

import numpy as np

from earmesh_protocol.arrays import Floats

HISTORY_S = 3.5
_SLOWEST_M_S, _FASTEST_M_S = 0.08, 2.5
_SMEAR_M_S = 0.2  # the longer a moving source sounds, the less sure is its place at the centre
_FIT_M = 0.03
_OUTLIER_M = 0.08
_HEADING_S = 1.0


class Sample(NamedTuple):
    """A fix, as plain numbers."""

    time_s: float
    position_m: tuple[float, ...]
    sigma_m: float
    duration_s: float

    def distance_m(self, other: "Sample") -> float:
        return math.dist(self.position_m, other.position_m)

    def is_same_sound(self, other: "Sample") -> bool:
        """Overlapping windows find a sound again, with a centre that shifts as they slide."""
        apart_s, apart_m = abs(self.time_s - other.time_s), self.distance_m(other)
        return (apart_s < 0.04 and apart_m < 0.1) or (apart_s < 0.3 and apart_m < 0.02)

    @property
    def blur_m(self) -> float:
        return math.hypot(_FIT_M, self.sigma_m, _SMEAR_M_S * self.duration_s)


class Line(NamedTuple):
    """Uniform motion, fitted around ``time_s``."""

    time_s: float
    position_m: Floats
    velocity_m_s: Floats
    scatter_m: float
    spread_s: float
    support: float
    """How many samples lie on it."""

    def at(self, time_s: float) -> Floats:
        return self.position_m + self.velocity_m_s * (time_s - self.time_s)

    @property
    def speed_m_s(self) -> float:
        return math.hypot(*self.velocity_m_s)


class Path:
    """Each sound of the last two seconds once, in the order of time."""

    def __init__(self, first: Sample) -> None:
        self.samples = [first]
        self.is_still = False
        self.heading: Line | None = None
        """Only while it seems to move."""

    def add(self, sample: Sample) -> None:
        if any(s.is_same_sound(sample) and s.blur_m <= sample.blur_m for s in self.samples):
            return
        others = [s for s in self.samples if not s.is_same_sound(sample)]
        samples = sorted([*others, sample])
        samples = [s for s in samples if s.time_s > samples[-1].time_s - HISTORY_S]
        self.is_still, self.heading = False, None
        for index in range(len(samples) - 1, 0, -1):
            before, after = samples[index - 1 : index + 1]
            if before.distance_m(after) < _SLOWEST_M_S * (after.time_s - before.time_s):
                self.is_still, samples = index == len(samples) - 1, samples[index:]
                break
        self.samples = samples
        if line := self.line(samples[-1].time_s, _HEADING_S):
            noise_m = max(1.5 * line.scatter_m, min(s.sigma_m for s in samples))
            is_clear = line.speed_m_s * line.spread_s > noise_m and line.support > 1.5
            if is_clear and _SLOWEST_M_S < line.speed_m_s < _FASTEST_M_S:
                self.heading = line
            else:
                self.is_still = line.support > 2.5 and line.speed_m_s < _FASTEST_M_S

    @property
    def is_moving(self) -> bool:
        """Whether its heading is sure enough to shift a fix by."""
        noise_m = max(_FIT_M, 2.5 * min(sample.sigma_m for sample in self.samples))
        return bool(self.heading and self.heading.speed_m_s * self.heading.spread_s > noise_m)

    def nearest(self, time_s: float) -> Sample:
        return min(self.samples, key=lambda sample: abs(sample.time_s - time_s))

    def line(self, time_s: float, reach_s: float) -> Line | None:
        """Least squares, in which samples count less when far from a time or from most others."""
        if self.samples[-1].time_s - self.samples[0].time_s < 0.1:
            return None
        times_s = np.array([sample.time_s for sample in self.samples])
        positions_m = np.array([sample.position_m for sample in self.samples])
        blurs_m2 = np.array([sample.blur_m for sample in self.samples]) ** 2
        weights = 1 / ((1 + ((times_s - time_s) / reach_s) ** 2) ** 2 * blurs_m2)

        # Of the lines through two samples, take the one that the most others lie near.
        spans_s, moves_m = times_s - times_s[:, None], positions_m - positions_m[:, None]
        first, second = np.nonzero(spans_s >= 0.1)
        slopes_m_s = moves_m[first, second] / spans_s[first, second, None]
        misses_m = moves_m[first] - slopes_m_s[:, None] * spans_s[first, :, None]
        fits = 1 / (1 + np.vecdot(misses_m, misses_m) / (_OUTLIER_M**2 + blurs_m2)) ** 2
        plausibility = 1 / (1 + (np.vecdot(slopes_m_s, slopes_m_s) / _FASTEST_M_S**2) ** 2)
        fit = fits[(fits @ np.sqrt(weights) * plausibility).argmax()]

        return fit_line(times_s, positions_m, weights * fit)._replace(support=fit.sum())


def fit_line(times_s: Floats, positions_m: Floats, weights: Floats) -> Line:
    """Weighted least squares through ``(n, 3)`` positions.

    >>> fit_line(np.array([0.0, 2]), np.array([[0.0, 0, 0], [1, 0, 0]]), np.ones(2)).speed_m_s
    0.5
    """
    weights = weights / weights.sum()
    mean_s, mean_m = weights @ times_s, weights @ positions_m
    times_s, positions_m = times_s - mean_s, positions_m - mean_m
    variance_s2 = weights @ times_s**2
    velocity_m_s = (weights * times_s) @ positions_m / variance_s2
    residuals_m = positions_m - times_s[:, None] * velocity_m_s
    scatter_m = math.sqrt(weights @ np.vecdot(residuals_m, residuals_m))
    return Line(mean_s, mean_m, velocity_m_s, scatter_m, math.sqrt(variance_s2), len(weights))
