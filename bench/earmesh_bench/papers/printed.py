"""Ke et al.'s pipeline as printed, and its two baselines as far as the paper describes them.

All three use the free-field atoms of equation 2, one for each cell, and answer with a cell's
centre. They are given audio that begins exactly when the source does.
"""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import scipy.fft
from scipy.signal import fftconvolve

from earmesh_center.geometry import Geometry
from earmesh_center.solvers import SOLVERS, Dictionary, Problem
from earmesh_protocol.arrays import Floats, Ints
from earmesh_protocol.codec.feature import FRAME_SAMPLES, across_frames, frame_means
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.site import Site

_N_PROJECTIONS = 64  # a microphone: as many numbers as the other two methods use


class Method(Protocol):
    def locate_m(self, audio: Floats) -> Floats:
        """The source's position, from ``(n_samples, n_mics)`` as long as the reference."""


def two_step_dct(signals: Floats) -> Floats:
    """Equations 7 to 10, from ``(n_signals, n_samples)`` to ``(n_signals, n_frames)``."""
    means = frame_means(np.ascontiguousarray(signals).reshape(len(signals), -1, FRAME_SAMPLES))
    return means @ across_frames(means.shape[1]).T


def two_level_fft(signals: Floats) -> Floats:
    """The same with the magnitudes of an FFT in place of each DCT."""
    frames = signals.reshape(len(signals), -1, FRAME_SAMPLES) * np.hamming(FRAME_SAMPLES)
    magnitudes = np.abs(scipy.fft.rfft(frames.astype(np.float32)))
    return np.abs(scipy.fft.fft(magnitudes.mean(axis=-1) / (magnitudes.max(axis=-1) + 1e-30)))


class Convex:
    """Algorithm 1: random projections of the waveforms, and basis pursuit."""

    def __init__(self, site: Site, reference: Floats) -> None:
        self._cells_m, delays = _cells(site)
        shape = (_N_PROJECTIONS, len(reference))
        self._projections = np.random.default_rng(0).standard_normal(shape, np.float32)
        padded = np.pad(self._projections, ((0, 0), (0, delays.max())))
        by_delay = fftconvolve(padded, reference[None, ::-1], "valid", axes=1).T
        self._atoms = _unit_columns(by_delay[delays] / np.maximum(delays, 1)[..., None])

    def locate_m(self, audio: Floats) -> Floats:
        data = (self._projections @ audio).T.ravel().astype(float)
        problem = Problem(Dictionary(self._atoms, data), non_negative=True)
        return self._cells_m[SOLVERS["l1l2"](problem).weights.argmax()]


class Greedy:
    """Algorithm 2: two-level FFT features, and orthogonal matching pursuit."""

    def __init__(self, site: Site, reference: Floats) -> None:
        self._cells_m, delays = _cells(site)
        self._atoms = _feature_atoms(two_level_fft, reference, delays)

    def locate_m(self, audio: Floats) -> Floats:
        data = two_level_fft(audio.T).ravel().astype(float)
        problem = Problem(Dictionary(self._atoms, data), non_negative=True, sparsity=1)
        return self._cells_m[SOLVERS["bomp"](problem).weights.argmax()]


class Proposed:
    """Two-step DCT features, IBAL0 with its exact projection, and learning from its own fixes."""

    def __init__(self, site: Site, reference: Floats) -> None:
        self._cells_m, delays = _cells(site)
        self._atoms = _feature_atoms(two_step_dct, reference, delays)
        self._a, self._b = np.eye(len(delays)), self._atoms.copy()

    def locate_m(self, audio: Floats) -> Floats:
        data = two_step_dct(audio.T).ravel().astype(float)
        data /= np.linalg.norm(data)
        problem = Problem(Dictionary(self._atoms, data), fit_weight=math.inf, sparsity=1)
        code = SOLVERS["ibal0"](problem).weights
        self._a += np.outer(code, code)
        self._b += np.outer(data, code)
        for j in np.flatnonzero(code):  # equation 24; the other atoms would not move
            u = self._atoms[:, j] + (self._b[:, j] - self._atoms @ self._a[:, j]) / self._a[j, j]
            self._atoms[:, j] = u / max(np.linalg.norm(u), 1)
        return self._cells_m[np.abs(code).argmax()]


METHODS: dict[str, Callable[[Site, Floats], Method]] = {
    "Algorithm 1": Convex,
    "Algorithm 2": Greedy,
    "as printed": Proposed,
}


def _cells(site: Site) -> tuple[Floats, Ints]:
    """The cells' centres, and the delay from each to each microphone in whole samples."""
    geometry = Geometry.of(site)
    cells_m = geometry.cell_centres_m(site.area.cell).reshape(-1, 3)
    return cells_m, np.rint(geometry.travel_time_s(cells_m) * RATE_HZ).astype(int)


def _feature_atoms(feature: Callable[[Floats], Floats], reference: Floats, delays: Ints) -> Floats:
    """Equation 3. Both features ignore a signal's scale, so only the delays count."""
    latest = delays.max()
    padded = np.pad(reference.astype(np.float32), (latest, 0))
    delayed = (padded[None, latest - delay :][:, : len(reference)] for delay in range(latest + 1))
    return _unit_columns(np.concatenate([feature(signal) for signal in delayed])[delays])


def _unit_columns(values: Floats) -> Floats:
    """From ``(n_cells, n_mics, n_values)`` to one column for each cell."""
    atoms = values.reshape(len(values), -1).T.astype(float)
    return atoms / np.linalg.norm(atoms, axis=0)
