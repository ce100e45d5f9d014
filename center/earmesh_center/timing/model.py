"""The timing model: a window of correlations in, fixes out."""

from collections import deque

import numpy as np

from earmesh_center.geometry import Geometry
from earmesh_center.model import Arrivals, Fix, Step
from earmesh_center.options import Options
from earmesh_center.timing.arrivals import Sharpener
from earmesh_center.timing.correlate import Correlator, Slice
from earmesh_center.timing.fit import clock_sigmas_s, fit_position
from earmesh_center.timing.pairs import Pairs
from earmesh_center.timing.polish import Polisher
from earmesh_center.timing.search import Search
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import BLOCK_S, RATE_HZ

N_CANDIDATES = 12


class TimingModel:
    def __init__(self, geometry: Geometry, options: Options, band_hz: tuple[float, float] | None):
        self._geometry, self._options = geometry, options
        self._pairs = Pairs.of(geometry)
        self._correlator = Correlator(geometry, self._pairs, band_hz)
        self._search = Search(geometry, self._pairs)
        self._sharpener = Sharpener(geometry, self._pairs)
        self._polisher = Polisher(geometry, self._pairs)
        self._slices: deque[Slice] = deque(maxlen=options.window_steps)
        self._clock_sigma_s = np.zeros(geometry.n_nodes)
        self._map = np.zeros(len(self._search.points_m), np.float32)

    def push(self, step: Step) -> None:
        self._slices.append(self._correlator.slice_of(step))
        self._clock_sigma_s = clock_sigmas_s(step)

    def heat_map(self) -> Floats:
        """``(n_x, n_y)`` over the area: the latest steered map, from 0 to 1."""
        plan = self._map.reshape(self._search.shape).max(axis=2)
        return ((plan - plan.mean()) / max(np.ptp(plan), 8 * plan.std(), 1e-9)).clip(0, 1)

    def state(self) -> dict[str, Floats]:
        return {}

    def restore(self, state: dict[str, Floats]) -> None:
        pass

    def locate(self, again=2) -> list[Fix]:
        pairs = self._pairs
        total = sum(part.correlations for part in self._slices)
        power = np.vecdot(total, total) / total.shape[1]
        if not power.any():
            return []
        self._map = steered = self._search.steered_map(total)
        points_m = self._search.points_m[self._search.peaks(steered, N_CANDIDATES)]
        weights = np.where(np.arange(len(pairs)) < pairs.n_within, 0.3, 1)
        noise = float(np.sqrt(power @ weights**2))
        found = self._sharpener.sharpen(total, points_m, noise)
        scores = (found.heights * found.judges) @ weights / noise - found.misfit
        best = scores.argmax()
        linked = power[pairs.n_within :].any()
        if scores[best] < (8 if linked else 9) and not self._options.n_sources:
            return []
        polished = self._polisher.polish(total, power, found.times[best], found.judges[best])
        if again and (polished.polarity_margin < 0).any():
            signs = self._polisher.inversions(total, power, found.times[best], found.judges[best])
            if (signs < 0).any():
                self.flips = signs * getattr(self, "flips", 1)
                for part in self._slices:
                    part.correlations *= (signs[pairs.first] * signs[pairs.second])[:, None]
                return self.locate(again - 1)
        times, sigma = polished.times, polished.sigma
        arrivals = Arrivals(times / RATE_HZ, sigma / RATE_HZ)
        fit = fit_position(self._geometry, arrivals, points_m[best], self._clock_sigma_s)
        lags = np.rint(pairs.lags(times)).astype(int) + pairs.max_lag
        rows = np.arange(len(pairs))
        share = np.array([part.correlations[rows, lags] @ weights for part in self._slices])
        share = share.clip(1e-9) ** 2
        return [
            Fix(
                fit.position_m,
                fit.covariance_m2,
                float(scores[best]),
                time_s=float(share @ [part.time_s for part in self._slices] / share.sum()),
                duration_s=float(share.sum() ** 2 / (share @ share) * BLOCK_S),
                arrivals=arrivals,
                confirmed=bool(linked and scores[best] > 14 and fit.misfit < 3),
            )
        ]
