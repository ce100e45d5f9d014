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
        self._offset: Floats | None = None
        self._resampler = None
        if rate_hz != RATE_HZ:
            self._resampler = soxr.ResampleStream(rate_hz, RATE_HZ, n_mics, quality="MQ")

    def push(self, audio: Floats, *, last: bool = False) -> list[Block]:
        """Take ``(n_samples, n_mics)`` with a full scale of 1; return the blocks it completes."""
        if self._resampler is None or not (len(audio) or last):
            return self._encoder.push(audio)
        # The resampler sees silence beyond both ends, which would turn a DC offset into a click.
        if self._offset is None:
            self._offset = audio.sum(axis=0, dtype=np.float32) / max(len(audio), 1)
        centred = np.subtract(audio, self._offset, dtype=np.float32, order="C")
        return self._encoder.push(self._resampler.resample_chunk(centred, last) + self._offset)

    def flush(self) -> list[Block]:
        """End the stream."""
        return self.push(np.zeros((0, self._n_mics)), last=True) + self._encoder.flush()
