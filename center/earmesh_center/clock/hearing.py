"""Measures when one sound reached each microphone, while the clocks are still in doubt.

The bearings give a rough place. The nearest arrays are steered towards it, their beams are
correlated over ±128 ms, and one delay an array is picked that suits all the pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft

from earmesh_center.clock.bearings import Bearings, standardise
from earmesh_center.clock.peaks import common_peak, peak_near
from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.model import Feed, Step
from earmesh_center.timing.correlate import phasors
from earmesh_center.timing.pairs import NEAREST_ARRAYS
from earmesh_protocol.arrays import Complexes, Floats, Ints
from earmesh_protocol.constants import BLOCK_S, BLOCK_SAMPLES, RATE_HZ

N_FRAMES = 4
"""Blocks of sound behind one hearing."""
LINKED = 4.5
CLEAR = 7.0
SLACK_M = 0.04
_RADIANS = (2 * np.pi * np.fft.rfftfreq(BLOCK_SAMPLES)).astype(np.float32)
TILT = 0.15


@dataclass(frozen=True, eq=False)
class Sighting:
    """One sound, as the counters of the nearest arrays saw it."""

    time_s: float  # the middle of the sound, on the common clock
    end_s: float  # of the step in which it was heard
    place_m: Floats  # (3,), from the bearings alone
    arrays: Ints  # (n_near,), nearest first
    clarity: Floats  # (n_near,): each peak's height in standard deviations; 0 if there is none
    counts_s: Floats  # (n_near, most_mics): arrivals, in nominal seconds of the counters, or NaN
    within: Floats  # (n_pairs, n_lags), from `Bearings.correlate`


def members_of(geometry: Geometry) -> Ints:
    """``(n_arrays, most_mics)``: each array's microphones, padded with -1."""
    sizes = np.bincount(geometry.array_of_mic)
    members = np.full((len(sizes), sizes.max()), -1)
    members[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(
        geometry.array_of_mic, kind="stable"
    )
    return members


class Ears:
    def __init__(self, geometry: Geometry) -> None:
        self.bearings = Bearings(geometry)
        self._geometry = geometry
        self._members = members_of(geometry)

    def hear(self, step: Step, since_s: Sequence[float], doubt_s2: Floats) -> list[Sighting]:
        """The clearest sound of the last second; if it is blurred, as by walking, of its middle.

        Parameters
        ----------
        since_s : (n_nodes,)
            When each node's map began to hold.
        doubt_s2 : (n_nodes, n_nodes)
            Covariance of the maps' errors.
        """
        spectra = np.zeros((len(step.usable), N_FRAMES, len(_RADIANS)), np.complex64)
        times_s = step.end_s - (np.arange(N_FRAMES) + 0.5) * BLOCK_S
        for feed, mics, since in zip(step.feeds, self._geometry.mics_of_node, since_s, strict=True):
            for frame, time_s in enumerate(times_s):
                if feed is not None and time_s > since:
                    spectra[mics, frame] = _spectrum(feed, time_s)
        spectra *= (step.usable * step.polarity)[:, None, None]
        within = self.bearings.correlate(spectra)
        place = self.bearings.place(within)

        def sight(frames: slice) -> list[Sighting]:
            time_s = float(times_s[frames].mean())
            arrays, clarity, times = self._arrivals(spectra[:, frames], *place, doubt_s2)
            if np.count_nonzero(clarity) < 2:
                return []
            counts = [feed.clock.sample_at(time_s) if feed else np.nan for feed in step.feeds]
            nodes = self._geometry.node_of_mic[self._members[arrays, :1]]
            counts_s = (np.array(counts)[nodes] + times) / RATE_HZ
            return [Sighting(time_s, step.end_s, place[0], arrays, clarity, counts_s, within)]

        whole = sight(slice(None))
        if whole and whole[0].clarity[:4].min() > CLEAR:
            return whole
        return sight(slice(2, 3)) + whole + sight(slice(1, 2))

    def _arrivals(
        self, spectra: Complexes, place_m: Floats, spread_m2: Floats, doubt_s2: Floats
    ) -> tuple[Ints, Floats, Floats]:
        """The nearest arrays, their clarity, and their microphones' arrivals in samples."""
        geometry = self._geometry
        live = np.append(spectra.any(axis=(1, 2)), False)[self._members]
        ranges_m = distances_m(place_m, geometry.arrays_m)
        arrays = np.lexsort((ranges_m, ~live.any(axis=1)))[:NEAREST_ARRAYS]
        clarity, times = np.zeros(len(arrays)), np.full(live[arrays].shape, np.nan)
        heard = arrays[live[arrays].any(axis=1)]
        if len(heard) < 2:
            return arrays, clarity, times
        travel = geometry.travel_time_s(place_m) * RATE_HZ
        members = [self._members[array, live[array]] for array in heard]
        steered = [spectra[mics] * _advance(travel[mics]) for mics in members]
        beams = np.array([part.sum(axis=0) for part in steered])

        nodes = geometry.node_of_mic[self._members[heard, 0]]
        towards = (place_m - geometry.arrays_m[heard]) / (ranges_m[heard, None] + 1e-6)
        doubt_m2 = towards @ spread_m2 @ towards.T + SLACK_M**2 * np.eye(len(heard))
        doubt_s2 = doubt_s2[np.ix_(nodes, nodes)] + doubt_m2 / geometry.speed_m_s**2
        delays, heights = common_peak(_correlate(beams), doubt_s2 * RATE_HZ**2)
        linked = np.flatnonzero(heights > LINKED)
        clarity[linked] = heights[linked]

        # Against the other arrays, whose echoes differ, each microphone shows its direct sound.
        beams *= _advance(delays)
        everyone = beams[linked].sum(axis=0)
        for slot in linked:
            curves = fft.irfft((steered[slot] * (everyone - beams[slot]).conj()).sum(axis=1))
            lags = peak_near(curves, np.full(len(curves), round(delays[slot])), 2)[0]
            lags += delays[slot] - delays[linked].mean() - lags.mean()
            times[slot, live[heard[slot]]] = travel[members[slot]] - travel.mean() + lags
        return arrays, clarity, times


def _spectrum(feed: Feed, time_s: float) -> Complexes:
    """``(n_mics, n_freqs)`` of the block of sketch around a time, the sharper highs raised."""
    middle = feed.clock.sample_at(time_s)
    waves = feed.stream.sketch.read(round(middle) - BLOCK_SAMPLES // 2, BLOCK_SAMPLES)
    return fft.rfft(waves) * (_RADIANS**TILT * phasors((middle - round(middle)) * _RADIANS))


def _advance(samples: Floats) -> Complexes:
    return phasors(samples[:, None, None].astype(np.float32) * _RADIANS)


def _correlate(beams: Complexes) -> Floats:
    """``(n, n, n_lags)``, circular, in standard deviations."""
    a, b = np.triu_indices(len(beams), 1)
    curves = np.zeros((len(beams), len(beams), BLOCK_SAMPLES), np.float32)
    curves[a, b] = upper = standardise(fft.irfft((beams[a] * beams[b].conj()).sum(axis=1)))
    curves[b, a] = np.roll(upper[:, ::-1], 1, axis=1)
    return curves
