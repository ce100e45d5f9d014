"""Band-limited interpolation of short runs of a correlation."""

from functools import cache

import numpy as np

from earmesh_protocol.arrays import Floats

TAPS = 4
"""Samples that are needed on each side of an interpolated run."""


@cache
def upsampler(half: int, factor: int) -> Floats:
    """The matrix from samples within ``±(half + TAPS)`` to ``factor`` times as many in ``±half``.

    >>> (np.cos(np.arange(-5, 6)) @ upsampler(1, 2)).round(2)
    array([0.54, 0.88, 1.  , 0.88, 0.54])
    """
    coarse = np.arange(-half - TAPS, half + TAPS + 1)
    apart = coarse[:, None] - np.arange(-half * factor, half * factor + 1) / factor
    taper = np.cos(np.pi / 2 * np.minimum(np.abs(apart) / (TAPS + 1), 1)) ** 2
    return (np.sinc(apart) * taper).astype(np.float32)
