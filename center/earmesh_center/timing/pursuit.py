"""Finds the strongest source of a window, takes its sound out, and looks again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from earmesh_center.geometry import Geometry
from earmesh_center.solvers.problem import Solver
from earmesh_center.timing.belief import NOISE_SCORE, log_odds
from earmesh_center.timing.pairs import Pairs
from earmesh_center.timing.pick import Pick, Picker
from earmesh_center.timing.polish import Polished, Polisher
from earmesh_center.timing.window import BANDS, Window
from earmesh_protocol.arrays import Floats

_OWNED = 2.8  # deviations of coherence at which a cell is half taken out
_MOST_FLIPS = 2
_MOMENT_S = 0.06  # either way; a walker moves 6 cm in it
_STILL_ODDS = 7.0  # a whole window that is this sure needs no second opinion from one moment
_HOPELESS_ODDS = -3.0
_NEWEST_MOMENTS = 2


@dataclass(frozen=True, eq=False)
class Found:
    pick: Pick
    polished: Polished
    odds: float
    """Log odds that it is a real source."""
    coherence: Floats  # (n_frames, BANDS), in deviations
    activity: Floats  # (n_frames,), the share of each frame in its steered power
    is_brief: bool = False
    """It was located in one moment of the window, as a source that moves must be."""


class Pursuit:
    def __init__(self, geometry: Geometry, pairs: Pairs, window: Window, solver: Solver) -> None:
        self._window = window
        self._picker = Picker(geometry, pairs, solver)
        self._polisher = Polisher(geometry, pairs)
        self.polarity = np.ones(len(geometry.mics_m), np.float32)
        """-1 for each microphone that was found to be wired upside down."""
        self.steered_map = np.zeros(self._picker.search.shape, np.float32)
        """Of the latest search for a first source."""

    def sources(self, least_odds: float) -> Iterator[Found]:
        """Sources in the order in which they stand out. Each is searched for only when asked."""
        before: list[Found] = []
        free = np.ones((len(self._window.frame_times_s), BANDS), np.float32)
        while found := self._next(before, free, least_odds):
            yield found
            before.append(found)
            free = free / (1 + (found.coherence.clip(0, 100) / _OWNED) ** 6)

    def newest(self, least_odds: float) -> Iterator[Found]:
        """Only the sources of the latest step's loudest moments: a cheap way to follow walkers."""
        loudness = self._window.newest_loudness()
        free = np.ones((len(loudness), BANDS), np.float32)
        for _ in range(_NEWEST_MOMENTS):
            moment = self._moment(loudness)
            found = self._in_moment(moment, [], free, least_odds)
            if found is None:
                return
            yield found
            loudest, loudness = loudness.max(), loudness * (moment == 0)
            if loudness.max() < 0.7 * loudest:
                return

    def _next(self, before: list[Found], free: Floats, least_odds: float) -> Found | None:
        """The likelier of a source that stands still, and one that holds for a moment only."""
        correlations = self._window.residual(free) if before else self._window.correlations()
        lasting = [found for found in before if not found.is_brief]
        hope = _HOPELESS_ODDS if len(lasting) < len(before) or not before else least_odds
        found = self._measure(correlations, lasting, free, min(least_odds, hope))
        if found and found.pick.linked and found.odds < _STILL_ODDS:
            found = self._in_moment(self._moment(found.activity), before, free, found.odds) or found
        return found if found and found.odds > least_odds else None

    def _moment(self, weights: Floats) -> Floats:
        """``(n_frames,)``: 1 at the frame around which the weights are highest, falling to 0."""
        times_s = self._window.frame_times_s
        nearness = np.exp(-0.5 * np.square(np.square((times_s[:, None] - times_s) / _MOMENT_S)))
        moment = nearness[(nearness @ weights * (weights > 0)).argmax()]
        return (moment * (moment > 0.05)).astype(np.float32)

    def _in_moment(
        self, moment: Floats, before: list[Found], free: Floats, least_odds: float
    ) -> Found | None:
        free = free * moment[:, None]
        rivals = [found for found in before if not found.is_brief or found.activity @ moment > 0.2]
        found = self._measure(self._window.residual(free), rivals, free, least_odds)
        return found and replace(found, is_brief=True)

    def _measure(
        self,
        correlations: Floats,
        before: list[Found],
        free: Floats,
        least_odds: float,
        flips: int = _MOST_FLIPS,
    ) -> Found | None:
        power = np.vecdot(correlations, correlations) / correlations.shape[1]
        steered = self._picker.search.steered_map(correlations)
        is_whole = bool(free.min() == 1)
        if not before:
            self.steered_map = steered.reshape(self.steered_map.shape)
        taken_m = np.array([found.pick.point_m for found in before]).reshape(-1, 3)
        needed = NOISE_SCORE if math.isfinite(least_odds) else -math.inf
        pick = self._picker.pick(correlations, power, steered, taken_m, needed)
        if pick is None:
            return None
        nearest_m = min((math.dist(pick.point_m, other) for other in taken_m), default=math.inf)
        odds = log_odds(pick, before[0].pick.score if before else 0, nearest_m)
        if odds <= least_odds and not is_whole:
            return None
        polished = self._polisher.polish(correlations, power, pick.times, pick.judges)
        if is_whole and flips and polished.polarity_margin.min() < 0:
            signs = self._polisher.inversions(correlations, power, pick.times, pick.judges)
            if signs.min() < 0:
                self.polarity = self.polarity * signs
                self._window.scale(signs)
                whole = self._window.correlations()
                return self._measure(whole, before, free, least_odds, flips=flips - 1)
        heard = np.isfinite(polished.sigma)
        if odds <= least_odds or not heard.any():
            return None
        evidence, coherence = self._window.coherence(polished.times, heard, free)
        activity = (evidence * free**2).sum(axis=1, dtype=float).clip(1e-9)
        return Found(pick, polished, odds, coherence, activity / activity.sum())
