"""The last steps of every microphone's sketch, side by side on the common clock."""

import numpy as np
from scipy import fft

from earmesh_center.geometry import Geometry
from earmesh_center.model import Step
from earmesh_protocol.arrays import Floats
from earmesh_protocol.codec.mdct import HOP
from earmesh_protocol.constants import BLOCK_S, BLOCK_SAMPLES, RATE_HZ

_MARGIN = 112  # around a step while it is shifted; makes a length that transforms fast
_DELAY_S = HOP / RATE_HZ  # a stream's last hop is incomplete until the next block


class History:
    """What is missing, unusable or from before a clock's jump reads as zero."""

    def __init__(self, geometry: Geometry, n_steps: int) -> None:
        self._mics_of_node = geometry.mics_of_node
        self._ring = np.zeros((len(geometry.mics_m), n_steps, BLOCK_SAMPLES), np.float32)
        self._epochs = [0] * geometry.n_nodes
        self._polarity: Floats = np.ones(len(geometry.mics_m), np.float32)
        self._first: int | None = None
        self._last = 0  # steps are counted in blocks of the common clock

    def push(self, step: Step) -> None:
        size, index = self._ring.shape[1], round(step.end_s / BLOCK_S)
        if self._first is None:
            self._first = index
        self._ring[:, np.arange(max(self._last, index - size) + 1, index + 1) % size] = 0
        self._last, self._polarity = index, step.polarity
        for node, (feed, mics) in enumerate(zip(step.feeds, self._mics_of_node, strict=True)):
            if feed is None:
                continue
            if feed.clock.epoch != self._epochs[node]:
                self._epochs[node] = feed.clock.epoch
                self._ring[mics] = 0
            start = feed.clock.sample_at(step.end_s - _DELAY_S - BLOCK_S / 2) - BLOCK_SAMPLES / 2
            waves = feed.stream.sketch.read(round(start) - _MARGIN, BLOCK_SAMPLES + 2 * _MARGIN)
            if abs(fraction := start - round(start)) > 1e-3:
                turn = np.exp(2j * np.pi * fraction * fft.rfftfreq(waves.shape[1]))
                waves = fft.irfft(fft.rfft(waves) * turn.astype(np.complex64))
            self._ring[mics, index % size] = waves[:, _MARGIN:-_MARGIN] * step.usable[mics, None]

    def read(self, n_steps: int) -> tuple[float, Floats]:
        """The start, and the waves ``(n_mics, n_samples)``, of up to ``n_steps`` last steps."""
        size = self._ring.shape[1]
        n_steps = min(n_steps, size, self._last + 1 - (self._first or 0))
        waves = self._ring[:, np.arange(self._last + 1 - n_steps, self._last + 1) % size]
        waves *= self._polarity[:, None, None]
        return (self._last - n_steps) * BLOCK_S - _DELAY_S, waves.reshape(len(waves), -1)
