"""Cross-correlations of the nodes' sketches on the common clock, one slice a step."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy import fft

from earmesh_center.geometry import Geometry
from earmesh_center.model import Step
from earmesh_center.timing.pairs import Pairs
from earmesh_protocol.arrays import Bools, Complexes, Floats
from earmesh_protocol.constants import BLOCK_SAMPLES, RATE_HZ

TILT = 0.8


@dataclass(eq=False)
class Slice:
    time_s: float  # its centre on the common clock
    correlations: Floats  # (n_pairs, 2 * max_lag + 1); lag 0 in the middle
    spectra: Complexes  # (n_mics, n_frames, n_freqs)
    active: Bools  # (n_pairs,): both microphones usable and on one clock


class Correlator:
    """Sine-windowed frames with half overlap, three times as long as the longest lag."""

    def __init__(self, geometry: Geometry, pairs: Pairs, band_hz: tuple[float, float] | None):
        self._geometry, self._pairs = geometry, pairs
        self._length = max(2048, 1 << math.ceil(math.log2(3 * pairs.max_lag)))
        self._hop = min(self._length // 2, BLOCK_SAMPLES)
        self._n_frames = BLOCK_SAMPLES // self._hop
        phase = np.pi * (np.arange(self._length) + 0.5) / self._length
        self._window = np.sin(phase).astype(np.float32)
        frequency_hz = np.fft.rfftfreq(self._length, 1 / RATE_HZ)
        low_hz, high_hz = band_hz or (0, RATE_HZ)
        in_band = (frequency_hz >= low_hz) & (frequency_hz <= high_hz)
        self._gain = (in_band * (frequency_hz / 1000) ** (TILT / 2)).astype(np.float32)
        self.radians_per_sample = (2 * np.pi * frequency_hz / RATE_HZ).astype(np.float32)
        nodes = geometry.node_of_mic
        self._same_node = nodes[pairs.first] == nodes[pairs.second]

    def slice_of(self, step: Step) -> Slice:
        pairs, max_lag = self._pairs, self._pairs.max_lag
        spectra = self._spectra(step)
        locked = np.array([bool(feed and feed.clock.locked) for feed in step.feeds])
        locked = locked[self._geometry.node_of_mic]
        active = step.usable[pairs.first] & step.usable[pairs.second]
        active &= self._same_node | locked[pairs.first] & locked[pairs.second]
        conjugate = spectra.conj()
        cross = np.zeros((len(pairs), spectra.shape[-1]), np.complex64)
        for frame in range(self._n_frames):
            product = spectra[pairs.first, frame]
            product *= conjugate[pairs.second, frame]
            cross += product
        circular = fft.irfft(cross, overwrite_x=True)
        correlations = np.concatenate([circular[:, -max_lag:], circular[:, : max_lag + 1]], axis=1)
        correlations[~active] = 0
        span = self._length + (self._n_frames - 1) * self._hop
        return Slice(step.end_s - span / 2 / RATE_HZ, correlations, spectra, active)

    def _spectra(self, step: Step) -> Complexes:
        """Whole samples of offset choose what is read; the fraction turns the phase."""
        span = self._length + (self._n_frames - 1) * self._hop
        waves = np.zeros((len(step.usable), span), np.float32)
        centres = self._length / 2 + self._hop * np.arange(self._n_frames)
        turns = []
        for feed, mics in zip(step.feeds, self._geometry.mics_of_node, strict=True):
            if feed is None:
                continue
            start = feed.clock.sample_at(step.end_s - span / RATE_HZ)
            waves[mics] = feed.stream.sketch.read(round(start), span)
            late = start - round(start) + centres * (feed.clock.rate_hz / RATE_HZ - 1)
            if abs(late[0]) + abs(late[-1]) > 1e-3:
                turns.append((mics, late.astype(np.float32)))
        shape = (len(waves), self._n_frames, self._length)
        frames = as_strided(waves, shape, (waves.strides[0], 4 * self._hop, 4))
        spectra = fft.rfft(frames * self._window, overwrite_x=True)
        spectra *= self._gain
        for mics, late in turns:
            spectra[mics] *= phasors(late[:, None] * self.radians_per_sample)
        return spectra


def phasors(radians: Floats) -> Complexes:
    """``exp(1j * radians)`` in single precision, several times faster than `numpy.exp`."""
    result = np.empty(radians.shape, np.complex64)
    result.real, result.imag = np.cos(radians), np.sin(radians)
    return result
