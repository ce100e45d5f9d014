"""The filter that is matched to what the sketch keeps of a known signal."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.ndimage import uniform_filter1d

from earmesh_protocol.arrays import Complexes, Floats
from earmesh_protocol.constants import RATE_HZ

HOP = 128
_WINDOW = np.sin(np.pi * (np.arange(2 * HOP) + 0.5) / (2 * HOP)).astype(np.float32)
_ECHO_DECAY = np.exp(-HOP / RATE_HZ / 0.05)
_FLOOR = 0.03  # of the mean power: what is weaker will be lost in any room's noise
_STRIDE_SAMPLES, _OVERLAP_SAMPLES = 65_536, 22_000
_LOWEST_HZ = 200.0
_FADE_SAMPLES = 32  # an abrupt end is a click, and would match every other click


@dataclass(frozen=True, eq=False)
class Sound:
    """Waves with their spectrograms; frame ``n`` is centred on sample ``n * HOP``."""

    waves: Floats  # (n_channels, n_samples)
    power: Floats  # (n_channels, n_frames, n_freqs)

    @classmethod
    def of(cls, waves: Floats) -> Self:
        return cls(waves, np.abs(_spectra(waves)) ** 2)


def templates_of(reference: Floats, band_hz: tuple[float, float] | None) -> list[Sound]:
    """One template, or for a long reference a ring of pieces that overlap by a window."""
    if len(reference) <= _STRIDE_SAMPLES + _OVERLAP_SAMPLES:
        return [_template_of(reference, band_hz)]
    span = np.arange(_STRIDE_SAMPLES + _OVERLAP_SAMPLES)
    starts = range(0, len(reference), _STRIDE_SAMPLES)
    return [_template_of(reference.take(start + span, mode="wrap"), band_hz) for start in starts]


def _template_of(reference: Floats, band_hz: tuple[float, float] | None) -> Sound:
    """The reference ``(n_samples,)``, each time-frequency cell weighted by its worth.

    The sketch keeps only signs, so every cell that stands above the noise and above the echoes
    of its own past says the same about the delay, however loud it is. Nothing is shifted in time.
    """
    index = np.arange(len(reference))
    fade = np.minimum(1, np.minimum(index, index[::-1]) / _FADE_SAMPLES)
    spectra = _spectra((reference - reference.mean())[None] * np.sin(np.pi / 2 * fade) ** 2)[0]
    frequency_hz = fft.rfftfreq(2 * HOP, 1 / RATE_HZ)
    low_hz, high_hz = band_hz or (_LOWEST_HZ, RATE_HZ)
    spectra *= (frequency_hz >= low_hz) & (frequency_hz <= high_hz)
    power = np.abs(spectra) ** 2
    echoes = np.zeros_like(power)
    for frame in range(1, len(power)):
        echoes[frame] = _ECHO_DECAY * echoes[frame - 1] + (1 - _ECHO_DECAY) * power[frame - 1]
    masking = 2 * echoes + _FLOOR * power.mean() + 1e-30
    frames = fft.irfft(spectra / np.sqrt(power + masking)) * _WINDOW
    hops = frames[1:, :HOP] + frames[:-1, HOP:]
    wave = hops.ravel()[: len(reference)]
    # A plosive is a click too: no instant may hold much more than its share of the energy.
    instant, around = (uniform_filter1d(wave**2, size) for size in (_FADE_SAMPLES, 4 * HOP))
    wave /= np.sqrt(np.maximum(1, instant / (2 * np.abs(around) + 1e-9)))
    return Sound.of(wave[None].astype(np.float32))


def _spectra(waves: Floats) -> Complexes:
    padded = np.pad(waves, ((0, 0), (HOP, HOP + -waves.shape[1] % HOP)))
    return fft.rfft(sliding_window_view(padded, 2 * HOP, axis=1)[:, ::HOP] * _WINDOW)
