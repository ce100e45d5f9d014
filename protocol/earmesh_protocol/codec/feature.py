"""The two-step DCT feature of Ke et al. (2017), equations 7 to 10."""

from functools import cache

import numpy as np

from earmesh_protocol.arrays import Floats

FRAME_SAMPLES = 1024

# Makhoul's DCT-II: the even samples, then the odd ones backwards, through one real FFT.
_WINDOW = np.hamming(FRAME_SAMPLES).astype(np.float32)
_TWIDDLE = np.exp(-0.5j * np.pi * np.arange(FRAME_SAMPLES // 2 + 1) / FRAME_SAMPLES)
_TWIDDLE = _TWIDDLE.astype(np.complex64)


def frame_means(frames: Floats) -> Floats:
    """Equations 7 to 9: the mean DCT-II magnitude of each frame over its largest.

    Parameters
    ----------
    frames : (..., 1024)

    Returns
    -------
    (...)
        Between 0 (silence) and 1 (a flat spectrum).
    """
    windowed = frames * _WINDOW
    folded = np.concatenate([windowed[..., ::2], windowed[..., ::-2]], axis=-1)
    spectrum = np.fft.rfft(folded, norm="ortho")
    spectrum *= _TWIDDLE
    # Real parts are coefficients 0 to 512 and imaginary parts the rest; 512 comes twice.
    magnitudes = np.abs(spectrum.view(spectrum.real.dtype)[..., :-1])
    return magnitudes.sum(axis=-1) / (FRAME_SAMPLES * magnitudes.max(axis=-1) + 1e-30)


@cache
def across_frames(n_frames: int) -> Floats:
    """Equation 10 as an orthonormal DCT-II matrix; its transpose undoes it.

    >>> across_frames(4) @ np.ones(4) > 1e-9
    array([ True, False, False, False])
    """
    index = np.arange(n_frames)
    matrix = np.cos(np.pi * index[:, None] * (index + 0.5) / n_frames) * np.sqrt(2 / n_frames)
    matrix[0] /= np.sqrt(2)
    return matrix
