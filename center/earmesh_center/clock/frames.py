"""Spectra of the nodes' sketches in frames on the common clock, and their correlations."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from earmesh_center.model import Feed
from earmesh_center.timing.correlate import phasors
from earmesh_protocol.arrays import Complexes, Floats
from earmesh_protocol.constants import RATE_HZ

_TILT = 0.15  # the highs are sharper and less reverberant


@cache
def radians(n_freqs: int) -> Floats:
    """The angle that each bin turns through in one sample."""
    return np.linspace(0, np.pi, n_freqs, dtype=np.float32)


def advanced(spectra: Complexes, samples: Floats) -> Complexes:
    """``(n, n_frames, n_freqs)`` made earlier by ``(n, 1)`` or ``(n, n_frames)`` samples."""
    return spectra * phasors(samples[..., None].astype(np.float32) * radians(spectra.shape[-1]))


def correlate(first: Complexes, second: Complexes) -> Floats:
    """Circular correlations ``(n, n_lags)`` over all frames, in standard deviations.

    The peak is at a positive lag if ``first`` hears later.
    """
    curves = fft.irfft((first * second.conj()).sum(axis=-2))
    near = np.concatenate([curves[..., -500:], curves[..., :500]], axis=-1)
    return curves / (np.sqrt(np.vecdot(near, near) / near.shape[-1])[..., None] + 1e-20)


@dataclass(frozen=True, eq=False)
class Framing:
    window: Floats
    ages: Floats
    """Samples from the middle of the sound to the middle of each frame."""

    def spectra(self, feed: Feed, time_s: float, since_s: float) -> Complexes:
        """``(n_mics, n_frames, n_freqs)`` around a time. Frames before ``since_s`` are empty."""
        length = len(self.window)
        starts = (
            feed.clock.sample_at(time_s) + self.ages * feed.clock.rate_hz / RATE_HZ - length / 2
        )
        whole = np.rint(starts).astype(np.intp)
        waves = feed.stream.sketch.read(int(whole[0]), int(whole[-1] - whole[0]) + length)
        frames = sliding_window_view(waves, length, axis=1)[:, whole - whole[0]] * self.window
        frames[:, time_s + self.ages / RATE_HZ < since_s] = 0
        tilt = np.broadcast_to(radians(length // 2 + 1) ** _TILT, (1, 1, length // 2 + 1))
        return fft.rfft(frames, overwrite_x=True) * advanced(tilt, (starts - whole)[None])
