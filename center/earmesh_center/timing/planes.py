"""Tells a source from the ghost that its floor and ceiling echoes make.

Those echoes reach all nodes in nearly the pattern of a place closer to the middle of the room,
and can be louder than the direct sound. But only the true place is followed by echoes that fit
its mirror image in some level plane.
"""

import numpy as np

from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.timing.correlate import Correlations
from earmesh_center.timing.pairs import Pairs
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ

_GAPS_M = np.arange(0.3, 2.3, 0.0125)  # from the lowest microphone to a floor, or the highest up


def echo_support(
    geometry: Geometry,
    pairs: Pairs,
    correlations: Correlations,
    point_m: Floats,
    times: Floats,
    judges: Floats,
) -> float:
    """The steered power of direct sound against echo, for the best floor and the best ceiling.

    Parameters
    ----------
    point_m : (3,)
        Near the place whose arrival ``times`` ``(n_mics,)``, in samples, are given.
    judges : (n_pairs,)
        1 for the pairs to use.
    """
    rows = pairs.n_within + np.flatnonzero(judges[pairs.n_within :])
    first, second = pairs.first[rows], pairs.second[rows]
    samples_per_m = RATE_HZ / geometry.speed_m_s
    mics = np.union1d(first, second)
    source_m = _place(geometry, geometry.mics_m[mics], times[mics] / samples_per_m, point_m)
    heights_m = np.append(geometry.mics_m[mics, 2], source_m[2])
    planes_m = np.array([heights_m.min() - _GAPS_M, heights_m.max() + _GAPS_M])
    direct_m = distances_m(source_m, geometry.mics_m)
    across_m2 = direct_m**2 - (source_m[2] - geometry.mics_m[:, 2]) ** 2
    upright_m = 2 * planes_m - source_m[2] - geometry.mics_m[:, 2, None, None]
    delays_m = np.sqrt(across_m2[:, None, None] + upright_m**2) - direct_m[:, None, None]
    delays = (delays_m * samples_per_m).astype(np.float32)

    n_lags = correlations.values.shape[1]
    lags = (times[first] - times[second] + pairs.max_lag + 0.5).astype(np.float32)[:, None, None]
    support = np.zeros(planes_m.shape, np.float32)
    for echoed in (lags + delays[first], lags - delays[second]):
        index = echoed.astype(np.intp).clip(0, n_lags - 1) + (rows * n_lags)[:, None, None]
        support += correlations.values.take(index).sum(axis=0)
    return float(support.max(axis=1).sum())


def _place(geometry: Geometry, mics_m: Floats, ranges_m: Floats, point_m: Floats) -> Floats:
    """One damped least-squares step from a grid point: echoes need the place to a centimetre."""
    distance_m = distances_m(point_m, mics_m) + 1e-6
    slopes = (point_m - mics_m) * geometry.searched / distance_m[:, None]
    slopes -= slopes.mean(axis=0)
    normal = slopes.T @ slopes + 0.05 * np.eye(3)
    return point_m + np.linalg.solve(normal, (ranges_m - distance_m) @ slopes)
