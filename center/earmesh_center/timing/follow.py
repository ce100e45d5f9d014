"""Follows one source that stands still, at a fraction of the cost of a search.

Steered to known arrival times, a step's spectra give each pair's height, slope and curvature at
its peak in one matrix product, with no correlation functions and no map.
"""

import math
from dataclasses import replace

import numpy as np

from earmesh_center.timing.belief import SCORE_SLOPE, SURE_ODDS
from earmesh_center.timing.correlate import Correlator, phasors
from earmesh_center.timing.pairs import Pairs
from earmesh_center.timing.polish import Polisher
from earmesh_center.timing.pursuit import Found
from earmesh_center.timing.window import Slice, Window
from earmesh_protocol.arrays import Floats

_MOST_SHIFT = 0.25  # samples, RMS; the peak is a parabola no farther than this
_EXPLAINED = 0.4  # of its share of the peak; a step with onsets and less holds something new


class Follower:
    def __init__(
        self, pairs: Pairs, correlator: Correlator, window: Window, polisher: Polisher, found: Found
    ) -> None:
        self._window, self._polisher, self._found = window, polisher, found
        self._version = window.version
        heard = np.isfinite(found.polished.sigma)
        self._mics = slice(None) if heard.all() else np.flatnonzero(heard)
        # Rows of the product are the steered spectra, and then their derivatives in time.
        row, count = (np.cumsum(heard) - 1).clip(0), np.count_nonzero(heard)
        first, second = row[pairs.first], row[pairs.second]
        self._entries = np.ravel_multi_index(
            ([first, first + count, first + count], [second, second, second + count]),
            (2 * count, 2 * count),
        )
        self._used = found.pick.judges * (found.correlations.power > 0)
        self._weights = pairs.weights * self._used
        radians = correlator.radians_per_sample
        steering = phasors(found.polished.times[heard, None].astype(np.float32) * radians)
        steering *= np.sqrt(found.correlations.whitening / len(radians))
        self._steering = np.stack([steering, steering * (1j * radians)])
        self._terms: dict[float, Floats] = {}
        self._chance = self._chance_now()

    def follow(self) -> Found | None:
        """The source in the current window; None if it has moved, faded or got company."""
        if self._window.version != self._version:
            return None
        start, terms = self._found, self._window_terms()
        height, slope, curvature = terms.sum(axis=0)
        power = start.correlations.power * self._used * (self._chance_now() / self._chance)
        noise = math.sqrt(power @ self._weights**2)
        frame_heights = terms[:, 0] @ self._weights
        score = frame_heights.sum() / (noise + 1e-20)
        odds = start.odds + SCORE_SLOPE * math.log(max(score, 1) / start.pick.score)
        newest = self._window.slices[-1]
        if newest.has_onsets:
            share = newest.energy / (sum(part.energy for part in self._window.slices) + 1e-20)
            expected = share * frame_heights.sum()
            if frame_heights[-len(newest.spectra) :].sum() < _EXPLAINED * expected:
                return None
        if odds < SURE_ODDS:
            return None
        polished = self._polisher.newton(start.polished.times, height, slope, curvature, power)
        shifts = (polished.times - start.polished.times)[self._mics]
        if shifts @ shifts > _MOST_SHIFT**2 * len(shifts):
            return None
        activity = frame_heights.clip(1e-9)
        return replace(
            start,
            pick=replace(start.pick, score=float(score)),
            polished=polished,
            odds=odds,
            activity=activity / activity.sum(),
        )

    def _chance_now(self) -> float:
        """In proportion to the mean square that the window's correlations would have."""
        return sum(float(part.energy) ** 2 for part in self._window.slices) + 1e-20

    def _window_terms(self) -> Floats:
        """``(n_frames, 3, n_pairs)``: height, slope and curvature."""
        self._terms = {
            part.end_s: self._terms[part.end_s] if part.end_s in self._terms else self._of(part)
            for part in self._window.slices
        }
        return np.concatenate(list(self._terms.values()))

    def _of(self, part: Slice) -> Floats:
        steered = part.spectra[:, None, self._mics] * self._steering
        rows = steered.view(np.float32).reshape(len(steered), -1, 2 * steered.shape[-1])
        return (rows @ rows.mT).reshape(len(rows), -1).take(self._entries, axis=1) * self._used
