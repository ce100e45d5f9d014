"""The filter that is matched to what the sketch keeps of a known signal."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ

_HOP = 128
_WINDOW = np.sin(np.pi * (np.arange(2 * _HOP) + 0.5) / (2 * _HOP))
_ECHO_DECAY = np.exp(-_HOP / RATE_HZ / 0.05)
_FLOOR = 0.01  # of the mean power: what is weaker will be lost in any room's noise
_LOWEST_HZ = 200.0


def template_of(reference: Floats, band_hz: tuple[float, float] | None) -> Floats:
    """The reference with each time-frequency cell weighted by its worth, and no shift in time.

    The sketch keeps only signs, so every cell that stands above the noise and above the echoes
    of its own past says the same about the delay, however loud it is.

    Parameters
    ----------
    reference : (n_samples,)

    Returns
    -------
    (n_samples,)
    """
    padded = np.pad(reference - reference.mean(), (_HOP, _HOP + -len(reference) % _HOP))
    spectra = np.fft.rfft(sliding_window_view(padded, 2 * _HOP)[::_HOP] * _WINDOW)
    frequency_hz = np.fft.rfftfreq(2 * _HOP, 1 / RATE_HZ)
    low_hz, high_hz = band_hz or (_LOWEST_HZ, RATE_HZ)
    spectra *= (frequency_hz >= low_hz) & (frequency_hz <= high_hz)
    power = np.abs(spectra) ** 2
    echoes = np.zeros_like(power)
    for frame in range(1, len(power)):
        echoes[frame] = _ECHO_DECAY * echoes[frame - 1] + (1 - _ECHO_DECAY) * power[frame - 1]
    masking = 2 * echoes + _FLOOR * power.mean() + 1e-30
    frames = np.fft.irfft(spectra / np.sqrt(power + masking)) * _WINDOW
    hops = frames[1:, :_HOP] + frames[:-1, _HOP:]
    return hops.ravel()[: len(reference)].astype(np.float32)
