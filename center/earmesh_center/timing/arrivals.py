"""Sharpens the coarse map's peaks into arrival times.

Each array may hear a source a little earlier or later than its pose and its clock predict. So
the pairs of each link are first added in phase, and then each array is shifted to where its links
agree best. That finds sharp peaks whether the site is exact or centimetres off.
"""

import math
from dataclasses import dataclass

import numpy as np

from earmesh_center.geometry import Geometry
from earmesh_center.timing.correlate import Correlations
from earmesh_center.timing.interpolate import curves_around, runs
from earmesh_center.timing.pairs import Pairs, nearest_arrays
from earmesh_protocol.arrays import Bools, Floats, Ints
from earmesh_protocol.constants import RATE_HZ

_FINE = 4  # steps a sample
_REACH = 8  # samples either way, 17 cm
_HALF = _REACH * _FINE
_TOLERANCE_M = 0.032  # how far off an array may be before its shift costs one deviation


@dataclass(frozen=True, eq=False)
class Candidates:
    points_m: Floats  # (n, 3)
    times: Floats  # (n, n_mics), arrivals in samples
    heights: Floats  # (n, n_pairs), each correlation at those times
    judges: Floats  # (n, n_pairs), 1 for the pairs that judge each candidate
    scores: Floats
    """``(n,)``: steered power in deviations, less the shifts that no move explains."""


class Sharpener:
    def __init__(self, geometry: Geometry, pairs: Pairs) -> None:
        self._geometry, self._pairs = geometry, pairs
        self._rows = np.arange(len(pairs))
        self._link_of = np.full((len(geometry.arrays_m),) * 2, -1)
        self._link_of[tuple(pairs.links.T)] = np.arange(len(pairs.links))

    def sharpen(self, correlations: Correlations, points_m: Floats) -> Candidates:
        noise = math.sqrt(correlations.power @ self._pairs.weights**2)
        geometry, pairs = self._geometry, self._pairs
        count, n_arrays = len(points_m), len(geometry.arrays_m)
        each = np.arange(count)[:, None]
        times = np.rint(geometry.travel_time_s(points_m) * (RATE_HZ * _FINE)).astype(np.intp)
        curves = curves_around(correlations.values, pairs.lags(times), _REACH, _FINE)

        arrays = nearest_arrays(geometry, points_m)
        n_near = arrays.shape[1]
        links = np.zeros((count, n_near, n_near, 4 * _HALF + 1), np.float32)
        if len(pairs.links):
            a, b = np.nonzero(np.arange(n_near)[:, None] < np.arange(n_near))
            link = self._link_of[arrays[:, a], arrays[:, b]]
            summed = np.add.reduceat(curves[:, pairs.n_within :], pairs.link_starts, axis=1)
            summed = summed[each, link] * (link >= 0)[..., None]
            links[:, a, b, _HALF:-_HALF] = summed
            links[:, b, a, _HALF:-_HALF] = summed[..., ::-1]
        form = self._unexplained(points_m, arrays, np.asarray(links.any(axis=(2, 3))))
        shifts, near = np.zeros((count, n_arrays), np.intp), np.zeros((count, n_arrays), np.float32)
        near[each, arrays] = 1
        shifts[each, arrays], misfit = _best_shifts(links, form, noise)

        moved, near = shifts[:, geometry.array_of_mic], near[:, geometry.array_of_mic]
        offset = np.minimum(np.maximum(pairs.lags(moved), -_HALF), _HALF)
        judges = near[:, pairs.first] * near[:, pairs.second]
        heights = curves[each, self._rows, offset + _HALF]
        scores = (heights * judges) @ self._pairs.weights / noise - misfit
        return Candidates(points_m, (times + moved) / _FINE, heights, judges, scores)

    def _unexplained(self, points_m: Floats, arrays: Ints, heard: Bools) -> Floats:
        """``(n, n_near, n_near)``: the quadratic form that turns shifts into a chi-square."""
        geometry = self._geometry
        towards = points_m[:, None] - geometry.arrays_m[arrays]
        towards *= geometry.searched / (np.sqrt(np.vecdot(towards, towards))[..., None] + 1e-6)
        covariance = 0.06**2 * towards @ towards.transpose(0, 2, 1) + 1.0
        covariance += np.where(heard, _TOLERANCE_M**2, 1e3)[:, None] * np.eye(heard.shape[1])
        return np.linalg.inv(covariance) * (geometry.speed_m_s / RATE_HZ / _FINE) ** 2


def _best_shifts(links: Floats, form: Floats, noise: float) -> tuple[Ints, Floats]:
    """Each array's shift, in fine steps, that gives the largest sum over links.

    Every array in turn is taken as the reference for a first guess; the best guess is improved
    one array at a time.
    """
    count, n_arrays = links.shape[:2]
    each, arrays = np.arange(count), np.arange(n_arrays)
    trials = np.arange(-_HALF, _HALF + 1)
    taper = np.exp(-0.5 * (trials / (1.5 * _HALF)) ** 2)
    tapered = (links[..., _HALF:-_HALF] + 1e-6 * noise) * taper
    guesses = tapered.argmax(axis=-1).transpose(0, 2, 1) - _HALF
    apart = guesses[..., None] - guesses[:, :, None] + 2 * _HALF
    totals = links[each[:, None, None, None], arrays[:, None], arrays, apart].sum(axis=(2, 3)) / 2
    totals -= noise * np.vecdot(guesses @ form, guesses)
    shifts = guesses[each, totals.argmax(axis=1)]
    windows = runs(links, 2 * _HALF + 1)
    for array in arrays:
        gain = windows[each[:, None], array, arrays, _HALF - shifts].sum(axis=1)
        shifts[:, array] = 0
        pull = 2 * np.vecdot(form[:, array], shifts)[:, None]
        cost = (form[:, array, array, None] * trials + pull) * trials
        shifts[:, array] = (gain - noise * cost).argmax(axis=1) - _HALF
    return shifts, np.vecdot(np.matvec(form, shifts), shifts)
