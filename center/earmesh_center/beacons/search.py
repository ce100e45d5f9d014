"""Searches the area for the place whose direct sound would reach every array first."""

from dataclasses import dataclass

import numpy as np
from scipy import fft
from scipy.ndimage import maximum_filter1d

from earmesh_center.geometry import Geometry
from earmesh_center.timing.correlate import phasors
from earmesh_protocol.arrays import Complexes, Floats, Ints
from earmesh_protocol.constants import RATE_HZ

_CELL_M = 0.05
_MOST_LOOKUPS = 300_000  # points times arrays, for each anchor
_STEERING_ERROR = 0.5  # lags; points whose delays within an array differ less share a beam
_ANCHORS = 6
_KNEE = 8.0  # an array's vote is its power up to here, and then grows as a logarithm
_NOISE_PEAK = 8.0
_SHADOW_LAGS, _RISE_LAGS = 401, 10
_SIDELOBES = 0.08
_NEARNESS = 7.0
_SLACK = ((1, 0.2), (2, 0.9), (4, 2.2))  # lags by which an arrival may be off, and their price


@dataclass(frozen=True, eq=False)
class Votes:
    scores: Floats  # (n_points,), roughly a log likelihood
    starts: Floats  # (n_arrays, n_points): the lag at which the sound set out from each point


@dataclass(frozen=True, eq=False)
class _Array:
    mics: Ints
    steering: Complexes  # (n_mics, n_beams, n_freqs)
    beam_of_point: Ints
    delays: Ints  # (n_points,), in lags
    nearness: Floats  # (n_points,), minus the logarithm of the distance


class Search:
    """Microphones add in phase within an array; arrays, which may be centimetres off, in power."""

    def __init__(self, geometry: Geometry, max_lag: int) -> None:
        extent_m = np.ptp(geometry.bounds_m, axis=0)[geometry.searched]
        cell_m = _CELL_M
        while np.ceil(extent_m / cell_m).prod() * len(geometry.arrays_m) > _MOST_LOOKUPS:
            cell_m *= 1.1
        self.points_m = geometry.cell_centres_m(cell_m).reshape(-1, 3)
        self.reach = round(0.6 * cell_m / geometry.speed_m_s * RATE_HZ)
        """How many lags the grid's coarseness can move an arrival."""
        self._length = fft.next_fast_len(2 * max_lag + 128, real=True)
        radians = 2 * np.pi * fft.rfftfreq(self._length)
        self._arrays = []
        for array in range(len(geometry.arrays_m)):
            mics = np.flatnonzero(geometry.array_of_mic == array)
            offsets_m = self.points_m[:, None] - geometry.mics_m[mics]
            delays = np.sqrt(np.vecdot(offsets_m, offsets_m)) * (RATE_HZ / geometry.speed_m_s)
            mean = delays.mean(axis=1)
            patterns, beam_of_point = _cluster(delays - mean[:, None])
            steering = phasors((patterns.T[..., None] * radians).astype(np.float32))
            lags, nearness = np.rint(mean).astype(int), -np.log(mean + 10, dtype=np.float32)
            self._arrays.append(_Array(mics, steering, beam_of_point, lags, nearness))

    def votes(self, responses: Floats, clock_of_mic: Ints) -> Votes:
        """Score every point. ``responses`` have unit noise and an arrival in their middle."""
        first = (responses.shape[1] - self._length) // 2
        spectra = fft.rfft(responses[:, first : first + self._length])
        heard = np.count_nonzero(responses, axis=1) > 0
        scores = np.zeros(len(self.points_m), np.float32)
        starts = np.zeros((len(self._arrays), len(scores)))
        clocks = np.array([clock_of_mic[array.mics[0]] for array in self._arrays])
        for clock in np.unique(clocks):
            members = np.flatnonzero(clocks == clock)
            arrays = [self._arrays[index] for index in members]
            onsets = [self._onsets(array, spectra, heard[array.mics].sum()) for array in arrays]
            best, start = self._vote(arrays, onsets)
            scores += best
            starts[members] = start + first
        return Votes(scores, starts)

    def _onsets(self, array: _Array, spectra: Complexes, n_heard: int) -> Floats:
        """``(n_beams, n_lags)``: how far a beam stands above the noise and all that came before."""
        beams = fft.ifft((array.steering * spectra[array.mics, None]).sum(axis=0), self._length)
        power = np.abs(beams) ** 2 * np.float32(2 / max(n_heard, 1))
        level = power.max(axis=0) + np.float32(1e-9)
        past = maximum_filter1d(level, _SHADOW_LAGS, origin=_SHADOW_LAGS // 2, mode="constant")
        past = np.r_[np.zeros(_RISE_LAGS, np.float32), past[:-_RISE_LAGS]]
        shadow = 2 * np.maximum(past - _NOISE_PEAK, 0) + _SIDELOBES * level.max()
        vote = _KNEE * np.log1p(level / (_KNEE + shadow))
        # A strong arrival pins its direction more sharply than a weak one.
        return vote * (power / level) ** np.clip(level / (2 * vote + 1e-9), 1, 8)

    def _vote(self, arrays: list[_Array], onsets: list[Floats]) -> tuple[Floats, Ints]:
        """Each point's score and start, if one of the strongest onsets is its direct sound."""
        profiles = np.array([onset.max(axis=0) for onset in onsets])
        crests = profiles * (maximum_filter1d(profiles, 2 * _RISE_LAGS + 1) == profiles)
        order = np.argsort(-crests, axis=None)[:_ANCHORS]
        order = order[crests.ravel()[order] >= 0.5 * crests.max()]
        anchors = [divmod(int(flat), self._length) for flat in order]
        starts = np.array([lag - arrays[index].delays for index, lag in anchors])
        scores = np.zeros(starts.shape, np.float32)
        for array, onset in zip(arrays, onsets, strict=True):
            lags = np.clip(starts + array.delays, 0, self._length - 1)
            scores += self._widen(onset).take(lags + array.beam_of_point * self._length)
        best = scores.argmax(axis=0), np.arange(len(self.points_m))
        # Where one array hears far better than the rest, the source is more likely near it.
        shares = profiles.max(axis=1) / (profiles.max(axis=1).sum() + 1e-9) - 1 / len(arrays)
        nearness = shares @ np.array([array.nearness for array in arrays])
        return scores[best] + _NEARNESS * nearness, starts[best]

    def _widen(self, onsets: Floats) -> Floats:
        wide = onsets.ravel().copy()
        for lags, price in ((1, 0.0),) * self.reach + _SLACK:
            spread = wide - price
            np.maximum(wide[lags:], spread[:-lags], out=wide[lags:])
            np.maximum(wide[:-lags], spread[lags:], out=wide[:-lags])
        return wide


def _cluster(patterns: Floats) -> tuple[Floats, Ints]:
    """A few patterns of delay that stand for all ``(n_points, n_mics)``, and which for which."""
    axes = np.linalg.eigh(patterns.T @ patterns)[1][:, -3:]
    cells = np.rint(patterns @ axes / (_STEERING_ERROR * np.sqrt(patterns.shape[1]))).astype(int)
    _, index = np.unique(cells @ 1000 ** np.arange(axes.shape[1]), return_inverse=True)
    sums = np.array([np.bincount(index, column) for column in patterns.T])
    return (sums / np.bincount(index)).T, index
