"""Lines recordings up to about 10 ms, over lags of many seconds, by their patterns of onsets."""

import numpy as np
from scipy import fft

from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ

_HOP = 128
_N_BANDS = 16
_CLEAR = 6.0  # deviations by which the best lag must stand out


def onsets(sketch: Floats) -> Floats:
    """``(n_frames, n_bands)`` from a node's ``(n_mics, n_samples)``: where its sketch has sound."""
    frames = sketch[:, : sketch.shape[1] // _HOP * _HOP].reshape(len(sketch), -1, _HOP)
    power = (np.abs(fft.rfft(frames)[..., 1:]) ** 2).mean(axis=0)
    levels = np.sqrt(power.reshape(len(power), _N_BANDS, -1).sum(axis=-1))
    present = levels.any(axis=1)
    return (levels - levels.sum(axis=0) / max(1, present.sum())) * present[:, None]


def lateness_s(late: Floats, early: Floats) -> float | None:
    """By how much one pattern of `onsets` lags another of its length; None if they do not match."""
    n_fft = fft.next_fast_len(2 * len(late), real=True)

    def correlate(a: Floats, b: Floats) -> Floats:
        cross = np.vecdot(fft.rfft(b, n_fft, axis=0), fft.rfft(a, n_fft, axis=0))
        return fft.fftshift(fft.irfft(cross, n_fft))

    # Where little overlaps, little is to be expected by chance.
    chance = correlate(*(np.any(part, axis=1, keepdims=True) * 1.0 for part in (late, early)))
    if chance.max() < 1:
        return None
    scores = correlate(late, early) / np.sqrt(chance + 0.2 * chance.max())
    usual = 1.48 * np.median(np.abs(scores[chance > 0.2 * chance.max()]))
    if scores.max() < _CLEAR * usual:
        return None
    return float(scores.argmax() - n_fft // 2) * _HOP / RATE_HZ


def delayed(pattern: Floats, delay_s: float) -> Floats:
    return np.roll(pattern, round(delay_s * RATE_HZ / _HOP), axis=0)
