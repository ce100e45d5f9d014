"""Correlates the sketch with a template, and cuts out the impulse responses that this shows."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from earmesh_center.beacons.template import HOP, Sound
from earmesh_center.geometry import Geometry
from earmesh_protocol.arrays import Floats, Ints

_BIN = 8  # lags; about the size of an array
_SPAN = 256  # lags over which the noise is taken to be steady
_BIN_NOISE = 4.0  # what noise alone brings a microphone's bin to
_CLEAR = 15.0  # responses that are as clear as this gain nothing from repeats
_NEAR = 7  # spans
_REPEAT_Z, _REPEAT_FLOOR = 4.3, 2.2
_MULTIPLES = np.array([-3, -2, -1, 1, 2, 3])


@dataclass(frozen=True, eq=False)
class Responses:
    """The room's impulse responses, as far as the playings of a reference in a window show them."""

    values: Floats  # (n_mics, n_lags), in standard deviations of the noise
    first_lags: Ints  # (n_mics,): the lag of each response's first value
    sounding: tuple[int, int]
    """The first and the last sample of the window in which the reference plays."""
    log_trials: float
    """The logarithm of how many starts were tried."""


class MatchedFilter:
    """Finds where a reference starts, whether it is played once, in a loop or with gaps."""

    def __init__(self, geometry: Geometry, max_lag: int) -> None:
        self._max_lag = max_lag
        self._length = fft.next_fast_len(2 * max(1024, max_lag + 512), real=True)
        self._array_of_mic = geometry.array_of_mic
        members = geometry.array_of_mic == np.arange(len(geometry.arrays_m))[:, None]
        self._members = members.astype(np.float32)

    def responses(self, sketch: Sound, template: Sound, clock_of_mic: Ints) -> Responses:
        """The clearest responses in the sketch of every microphone.

        Microphones with different numbers in ``clock_of_mic`` each get a start of their own.
        """
        period, n_samples = template.waves.shape[1], sketch.waves.shape[1]
        n_clocks = len(np.unique(clock_of_mic))
        correlation = _correlate(sketch.waves, template.waves[0])
        chance = self._chance(sketch, template)
        looped = self._standardise(_fold(correlation, period), _fold(chance, period))
        firsts = self._best_starts(looped, clock_of_mic)
        log_trials = n_clocks * math.log(period)
        loop = Responses(self._cut(looped, firsts), firsts, (0, n_samples), log_trials)
        loop_clarity = self._clarity(loop.values)

        once = self._standardise(correlation, chance)
        firsts = self._best_starts(once, clock_of_mic)
        values, shifts = self._cut(once, firsts), np.zeros(1, int)
        if period < n_samples and 0.8 * loop_clarity < self._clarity(values) < _CLEAR:
            shifts = self._repeats(once, values, firsts, period)
            stack = np.sum([self._cut(once, firsts + shift) for shift in shifts], axis=0)
            growth = stack.std(axis=1, keepdims=True) / (values.std(axis=1, keepdims=True) + 1e-9)
            values = stack / np.maximum(growth, math.sqrt(len(shifts)))
        if loop_clarity > 1.05 * self._clarity(values):
            return loop
        starts = int(np.median(firsts)) + self._length // 2 + shifts - period
        first, last = np.clip([starts.min(), starts.max() + period], 0, n_samples).tolist()
        log_trials = (n_clocks + (len(shifts) > 1)) * math.log(once.shape[1])
        return Responses(values, firsts - period, (first, last), log_trials)

    def _chance(self, sketch: Sound, template: Sound) -> Floats:
        """``(n_arrays, n_lags)``: the correlation's variance if all phases were random.

        Both are sparse, so it is far greater at lags that make their loud cells meet.
        """
        _, n_frames, n_freqs = sketch.power.shape
        power = self._members @ sketch.power.reshape(len(sketch.power), -1)
        meetings = power.reshape(-1, n_frames, n_freqs) @ template.power[0, ::-1].T
        coarse = np.zeros((len(meetings), n_frames + meetings.shape[2]), np.float32)
        for frame in range(n_frames):
            coarse[:, frame : frame + meetings.shape[2]] += meetings[:, frame]
        ramp = np.arange(HOP, dtype=np.float32) / HOP
        fine = coarse[:, :-1, None] + np.diff(coarse)[..., None] * ramp
        period = template.waves.shape[1]
        fine = fine.reshape(len(fine), -1)[:, -period % HOP :][:, : sketch.waves.shape[1] + period]
        return fine / np.float32(HOP**2)

    def _standardise(self, correlation: Floats, chance: Floats) -> Floats:
        """Divide by the noise: what chance gives, or what is seen nearby if that is more."""
        spans = _whole(correlation, _SPAN).reshape(len(correlation), -1, _SPAN)
        seen = self._members @ np.vecdot(spans, spans)
        # Another sound that loops in step with the reference adds up faster than chance.
        excess = seen.sum(axis=1, keepdims=True) / (chance.sum(axis=1, keepdims=True) + 1e-20)
        chance = chance * np.maximum(excess, 1)
        seen = uniform_filter1d(seen / _SPAN, _NEAR, mode="wrap")
        seen = np.maximum(seen, 0.1 * seen.max(axis=1, keepdims=True)) + 1e-20
        noise = np.maximum(chance, seen.repeat(_SPAN, axis=1)[:, : chance.shape[1]])
        n_heard = np.maximum(self._members @ correlation.any(axis=1), 1)
        return correlation * np.sqrt(n_heard[:, None] / noise)[self._array_of_mic]

    def _cut(self, correlation: Floats, firsts: Ints) -> Floats:
        lags = (firsts[:, None] + np.arange(self._length)) % correlation.shape[1]
        return np.take_along_axis(correlation, lags, axis=1)

    def _excess(self, correlation: Floats) -> Floats:
        """``(n_arrays, n_bins)``: by how much each array's peaks stand above the noise."""
        power = _whole(correlation, _BIN) ** 2
        for _ in range(_BIN.bit_length() - 1):
            power = np.maximum(power[:, ::2], power[:, 1::2])
        power = np.maximum(power, np.roll(power, 1, axis=1))
        return np.sqrt(np.maximum(self._members @ np.maximum(power - _BIN_NOISE, 0), 0))

    def _clarity(self, values: Floats) -> float:
        return float(self._excess(values).max(axis=1).mean())

    def _best_starts(self, correlation: Floats, clock_of_mic: Ints) -> Ints:
        """``(n_mics,)``: where to cut, so that the peak that most arrays share is in the middle."""
        excess = self._excess(correlation)
        around = maximum_filter1d(excess, 2 * (self._max_lag // _BIN) + 1, mode="wrap")
        centres = np.zeros(len(correlation), int)
        for clock in np.unique(clock_of_mic):
            mics = clock_of_mic == clock
            arrays = np.unique(self._array_of_mic[mics])
            centres[mics] = (
                around[arrays].sum(axis=0) + excess[arrays].max(axis=0)
            ).argmax() * _BIN
        return centres - self._length // 2

    def _repeats(self, correlation: Floats, values: Floats, firsts: Ints, period: int) -> Ints:
        """The evenly spaced shifts at which one playing's peaks come again; 0 is among them."""
        peaks = np.sign(values) * np.maximum(np.abs(values) - _REPEAT_FLOOR, 0)
        n_lags = correlation.shape[1]
        length = fft.next_fast_len(n_lags, real=True)
        placed = np.zeros((len(values), length), np.float32)
        np.put_along_axis(placed, (firsts[:, None] + np.arange(self._length)) % length, peaks, 1)
        cross = (fft.rfft(correlation, length) * fft.rfft(placed).conj()).sum(axis=0)
        match = fft.irfft(cross, length)
        match /= max(match.std(), float(np.linalg.norm(peaks)), 1e-9)
        shifts = np.arange(period, n_lags)[:, None] * _MULTIPLES
        lags = shifts + int(np.median(firsts)) + self._length // 2
        inside = (lags >= period // 2) & (lags < n_lags - period // 2)
        totals = (match.take(shifts, mode="wrap") * inside).sum(axis=1)
        scores = totals / np.sqrt(np.maximum(inside.sum(axis=1), 1))
        best = scores.argmax()
        return np.r_[0, shifts[best, inside[best] & (scores[best] > _REPEAT_Z)]]


def _correlate(waves: Floats, template: Floats) -> Floats:
    """``(n_mics, n)``: column ``i`` holds the template started at ``i - len(template)``."""
    count = waves.shape[1] + len(template)
    length = fft.next_fast_len(count, real=True)
    spectrum = fft.rfft(np.r_[np.float32(0), template[::-1]], length)
    return fft.irfft(fft.rfft(waves, length) * spectrum, length, overwrite_x=True)[:, :count]


def _fold(correlation: Floats, period: int) -> Floats:
    """Add up what lies whole periods apart.

    >>> _fold(np.arange(5.0)[None], 2)
    array([[6., 4.]])
    """
    return _whole(correlation, period).reshape(len(correlation), -1, period).sum(axis=1)


def _whole(rows: Floats, multiple: int) -> Floats:
    """Rows padded with zeros to a multiple of a length."""
    missing = -rows.shape[1] % multiple
    return np.pad(rows, ((0, 0), (0, missing))) if missing else rows
