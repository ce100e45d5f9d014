"""From a stretch of sketch and a template to a fix."""

from dataclasses import replace

import numpy as np

from earmesh_center.beacons.arrivals import Timing, time_arrivals
from earmesh_center.beacons.matched import MatchedFilter
from earmesh_center.beacons.polarity import upright
from earmesh_center.beacons.search import Search, Votes
from earmesh_center.beacons.template import Sound
from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.model import Fix
from earmesh_center.timing.fit import Fit, fit_position
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ

_APART_M = 0.35
_LEAST_EVIDENCE = 12.0
_RIVAL_MARGIN = 2.0


class Locator:
    """A fix's strength is the number of deviations that noise exceeds as seldom."""

    def __init__(self, geometry: Geometry) -> None:
        span_m = distances_m(geometry.mics_m, geometry.mics_m).max()
        max_lag = round(span_m / geometry.speed_m_s * RATE_HZ)
        self._geometry = geometry
        self._filter = MatchedFilter(geometry, max_lag)
        self._search = Search(geometry, max_lag)

    def find(self, sketch: Sound, template: Sound, start_s: float, clock_s: Floats) -> Fix | None:
        """Where the template is played in a sketch that begins at ``start_s``, if anywhere.

        ``clock_s`` is the uncertainty of each node's clock, infinite without a lock.
        """
        geometry, locked = self._geometry, np.isfinite(clock_s)
        clock_of_mic = np.where(locked, -1, np.arange(len(locked)))[geometry.node_of_mic]
        responses = self._filter.responses(sketch, template, clock_of_mic)
        values = upright(geometry, responses.values)
        votes = self._search.votes(values, clock_of_mic)
        best = int(votes.scores.argmax())
        timing = self._time(values, votes, best)
        evidence = timing.evidence - responses.log_trials
        if evidence < _LEAST_EVIDENCE or not timing.is_enough:
            return None
        fit = self._fit(timing, best, clock_s)
        if geometry.is_excluded(fit.position_m):
            return None

        # If the farthest point that does nearly as well leads elsewhere, sigma spans both.
        rivals = np.flatnonzero(votes.scores > votes.scores[best] - _RIVAL_MARGIN)
        distance_m = np.linalg.norm(self._search.points_m[rivals] - fit.position_m, axis=1)
        rival, apart_m = rivals[distance_m.argmax()], np.zeros(3)
        if distance_m.max() > _APART_M and (other := self._time(values, votes, rival)).is_enough:
            apart_m = self._fit(other, rival, clock_s).position_m - fit.position_m
        first, last = responses.sounding
        arrival_s = timing.arrivals.time_s + responses.first_lags / RATE_HZ + start_s
        fix = Fix(
            position_m=fit.position_m,
            covariance_m2=fit.covariance_m2 + np.outer(apart_m, apart_m) / 4,
            strength=float(np.sqrt(2 * evidence)),
            time_s=start_s + (first + last) / 2 / RATE_HZ,
            duration_s=(last - first) / RATE_HZ,
            arrivals=replace(timing.arrivals, time_s=arrival_s),
        )
        return replace(
            fix,
            confirmed=bool(locked.all() and fix.sigma_m < 0.05 and fit.misfit < 3),
            ambiguous=bool(np.linalg.norm(apart_m) > _APART_M or fix.sigma_m > 0.5),
        )

    def _time(self, responses: Floats, votes: Votes, point: int) -> Timing:
        position_m, starts = self._search.points_m[point], votes.starts[:, point]
        return time_arrivals(self._geometry, responses, position_m, starts, self._search.reach)

    def _fit(self, timing: Timing, point: int, clock_s: Floats) -> Fit:
        shared_s = np.hypot(clock_s, timing.node_sigma_s)
        return fit_position(self._geometry, timing.arrivals, self._search.points_m[point], shared_s)
