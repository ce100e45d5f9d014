"""An online dictionary of each place's echoes.

Around the direct sound's peak, a source's correlations hold a pattern of echoes that belongs to
its place and not to its voice. Where a talker has been located with confidence before, that
pattern picks the place out again when the direct sound alone is in doubt.
"""

import numpy as np

from earmesh_center.geometry import distances_m
from earmesh_center.timing.correlate import Correlations
from earmesh_center.timing.interpolate import around
from earmesh_center.timing.pairs import Pairs
from earmesh_protocol.arrays import Floats

_LAGS = 120  # either way: echoes whose path is up to 2.6 m longer
_DIRECT_LAGS = 3
_SAME_PLACE_M = 0.15
_MEMORY = 0.95
_MOST_ATOMS, _MOST_VALUES = 32, 2_000_000
_MATCH = 0.07  # the same seat gives cosines of 0.1 to 0.4, and any other place up to 0.04


class Echoes:
    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        size = (len(pairs) - pairs.n_within) * (2 * _LAGS + 1)
        self._capacity = min(_MOST_ATOMS, max(1, _MOST_VALUES // max(size, 1)))
        self._match = max(_MATCH, 8 / np.sqrt(max(size, 1)))
        self.places_m: Floats = np.zeros((0, 3))
        self.atoms: Floats = np.zeros((0, size), np.float32)
        self.counts: Floats = np.zeros(0)

    def learn(self, correlations: Correlations, times: Floats, position_m: Floats) -> None:
        """Equation 24 of Ke et al. for a code of one atom: a running mean that forgets."""
        apart_m = distances_m(position_m, self.places_m)
        self.counts *= _MEMORY ** (1 / self._capacity)  # so that a new seat can replace an old one
        if apart_m.min(initial=np.inf) < _SAME_PLACE_M:
            atom = int(apart_m.argmin())
            self.counts[atom] = _MEMORY * self.counts[atom] + 1
        elif len(self.counts) < self._capacity:
            atom = len(self.counts)
            self.places_m, self.atoms = (
                np.pad(values, ((0, 1), (0, 0))) for values in (self.places_m, self.atoms)
            )
            self.counts = np.append(self.counts, 1)
        else:
            atom = int(self.counts.argmin())
            self.counts[atom] = 1
        pattern = self._pattern(correlations, times)
        self.atoms[atom] += (pattern - self.atoms[atom]) / self.counts[atom]
        self.places_m[atom] += (position_m - self.places_m[atom]) / self.counts[atom]

    def recognise(self, correlations: Correlations, atoms: list[int], times: Floats) -> int | None:
        """Which of ``atoms``, heard at ``times`` ``(n, n_mics)``, clearly matches; by position."""
        cosines = [
            self._pattern(correlations, heard) @ atom / (np.linalg.norm(atom) + 1e-9)
            for atom, heard in zip(self.atoms[atoms], times, strict=True)
        ]
        return int(np.argmax(cosines)) if max(cosines) > self._match else None

    def _pattern(self, correlations: Correlations, times: Floats) -> Floats:
        between = slice(self._pairs.n_within, None)
        curves = around(correlations.values[between], self._pairs.lags(times)[between], _LAGS)
        curves[:, _LAGS - _DIRECT_LAGS : _LAGS + _DIRECT_LAGS + 1] = 0
        return curves.ravel() / (np.linalg.norm(curves) + 1e-20)
