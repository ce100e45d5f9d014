"""Audio at any rate in, blocks out."""

import numpy as np
import soxr

from earmesh_protocol.arrays import Floats
from earmesh_protocol.codec import Encoder, Payload
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.messages import Block


class Frontend:
    """Resamples to 16 kHz, with no shift in time, and encodes."""

    def __init__(
        self, node: str, n_mics: int, rate_hz: float, *, boot: int = 0, payload: Payload = "sketch"
    ) -> None:
        self._n_mics = n_mics
        self._encoder = Encoder(node, n_mics, boot=boot, payload=payload)
        self._resampler = None
        if rate_hz != RATE_HZ:
            self._resampler = soxr.ResampleStream(rate_hz, RATE_HZ, n_mics, quality="MQ")

    def push(self, audio: Floats, *, last: bool = False) -> list[Block]:
        """Take ``(n_samples, n_mics)`` with a full scale of 1; return the blocks it completes."""
        if self._resampler is not None:
            audio = self._resampler.resample_chunk(np.ascontiguousarray(audio, np.float32), last)
        return self._encoder.push(audio)

    def flush(self) -> list[Block]:
        """End the stream."""
        return self.push(np.zeros((0, self._n_mics)), last=True) + self._encoder.flush()
