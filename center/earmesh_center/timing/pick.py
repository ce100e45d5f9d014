"""Picks the one source that best explains a set of correlations."""

from dataclasses import dataclass

import numpy as np

from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.solvers import Gram, Problem
from earmesh_center.solvers.problem import Solver
from earmesh_center.timing.arrivals import Candidates, Sharpener
from earmesh_center.timing.correlate import Correlations
from earmesh_center.timing.interpolate import around
from earmesh_center.timing.pairs import Pairs
from earmesh_center.timing.search import Search
from earmesh_protocol.arrays import Floats

APART_M = 0.35
"""Places closer than this are one source."""
_QUICK_PEAKS, _THOROUGH_PEAKS, _THOROUGH_POINTS = 4, 12, 48
_CLEAR_LEAD = 0.7  # the search goes deeper unless the runner-up is below this share of the best
_HOPELESS = 0.87  # share of the needed score from which a deeper search does not get there
_MOST_ATOMS = 8
_PULSE = 2.0  # samples; the width of an atom's pulse
_FIT_WEIGHT = 5.0
_CLUTTER_LAGS = 40


@dataclass(frozen=True, eq=False)
class Pick:
    point_m: Floats  # (3,), on the coarse grid
    times: Floats  # (n_mics,), arrivals in samples
    judges: Floats  # (n_pairs,)
    score: float
    """Steered power over the spread that independent pairs would give."""
    contrast: float
    """Steered power over the spread at the lags around it, where echoes and ringing lie."""
    common_mode: float
    """How much better the pairs within arrays fit no delay at all, as electrical hum does."""
    linked: bool
    """Pairs between arrays took part; without them there are only bearings."""
    rival_m: Floats | None = None
    """The best other place."""
    rival_score: float = 0.0


class Picker:
    def __init__(self, geometry: Geometry, pairs: Pairs, solver: Solver) -> None:
        self._pairs, self._solver = pairs, solver
        self.search = Search(geometry, pairs)
        self.sharpener = Sharpener(geometry, pairs)
        self.steered_map = np.zeros(self.search.shape, np.float32)
        """Of the latest search for a first source."""

    def pick(self, correlations: Correlations, taken_m: Floats, needed: float) -> Pick | None:
        """The best place away from ``taken_m`` ``(n, 3)``; None if there is no sound or no room.

        A window in which nothing comes near the ``needed`` score is not searched thoroughly.
        """
        if not correlations.power.any():
            return None
        points_m = self.search.points_m
        steered = self.search.steered_map(correlations.values)
        if len(taken_m):
            steered[distances_m(points_m, taken_m).min(axis=1) < APART_M] = -np.inf
        else:
            self.steered_map = steered.reshape(self.search.shape)
        peaks = self.search.peaks(steered, _THOROUGH_PEAKS)
        if not len(peaks):
            return None
        found = self.sharpener.sharpen(correlations, points_m[peaks[:_QUICK_PEAKS]])
        ranked = self._distinct(found)
        first, second, *_ = [*found.scores[ranked], 0]
        linked = correlations.power[self._pairs.n_within :].any()
        best = ranked[0]
        if linked and first > _HOPELESS * needed and second > _CLEAR_LEAD * first:
            highest = np.argpartition(-steered, min(_THOROUGH_POINTS, len(steered) - 1))
            more = np.union1d(peaks, highest[:_THOROUGH_POINTS])
            more = more[np.isfinite(steered[more])]
            found = self.sharpener.sharpen(correlations, points_m[more])
            ranked = self._distinct(found)
            best = self._sparse_choice(found, ranked) if first > needed else ranked[0]
        rival = next((k for k in ranked if k != best), None)
        return self.describe(correlations, found, best, rival)

    def describe(
        self,
        correlations: Correlations,
        found: Candidates,
        index: int,
        rival: int | None = None,
    ) -> Pick:
        """One of the candidates as a pick."""
        pairs, times, judges = self._pairs, found.times[index], found.judges[index]
        within, between = slice(pairs.n_within), slice(pairs.n_within, None)
        linked = bool(correlations.power[between].any())
        contrast = 0.0
        if linked:
            curves = around(correlations.values[between], pairs.lags(times)[between], _CLUTTER_LAGS)
            curves = np.add.reduceat(curves * judges[between, None], pairs.link_starts)
            height = curves[:, _CLUTTER_LAGS].sum()
            curves[:, _CLUTTER_LAGS - 2 : _CLUTTER_LAGS + 3] = 0
            contrast = height / np.sqrt(np.vdot(curves, curves) / (curves.shape[1] - 5) + 1e-20)
        noise = np.sqrt(correlations.power[within].sum()) + 1e-9
        at_zero = correlations.values[within, pairs.max_lag].sum()
        return Pick(
            point_m=found.points_m[index],
            times=times,
            judges=judges,
            score=float(found.scores[index]),
            contrast=float(contrast),
            common_mode=float(at_zero / max(found.heights[index, within].sum(), noise)),
            linked=linked,
            rival_m=None if rival is None else found.points_m[rival],
            rival_score=0.0 if rival is None else float(found.scores[rival]),
        )

    def _distinct(self, found: Candidates) -> list[int]:
        """The best candidate of each place and of each set of delays, best first."""
        order = np.argsort(-found.scores)
        same = distances_m(found.points_m[order], found.points_m[order]) < APART_M
        if len(self._pairs.links):
            lags = self._link_lags(found.times[order])
            same |= np.abs(lags[:, None] - lags).max(axis=2) < _PULSE
        return order[same.argmax(axis=1) == np.arange(len(order))].tolist()

    def _sparse_choice(self, found: Candidates, ranked: list[int]) -> int:
        """The best candidate that sparse recovery keeps.

        An atom is a pulse at its lag on every link. A ghost borrows its pulses from other
        sources, so they explain it away.
        """
        atoms = ranked[:_MOST_ATOMS]
        lags = self._link_lags(found.times[atoms])
        gram = np.exp(np.square(lags[:, None] - lags) * (-0.25 / _PULSE**2)).mean(axis=2)
        equations = Gram(gram, found.scores[atoms])
        solution = self._solver(Problem(equations, non_negative=True, fit_weight=_FIT_WEIGHT))
        return atoms[(solution.weights > 0).argmax()]

    def _link_lags(self, times: Floats) -> Floats:
        pair = self._pairs.n_within + self._pairs.link_starts
        return times[:, self._pairs.first[pair]] - times[:, self._pairs.second[pair]]
