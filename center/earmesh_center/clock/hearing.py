"""Measures when one sound reached each microphone, while the clocks are still in doubt.

The bearings give a rough place. The nearest arrays are steered towards it, their beams are
correlated over ±128 ms, and one delay an array is picked that suits all the pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from earmesh_center.clock import walking
from earmesh_center.clock.bearings import Bearings
from earmesh_center.clock.facing import Compass
from earmesh_center.clock.frames import Framing, advanced, correlate
from earmesh_center.clock.peaks import common_peak, peak_near, sharpen
from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.model import Feed, Step
from earmesh_center.timing.pairs import NEAREST_ARRAYS
from earmesh_protocol.arrays import Complexes, Floats, Ints
from earmesh_protocol.constants import BLOCK_S, BLOCK_SAMPLES, RATE_HZ

SPAN_S = 4 * BLOCK_S
"""The sound behind one hearing."""
CLEAR = 8.0
"""The clarity from which a peak is seldom an echo, and never noise."""
FAINT = 6.5
"""The clarity below which half of the peaks are wrong."""
N_NEAR = 4
"""The arrays that are expected to hear a clear sound."""
_LINKED = 5.0
_NOISE, _SHARP = 4.0, 11.0  # the mean clarities between which a walker is looked for
_WALKING_GAIN = 1.2
_SLOPES_COST = 1.0  # the clarity that the choice among slopes brings by chance
_SLACK_M = 0.04
_N_WALKING = 5  # arrays
_N_FREQS = BLOCK_SAMPLES // 2 + 1
_STILL = Framing(np.ones(BLOCK_SAMPLES, np.float32), (np.arange(4) - 1.5) * BLOCK_SAMPLES)


@dataclass(frozen=True, eq=False)
class Sighting:
    """One sound, as the counters of the nearest arrays saw it."""

    time_s: float  # the middle of the sound, on the common clock
    end_s: float  # of the step in which it was heard
    place_m: Floats  # (3,), from the bearings alone
    arrays: Ints  # (n_near,), nearest first
    clarity: Floats  # (n_near,): each peak's height in standard deviations; 0 if there is none
    counts_s: Floats  # (n_near, most_mics): arrivals, in nominal seconds of the counters, or NaN
    walking: bool


def members_of(geometry: Geometry) -> Ints:
    """``(n_arrays, most_mics)``: each array's microphones, padded with -1."""
    sizes = np.bincount(geometry.array_of_mic)
    members = np.full((len(sizes), sizes.max()), -1)
    members[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(
        geometry.array_of_mic, kind="stable"
    )
    return members


class _Peaks(NamedTuple):
    """What the nearest arrays made of one sound."""

    age: float  # samples from the middle of the hearing to the middle of the sound
    clarity: Floats  # (n,)
    lags: list[Floats]  # for each array, each microphone's samples after the expected arrival


class _Array(NamedTuple):
    """The working microphones of one array, aimed at a place."""

    node: int
    feed: Feed
    since_s: float
    channels: Ints  # of the node
    signs: Floats
    travel: Floats  # samples after the mean of all arrays

    def steered(self, framing: Framing, time_s: float, delay: float) -> Complexes:
        """``(n_mics, n_frames, n_freqs)`` of what the place sent around a time."""
        middle = self.travel.mean()
        spectra = framing.spectra(self.feed, time_s + (middle + delay) / RATE_HZ, self.since_s)
        signed = spectra[self.channels] * self.signs[:, None, None]
        return advanced(signed, self.travel[:, None] - middle)


class Ears:
    def __init__(self, geometry: Geometry) -> None:
        self._bearings = Bearings(geometry)
        self.compass = Compass(geometry, self._bearings)
        self._geometry = geometry
        self._members = members_of(geometry)

    def hear(self, step: Step, since_s: Sequence[float], doubt_s2: Floats) -> Sighting | None:
        """The clearest sound of the last second, if at least two arrays share it.

        Parameters
        ----------
        since_s : (n_nodes,)
            When each node's map began to hold.
        doubt_s2 : (n_nodes, n_nodes)
            Covariance of the maps' errors.
        """
        geometry, time_s = self._geometry, step.end_s - SPAN_S / 2
        spectra, signs, within = self._upright(step, time_s, since_s)
        place_m, spread_m2 = self._bearings.place(self.compass.steered(within))
        fitting = ~np.isin(geometry.node_of_mic, list(self.compass.turned))
        live = np.append(spectra.any(axis=(1, 2)) & fitting, False)[self._members]
        ranges_m = distances_m(place_m, geometry.arrays_m)
        nearest = np.lexsort((ranges_m, ~live.any(axis=1)))[:NEAREST_ARRAYS]
        heard = nearest[live[nearest].any(axis=1)]
        if len(heard) < 2:
            return None

        travel = geometry.travel_time_s(place_m) * RATE_HZ
        travel -= ranges_m[heard].mean() / geometry.speed_m_s * RATE_HZ
        arrays, steered = [], []
        for mics in (self._members[array, live[array]] for array in heard):
            node = int(geometry.node_of_mic[mics[0]])
            feed, channels = step.feeds[node], mics - geometry.mics_of_node[node].start
            assert feed is not None
            arrays.append(_Array(node, feed, since_s[node], channels, signs[mics], travel[mics]))
            steered.append(advanced(spectra[mics], travel[mics, None]))
        nodes = [array.node for array in arrays]
        towards = (place_m - geometry.arrays_m[heard]) / (ranges_m[heard, None] + 1e-6)
        doubt_m2 = towards @ spread_m2 @ towards.T + _SLACK_M**2 * np.eye(len(heard))
        doubt = (doubt_s2[np.ix_(nodes, nodes)] + doubt_m2 / geometry.speed_m_s**2) * RATE_HZ**2

        delays = common_peak(_correlate_pairs(_beams(steered)), doubt)
        peaks = still = _measure(steered, delays[:, None].astype(float), _STILL.ages)
        if _NOISE < still.clarity[:N_NEAR].mean() < _SHARP:
            walker = _follow(arrays[:_N_WALKING], time_s, delays, doubt)
            if walker.clarity[:N_NEAR].mean() > _WALKING_GAIN * still.clarity[:N_NEAR].mean():
                peaks = walker._replace(clarity=walker.clarity - _SLOPES_COST)
        linked = np.flatnonzero(peaks.clarity > _LINKED)
        if len(linked) < 2:
            return None

        time_s += peaks.age / RATE_HZ
        clarity, counts_s = np.zeros(len(nearest)), np.full(live[nearest].shape, np.nan)
        clarity[linked] = peaks.clarity[linked]
        for slot in linked:
            counts = arrays[slot].feed.clock.sample_at(time_s) + arrays[slot].travel
            counts_s[slot, live[heard[slot]]] = (counts + peaks.lags[slot]) / RATE_HZ
        moved = peaks is not still
        return Sighting(time_s, step.end_s, place_m, nearest, clarity, counts_s, moved)

    def _upright(
        self, step: Step, time_s: float, since_s: Sequence[float]
    ) -> tuple[Complexes, Floats, Floats]:
        """Each microphone's spectra and polarity, and the correlations within the arrays.

        The timing model's verdict on an array is taken where it has one. A survey runs without it.
        """
        geometry, bearings = self._geometry, self._bearings
        spectra = np.zeros((len(step.usable), len(_STILL.ages), _N_FREQS), np.complex64)
        for feed, mics, since in zip(step.feeds, geometry.mics_of_node, since_s, strict=True):
            if feed is not None:
                spectra[mics] = _STILL.spectra(feed, time_s, since)
        spectra[~step.usable] = 0
        within = bearings.correlate(spectra)
        judged = np.isin(geometry.array_of_mic, geometry.array_of_mic[step.polarity < 0])
        signs = np.where(judged, step.polarity, bearings.polarity(within))
        spectra[signs < 0] *= -1
        return spectra, signs, within * (signs[bearings.first] * signs[bearings.second])[:, None]


def _follow(arrays: list[_Array], time_s: float, smeared: Ints, doubt: Floats) -> _Peaks:
    """Look for a walker. The smeared peak says where, as far as the maps leave that open."""
    n = len(arrays)
    doubt = doubt[:n, :n]
    rough = doubt @ np.linalg.solve(doubt + 1e8 + walking.REACH**2 * np.eye(n), smeared[:n])
    steered = [a.steered(walking.FRAMING, time_s, d) for a, d in zip(arrays, rough, strict=True)]
    paths = walking.moving_peak(_beams(steered), doubt + np.outer(rough, rough))
    peaks = _measure(steered, paths, walking.FRAMING.ages)
    return peaks._replace(lags=[lags + d for lags, d in zip(peaks.lags, rough, strict=True)])


def _beams(steered: list[Complexes]) -> Complexes:
    return np.array([part.sum(axis=0) for part in steered])


def _correlate_pairs(beams: Complexes) -> Floats:
    a, b = np.triu_indices(len(beams), 1)
    return correlate(beams[a], beams[b])


def _measure(steered: list[Complexes], paths: Floats, ages: Floats) -> _Peaks:
    """Refine each array's delays ``(n, n_frames or 1)``, and read them where the sound is."""
    beams = advanced(_beams(steered), paths)
    fine, clarity = sharpen(_correlate_pairs(beams), len(beams))
    beams = advanced(beams, fine[:, None]) * (clarity > _LINKED)[:, None, None]
    others = beams.sum(axis=0) - beams
    weights = np.vecdot(beams, others).real.sum(axis=0).clip(1e-9)
    weights /= weights.sum()
    paths = np.broadcast_to(paths + fine[:, None], (len(paths), len(ages)))

    # Against the other arrays, whose echoes differ, each microphone shows its direct sound.
    lags = []
    for part, template, path in zip(steered, advanced(others, -paths), paths, strict=True):
        own = peak_near(correlate(part, template), np.zeros(len(part), np.intp), 2)[0]
        lags.append(own - own.mean() + path @ weights)
    return _Peaks(float(ages @ weights), clarity, lags)
