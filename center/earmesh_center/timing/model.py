"""The timing model: a window of correlations in, fixes out."""

import numpy as np

from earmesh_center.geometry import Geometry
from earmesh_center.model import Arrivals, Fix, Step
from earmesh_center.options import Options
from earmesh_center.solvers import SOLVERS
from earmesh_center.timing.correlate import Correlator
from earmesh_center.timing.fit import clock_sigmas_s, fit_position
from earmesh_center.timing.pairs import Pairs
from earmesh_center.timing.pick import Picker
from earmesh_center.timing.polish import Polisher
from earmesh_center.timing.window import Window
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ


class TimingModel:
    def __init__(self, geometry: Geometry, options: Options, band_hz: tuple[float, float] | None):
        self._geometry, self._options = geometry, options
        self._pairs = Pairs.of(geometry)
        self._correlator = Correlator(geometry, self._pairs, band_hz)
        self._window = Window(geometry, self._pairs, self._correlator, options.window_steps)
        self._picker = Picker(geometry, self._pairs, SOLVERS[options.solver])
        self._polisher = Polisher(geometry, self._pairs)
        self._clock_sigma_s = np.zeros(geometry.n_nodes)
        self._map = np.zeros(len(self._picker.search.points_m), np.float32)
        self.polarity = np.ones(len(geometry.mics_m), np.float32)

    def push(self, step: Step) -> None:
        self._window.push(step)
        self._clock_sigma_s = clock_sigmas_s(step)

    def heat_map(self) -> Floats:
        """``(n_x, n_y)`` over the area: the latest steered map, from 0 to 1."""
        plan = self._map.reshape(self._picker.search.shape).max(axis=2)
        return ((plan - plan.mean()) / max(np.ptp(plan), 8 * plan.std(), 1e-9)).clip(0, 1)

    def state(self) -> dict[str, Floats]:
        return {}

    def restore(self, state: dict[str, Floats]) -> None:
        pass

    def locate(self, again=2) -> list[Fix]:
        window = self._window
        total = window.correlations()
        fixes, taken, free = [], [], True
        self.picks = []
        for index in range(self._options.n_sources or 5):
            if index:
                total = window.residual(free, taken)
            power = np.vecdot(total, total) / total.shape[1]
            steered = self._picker.search.steered_map(total)
            if not index:
                self._map = steered
            taken_m = np.array([fix.position_m for fix in fixes]).reshape(-1, 3)
            pick = self._picker.pick(total, power, steered, taken_m)
            if pick is None or (pick.score < 9 + 2 * index and not self._options.n_sources):
                break
            polished = self._polisher.polish(total, power, pick.times, pick.judges)
            if not index and again and (polished.polarity_margin < 0).any():
                signs = self._polisher.inversions(total, power, pick.times, pick.judges)
                if (signs < 0).any():
                    self.polarity = (self.polarity * signs).astype(np.float32)
                    window.scale(signs.astype(np.float32))
                    return self.locate(again - 1)
            arrivals = Arrivals(polished.times / RATE_HZ, polished.sigma / RATE_HZ)
            fit = fit_position(self._geometry, arrivals, pick.point_m, self._clock_sigma_s)
            evidence, owned = window.coherence(polished.times, np.isfinite(polished.sigma))
            share = (evidence * free).sum(axis=1).clip(1e-9) ** 2
            free = free & ~owned
            taken.append(polished.times)
            self.picks.append((pick, fit, share, owned.mean()))
            fixes.append(
                Fix(
                    fit.position_m,
                    fit.covariance_m2,
                    pick.score,
                    time_s=float(share @ window.frame_times_s / share.sum()),
                    duration_s=float(share.sum() ** 2 / (share @ share) * self._correlator.frame_s),
                    arrivals=arrivals,
                    confirmed=bool(pick.features["linked"] and pick.score > 16 and fit.misfit < 3),
                )
            )
        return fixes
