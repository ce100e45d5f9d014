"""Finds where on the lattice atoms are worth placing.

Most time-frequency bins of a mixture belong mostly to one talker, so their directions in the
microphones' space are a mixture of angular Gaussians, one around each point's Green's function.
Expectation maximisation learns the points' weights, and a loud talker's side lobes lose theirs.
"""

from collections import deque

import numpy as np
from scipy.ndimage import maximum_filter

from earmesh_center.solvers.equations import power
from earmesh_center.spectral.lattice import Lattice, greens
from earmesh_protocol.arrays import Bools, Complexes, Floats

_CONCENTRATION = 0.9
_STEPS = 7
_OVER_RELAXATION = 2.0
_LOADING = 0.1
_FIELD_POINTS = 96
_CHUNK_BINS = 8  # stays in the processor's cache


class Scan:
    """The last few steps of sound from one set of microphones."""

    def __init__(self, lattice: Lattice, mics: Bools, n_steps: int) -> None:
        self._lattice, self.mics = lattice, mics
        self.whitener = _whitener(lattice, mics)
        """``(n_bins, n_used, n_mics)``: spreads sound from anywhere evenly over all directions."""
        self._chunks = [
            slice(i, i + _CHUNK_BINS) for i in range(0, len(lattice.atoms), _CHUNK_BINS)
        ]
        self._scales = np.empty(lattice.atoms[:, :1].shape, np.float32)
        for bins in self._chunks:
            norms = power(self.whitener[bins] @ lattice.atoms[bins]).sum(axis=1, keepdims=True)
            self._scales[bins] = _CONCENTRATION / norms
        self._likelihoods: deque[Floats] = deque(maxlen=n_steps)

    def push(self, whitened: Complexes) -> None:
        """Take one step's whitened spectra ``(n_bins, n_frames, n_used)``."""
        atoms = self._lattice.atoms
        directions = whitened / (np.linalg.norm(whitened, axis=-1, keepdims=True) + 1e-20)
        probes = directions.conj() @ self.whitener
        if len(self._likelihoods) == self._likelihoods.maxlen:
            self._likelihoods.popleft()
        likelihoods = np.empty((len(atoms), whitened.shape[1], atoms.shape[-1]), np.float32)
        for bins in self._chunks:
            misses = 1 - power(probes[bins] @ atoms[bins]) * self._scales[bins]
            np.reciprocal(np.square(np.square(misses)), out=likelihoods[bins])
        self._likelihoods.append(likelihoods.reshape(-1, atoms.shape[-1]))

    def weights(self) -> Floats:
        """``(n_x, n_y, n_z)``: each point's share of the bins."""
        weights = np.ones(self._lattice.atoms.shape[-1], np.float32)
        for _ in range(_STEPS):
            gain = sum(np.reciprocal(part @ weights) @ part for part in self._likelihoods)
            weights *= np.power(gain / np.max(gain), _OVER_RELAXATION)
            weights = np.maximum(weights / weights.sum(), 1e-20)
        return weights.reshape(self._lattice.points_m.shape[:3])


def peaks_m(lattice: Lattice, weights: Floats, count: int) -> Floats:
    """The highest local maxima ``(up to count, 3)``, placed between the points by parabolas."""
    levels = np.log(weights)
    peaks = np.argwhere(levels == maximum_filter(levels, 3))
    peaks = peaks[np.argsort(-levels[*peaks.T], kind="stable")[:count]]
    padded, offsets = np.pad(levels, 1, "reflect"), np.empty(peaks.shape)
    for axis, step in enumerate(np.eye(3, dtype=int)):
        before, here, after = (padded[*(peaks + 1 + side * step).T] for side in (-1, 0, 1))
        offsets[:, axis] = (after - before) / (2 * (2 * here - before - after) + 1e-9)
    return lattice.points_m[*peaks.T] + offsets * lattice.spacing_m


def _whitener(lattice: Lattice, mics: Bools) -> Complexes:
    points_m = lattice.points_m.reshape(-1, 3)
    spread = (np.arange(_FIELD_POINTS) * 0.618034 % 1 * len(points_m)).astype(int)
    atoms = greens(lattice.images, points_m[spread], lattice.bins)[:, mics]
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    values, vectors = np.linalg.eigh(atoms @ atoms.conj().mT * (atoms.shape[1] / _FIELD_POINTS))
    whitener = np.zeros((*values.shape, len(mics)), np.complex64)
    whitener[..., mics] = (vectors / np.sqrt(values + _LOADING)[:, None]).conj().mT
    return whitener
