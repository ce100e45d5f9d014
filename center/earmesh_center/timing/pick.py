"""Picks the one source that best explains a set of correlations."""

from dataclasses import dataclass

import numpy as np

from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.solvers import Gram, Problem
from earmesh_center.solvers.problem import Solver
from earmesh_center.timing.arrivals import Candidates, Sharpener
from earmesh_center.timing.interpolate import runs
from earmesh_center.timing.pairs import Pairs
from earmesh_center.timing.search import WITHIN_WEIGHT, Search
from earmesh_protocol.arrays import Floats

APART_M = 0.35
"""Places closer than this are one source."""
_QUICK_PEAKS, _THOROUGH_PEAKS, _THOROUGH_POINTS = 4, 12, 56
_CLEAR_LEAD = 0.7  # the search goes deeper unless the runner-up is below this share of the best
_HOPELESS = 0.7  # share of the needed score from which a deeper search does not get there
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
    rival_m: Floats | None
    """The best other place."""
    rival_score: float
    company: bool
    """The sparse solution holds more than this one source."""
    linked: bool
    """Pairs between arrays took part; without them there are only bearings."""
    common_mode: float
    """How much better the pairs within arrays fit no delay at all, as electrical hum does."""


class Picker:
    def __init__(self, geometry: Geometry, pairs: Pairs, solver: Solver) -> None:
        self._pairs, self._solver = pairs, solver
        self.search = Search(geometry, pairs)
        self._sharpener = Sharpener(geometry, pairs)
        self._weights = np.where(np.arange(len(pairs)) < pairs.n_within, WITHIN_WEIGHT, 1)
        self._weights = self._weights.astype(np.float32)

    def pick(
        self, correlations: Floats, power: Floats, steered: Floats, taken_m: Floats, needed: float
    ) -> Pick | None:
        """The best place that is not one of ``taken_m`` ``(n, 3)``; None if there is none.

        Parameters
        ----------
        power : (n_pairs,)
            The mean square of each correlation.
        steered
            `Search.steered_map` of the correlations.
        needed
            The score that a source must reach; a quiet room is not searched thoroughly.
        """
        noise = float(np.sqrt(power @ self._weights**2))
        points_m = self.search.points_m
        if len(taken_m):
            steered = np.where(distances_m(points_m, taken_m).min(axis=1) > APART_M, steered, -1e30)
        peaks = self.search.peaks(steered, _THOROUGH_PEAKS)
        peaks = peaks[steered[peaks] > -1e30]
        if not noise or not len(peaks):
            return None
        found = self._sharpener.sharpen(correlations, points_m[peaks[:_QUICK_PEAKS]], noise)
        scores, distinct = self._rank(found, noise)
        linked = bool(power[self._pairs.n_within :].any())
        first, second, *_ = [*scores[distinct], 0]
        if linked and first > _HOPELESS * needed and second > _CLEAR_LEAD * first:
            highest = np.argpartition(-steered, min(_THOROUGH_POINTS, len(steered) - 1))
            more = np.union1d(peaks, highest[:_THOROUGH_POINTS])
            more = more[steered[more] > -1e30]
            found = self._sharpener.sharpen(correlations, points_m[more], noise)
            scores, distinct = self._rank(found, noise)

        best, company = distinct[0], False
        atoms = [k for k in distinct if scores[k] > 0.5 * scores[best]]
        if linked and len(atoms) > 1 and scores[best] > needed:
            weights = self._sparse_weights(found.times[atoms], scores[atoms])
            best, company = atoms[(weights > 0).argmax()], np.count_nonzero(weights) > 1
        rival = next((k for k in distinct if k != best), None)
        return Pick(
            point_m=found.points_m[best],
            times=found.times[best],
            judges=found.judges[best],
            score=float(scores[best]),
            contrast=self._contrast(correlations, found.times[best], found.judges[best], linked),
            rival_m=None if rival is None else found.points_m[rival],
            rival_score=0.0 if rival is None else float(scores[rival]),
            company=bool(company),
            linked=linked,
            common_mode=self._common_mode(correlations, power, found.heights[best]),
        )

    def _rank(self, found: Candidates, noise: float) -> tuple[Floats, list[int]]:
        """Each candidate's score, and the best one of each place, best first."""
        scores = (found.heights * found.judges) @ self._weights / noise - found.misfit
        order = np.argsort(-scores)
        apart = distances_m(found.points_m[order], found.points_m[order]) > APART_M
        arrivals = self._pairs.lags(found.times[order])[:, self._pairs.n_within :]
        if arrivals.size:
            apart &= np.abs(arrivals[:, None, ::4] - arrivals[:, ::4]).max(axis=2) > _PULSE
        return scores, order[~np.tril(~apart, -1).any(axis=1)].tolist()

    def _sparse_weights(self, times: Floats, scores: Floats) -> Floats:
        """An atom is a pulse at its lag on every pair; a ghost borrows its pulses from others."""
        lags = self._pairs.lags(times)[:, self._pairs.n_within :]
        gram = np.exp(np.square(lags[:, None] - lags) * (-0.25 / _PULSE**2)).mean(axis=2)
        problem = Problem(Gram(gram, scores), non_negative=True, fit_weight=_FIT_WEIGHT)
        return self._solver(problem).weights

    def _common_mode(self, correlations: Floats, power: Floats, heights: Floats) -> float:
        within = slice(self._pairs.n_within)
        noise = np.sqrt(power[within].sum()) + 1e-9
        at_zero = correlations[within, self._pairs.max_lag].sum()
        return float(max(at_zero, noise) / max(heights[within].sum(), noise))

    def _contrast(self, correlations: Floats, times: Floats, judges: Floats, linked: bool) -> float:
        pairs = self._pairs
        lags = pairs.lags(times) + pairs.max_lag - _CLUTTER_LAGS
        first = np.floor(lags).clip(0, correlations.shape[1] - 2 * _CLUTTER_LAGS - 2)
        curves = runs(correlations, 2 * _CLUTTER_LAGS + 2)[np.arange(len(pairs)), first.astype(int)]
        part = (lags - first).clip(0, 1).astype(np.float32)[:, None]
        curves = (curves[:, :-1] * (1 - part) + curves[:, 1:] * part) * judges[:, None]
        if linked:
            curves = np.add.reduceat(curves[pairs.n_within :], pairs.link_starts)
        else:
            curves = curves[: pairs.n_within]
        height = curves[:, _CLUTTER_LAGS].sum()
        curves[:, _CLUTTER_LAGS - 2 : _CLUTTER_LAGS + 3] = 0
        return float(height / np.sqrt(np.vdot(curves, curves) / (curves.shape[1] - 5) + 1e-20))
