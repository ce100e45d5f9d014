"""From the impulse responses of one playing to the place of the loudspeaker."""

from dataclasses import dataclass

import numpy as np
from scipy import fft
from scipy.ndimage import maximum_filter1d
from scipy.special import gammaln

from earmesh_center.beacons.matched import Playing
from earmesh_center.geometry import Geometry
from earmesh_center.model import Arrivals
from earmesh_center.timing.fit import Fit, fit_position
from earmesh_center.timing.pairs import Pairs
from earmesh_center.timing.search import Search
from earmesh_protocol.arrays import Complexes, Floats, Ints
from earmesh_protocol.constants import RATE_HZ

_PAST = 401  # lags; how long an arrival overshadows what follows it
_RISE = 12  # lags; an arrival's own rise does not overshadow it
_SIDELOBES = 0.04
_SLACK = 6.0  # lags; how far an arrival may lie from where a grid point expects it
_CUT, _FINER = 64, 16
_CANDIDATES = 3
_TIMING_FLOOR = 0.03  # lags


@dataclass(frozen=True, eq=False)
class Sighting:
    fit: Fit
    arrivals: Arrivals
    """Counted from the start of the sound."""
    evidence: float
    """Minus the logarithm of the chance that noise does as well at any start."""
    score: float
    """How well the first arrivals fit; compares places for one playing."""


class Locator:
    def __init__(self, geometry: Geometry, pairs: Pairs) -> None:
        self._geometry, self._pairs = geometry, pairs
        self._search = Search(geometry, pairs)
        members = geometry.array_of_mic == np.arange(len(geometry.arrays_m))[:, None]
        self._members = members.astype(np.float32)
        self._sizes = self._members.sum(axis=1, keepdims=True)
        lever_m = np.linalg.norm(geometry.levers_m, axis=1).max()
        self._aperture = 2 * round(lever_m / geometry.speed_m_s * RATE_HZ) + 1

    def sightings(self, playing: Playing, clock_of_mic: Ints, clock_s: Floats) -> list[Sighting]:
        """The places that explain the first arrivals, best first.

        ``clock_s`` is each node's clock uncertainty, infinite without a lock.
        """
        spectra = fft.rfft(playing.responses)
        analytic = fft.ifft(spectra, playing.responses.shape[1]) * np.float32(np.sqrt(2))
        power = np.abs(analytic) ** 2  # noise alone gives a mean of 1
        onsets = self._onsets(power)
        steered = self._steered_map(analytic, power, onsets, clock_of_mic)
        peaks = self._search.peaks(steered, 4 * _CANDIDATES)
        peaks = peaks[~self._geometry.is_excluded(self._search.points_m[peaks])][:_CANDIDATES]
        found = []
        for peak in peaks[steered[peaks] > 0.7 * steered[peaks].max(initial=0)]:
            position_m = self._search.points_m[peak]
            for _ in range(2):
                sighting = self._measure(
                    playing, spectra, onsets, position_m, clock_of_mic, clock_s
                )
                moved_m = np.linalg.norm(sighting.fit.position_m - position_m)
                position_m = sighting.fit.position_m
                if moved_m < self._search.cell_m:
                    break
            found.append(sighting)
        return sorted(found, key=lambda sighting: -sighting.score)

    def _onsets(self, power: Floats) -> Floats:
        """``(n_arrays, n_lags)``: how far each lag stands above the noise and all before it."""
        level = self._members @ maximum_filter1d(power, self._aperture) / self._sizes
        level = np.maximum(level - 1.5 - 1.5 / self._sizes, 0)
        past = maximum_filter1d(level, _PAST, origin=_PAST // 2, mode="constant")
        past = np.roll(past, _RISE + self._aperture, axis=1)
        sidelobes = _SIDELOBES * level.max(axis=1, keepdims=True)
        return np.log1p((level / (3 + past + sidelobes)) ** 2)

    def _steered_map(
        self, analytic: Complexes, power: Floats, onsets: Floats, clock_of_mic: Ints
    ) -> Floats:
        """Waveforms are compared within an array, and only their envelopes between arrays."""
        pairs, n_within = self._pairs, self._pairs.n_within
        peak = maximum_filter1d(power, 2 * _RISE + 1) + 1
        gated = analytic * (onsets[self._geometry.array_of_mic] / np.sqrt(peak))
        waves, envelopes = fft.rfft(gated.real), fft.rfft(np.abs(gated))
        first, second = pairs.first[:n_within], pairs.second[:n_within]
        within = 4 * waves[first] * waves[second].conj()
        first, second = pairs.first[n_within:], pairs.second[n_within:]
        between = envelopes[first] * envelopes[second].conj()
        between[clock_of_mic[first] != clock_of_mic[second]] = 0
        circular = fft.irfft(np.concatenate([within, between]), power.shape[1])
        return self._search.steered_map(circular[:, np.arange(-pairs.max_lag, pairs.max_lag + 1)])

    def _measure(
        self,
        playing: Playing,
        spectra: Complexes,
        onsets: Floats,
        position_m: Floats,
        clock_of_mic: Ints,
        clock_s: Floats,
    ) -> Sighting:
        geometry, array = self._geometry, self._geometry.array_of_mic
        length = playing.responses.shape[1]
        delays = geometry.travel_time_s(position_m) * RATE_HZ
        array_delays = self._members @ delays / self._sizes[:, 0]
        clock_of_array = clock_of_mic[self._members.argmax(axis=1)]
        expected = _expected_lags(onsets, array_delays, clock_of_array)

        # Shift every response so that the expected arrival lies in the middle of the first cut.
        firsts = expected[array] + delays - array_delays[array] - _CUT // 2
        turns = (2 * np.pi / length * firsts[:, None] * np.arange(spectra.shape[1])) % (2 * np.pi)
        turns = turns.astype(np.float32)
        aligned = spectra * (np.cos(turns) + 1j * np.sin(turns))
        beams = fft.ifft(self._members @ aligned, length)
        cuts = fft.rfft(fft.irfft(aligned, length)[:, :_CUT] * _TAPER)
        fine = fft.ifft(cuts, _CUT * _FINER) * np.float32(_FINER * np.sqrt(2))
        fine_beams = self._members @ fine
        gates = np.take_along_axis(onsets, (expected[:, None] + _OFFSETS) % length, axis=1)
        peaks = _first_peaks(np.abs(fine_beams), gates)

        at_peak = fine_beams[np.arange(len(peaks)), peaks]
        near = peaks[array, None] + np.arange(-_FINER, _FINER + 1)
        phase = (at_peak / (np.abs(at_peak) + 1e-20))[array, None]
        in_phase = (np.take_along_axis(fine, near, axis=1) * phase.conj()).real
        alone = self._sizes[array, 0] == 1
        lags = np.where(alone, peaks[array], near[:, 0] + in_phase.argmax(axis=1)) / _FINER

        # Cramér-Rao: the carrier times a microphone within its array, the envelope the array.
        radians = 2 * np.pi * np.arange(cuts.shape[1]) / _CUT
        density = (np.abs(cuts) ** 2).sum(axis=0) + 1e-20
        carrier = np.sqrt(np.average(radians**2, weights=density))
        width = np.sqrt(carrier**2 - np.average(radians, weights=density) ** 2) + 1e-3
        height = np.sqrt(2) * np.maximum(in_phase.max(axis=1), 1e-3)
        array_height = np.sqrt(self._members @ height**2)
        array_sigma = np.hypot(1.5 / (width * array_height), 3 * _TIMING_FLOOR)
        sigma = np.where(
            alone, array_sigma[array], np.hypot(1.5 / (carrier * height), _TIMING_FLOOR)
        )
        sigma[(height < 1.5) | (array_height[array] < 3.5)] = np.inf
        arrivals = Arrivals((playing.first_lags + firsts + lags) / RATE_HZ, sigma / RATE_HZ)
        node_sigma = np.zeros(geometry.n_nodes)
        np.maximum.at(node_sigma, geometry.node_of_mic[~alone], array_sigma[array][~alone])
        if np.isfinite(sigma).sum() < 2:
            return Sighting(Fit(position_m, np.eye(3), np.inf, np.zeros(4)), arrivals, 0.0, 0.0)
        fit = fit_position(geometry, arrivals, position_m, np.hypot(clock_s, node_sigma / RATE_HZ))

        n_clocks = len(np.unique(clock_of_mic))
        evidence = _evidence(beams, peaks // _FINER) - n_clocks * np.log(playing.n_lags)
        agreement = np.abs(at_peak) / (self._members @ np.abs(fine).max(axis=1) + 1e-20)
        score = gates[np.arange(len(peaks)), peaks // _FINER] @ agreement**2
        return Sighting(fit, arrivals, evidence, float(score))


_OFFSETS = np.arange(_CUT) - _CUT // 2
_TAPER = np.minimum(1, 2 * np.cos(np.pi * _OFFSETS / _CUT)).astype(np.float32)
_NEARNESS = np.exp(-0.5 * (_OFFSETS / (2 * _SLACK)) ** 2) * (np.abs(_OFFSETS) < 3 * _SLACK)


def _expected_lags(onsets: Floats, delays: Floats, clocks: Ints) -> Ints:
    """``(n_arrays,)``: the delays plus the start that suits the arrays of each clock best."""
    length = onsets.shape[1]
    lags = np.rint(delays).astype(int)
    shifted = np.take_along_axis(onsets, (lags[:, None] + np.arange(length)) % length, axis=1)
    votes = (clocks[:, None] == clocks) @ (shifted + maximum_filter1d(shifted, int(_SLACK) + 1))
    return (votes.argmax(axis=1) + lags) % length


def _first_peaks(envelopes: Floats, gates: Floats) -> Ints:
    """``(n_arrays,)``: the earliest peak of each envelope that is not just a sidelobe."""
    crest = maximum_filter1d(envelopes, 2 * _FINER + 1) == envelopes
    heights = envelopes * crest * np.repeat(_NEARNESS * (gates + 0.01) ** 0.25, _FINER, axis=1)
    first = (heights >= 0.7 * heights.max(axis=1, keepdims=True)).argmax(axis=1)
    return first.clip(_FINER, (_CUT - 1) * _FINER - 1)


def _evidence(beams: Complexes, peaks: Ints) -> float:
    """Minus the logarithm of the chance that noise gives peaks as high as these.

    Another source makes noise that is alike at all arrays, so the peaks are weighed by the
    covariance of the other lags. Their whitened power then has a gamma distribution.
    """
    n_arrays, length = beams.shape
    beams = np.take_along_axis(beams, (peaks[:, None] + np.arange(length)) % length, axis=1)
    others = beams[:, _RISE:-_RISE]
    covariance = others @ others.conj().T / others.shape[1]
    count = np.count_nonzero(covariance.diagonal())
    covariance += np.eye(n_arrays) * 1e-3
    power = (beams[:, 0].conj() @ np.linalg.solve(covariance, beams[:, 0])).real
    terms = np.arange(count) * np.log(power + 1e-9) - gammaln(np.arange(count) + 1)
    return float(power - np.logaddexp.reduce(terms))
