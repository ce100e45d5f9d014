"""Finds the microphones that are wired the other way round from the rest of their array."""

import numpy as np
from scipy import fft

from earmesh_center.geometry import Geometry
from earmesh_protocol.arrays import Floats

_HALF, _FINER = 24, 4
_TAPER = np.hanning(2 * _HALF)
_CLEAR = 5.0  # standard deviations of the noise
_MARGIN = 1.2


def upright(geometry: Geometry, responses: Floats) -> Floats:
    """The responses ``(n_mics, n_lags)``, each with the polarity of its array's clearest.

    The strongest arrival has one shape at all microphones of an array, so two of them correlate
    best with a positive sign unless one is inverted.
    """
    signs = np.ones((len(responses), 1), np.float32)
    for array in range(len(geometry.arrays_m)):
        mics = np.flatnonzero(geometry.array_of_mic == array)
        clearest, lag = divmod(int(np.abs(responses[mics]).argmax()), responses.shape[1])
        cuts = responses[mics].take(np.arange(lag - _HALF, lag + _HALF), axis=1, mode="wrap")
        spectra = fft.rfft(cuts * _TAPER)
        match = fft.irfft(spectra * spectra[clearest].conj(), 2 * _HALF * _FINER)
        inverted = -match.min(axis=1) > _MARGIN * match.max(axis=1)
        signs[mics[inverted & (np.abs(cuts).max(axis=1) > _CLEAR)]] = -1
    return responses * signs
