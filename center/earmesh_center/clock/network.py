"""The network stage: one node's sample counter against the center's clock, from block stamps."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from earmesh_center.clock.base import ClockMap
from earmesh_protocol.constants import BLOCK_S, RATE_HZ
from earmesh_protocol.messages import Block

LATENCY_SIGMA_S = 0.015
"""Capture latency, which no stamp shows."""
CRYSTAL_SIGMA = 100e-6
"""How far a sample clock is from its nominal rate, as a ratio."""
_UNSTAMPED_SIGMA_S = 0.05
_MAX_DRIFT = 1e-3
_BUCKET_S = 2.0
_N_BUCKETS = 64
_STAMP_NOISE_S = 1e-4
_STEP_S = 0.005
_STEP_BLOCKS = 3
_MAX_AGE_S = 5.0


class _Reading(NamedTuple):
    count_s: float  # the sample counter, in nominal seconds
    offset_s: float  # the center's clock less the counter
    slack_s: float  # half the round trip: the most that an uneven path can hide


class NetworkClock:
    """Fits a line through the fastest round trip of every two seconds, for one boot of a node.

    Until a usable echo has come, the earliest arrivals of the blocks stand in.
    """

    def __init__(self) -> None:
        self.drift = 0.0
        """Seconds that the center's clock gains in one nominal second of the counter."""
        self.drift_sigma = CRYSTAL_SIGMA
        self.steps = 0
        """How often the counter has lost its phase, by the node's word or by its stamps."""
        self._prior = (self.drift, self.drift_sigma)
        self._readings: deque[_Reading] = deque(maxlen=_N_BUCKETS)
        self._anchor = _Reading(0.0, math.inf, _UNSTAMPED_SIGMA_S)
        self._gaps: int | None = None
        self._misfits = 0

    def add(self, block: Block, center_time_ns: int) -> bool:
        """Take the stamps of a block that has just arrived; say whether the line has changed."""
        if self._gaps not in (None, block.gaps):
            self._step()
        self._gaps = block.gaps
        count_s = block.first_sample / RATE_HZ
        latest_s = center_time_ns / 1e9 - BLOCK_S - count_s
        reading = _read(block, center_time_ns)
        if reading and -_UNSTAMPED_SIGMA_S < latest_s - reading.offset_s < _MAX_AGE_S:
            return self._add_reading(reading)
        if self._readings:
            return False
        elapsed_s = count_s - self._anchor.count_s
        offset_s = min(latest_s, self._anchor.offset_s + _MAX_DRIFT * elapsed_s)
        self._misfits = self._misfits + 1 if latest_s - offset_s > BLOCK_S else 0
        if self._misfits * BLOCK_S > _MAX_AGE_S:  # no backlog lasts so long: sound was lost
            self._step()
            offset_s = latest_s
        self._anchor = _Reading(count_s, offset_s, _UNSTAMPED_SIGMA_S)
        return True

    def map(self) -> ClockMap:
        """The line, once a block has been added."""
        count_s, offset_s, slack_s = self._anchor
        return ClockMap(
            origin_s=offset_s - self.drift * count_s,
            rate_hz=RATE_HZ / (1 + self.drift),
            sigma_s=math.hypot(LATENCY_SIGMA_S, slack_s),
            locked=False,
        )

    def _add_reading(self, reading: _Reading) -> bool:
        if self._readings:
            count_s, offset_s, slack_s = self._anchor
            elapsed_s = reading.count_s - count_s
            error_s = reading.offset_s - offset_s - self.drift * elapsed_s
            if (
                abs(error_s)
                > _STEP_S + slack_s + reading.slack_s + 4 * self.drift_sigma * elapsed_s
            ):
                self._misfits += 1
                if self._misfits < _STEP_BLOCKS:
                    return False
                self._step()
        self._misfits = 0
        last = self._readings[-1] if self._readings else None
        if last is None or last.count_s // _BUCKET_S != reading.count_s // _BUCKET_S:
            if last is not None:
                self._fit()
            self._readings.append(reading)
        elif reading.slack_s < last.slack_s:
            self._readings[-1] = reading
        if len(self._readings) == 1:
            self._anchor = self._readings[0]
        return len(self._readings) == 1 or self._readings[-1] is reading

    def _step(self) -> None:
        """Forget the phase and keep the rate."""
        self.steps += 1
        self._prior = (self.drift, 2 * self.drift_sigma)
        self._readings.clear()
        self._anchor = _Reading(0.0, math.inf, _UNSTAMPED_SIGMA_S)
        self._misfits = 0

    def _fit(self) -> None:
        """Weighted least squares; the noise is the larger of the stated and the seen."""
        counts_s, offsets_s, slacks_s = np.array(self._readings).T
        weights = (_STAMP_NOISE_S + slacks_s - 0.75 * slacks_s.min()) ** -2
        count_s, offset_s = (float(v @ weights / weights.sum()) for v in (counts_s, offsets_s))
        x, y = counts_s - count_s, offsets_s - offset_s
        misfit = float(weights @ (y - self.drift * x) ** 2) / len(x)
        weights /= max(1.0, misfit)
        prior, prior_sigma = self._prior
        information = float(weights @ x**2) + prior_sigma**-2
        drift = (float(weights @ (x * y)) + prior * prior_sigma**-2) / information
        self.drift = min(max(drift, -_MAX_DRIFT), _MAX_DRIFT)
        self.drift_sigma = information**-0.5
        self._anchor = _Reading(count_s, offset_s, float(slacks_s.min()))


def _read(block: Block, center_time_ns: int) -> _Reading | None:
    """The NTP estimate of the center's clock at the block's first sample."""
    if block.node_time_ns is None or block.echo is None:
        return None
    ping_ns, received_ns, sent_ns = block.echo
    round_trip_ns = (center_time_ns - ping_ns) - (sent_ns - received_ns)
    if not 0 <= sent_ns - received_ns < _MAX_AGE_S * 1e9 or not -1e6 < round_trip_ns < 1e9:
        return None
    first_ns = block.node_time_ns + center_time_ns - sent_ns - round_trip_ns // 2
    count_s = block.first_sample / RATE_HZ
    return _Reading(count_s, first_ns / 1e9 - count_s, max(round_trip_ns, 0) / 2e9)
