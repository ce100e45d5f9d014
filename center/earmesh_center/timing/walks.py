"""Follows sources that move, by the best path through the steered maps of single frames.

Summed over a window, a walker's correlations smear, and lags from different moments cross at
places where it never was. One frame alone is too noisy to trust. A path that may move only at
walking pace joins the frames' evidence without either fault.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.model import Fix
from earmesh_center.timing.pairs import WITHIN_WEIGHT, Pairs
from earmesh_center.timing.search import Search
from earmesh_center.timing.window import BANDS, Window
from earmesh_protocol.arrays import Floats, Ints

_MEMORY_S = 1.6
_PACE_M_S = 1.5
_MOST_PATHS = 3
_FLOOR, _STEP_PRICE = 1.0, 0.3  # deviations
_HEARD, _CLEAR = 5.0, 6.5  # deviations of a frame's map; noise alone reaches 5 somewhere
_GAIN = 1.3  # of a walker's path over the best place that stands still
_SAME_M, _ON_PATH_M, _NEAR_M = 0.05, 0.2, 0.35
_LASTING_S = 0.35
_KEEP_S = 2.0


@dataclass(frozen=True, eq=False)
class _Frame:
    time_s: float
    scores: Floats  # (n_points,), in deviations
    loudness: float


class Walks:
    """Costs nothing while every source is heard where it was before."""

    def __init__(self, geometry: Geometry, pairs: Pairs, window: Window, search: Search) -> None:
        self._geometry, self._window, self._search = geometry, window, search
        self._n_within = pairs.n_within
        self._weights = np.where(np.arange(len(pairs)) < pairs.n_within, WITHIN_WEIGHT**2, 1)
        self._frames: list[_Frame] = []
        self._places_m: deque[Floats] = deque(maxlen=32)
        self._walked_s = -math.inf

    def refine(self, fixes: list[Fix]) -> list[Fix]:
        """The window's fixes, less a walker's ghosts, and with a fix for each of its frames."""
        times_s = self._window.frame_times_s
        brief = [fix for fix in fixes if fix.duration_s < _LASTING_S or fix.ambiguous]
        is_restless = False
        for fix in fixes:
            is_restless |= fix in brief and self._is_new(fix)
            self._places_m.append(fix.position_m)
        was_walking = times_s[-1] - self._walked_s < _KEEP_S
        if not (is_restless or was_walking) or times_s[-1] - times_s[0] > _MEMORY_S:
            return fixes
        self._update(times_s)
        steps = [fix for path in self._walkers(was_walking) for fix in path]
        if not steps:
            return fixes
        ghosts = [fix for fix in brief if self._is_ghost(fix, steps)]
        fixes = [fix for fix in fixes if fix not in ghosts]
        return fixes + [fix for fix in steps if fix.time_s >= times_s[0]]

    def _is_new(self, fix: Fix) -> bool:
        apart_m = (math.dist(fix.position_m, place_m) for place_m in reversed(self._places_m))
        return bool(self._places_m) and all(distance_m > _SAME_M for distance_m in apart_m)

    def _update(self, times_s: Floats) -> None:
        self._frames = [frame for frame in self._frames if frame.time_s > times_s[-1] - _MEMORY_S]
        newest_s = self._frames[-1].time_s if self._frames else -math.inf
        for index in np.flatnonzero(times_s > newest_s + 1e-3):
            free = np.zeros((len(times_s), BANDS), np.float32)
            free[index] = 1
            correlations = self._window.residual(free)
            if correlations.power[self._n_within :].any():  # bearings are too broad for a path
                noise = math.sqrt(correlations.power @ self._weights)
                steered = self._search.steered_map(correlations.values)
                self._frames.append(
                    _Frame(times_s[index], (steered - steered.mean()) / noise, noise)
                )

    def _walkers(self, was_walking: bool) -> Iterator[list[Fix]]:
        """Takes out one path after another, and gives the clear frames of those that move."""
        if len(self._frames) < 2:
            return
        times_s = np.array([frame.time_s for frame in self._frames])
        scores = np.array([frame.scores for frame in self._frames])
        loudness = np.array([frame.loudness for frame in self._frames], np.float32)
        worth = np.maximum(scores - _FLOOR, 0) * (loudness / np.median(loudness))[:, None]
        frame_s, points_m = float(np.diff(times_s).min()), self._search.points_m
        reach = max(1, round(_PACE_M_S * frame_s / self._search.cell_m))
        rows = np.arange(len(times_s))
        for _ in range(_MOST_PATHS):
            path = best_path(worth.reshape(-1, *self._search.shape), reach)
            heights = scores[rows, path] * (worth[rows, path] > 0)
            heard = np.flatnonzero(heights > _HEARD)
            if heights.max() < _CLEAR or len(heard) < 2:
                return
            n_places = _count_places(points_m[path[heard]])
            moves = worth[rows, path].sum() > _GAIN * worth.sum(axis=0).max() and n_places > 2
            if moves:
                self._walked_s = times_s[-1]
            if moves or (was_walking and n_places > 1):
                yield [self._fix(points_m[path[k]], heights[k], times_s[k], frame_s) for k in heard]
            worth[heights > _CLEAR] = 0  # a frame is mostly one talker's, and holds its ghosts
            for row in np.flatnonzero(heights <= _CLEAR):
                worth[row, distances_m(points_m[path[row]], points_m) < _NEAR_M] = 0
            if (scores * (worth > 0)).max() < _CLEAR:
                return

    def _fix(self, point_m: Floats, height: float, time_s: float, frame_s: float) -> Fix:
        covariance_m2 = np.diag(self._geometry.searched * (0.4 * self._search.cell_m) ** 2)
        return Fix(point_m, covariance_m2, float(height), float(time_s), frame_s)

    def _is_ghost(self, fix: Fix, steps: list[Fix]) -> bool:
        """Whether a brief fix is off every path, and not what its own moment points to either."""
        if fix.ambiguous:
            return True
        for step in steps:
            if abs(step.time_s - fix.time_s) < 0.1:
                if math.dist(step.position_m, fix.position_m) < _ON_PATH_M:
                    return False
        frame = min(self._frames, key=lambda frame: abs(frame.time_s - fix.time_s))
        near = distances_m(fix.position_m, self._search.points_m) < self._search.cell_m
        is_simultaneous = any(
            abs(step.time_s - fix.time_s) < 0.1 and math.dist(step.position_m, fix.position_m) < 1
            for step in steps
        )
        return is_simultaneous or frame.scores[near].max(initial=0) < _HEARD


def best_path(worth: Floats, reach: int) -> Ints:
    """Viterbi: the flat index, in each frame, of the path that gathers the most.

    Parameters
    ----------
    worth : (n_frames, n_x, n_y, n_z)
    reach
        How many cells the path may move along each axis between two frames.

    >>> best_path(np.eye(3)[:, :, None, None], 1)
    array([0, 1, 2])
    """
    totals = worth.copy()
    for before, now in zip(totals[:-1], totals[1:], strict=True):
        around = before.copy()
        for axis in np.flatnonzero(np.array(before.shape) > 1).repeat(reach):
            wide = around.swapaxes(0, axis)
            narrow = wide.copy()
            np.maximum(wide[1:], narrow[:-1], out=wide[1:])
            np.maximum(wide[:-1], narrow[1:], out=wide[:-1])
        now += np.maximum(before, around - _STEP_PRICE)
    cells = [np.array(np.unravel_index(totals[-1].argmax(), worth.shape[1:]))]
    for total in totals[-2::-1]:
        low = np.maximum(cells[-1] - reach, 0)
        around = total[tuple(map(slice, low, cells[-1] + reach + 1))] - _STEP_PRICE
        around[tuple(cells[-1] - low)] += _STEP_PRICE
        cells.append(low + np.unravel_index(around.argmax(), around.shape))
    return np.ravel_multi_index(tuple(np.array(cells[::-1]).T), worth.shape[1:])


def _count_places(points_m: Floats) -> int:
    """How many of a row of points lie clear of all before them."""
    near = distances_m(points_m, points_m) < _ON_PATH_M
    places: list[int] = []
    for index in range(len(points_m)):
        if not near[index, places].any():
            places.append(index)
    return len(places)
