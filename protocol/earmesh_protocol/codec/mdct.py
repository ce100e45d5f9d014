"""The short-frame lapped DCT behind the sketch and the full coefficients."""

import numpy as np

from earmesh_protocol.arrays import Complexes, Floats

HOP = 128

_TIME = np.arange(2 * HOP)
_BINS = np.arange(HOP) + 0.5
_WINDOW = np.sin(np.pi * (_TIME + 0.5) / (2 * HOP))
_PHASE = np.pi / HOP * (_TIME[:, None] + 0.5 + HOP / 2) * _BINS
_BASIS = _WINDOW[:, None] * np.exp(-1j * _PHASE) * np.sqrt(2 / HOP)
_ANALYSIS = _BASIS.astype(np.complex64).view(np.float32)
_SYNTHESIS = np.ascontiguousarray(_BASIS.real.T, np.float32)


def analyse(channels: Floats) -> Complexes:
    """Sine-windowed frames with half overlap; the real part is the MDCT, the other the MDST.

    Parameters
    ----------
    channels : (n_mics, (n_frames + 1) * HOP)

    Returns
    -------
    (n_mics, n_frames, HOP)
    """
    hops = channels.reshape(len(channels), -1, HOP)
    frames = np.concatenate([hops[:, :-1], hops[:, 1:]], axis=-1)
    return (frames @ _ANALYSIS).view(np.complex64)


def synthesise(coefficients: Floats) -> Floats:
    """Invert the MDCT. The first and last hop are complete once the neighbours' are added.

    Parameters
    ----------
    coefficients : (n_mics, n_frames, HOP)

    Returns
    -------
    (n_mics, (n_frames + 1) * HOP)
    """
    n_mics, n_frames, _ = coefficients.shape
    frames = coefficients @ _SYNTHESIS
    hops = np.zeros((n_mics, n_frames + 1, HOP), np.float32)
    hops[:, :-1] = frames[..., :HOP]
    hops[:, 1:] += frames[..., HOP:]
    return hops.reshape(n_mics, -1)
