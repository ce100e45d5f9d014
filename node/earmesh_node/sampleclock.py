"""Fits a sound card's sample counter against the host's monotonic clock."""

import numpy as np

_BIN_S = 0.25
_N_BINS = 240
_MAX_DRIFT = 1e-3
_MIN_TOLERANCE_S = 0.003


class SampleClock:
    """The line under the times at which samples were delivered.

    Scheduling only ever delays a delivery, so the earliest ones of the last minute tell when the
    samples were captured, up to a constant latency.

    >>> clock = SampleClock(1000, sample=100, time_ns=5_130_000_000)  # 30 ms late
    >>> clock.add(200, 5_200_000_000)
    >>> clock.time_ns(0)
    5000000000
    """

    def __init__(self, rate_hz: float, sample: int, time_ns: int) -> None:
        self._rate_hz = rate_hz
        self._origin_ns = time_ns - round(sample / rate_hz * 1e9)
        self._offset_s = self._drift = 0.0
        self._bins = np.empty((2, 0))  # nominal time, and the delay on it, of each bin's earliest
        self._earliest = (sample / rate_hz, 0.0)
        self._bin_end_s = sample / rate_hz + _BIN_S
        self.tolerance_s = _MIN_TOLERANCE_S
        """How far above the line a quarter of a second of deliveries may lie by chance."""

    def time_ns(self, sample: float) -> int:
        """The host's clock when the counter read ``sample``."""
        nominal_s = sample / self._rate_hz
        return self._origin_ns + round((nominal_s * (1 + self._drift) + self._offset_s) * 1e9)

    def lateness_s(self, sample: int, time_ns: int) -> float:
        """How far a delivery lies above the line."""
        return (time_ns - self.time_ns(sample)) / 1e9

    def add(self, sample: int, time_ns: int) -> None:
        """Note that ``sample`` samples had been delivered by ``time_ns``."""
        self._offset_s += min(0.0, self.lateness_s(sample, time_ns))
        nominal_s = sample / self._rate_hz
        delay_s = (time_ns - self._origin_ns) / 1e9 - nominal_s
        if nominal_s >= self._bin_end_s:
            self._bins = np.column_stack([self._bins[:, 1 - _N_BINS :], self._earliest])
            self._earliest, self._bin_end_s = (nominal_s, delay_s), nominal_s + _BIN_S
            self._refit()
        elif delay_s < self._earliest[1]:
            self._earliest = (nominal_s, delay_s)

    def _refit(self) -> None:
        """Tilt the line onto the lowest bin of the first third and that of the last."""
        nominal_s, delay_s = self._bins
        third = len(nominal_s) // 3
        if not third:
            return
        above_s = delay_s - self._drift * nominal_s
        first, last = above_s[:third].argmin(), above_s[-third:].argmin() - third
        drift = (delay_s[last] - delay_s[first]) / (nominal_s[last] - nominal_s[first])
        self._drift = min(max(float(drift), -_MAX_DRIFT), _MAX_DRIFT)
        above_s = np.sort(delay_s - self._drift * nominal_s)
        self._offset_s = float(above_s[0])
        usual_s = float(above_s[len(above_s) * 9 // 10]) - self._offset_s
        self.tolerance_s = max(_MIN_TOLERANCE_S, 2 * usual_s)
