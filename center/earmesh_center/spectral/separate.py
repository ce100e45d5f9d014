"""The signals of sources at known places, recovered from their mixture."""

import numpy as np

from earmesh_center.images import ImageModel
from earmesh_center.options import SolverName
from earmesh_center.spectral.frames import BIN_HZ, FRAME, HOP, analyse, synthesise
from earmesh_center.spectral.lattice import greens
from earmesh_center.spectral.recovery import in_blocks, recover
from earmesh_protocol.arrays import Floats

_BINS = slice(round(62.5 / BIN_HZ), FRAME // 2)


class Separator:
    """Streams 16 kHz sound in and each source out, without echoes and as loud as 1 m from it."""

    def __init__(self, images: ImageModel, n_sources: int, solver: SolverName) -> None:
        self._images, self._solver = images, solver
        self._waiting: Floats = np.zeros((HOP, len(images.images_m)), np.float32)
        self._overlap: Floats = np.zeros((0, n_sources), np.float32)
        self._owed = 0

    def push(self, audio: Floats, positions_m: Floats, *, last: bool = False) -> Floats:
        """The samples ``(n, n_sources)`` that are complete; after the last, as many as came in.

        Parameters
        ----------
        audio : (n_samples, n_mics)
        positions_m : (n_sources, 3)
            NaN for a source that is silent now.
        """
        self._owed += len(audio)
        padding = np.zeros((FRAME * last, audio.shape[1]), np.float32)
        self._waiting = np.concatenate([self._waiting, audio, padding])
        if len(self._waiting) < FRAME:
            return self._overlap[:0]
        spectra = analyse(self._waiting)
        self._waiting = self._waiting[spectra.shape[1] * HOP :]
        sources = np.zeros((*spectra.shape[:2], len(positions_m)), np.complex64)
        if (present := np.isfinite(positions_m).all(axis=1)).any():
            atoms = in_blocks(greens(self._images, positions_m[present], _BINS))
            weights = recover(atoms, in_blocks(spectra[_BINS]), self._solver)
            sources[_BINS, :, present] = weights.reshape(-1, *weights.shape[2:])
        signals = synthesise(sources)
        if len(self._overlap):
            signals[:HOP] += self._overlap
        else:  # the first hop is the padding before the sound
            signals = signals[HOP:]
        signals, self._overlap = signals[:-HOP][: self._owed], signals[-HOP:]
        self._owed -= len(signals)
        return signals
