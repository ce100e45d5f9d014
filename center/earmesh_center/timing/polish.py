"""Each microphone's own arrival time, and its polarity."""

from dataclasses import dataclass

import numpy as np

from earmesh_center.geometry import Geometry
from earmesh_center.timing.interpolate import curves_around
from earmesh_center.timing.pairs import Pairs
from earmesh_protocol.arrays import Floats, Ints

_FINE = 4  # steps a sample
_REACH = 3  # samples either way
_HALF = _REACH * _FINE
_TAPER = np.exp(-0.5 * (np.arange(-_HALF, _HALF + 1) / (3 * _FINE)) ** 2).astype(np.float32)
_NEWTON_FINE = 16
_FLOOR = 0.03  # samples
_SPREAD = 3.0  # echoes make errors this much larger than independent noise would
_FLIP_GAIN, _FLIP_SCORE = 2.5, 10.0  # in deviations; noise alone reaches neither


@dataclass(frozen=True, eq=False)
class Polished:
    times: Floats  # (n_mics,), samples
    sigma: Floats  # (n_mics,), samples; infinite for a microphone that took no part
    polarity_margin: Floats
    """``(n_mics,)``: by how many deviations each peak beats its trough."""


class Polisher:
    def __init__(self, geometry: Geometry, pairs: Pairs) -> None:
        self._pairs = pairs
        self._incidence = pairs.lags(np.eye(len(geometry.mics_m))).T
        self._firsts = (self._incidence.T > 0).astype(np.float32)
        self._seconds = (self._incidence.T < 0).astype(np.float32)

    def polish(
        self, correlations: Floats, power: Floats, times: Floats, judges: Floats
    ) -> Polished:
        """Move each time to the peak of its microphone's pairs, then take one Newton step.

        Parameters
        ----------
        power : (n_pairs,)
            The mean square of each correlation.
        judges : (n_pairs,)
            1 for the pairs to use.
        """
        steps = np.rint(times * _FINE).astype(np.intp)
        curves = curves_around(correlations, self._pairs.lags(steps), _REACH, _FINE)
        curves *= judges[:, None]
        summed = (self._firsts @ curves + self._seconds @ curves[:, ::-1]) * _TAPER
        noise = np.sqrt((power * judges) @ np.abs(self._incidence))
        margin = (summed.max(axis=1) + summed.min(axis=1)) / (noise + 1e-9)
        moves = (summed.argmax(axis=1) - _HALF) * (noise > 0)
        # All move at once, each against the others' old times, which overshoots in a small group.
        partners = (self._firsts + self._seconds) @ (judges * (power > 0))
        steps = np.rint((steps + moves * partners / (partners + 1)) * (_NEWTON_FINE / _FINE))

        lags = self._pairs.lags(steps.astype(np.intp))
        near = curves_around(correlations, lags, 1, _NEWTON_FINE)
        before, at, after = near[:, _NEWTON_FINE - 4 : _NEWTON_FINE + 5 : 4].T * judges
        slope = (after - before) * 2
        curvature = np.maximum((2 * at - before - after) * 16, 0.2 * np.abs(at))
        laplacian = (self._incidence.T * curvature) @ self._incidence
        sharpness = laplacian.diagonal() + 1e-9
        step = np.linalg.solve(laplacian + np.diag(0.02 * sharpness), slope @ self._incidence)
        return Polished(
            times=steps / _NEWTON_FINE + np.minimum(np.maximum(step, -0.5), 0.5),
            sigma=np.where(noise > 0, np.hypot(_SPREAD * noise / sharpness, _FLOOR), np.inf),
            polarity_margin=margin,
        )

    def inversions(
        self, correlations: Floats, power: Floats, times: Floats, judges: Floats
    ) -> Floats:
        """``(n_mics,)``: -1 for the microphones that clearly fit better upside down, else 1."""
        steps = np.rint(times * _FINE).astype(np.intp)
        curves = curves_around(correlations, self._pairs.lags(steps), 2 * _REACH, _FINE)
        curves *= judges[:, None]
        n_mics = len(times)
        matrix = np.zeros((n_mics, n_mics, curves.shape[1]), np.float32)
        matrix[self._pairs.first, self._pairs.second] = curves
        matrix[self._pairs.second, self._pairs.first] = curves[:, ::-1]
        upright, _ = _climb(matrix, may_flip=False)
        free, signs = _climb(matrix, may_flip=True)
        signs *= 1 if signs.sum() >= 0 else -1
        noise = np.sqrt(power @ judges)
        clear = free > max(1.03 * upright + _FLIP_GAIN * noise, _FLIP_SCORE * noise)
        return (signs if clear else np.abs(signs)).astype(np.float32)


def _climb(matrix: Floats, *, may_flip: bool) -> tuple[float, Ints]:
    """The best sum over pairs, and its signs, when one microphone at a time may move or flip."""
    mics = np.arange(len(matrix))
    shifts, signs = np.zeros(len(mics), np.intp), np.ones(len(mics), np.intp)
    trials = np.arange(_HALF, 3 * _HALF + 1)
    for mic in np.tile(mics, 3):
        summed = signs @ matrix[mic, mics[:, None], trials - shifts[:, None]] * _TAPER
        best = (np.abs(summed) if may_flip else summed).argmax()
        shifts[mic], signs[mic] = best - _HALF, -1 if may_flip and summed[best] < 0 else 1
    heights = matrix[mics[:, None], mics, shifts[:, None] - shifts + 2 * _HALF]
    return float(signs @ heights @ signs / 2), signs
