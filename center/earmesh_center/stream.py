"""The recent past of one node, indexed by its own sample counter."""

import numpy as np

from earmesh_protocol.arrays import Floats
from earmesh_protocol.codec import Decoded
from earmesh_protocol.codec.feature import FRAME_SAMPLES
from earmesh_protocol.codec.mdct import HOP
from earmesh_protocol.constants import BLOCK_SAMPLES

HISTORY_SAMPLES = 12 * BLOCK_SAMPLES
_FEW_ONSETS = 4  # noise alone gives about one in two blocks


class Tape:
    """A sliding ``(n_mics, length)`` buffer. What is too old, lost or yet to come reads as 0."""

    def __init__(self, n_mics: int, length: int) -> None:
        self._values = np.zeros((n_mics, length), np.float32)
        self.end = 0

    def add(self, first: int, values: Floats) -> None:
        end = first + values.shape[1]
        if end > self.end:
            for ring, _ in self._runs(max(self.end, end - self._values.shape[1]), end):
                self._values[:, ring] = 0
            self.end = end
        for ring, part in self._runs(first, end):
            self._values[:, ring] += values[:, part]

    def read(self, first: int, count: int) -> Floats:
        """``(n_mics, count)`` from index ``first``."""
        length = self._values.shape[1]
        values = np.zeros((len(self._values), count), np.float32)
        start = max(first, self.end - length)
        for ring, part in self._runs(start, min(first + count, self.end)):
            values[:, start - first :][:, part] = self._values[:, ring]
        return values

    def _runs(self, first: int, end: int) -> list[tuple[slice, slice]]:
        """The one or two runs of the ring that hold a span, each with its place in the span."""
        length, count = self._values.shape[1], max(end - first, 0)
        start = first % length
        head = min(count, length - start)
        runs = [(slice(start, start + head), slice(head))]
        return runs if head == count else [*runs, (slice(count - head), slice(head, count))]


class Stream:
    """The last three seconds of one boot of one node."""

    def __init__(self, n_mics: int, boot: int) -> None:
        self.boot = boot
        self.end_sample = 0
        self.onsets_end = 0
        """The end of the latest block in which a sound set in."""
        self.sketch = Tape(n_mics, HISTORY_SAMPLES)
        self.frame_means = Tape(n_mics, HISTORY_SAMPLES // FRAME_SAMPLES)
        """Equation 9 of Ke et al., indexed by ``sample // 1024``."""
        self.audio: Tape | None = None
        """Only from nodes that send full coefficients."""

    def add(self, first_sample: int, decoded: Decoded) -> None:
        """Append a block that is later than all before it."""
        self.end_sample = first_sample + BLOCK_SAMPLES
        self.frame_means.add(first_sample // FRAME_SAMPLES, decoded.frame_means)
        if decoded.onsets >= _FEW_ONSETS:
            self.onsets_end = self.end_sample
        if decoded.sketch is not None:
            self.sketch.add(first_sample - HOP, decoded.sketch)
        if decoded.audio is not None:
            self.audio = self.audio or Tape(len(decoded.audio), HISTORY_SAMPLES)
            self.audio.add(first_sample - HOP, decoded.audio)
