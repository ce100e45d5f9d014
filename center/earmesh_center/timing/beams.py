"""Scores places near a guess in one frame, at a fraction of the cost of a steered map.

Each array is steered at the guess, so that a link needs one correlation, not one for each pair.
"""

import math

import numpy as np
from scipy import fft

from earmesh_center.geometry import Geometry
from earmesh_center.timing.correlate import Correlator, phasors, whitening_of
from earmesh_center.timing.pairs import Pairs, nearest_arrays
from earmesh_center.timing.search import running_max
from earmesh_protocol.arrays import Complexes, Floats
from earmesh_protocol.constants import RATE_HZ

_WIDEN = 2  # samples either way, for arrays that are some centimetres off
_WHITE_FLOOR = 0.05


class Beams:
    def __init__(self, geometry: Geometry, pairs: Pairs, correlator: Correlator) -> None:
        self._geometry, self._max_lag = geometry, pairs.max_lag
        self._radians = correlator.radians_per_sample
        self._samples_per_m = RATE_HZ / geometry.speed_m_s
        self._links = np.triu_indices(nearest_arrays(geometry, geometry.bounds_m).shape[1], 1)

    def hear(self, spectra: Complexes, guess_m: Floats, points_m: Floats) -> Floats:
        """The score of each of ``(3, n)`` places in ``(n_mics, n_freqs)``, in deviations."""
        geometry, (first, second), most = self._geometry, self._links, self._max_lag
        arrays = nearest_arrays(geometry, guess_m[None])[0]
        members = geometry.array_of_mic == arrays[:, None]
        mics = members.any(axis=0)
        towards = guess_m - geometry.arrays_m[geometry.array_of_mic[mics]]
        late_m = _lengths(towards - geometry.levers_m[mics]) - _lengths(towards)
        late = (late_m * self._samples_per_m).astype(np.float32)
        steered = spectra[mics] * phasors(late[:, None] * self._radians)
        beams = (members[:, mics].astype(np.float32) @ steered.view(np.float32)).view(np.complex64)
        cross = beams[first] * beams[second].conj()
        cross *= whitening_of(cross, _WHITE_FLOOR)
        circular = fft.irfft(cross, 2 * cross.shape[1])
        values = np.concatenate([circular[:, -most:], circular[:, : most + 1]], axis=1).ravel()
        wide = running_max(values, _WIDEN)

        offsets_m = points_m - geometry.arrays_m[arrays, :, None].astype(np.float32)
        times = np.sqrt(np.einsum("akp,akp->ap", offsets_m, offsets_m)) * self._samples_per_m
        zeros = most + (2 * most + 1) * np.arange(len(first))
        index = (times[first] - times[second] + (zeros[:, None] + 0.5)).astype(np.intp)
        noise = math.sqrt(values @ values / (2 * most + 1)) + 1e-20
        return (wide.take(index, mode="clip").sum(axis=0) - len(first) * wide.mean()) / noise


def _lengths(vectors: Floats) -> Floats:
    return np.sqrt(np.vecdot(vectors, vectors))
