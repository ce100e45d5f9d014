"""Sound files, read in pieces so that memory does not grow with their length."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import soundfile
import soxr

from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.errors import InputError

MIN_RATE_HZ = 4_000
MAX_RATE_HZ = 768_000
MAX_MONO_S = 600
_MAX_SAMPLE = 2.0**32  # floats that hold 32-bit integers pass; their squares stay finite
_CUT_DATA = re.compile(r"^data : \d+ \(should be", re.MULTILINE)  # in libsndfile's log

log = logging.getLogger(__name__)


class AudioFile:
    """Whatever libsndfile reads: WAV, FLAC, Ogg and more. Anything else raises `InputError`."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        with ExitStack() as stack:
            file = stack.enter_context(Path(path).open("rb"))
            try:
                self._sound = stack.enter_context(soundfile.SoundFile(file.fileno(), closefd=False))
            except soundfile.LibsndfileError as error:
                cause = f"cannot be read as sound ({error.error_string.rstrip('.')})"
                raise InputError(f"{path}: {cause}; save it as WAV or FLAC, 8 to 32 bits") from None
            self.rate_hz: int = self._sound.samplerate
            self.n_channels: int = self._sound.channels
            self.n_samples: int = self._sound.frames
            if not self.n_samples:
                raise InputError(f"{path}: holds no samples")
            if not MIN_RATE_HZ <= self.rate_hz <= MAX_RATE_HZ:
                cause = f"is not between {MIN_RATE_HZ} and {MAX_RATE_HZ}"
                raise InputError(f"{path}: its sample rate, {self.rate_hz} Hz, {cause}")
            self._resources = stack.pop_all()
        if _CUT_DATA.search(self._sound.extra_info):
            _warn_once(path, self.n_samples / self.rate_hz)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def chunks(self, n_samples: int) -> Iterator[Floats]:
        """Finite float32 ``(n_samples, n_channels)`` from the start; the last may be shorter."""
        done = 0
        try:
            if self._sound.seekable():
                self._sound.seek(0)
            while len(chunk := self._sound.read(n_samples, "float32", always_2d=True)):
                if not -_MAX_SAMPLE <= chunk.min() <= chunk.max() <= _MAX_SAMPLE:
                    sample, channel = np.argwhere(~(np.abs(chunk) <= _MAX_SAMPLE))[0]
                    place = f"channel {channel} at {(done + sample) / self.rate_hz:.3f} s"
                    value = chunk[sample, channel]
                    raise InputError(f"{self.path}, {place}: {value:g} is not a finite sample")
                done += len(chunk)
                yield chunk
        except soundfile.LibsndfileError as error:
            cause = f"cut short or damaged ({error.error_string.rstrip('.')})"
            raise InputError(f"{self.path}, after {done / self.rate_hz:.3f} s: {cause}") from None


@cache
def _warn_once(path: str | Path, duration_s: float) -> None:
    log.warning("%s: shorter than its header says; reading the %.3f s there are", path, duration_s)


def read_mono(path: str | Path) -> Floats:
    """A whole file, such as a reference, as ``(n_samples,)`` at 16 kHz: its channels' mean."""
    with AudioFile(path) as file:
        if file.n_samples > MAX_MONO_S * file.rate_hz:
            raise InputError(f"{path}: longer than {MAX_MONO_S} s; cut it")
        mono = np.concatenate([chunk.mean(axis=1) for chunk in file.chunks(1 << 16)])
    return mono if file.rate_hz == RATE_HZ else soxr.resample(mono, file.rate_hz, RATE_HZ)
