"""The timing model: turns the sources that the pursuit finds into fixes, and learns from them."""

import math
from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np

from earmesh_center.geometry import Geometry
from earmesh_center.model import Arrivals, Fix, Step
from earmesh_center.options import MAX_SOURCES, Options
from earmesh_center.solvers import SOLVERS
from earmesh_center.timing.background import Background
from earmesh_center.timing.belief import SURE_ODDS
from earmesh_center.timing.correlate import Correlator
from earmesh_center.timing.fit import POSE_PRIOR, Fit, clock_sigmas_s, fit_position, mixture
from earmesh_center.timing.pairs import Pairs
from earmesh_center.timing.pick import APART_M
from earmesh_center.timing.pursuit import Found, Pursuit
from earmesh_center.timing.window import Window
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import BLOCK_S, RATE_HZ

_DOUBTFUL_ODDS = 1.5  # below this, sigma spans the other places that it might be
_LOOK_EVERY_S = 4 * BLOCK_S  # for a second source, while the first is alone and stays put
_BUSY_S = 10.0  # how long after a sign of a second source every step looks for it
_MOMENT_S, _WALK_M_S, _WALK_MEMORY_S = 0.17, 2.0, 3.0
_POSE_MEMORY, _POSE_TRUST = 0.95, 0.5


class TimingModel:
    def __init__(self, geometry: Geometry, options: Options, band_hz: tuple[float, float] | None):
        self._geometry, self._options = geometry, options
        pairs = Pairs.of(geometry)
        self._correlator = Correlator(geometry, pairs, band_hz)
        self._window = Window(geometry, pairs, self._correlator, options.window_steps)
        self._pursuit = Pursuit(geometry, pairs, self._window, SOLVERS[options.solver])
        self._background = Background()
        self._pose_evidence = np.zeros(len(POSE_PRIOR))
        self._surveyed_m = np.full(3, np.inf)
        self._clock_sigma_s = np.zeros(geometry.n_nodes)
        self._walks: list[Fix] = []
        self._now_s = self._looked_s = self._busy_s = self._walked_s = -math.inf

    @property
    def polarity(self) -> Floats:
        """``(n_mics,)``: -1 for each microphone that was found to be wired upside down."""
        return self._pursuit.polarity

    def push(self, step: Step) -> None:
        self._window.push(step)
        self._clock_sigma_s = clock_sigmas_s(step)
        self._now_s = step.end_s

    def locate(self) -> list[Fix]:
        """A walker gives several fixes, each for its own moment; a count counts it once."""
        if self._walks and not self._is_look_due():
            heard = [fix for _, fix in self._heard(self._pursuit.newest())]
            heard += [fix for fix in self._walks if fix.time_s > self._window.frame_times_s[0]]
        else:
            heard = self._search()
        self._walks = []
        if _is_walking(heard):
            self._walked_s = self._now_s
            if all(fix.duration_s < _MOMENT_S or fix.ambiguous for fix in heard):
                self._walks = heard
        self._background.fade()
        inside = [fix for fix in heard if not self._geometry.is_excluded(fix.position_m)]
        fixes = [fix for fix in inside if not self._background.holds(fix)]
        if count := self._options.n_sources:  # a fan that is really there is better than a guess
            sure = [fix for fix in fixes if not fix.ambiguous]
            others = sorted((f for f in inside if f not in sure), key=lambda fix: fix.ambiguous)
            fixes = sure + others[: max(0, count - len(sure))]
        return sorted(fixes, key=lambda fix: -fix.strength)

    def heat_map(self) -> Floats:
        """``(n_x, n_y)`` over the area: the latest steered map, from 0 to 1."""
        plan = self._pursuit.picker.steered_map.max(axis=2)
        return ((plan - plan.mean()) / max(np.ptp(plan), 8 * plan.std(), 1e-9)).clip(0, 1)

    def state(self) -> dict[str, Floats]:
        """A copy of what was learned. It holds no sound."""
        return {name: getattr(owner, field).copy() for name, owner, field in self._learned()}

    def restore(self, state: dict[str, Floats]) -> None:
        for name, owner, field in self._learned():
            if name in state:
                setattr(owner, field, np.array(state[name]))

    def _learned(self) -> list[tuple[str, object, str]]:
        echoes = self._pursuit.echoes
        return [
            ("background", self._background, "places"),
            ("polarity", self._pursuit, "polarity"),
            ("echo_places", echoes, "places_m"),
            ("echo_atoms", echoes, "atoms"),
            ("echo_counts", echoes, "counts"),
        ]

    def _search(self) -> list[Fix]:
        """Looking for one more source costs as much as the first did, and most rooms have one.

        So a lone source that stays put is looked past only now and then.
        """
        count = self._options.n_sources
        fixes: list[Fix] = []
        wanted = 0
        walking = self._now_s - self._walked_s < _WALK_MEMORY_S
        sources = self._pursuit.sources(-math.inf if count else 0, walking=walking)
        for found, fix in self._heard(sources):
            if found.odds > 0 and (fixes or found.is_brief):
                self._busy_s = self._now_s
            fixes.append(fix)
            is_ignored = self._geometry.is_excluded(fix.position_m) or self._background.holds(fix)
            wanted += not is_ignored
            if count:
                is_done = wanted >= count and (not found.is_brief or found.odds < 0)
            else:
                is_busy = found.pick.company or is_ignored or self._now_s - self._busy_s < _BUSY_S
                is_done = not (is_busy or self._is_look_due())
            if is_done:
                break
        if fixes and self._is_look_due():
            self._looked_s = self._now_s
        return fixes

    def _is_look_due(self) -> bool:
        return self._now_s - self._looked_s > _LOOK_EVERY_S - 1e-3

    def _heard(self, sources: Iterator[Found]) -> Iterator[tuple[Found, Fix]]:
        """Each source with its fix, learning from the likely ones."""
        for found in islice(sources, 2 * MAX_SOURCES):
            arrivals = Arrivals(found.polished.times / RATE_HZ, found.polished.sigma / RATE_HZ)
            prior = POSE_PRIOR * (np.exp(self._pose_evidence) + 0.01)
            start_m, clocks_s = found.pick.point_m, self._clock_sigma_s
            fit = fit_position(self._geometry, arrivals, start_m, clocks_s, prior / prior.sum())
            fix = self._fix(found, arrivals, fit)
            if found.odds > 0 and self._options.learn:
                self._learn(found, fit, fix)
            yield found, fix

    def _fix(self, found: Found, arrivals: Arrivals, fit: Fit) -> Fix:
        pick, activity = found.pick, found.activity**2
        covariance_m2, is_doubtful = fit.covariance_m2, found.odds < _DOUBTFUL_ODDS
        if is_doubtful:
            apart_m = np.zeros(3) if pick.rival_m is None else pick.rival_m - fit.position_m
            rival_m2 = np.outer(apart_m, apart_m) / 4 + np.diag(self._geometry.searched * 0.4**2)
            anywhere_m2 = np.diag(np.ptp(self._geometry.bounds_m, axis=0) ** 2 / 8)
            wrong = 1 / (1 + math.exp(found.odds))
            weights = np.array([1 - wrong, wrong * (1 - wrong**3), wrong**4])
            spreads_m2 = covariance_m2 + np.array([np.zeros((3, 3)), rival_m2, anywhere_m2])
            covariance_m2 = mixture(spreads_m2, weights)
        return Fix(
            position_m=fit.position_m,
            covariance_m2=covariance_m2,
            strength=pick.score,
            time_s=float(activity @ self._window.frame_times_s / activity.sum()),
            duration_s=_spread(activity) * self._correlator.frame_s,
            arrivals=arrivals,
            confirmed=pick.linked and found.odds > SURE_ODDS and fit.misfit < 3,
            ambiguous=is_doubtful,
        )

    def _learn(self, found: Found, fit: Fit, fix: Fix) -> None:
        """Note steady sources, each place's echoes, and what it says of how exact the site is."""
        fill = _spread(found.activity) / len(found.activity)
        is_alone = self._now_s - self._busy_s > _BUSY_S
        self._background.hear(fix, fill, alone=is_alone)
        if fix.confirmed and not found.is_brief and self._is_look_due():
            self._pursuit.echoes.learn(found.correlations, found.polished.times, fix.position_m)
        if fix.confirmed and math.dist(fix.position_m, self._surveyed_m) > APART_M:
            self._surveyed_m = fix.position_m
            evidence = _POSE_MEMORY * self._pose_evidence + _POSE_TRUST * fit.pose_evidence
            self._pose_evidence = np.maximum(evidence - evidence.max(), -10)


def _is_walking(fixes: list[Fix]) -> bool:
    """Whether two fixes of moments lie apart as a walker's words do."""
    sure = [fix for fix in fixes if not fix.ambiguous and fix.duration_s < _MOMENT_S]
    return any(
        0.1 < math.dist(a.position_m, b.position_m) < _WALK_M_S * abs(a.time_s - b.time_s)
        for a, b in combinations(sure, 2)
    )


def _spread(weights: Floats) -> float:
    """The number of equal weights that would be as even as these.

    >>> _spread(np.array([0.0, 3, 3, 0]))
    2.0
    """
    return float(weights.sum() ** 2 / (weights @ weights))
