"""The timing model: finds the strongest source, takes its sound out, and looks again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from earmesh_center.geometry import Geometry
from earmesh_center.model import Arrivals, Fix, Step
from earmesh_center.options import MAX_SOURCES, Options
from earmesh_center.solvers import SOLVERS
from earmesh_center.timing.background import Background
from earmesh_center.timing.belief import NOISE_SCORE, log_odds
from earmesh_center.timing.correlate import Correlator
from earmesh_center.timing.fit import POSE_PRIOR, Fit, clock_sigmas_s, fit_position, mixture
from earmesh_center.timing.pairs import Pairs
from earmesh_center.timing.pick import APART_M, Pick, Picker
from earmesh_center.timing.polish import Polisher
from earmesh_center.timing.window import Window
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import BLOCK_S, RATE_HZ

_SURE_ODDS = 3.0
_DOUBTFUL_ODDS = 1.5  # below this, sigma spans the other places that it might be
_OWNED = 2.8  # deviations of coherence at which a cell is half taken out
_LOOK_EVERY_S = 4 * BLOCK_S  # for a second source, while the first is alone and stays put
_BUSY_S = 10.0  # how long after a sign of a second source every step looks for it
_POSE_MEMORY, _POSE_TRUST = 0.95, 0.5


@dataclass(frozen=True, eq=False)
class _Found:
    pick: Pick
    arrivals: Arrivals
    fit: Fit
    odds: float
    activity: Floats  # (n_frames,), the weight of each frame in the fix


class TimingModel:
    def __init__(self, geometry: Geometry, options: Options, band_hz: tuple[float, float] | None):
        self._geometry, self._options = geometry, options
        pairs = Pairs.of(geometry)
        self._correlator = Correlator(geometry, pairs, band_hz)
        self._window = Window(geometry, pairs, self._correlator, options.window_steps)
        self._picker = Picker(geometry, pairs, SOLVERS[options.solver])
        self._polisher = Polisher(geometry, pairs)
        self._background = Background()
        self.polarity = np.ones(len(geometry.mics_m), np.float32)
        """-1 for each microphone that was found to be wired upside down."""
        self._pose_evidence = np.zeros(len(POSE_PRIOR))
        self._surveyed_m = np.full(3, np.inf)
        self._clock_sigma_s = np.zeros(geometry.n_nodes)
        self._map = np.zeros(len(self._picker.search.points_m), np.float32)
        self._now_s = self._looked_s = self._busy_s = -math.inf

    def push(self, step: Step) -> None:
        self._window.push(step)
        self._clock_sigma_s = clock_sigmas_s(step)
        self._now_s = step.end_s

    def locate(self) -> list[Fix]:
        count = self._options.n_sources
        fixes: list[Fix] = []
        steady: list[Fix] = []
        heard = []
        for found in self._pursue():
            fix = self._fix(found)
            heard.append((found, fix))
            if self._geometry.is_excluded(fix.position_m):
                continue
            is_steady = self._background.holds(fix.position_m, fix.sigma_m)
            (steady if is_steady else fixes).append(fix)
            if len(fixes) == count:
                break
        if self._options.learn:
            self._learn([(found, fix) for found, fix in heard if found.odds > 0])
        if count:  # a fan that is really there is a better answer than a guess
            sure = [fix for fix in fixes if not fix.ambiguous]
            fixes = [*sure, *steady, *(fix for fix in fixes if fix.ambiguous)][:count]
        return sorted(fixes, key=lambda fix: -fix.strength)

    def heat_map(self) -> Floats:
        """``(n_x, n_y)`` over the area: the latest steered map, from 0 to 1."""
        plan = self._map.reshape(self._picker.search.shape).max(axis=2)
        return ((plan - plan.mean()) / max(np.ptp(plan), 8 * plan.std(), 1e-9)).clip(0, 1)

    def state(self) -> dict[str, Floats]:
        return {"background": self._background.places.copy(), "polarity": self.polarity.copy()}

    def restore(self, state: dict[str, Floats]) -> None:
        self._background.places = np.array(state.get("background", self._background.places))
        self.polarity = np.array(state.get("polarity", self.polarity))

    def _pursue(self) -> Iterator[_Found]:
        """Sources in the order in which they stand out; with a count, also unlikely ones."""
        is_counted = self._options.n_sources is not None
        correlations = self._window.correlations()
        free: Floats | None = None
        before: list[_Found] = []
        while len(before) < 2 * MAX_SOURCES:
            found, coherence = self._find(correlations, before, free)
            if found is None or coherence is None:
                return
            if before and found.odds > 0:
                self._busy_s = self._now_s
            yield found
            before.append(found)
            if not (is_counted or self._is_worth_looking(found)):
                return
            self._looked_s = self._now_s
            kept = 1 / (1 + (coherence.clip(0, 100) / _OWNED) ** 6)
            free = kept if free is None else free * kept
            correlations = self._window.residual(free)

    def _is_worth_looking(self, last: _Found) -> bool:
        """Looking for one more source costs as much as the first did, and most rooms have one."""
        return (
            last.pick.company
            or self._now_s - self._busy_s < _BUSY_S
            or self._now_s - self._looked_s > _LOOK_EVERY_S - 1e-3
            or self._now_s == self._looked_s
        )

    def _find(
        self, correlations: Floats, before: list[_Found], free: Floats | None, flips: int = 2
    ) -> tuple[_Found, Floats] | tuple[None, None]:
        """The next source, and each cell's coherence with it."""
        power = np.vecdot(correlations, correlations) / correlations.shape[1]
        steered = self._picker.search.steered_map(correlations)
        if not before:
            self._map = steered
        taken_m = np.array([found.fit.position_m for found in before]).reshape(-1, 3)
        needed = -math.inf if self._options.n_sources else NOISE_SCORE
        pick = self._picker.pick(correlations, power, steered, taken_m, needed)
        if pick is None:
            return None, None
        nearest_m = min((math.dist(pick.point_m, other) for other in taken_m), default=math.inf)
        odds = log_odds(pick, before[0].pick.score if before else 0, nearest_m)
        is_wanted = odds > 0 or self._options.n_sources
        if before and not is_wanted:
            return None, None
        polished = self._polisher.polish(correlations, power, pick.times, pick.judges)
        if not before and flips and polished.polarity_margin.min() < 0:
            signs = self._polisher.inversions(correlations, power, pick.times, pick.judges)
            if signs.min() < 0:
                self.polarity = self.polarity * signs
                self._window.scale(signs)
                return self._find(self._window.correlations(), before, free, flips - 1)
        heard = np.isfinite(polished.sigma)
        if not is_wanted or not heard.any():
            return None, None
        arrivals = Arrivals(polished.times / RATE_HZ, polished.sigma / RATE_HZ)
        prior = POSE_PRIOR * (np.exp(self._pose_evidence) + 0.01)
        fit = fit_position(
            self._geometry, arrivals, pick.point_m, self._clock_sigma_s, prior / prior.sum()
        )
        evidence, coherence = self._window.coherence(polished.times, heard)
        activity = (evidence if free is None else evidence * free**2).sum(axis=1).clip(1e-9)
        return _Found(pick, arrivals, fit, odds, activity.astype(float) ** 2), coherence

    def _fix(self, found: _Found) -> Fix:
        pick, fit, activity = found.pick, found.fit, found.activity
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
            arrivals=found.arrivals,
            confirmed=pick.linked and found.odds > _SURE_ODDS and fit.misfit < 3,
            ambiguous=is_doubtful,
        )

    def _learn(self, heard: list[tuple[_Found, Fix]]) -> None:
        """Note the steady sources, and what each new place says of how exact the site is."""
        if not heard:
            self._background.hear_nothing()
            return
        for found, fix in heard:
            fill = _spread(np.sqrt(found.activity)) / len(found.activity)
            self._background.hear(fix.position_m, fix.sigma_m, fill, alone=len(heard) == 1)
        found, fix = heard[0]
        if fix.confirmed and math.dist(fix.position_m, self._surveyed_m) > APART_M:
            self._surveyed_m = fix.position_m
            evidence = _POSE_MEMORY * self._pose_evidence + _POSE_TRUST * found.fit.pose_evidence
            self._pose_evidence = np.maximum(evidence - evidence.max(), -10)


def _spread(weights: Floats) -> float:
    """The number of equal weights that would be as even as these.

    >>> _spread(np.array([0.0, 3, 3, 0]))
    2.0
    """
    return float(weights.sum() ** 2 / (weights @ weights))
