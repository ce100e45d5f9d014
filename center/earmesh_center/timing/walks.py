"""Follows sources that move, by the best path through the steered maps of single frames.

Summed over a window, a walker's correlations smear, and lags from different moments cross at
places where it never was. One frame alone is too noisy to trust. A path that may move only at
walking pace joins the frames' evidence without either fault.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.model import Fix
from earmesh_center.motion import fit_line
from earmesh_center.timing.pairs import Pairs
from earmesh_center.timing.search import Search
from earmesh_center.timing.window import Window
from earmesh_protocol.arrays import Floats, Ints

_MEMORY_S = 1.6
_PACE_M_S = 1.5
_MOST_PATHS = 3
_FLOOR, _STEP_PRICE = 1.0, 0.3  # deviations of a frame's map, as are the next
_NOISE = 4.3  # what noise reaches somewhere near a path
_OWNED, _HEARD = 5.5, 7.0
_EVIDENCE, _LATER_EVIDENCE, _FIX_EVIDENCE = 5.0, 7.0, 4.0
_BEST = 0.95  # of its frame's highest score; on the way between two talkers a path has less
_GAIN = 1.15  # of a walker's path over the best place that stands still
_SAME_M, _ON_PATH_M, _NEAR_M, _GHOST_M = 0.05, 0.2, 0.35, 1.2
_LASTING_S = 0.35  # a longer sound from one place does not come from a walker
_WALKING_S = 2.5
_REACH_S = 0.3  # how far either way the line through a path looks
_MOST_WEIGHT, _FIX_WEIGHT = 25.0, 75.0
_SWERVE_M_S = 0.25


@dataclass(frozen=True, eq=False)
class _Frame:
    time_s: float
    scores: Floats  # (n_points,), in deviations
    loudness: float


@dataclass(frozen=True, eq=False)
class _Path:
    times_s: Floats  # (n_frames,)
    points_m: Floats  # (n_frames, 3)
    heights: Floats  # (n_frames,), in deviations
    moves: bool

    def distance_m(self, fix: Fix) -> float:
        return math.dist(fix.position_m, self.points_m[np.abs(self.times_s - fix.time_s).argmin()])


class Walks:
    """Costs nothing while every source is heard where it was before."""

    def __init__(self, geometry: Geometry, pairs: Pairs, window: Window, search: Search) -> None:
        self._geometry, self._pairs, self._window, self._search = geometry, pairs, window, search
        self._frames: list[_Frame] = []
        self._places_m: deque[Floats] = deque(maxlen=32)
        self._sure: list[Fix] = []
        self._walked_s = -math.inf
        self._is_alone = False

    @property
    def is_walking(self) -> bool:
        return bool(self._window.frame_times_s[-1] - self._walked_s < _WALKING_S)

    def refine(self, fixes: list[Fix]) -> list[Fix]:
        """The fixes of a search, less the ghosts of walkers, and those of the walkers' paths."""
        brief = [fix for fix in fixes if fix.duration_s < _LASTING_S or fix.ambiguous]
        is_restless, self._is_alone = self.is_walking, False
        for fix in fixes:
            is_restless |= fix in brief and self._is_new(fix)
            self._places_m.append(fix.position_m)
        if not (is_restless and 0 < np.ptp(self._window.frame_times_s) < _MEMORY_S):
            return fixes
        self._sure = [fix for fix in fixes if not fix.ambiguous]
        paths = list(self._paths())
        walks = [path for path in paths if path.moves]
        if not walks:
            return fixes
        kept = [fix for fix in fixes if fix not in brief or not _is_ghost(fix, paths, walks)]
        self._is_alone = all(walks[0].distance_m(fix) < _ON_PATH_M for fix in kept)
        return kept + [fix for walk in walks for fix in self._fixes(walk)]

    def follow(self) -> list[Fix] | None:
        """The fixes of a lone walker, without a search; None if that will not do."""
        if not self._is_alone:
            return None
        paths = list(self._paths())
        return (len(paths) == 1 and paths[0].moves and self._fixes(paths[0])) or None

    def _is_new(self, fix: Fix) -> bool:
        apart_m = (math.dist(fix.position_m, place_m) for place_m in reversed(self._places_m))
        return bool(self._places_m) and all(distance_m > _SAME_M for distance_m in apart_m)

    def _update(self) -> None:
        times_s = self._window.frame_times_s
        oldest_s = times_s[-1] - _MEMORY_S
        self._frames = [frame for frame in self._frames if frame.time_s > oldest_s]
        newest_s = self._frames[-1].time_s if self._frames else -math.inf
        for index in np.flatnonzero(times_s > newest_s + 1e-3).tolist():
            scores, noise = np.zeros(len(self._search.points_m), np.float32), 0.0
            correlations = self._window.frame(index)
            # Bearings alone are too broad for a path.
            if correlations and correlations.power[self._pairs.n_within :].any():
                noise = math.sqrt(correlations.power @ self._pairs.weights**2)
                steered = self._search.steered_map(correlations.values)
                scores = (steered - steered.mean()) / noise
            self._frames.append(_Frame(times_s[index], scores, noise))

    def _paths(self) -> Iterator[_Path]:
        """The best path, and then the best through the frames that it leaves."""
        self._update()
        times_s = np.array([frame.time_s for frame in self._frames])
        scores = np.array([frame.scores for frame in self._frames])
        loudness = np.array([frame.loudness for frame in self._frames], np.float32)
        loudness /= loudness.mean() + 1e-20
        reach = max(1, round(_PACE_M_S * np.diff(times_s).min() / self._search.cell_m))
        rows, points_m = np.arange(len(times_s)), self._search.points_m
        for least in (_EVIDENCE, *[_LATER_EVIDENCE] * (_MOST_PATHS - 1)):
            if np.maximum(scores.max(axis=1) - _OWNED, 0).sum() + _FIX_EVIDENCE < least:
                return
            worth = np.maximum(scores - _FLOOR, 0) * loudness[:, None]
            cells = best_path(worth.reshape(-1, *self._search.shape), reach)
            heights = scores[rows, cells]
            # Two places may be two talkers who take turns; a third between them shows a walk.
            is_there = heights > np.maximum(_OWNED, _BEST * scores.max(axis=1))
            moves = _count_places(points_m[cells[is_there]]) + self.is_walking > 2
            moves = moves and worth[rows, cells].sum() > _GAIN * worth.sum(axis=0).max()
            path = _Path(times_s, points_m[cells], heights, moves)
            evidence = np.maximum(heights - _OWNED, 0).sum() + _FIX_EVIDENCE * bool(self._own(path))
            if evidence < least:
                return
            if moves:
                self._walked_s = times_s[-1]
            yield path
            scores[heights > _OWNED] = 0  # a frame is mostly one talker's, with its ghosts
            for row in np.flatnonzero((heights <= _OWNED) & (loudness > 0)):
                offsets_m = points_m - path.points_m[row]
                scores[row, np.einsum("pk,pk->p", offsets_m, offsets_m) < _NEAR_M**2] = 0

    def _own(self, path: _Path) -> list[Fix]:
        recent = (fix for fix in self._sure if fix.time_s >= path.times_s[0])
        return [fix for fix in recent if path.distance_m(fix) < _ON_PATH_M]

    def _fixes(self, walk: _Path) -> list[Fix]:
        """The fix for the window's middle, on a line through the path; none if it is silent."""
        window_s, own = self._window.frame_times_s, self._own(walk)
        frame_s, cell_m = float(window_s[1] - window_s[0]), self._search.cell_m
        clear = np.flatnonzero((walk.heights > _HEARD) & (walk.times_s >= window_s[0]))
        if not len(clear):
            return []
        middle_s = float(window_s.mean() + frame_s / 2)
        times_s = np.r_[walk.times_s, [fix.time_s for fix in own]] - middle_s
        points_m = np.vstack([walk.points_m, *(fix.position_m for fix in own)])
        weights = np.minimum(np.maximum(walk.heights - _NOISE, 0.1) ** 2, _MOST_WEIGHT)
        weights = np.r_[weights, [_FIX_WEIGHT] * len(own)] / (1 + (times_s / _REACH_S) ** 2) ** 2
        line = fit_line(times_s, points_m, weights)
        unheard_s = np.abs(walk.times_s - middle_s)[walk.heights > _OWNED].min()
        site_m = max((fix.sigma_m for fix in own), default=0.2 * cell_m)
        sigma_m = math.hypot(site_m, line.scatter_m / 2, _SWERVE_M_S * unheard_s)
        strength = max([float(walk.heights[clear].max()), *(fix.strength for fix in own)])
        covariance_m2 = np.diag(self._geometry.searched * sigma_m**2)
        position_m = np.clip(line.at(0), *self._geometry.bounds_m)
        return [Fix(position_m, covariance_m2, strength, middle_s, frame_s * len(window_s))]


def _is_ghost(fix: Fix, paths: list[_Path], walks: list[_Path]) -> bool:
    if fix.ambiguous:
        return True
    is_on_a_path = min(path.distance_m(fix) for path in paths) < _ON_PATH_M
    return not is_on_a_path and min(walk.distance_m(fix) for walk in walks) < _GHOST_M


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
    axes = [axis for axis, size in enumerate(worth.shape[1:]) if size > 1] * reach
    for before, now in pairwise(totals):
        around = before.copy()
        for axis in axes:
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
