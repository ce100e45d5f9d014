"""A sound file as a source, paced like a sound card."""

import math
from collections.abc import Iterator, Sequence

from earmesh_node.audiofile import AudioFile
from earmesh_node.runner import Chunk, check_channels
from earmesh_protocol.arrays import Floats
from earmesh_protocol.errors import InputError

_CHUNK_S = 0.016


class Playback:
    """Gives each sample when the node's clock reaches it; the first is at ``start_ns``.

    What lies before the first `read` is passed over, so that nodes which are given the same start
    play in step however late they begin.
    """

    def __init__(
        self, file: AudioFile, channels: Sequence[int] | None, start_ns: int, *, loop: bool = False
    ) -> None:
        self._file, self._start_ns, self._loop = file, start_ns, loop
        self._channels = check_channels(channels, file.n_channels, str(file.path))
        self._chunks: Iterator[Chunk] | None = None
        self._next: Chunk | None = None

    def read(self, now_ns: int) -> list[Chunk] | None:
        if self._chunks is None:
            self._chunks = self._play(now_ns)
            self._next = next(self._chunks, None)
            if self._next is None:
                raise InputError(f"{self._file.path}: played from --start, it has ended already")
        chunks = []
        while self._next and self._next.time_ns <= now_ns:
            chunks.append(self._next)
            self._next = next(self._chunks, None)
        return chunks if chunks or self._next else None

    def _play(self, from_ns: int) -> Iterator[Chunk]:
        rate_hz, length = self._file.rate_hz, self._file.n_samples
        first = (from_ns - self._start_ns) * rate_hz // 10**9
        sample = max(first, 0) // length * length if self._loop else 0
        for audio in self._audio():
            sample += len(audio)
            if sample > first:
                time_ns = self._start_ns + sample * 10**9 // rate_hz
                yield Chunk(audio[:, self._channels], rate_hz, time_ns)

    def _audio(self) -> Iterator[Floats]:
        while True:
            yield from self._file.chunks(math.ceil(_CHUNK_S * self._file.rate_hz))
            if not self._loop:
                return
