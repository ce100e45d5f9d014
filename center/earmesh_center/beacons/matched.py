"""Correlates the sketch with a template, and cuts out the likeliest playing of it."""

from dataclasses import dataclass

import numpy as np
from scipy import fft
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from earmesh_center.geometry import Geometry
from earmesh_protocol.arrays import Floats, Ints

_BIN = 8  # lags; about the size of an array
_NOISE_LAGS = 256
_NOISE_SPANS = 7
_BIN_NOISE = 4.0  # what noise alone brings a microphone's bin to, about once in four


@dataclass(frozen=True, eq=False)
class Playing:
    """The room's impulse responses, as far as one playing of a reference shows them."""

    responses: Floats  # (n_mics, n_lags), in standard deviations of the noise
    first_lags: Ints  # (n_mics,): the lag of each response's first sample
    lag: int
    """Where the reference starts, counted in samples from the start of the sound."""
    n_lags: int
    """How many starts were tried."""
    score: float


def correlate(waves: Floats, template: Floats) -> Floats:
    """``(n_mics, n)``: column ``i`` holds the template started at ``i - len(template)``."""
    count = waves.shape[1] + len(template)
    length = fft.next_fast_len(count, real=True)
    spectrum = fft.rfft(np.r_[np.float32(0), template[::-1]], length)
    return fft.irfft(fft.rfft(waves, length) * spectrum, length, overwrite_x=True)[:, :count]


def fold(correlation: Floats, period: int) -> Floats:
    """Add up what lies whole periods apart, as a reference that is played in a loop does.

    >>> fold(np.arange(5.0)[None], 2)
    array([[6., 4.]])
    """
    padded = np.pad(correlation, ((0, 0), (0, -correlation.shape[1] % period)))
    return padded.reshape(len(padded), -1, period).sum(axis=1)


class Cutter:
    """Finds the start at which the most arrays hear a peak."""

    def __init__(self, geometry: Geometry, max_lag: int) -> None:
        self._max_lag = max_lag
        self.length = fft.next_fast_len(2 * max(1024, max_lag + 512), real=True)
        self._array_of_mic = geometry.array_of_mic
        members = geometry.array_of_mic == np.arange(len(geometry.arrays_m))[:, None]
        self._members = members.astype(np.float32)

    def best(self, correlation: Floats, clock_of_mic: Ints, first_lag: int) -> Playing:
        """Cut around the best start of each clock. ``correlation`` is taken to be periodic."""
        n_mics, n_lags = correlation.shape
        columns = n_lags + -n_lags % _NOISE_LAGS
        power = np.pad(correlation, ((0, 0), (0, columns - n_lags)), "wrap") ** 2
        noise = _noise_power(power)
        while power.shape[1] > columns // _BIN:
            power = np.maximum(power[:, ::2], power[:, 1::2])
        power = (power.reshape(n_mics, noise.shape[1], -1) / noise[..., None]).reshape(n_mics, -1)
        power = np.maximum(power, np.roll(power, 1, axis=1))
        excess = np.sqrt(np.maximum(self._members @ (power - _BIN_NOISE), 0))
        around = maximum_filter1d(excess, 2 * (self._max_lag // _BIN) + 1, mode="wrap")

        centres, scores = np.zeros(n_mics, int), np.zeros(n_mics)
        for clock in np.unique(clock_of_mic):
            mics = clock_of_mic == clock
            arrays = np.unique(self._array_of_mic[mics])
            votes = around[arrays].sum(axis=0) + excess[arrays].max(axis=0)
            centres[mics], scores[mics] = votes.argmax() * _BIN, votes.max()
        firsts = centres - self.length // 2
        rows, lags = np.arange(n_mics)[:, None], (firsts[:, None] + np.arange(self.length)) % n_lags
        responses = correlation[rows, lags] / np.sqrt(noise[rows, lags // _NOISE_LAGS])
        lag = int(centres[scores.argmax()]) + first_lag
        return Playing(responses, firsts + first_lag, lag, n_lags, float(scores.mean()))


def _noise_power(power: Floats) -> Floats:
    """The local mean, which follows how much of the template meets how much of the sketch."""
    spans = power.reshape(len(power), -1, _NOISE_LAGS).mean(axis=2)
    near = uniform_filter1d(spans, 3, mode="wrap")
    local = np.maximum(uniform_filter1d(spans, _NOISE_SPANS, mode="wrap"), 0.7 * near)
    return np.maximum(local, 0.1 * local.max(axis=1, keepdims=True)) + 1e-20
