"""The sound behind one location, and what is left of it once a source is taken out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from earmesh_center.geometry import Geometry
from earmesh_center.model import Step
from earmesh_center.timing.correlate import Correlator, phasors
from earmesh_center.timing.pairs import Pairs
from earmesh_protocol.arrays import Bools, Complexes, Floats, Ints
from earmesh_protocol.constants import BLOCK_S

_MOST_SLICES = 64  # a longer window keeps a spread of its liveliest steps, so memory is bounded
BANDS = 32
_BLUR = np.exp(-0.5 * ((np.arange(BANDS)[:, None] - np.arange(BANDS)) / 2) ** 2, dtype=np.float32)


@dataclass(eq=False)
class _Slice:
    """One step."""

    end_s: float
    spectra: Complexes  # (n_frames, n_mics, n_freqs)
    cross: Complexes  # (n_pairs, n_freqs)
    energy: float


class Window:
    """Pairs of nodes count only while both are locked, and only since their clocks last jumped."""

    def __init__(
        self, geometry: Geometry, pairs: Pairs, correlator: Correlator, n_steps: int | None
    ) -> None:
        self._geometry, self._pairs, self._correlator = geometry, pairs, correlator
        self._length_s = (n_steps or math.inf) * BLOCK_S
        self._slices: list[_Slice] = []
        self._epochs: dict[int, tuple[int, int, bool]] = {}
        self.locked = np.zeros(len(geometry.mics_m), bool)
        """``(n_mics,)``: on the common clock."""
        nodes = geometry.node_of_mic
        self._same_node = nodes[pairs.first] == nodes[pairs.second]
        self._comparable = self._same_node

    def push(self, step: Step) -> None:
        self._slices = [s for s in self._slices if s.end_s > step.end_s - self._length_s + 1e-3]
        for node, feed in enumerate(step.feeds):
            if feed is None:
                continue
            epoch = (feed.stream.boot, feed.clock.epoch, feed.clock.locked)
            if self._epochs.get(node) != epoch:
                self._epochs[node] = epoch
                mics = self._geometry.mics_of_node[node]
                self.locked[mics] = feed.clock.locked
                both = self.locked[self._pairs.first] & self.locked[self._pairs.second]
                self._comparable = self._same_node | both
                self.scale((self._geometry.node_of_mic != node).astype(np.float32))
        spectra = self._correlator.spectra(step)
        cross = self._correlator.cross_spectra(spectra)
        energy = float(np.vdot(spectra, spectra).real)
        self._slices.append(_Slice(step.end_s, spectra, cross, energy))
        if len(self._slices) > _MOST_SLICES:
            ends_s = np.array([s.end_s for s in self._slices])
            worth = (ends_s[2:] - ends_s[:-2]) * [s.energy for s in self._slices[1:-1]]
            del self._slices[1 + int(worth.argmin())]

    def scale(self, gains: Floats) -> None:
        """Multiply what each microphone has heard so far, to invert it or to forget it."""
        for part in self._slices:
            part.spectra *= gains[:, None]
            part.cross *= (gains[self._pairs.first] * gains[self._pairs.second])[:, None]

    @property
    def frame_times_s(self) -> Floats:
        """``(n_frames,)``: centres on the common clock."""
        ends_s = np.array([part.end_s for part in self._slices])
        return (ends_s[:, None] + self._correlator.frame_times_s).ravel()

    def newest_loudness(self) -> Floats:
        """``(n_frames,)``: the energy of a step's worth of frames before the last; else zero."""
        frames = [frame for part in self._slices[-2:] for frame in part.spectra]
        count = len(self._slices[0].spectra)
        energies = [np.vdot(frame, frame).real + 1e-9 for frame in frames[-count - 1 : -1]]
        loudness = np.zeros(count * len(self._slices))
        loudness[len(loudness) - len(energies) - 1 : -1] = energies
        return loudness

    def correlations(self) -> Floats:
        """``(n_pairs, n_lags)`` of the whole window."""
        total = self._slices[0].cross.copy()
        for part in self._slices[1:]:
            total += part.cross
        return self._correlate(total)

    def residual(self, free: Floats) -> Floats:
        """The correlations with each cell's amplitude scaled by ``free`` ``(n_frames, BANDS)``."""
        width = self._slices[0].spectra.shape[-1] // BANDS
        gains = free.astype(np.complex64)
        kept = (
            frame * gain.repeat(width)
            for part, frames in self._parts(free)
            for frame, gain in zip(part.spectra, gains[frames], strict=True)
            if gain.any()
        )
        return self._correlate(self._correlator.cross_spectra(kept))

    def coherence(self, times: Floats, heard: Bools, free: Floats) -> tuple[Floats, Floats]:
        """How much of each cell of time and frequency came with these arrival times.

        Frames in which no cell is ``free`` are skipped, and give zeros.

        Returns
        -------
        evidence, coherence : (n_frames, BANDS)
            The cell's share of the steered power, and by how many deviations that, with
            the neighbouring bands, exceeds chance.
        """
        inner, outer = self._groups(heard)
        steering = phasors(times.astype(np.float32)[:, None] * self._correlator.radians_per_sample)
        mixing = np.vstack([inner, outer @ inner])
        powers = np.zeros((len(free), len(mixing), BANDS), np.float32)
        for part, frames in self._parts(free):
            beams = mixing @ (part.spectra * steering).view(np.float32)
            beams = beams.reshape(*beams.shape[:2], BANDS, -1)
            np.einsum("...k,...k->...", beams, beams, out=powers[frames])
        parts, wholes = powers[:, : len(inner)], powers[:, len(inner) :]
        evidence = wholes.sum(axis=1) - parts.sum(axis=1)
        products = np.square(outer @ parts).sum(axis=1) - np.square(parts).sum(axis=1)
        chance = products.clip(0) @ _BLUR**2 / (steering.shape[1] / BANDS / 2)
        return evidence, evidence @ _BLUR / np.sqrt(chance + 1e-20)

    def _parts(self, free: Floats) -> Iterator[tuple[_Slice, slice]]:
        """The slices that have a free cell, each with its frames' place in the window."""
        count = len(free) // len(self._slices)
        for index in np.flatnonzero(free.reshape(len(self._slices), -1).any(axis=1)):
            yield self._slices[index], slice(index * count, (index + 1) * count)

    def _groups(self, heard: Bools) -> tuple[Floats, Floats]:
        """Arrays against each other where several share a clock; else microphones in each node."""
        arrays = self._geometry.array_of_mic
        linked = heard & self.locked
        if len(members := np.unique(arrays[linked])) > 1:
            inner = _members(arrays, members) * linked
            return inner, np.ones((1, len(inner)), np.float32)
        nodes = self._geometry.node_of_mic[heard]
        return np.eye(len(heard), dtype=np.float32)[heard], _members(nodes, np.unique(nodes))

    def _correlate(self, cross: Complexes) -> Floats:
        cross[~self._comparable] = 0
        return self._correlator.correlations(cross)


def _members(labels: Ints, groups: Ints) -> Floats:
    return (labels == groups[:, None]).astype(np.float32)
