"""The spectral model as the pipeline drives it: scan the lattice, place atoms, recover, vote."""

import logging
import math
from collections import deque

import numpy as np

from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.model import Fix, Step
from earmesh_center.options import MAX_SOURCES, Options
from earmesh_center.spectral import frames
from earmesh_center.spectral.evidence import Evidence, Talker, talkers
from earmesh_center.spectral.lattice import SCAN_FRAMES, greens, lattice_of
from earmesh_center.spectral.recovery import AR_SOLVERS, vote
from earmesh_center.spectral.scan import Scan, peaks_m
from earmesh_protocol.arrays import Complexes, Floats
from earmesh_protocol.constants import BLOCK_S
from earmesh_protocol.errors import InputError
from earmesh_protocol.site import Site

_SCAN_STEPS = SCAN_FRAMES // frames.FRAMES_A_STEP
_PEAKS, _SPARE_PEAKS, _CELLS = 16, 4, 36
_SAME_ATOM_M = 0.025
_MISFITS_TO_WARN = 8  # windows in a row; a crowd's onset can spoil a few
_LEAST_CELL_M = 0.25  # the centres of smaller cells would only crowd around the scan's peaks
_APART_CELLS, _APART_M = 0.66, (0.2, 0.33)  # nearer to a stronger talker lie its side lobes
_NEAR_M, _NEAR_SIGMA_M = 0.2, 0.025
"""Beside a microphone, that one outweighs the others, and atoms change little with the place."""

logger = logging.getLogger(__name__)


class SpectralModel:
    """Each frame is solved once, on atoms at the scan's peaks and at the likeliest cells' centres.

    Raises `InputError` for a site that has no room or would take too much memory.
    """

    def __init__(self, site: Site, geometry: Geometry, options: Options) -> None:
        if options.structure == "ar" and options.solver not in AR_SOLVERS:
            raise InputError(f"--structure ar needs --solver {' or '.join(AR_SOLVERS)}")
        self._geometry, self._options = geometry, options
        self._lattice = lattice_of(site)
        self._cells_m = geometry.cell_centres_m(max(site.area.cell, _LEAST_CELL_M)).reshape(-1, 3)
        self._apart_m = float(np.clip(_APART_CELLS * site.area.cell, *_APART_M))
        self._names = [node.name for node in site.nodes]
        self._warned: set[str] = set()
        self._scan: Scan | None = None
        self._pending: list[tuple[float, Complexes]] = []
        self._evidence: deque[tuple[float, Evidence]] = deque()
        self._end_s = -np.inf
        self._n_steps = self._n_misfits = 0
        self._clock_sigma_s = 0.0

    def push(self, step: Step) -> None:
        for name, feed in zip(self._names, step.feeds, strict=True):
            if feed and not feed.stream.audio:
                self._warn_once(
                    f"node {name!r} is left out: --model spectral needs its --payload full"
                )
        mics = frames.mics_in_phase(step, self._geometry)
        is_next = step.end_s - self._end_s < 1.5 * BLOCK_S
        if self._scan is None or not is_next or (mics != self._scan.mics).any():
            self._solve()
            n_steps = min(self._options.window_steps or _SCAN_STEPS, _SCAN_STEPS)
            self._scan = Scan(self._lattice, mics, n_steps) if mics.sum() > 1 else None
        self._end_s = step.end_s
        if self._scan is None:
            return
        self._n_steps += 1
        used = np.unique(self._geometry.node_of_mic[mics])
        sigmas_s = [feed.clock.sigma_s for node in used if (feed := step.feeds[node])]
        self._clock_sigma_s = max(sigmas_s) if len(used) > 1 else 0.0
        spectra = frames.spectra_of(step, self._geometry, self._lattice.bins)
        spectra[:, ~spectra[..., mics].any(axis=0).all(axis=-1)] = 0  # a node had not yet begun
        whitened = spectra @ self._scan.whitener.mT
        self._scan.push(whitened)
        self._pending.append((step.end_s, whitened))
        if len(self._pending) == _SCAN_STEPS:
            self._solve()

    def locate(self) -> list[Fix]:
        self._solve()
        n_steps = min(self._n_steps, self._options.window_steps or self._n_steps)
        if self._options.window_steps:
            start_s = self._end_s - (self._options.window_steps - 0.5) * BLOCK_S
            while self._evidence and self._evidence[0][0] < start_s:
                self._evidence.popleft()
        if not self._evidence:
            return []
        count, duration_s = self._options.n_sources, n_steps * BLOCK_S
        found = talkers(self._joined(), self._apart_m, duration_s)
        if heard := [talker for talker in found if talker.is_heard]:
            self._n_misfits = self._n_misfits + 1 if math.isinf(heard[0].sigma_m) else 0
        if self._n_misfits >= (_MISFITS_TO_WARN if self._options.window_steps else 1):
            self._warn_once(
                "the echoes do not fit the site's room, so sources are marked ambiguous: check"
                " the room's size and the microphones' places, or use --model timing"
            )
        return [
            self._fix(talker, duration_s)
            for talker in found
            if (count or talker.is_heard) and not self._geometry.is_excluded(talker.position_m)
        ][: count or MAX_SOURCES]

    def _fix(self, talker: Talker, duration_s: float) -> Fix:
        geometry = self._geometry
        nearness = math.exp(-distances_m(talker.position_m, geometry.mics_m).min() / _NEAR_M)
        clock_m = self._clock_sigma_s * geometry.speed_m_s
        variance_m2 = math.hypot(talker.sigma_m, clock_m, _NEAR_SIGMA_M * nearness) ** 2
        off_centre_m = talker.position_m - geometry.bounds_m.mean(axis=0)
        anywhere_m2 = np.ptp(geometry.bounds_m, axis=0) ** 2 / 12 + off_centre_m**2
        return Fix(
            talker.position_m,
            covariance_m2=np.diag(np.minimum(variance_m2, anywhere_m2) * geometry.searched),
            strength=talker.score,
            time_s=talker.time_s,
            duration_s=duration_s,
            ambiguous=math.isinf(talker.sigma_m),
        )

    def _solve(self) -> None:
        """Turn the frames that wait into evidence."""
        if self._scan is None or not self._pending:
            return
        lattice, options = self._lattice, self._options
        ends_s, parts = zip(*self._pending, strict=True)
        self._pending = []
        places_m = self._places_m(self._scan.weights())
        atoms = self._scan.whitener @ greens(lattice.images, places_m, lattice.bins)
        spectra = np.concatenate(parts, axis=1)
        if not spectra.any():
            return
        scores, wins = vote(atoms, spectra, lattice.bins.start, options.solver, options.structure)
        times_s = np.add.outer(ends_s, frames.DELAYS_S).ravel()
        voted = scores.sum(axis=0) > 0
        shares = np.maximum(scores[:, voted], 0)
        evidence = Evidence(
            places_m[voted],
            scores.sum(axis=0)[voted],
            wins.sum(axis=0)[voted],
            times_s @ shares / shares.sum(axis=0, dtype=float),
        )
        self._evidence.append((ends_s[-1], evidence))
        if options.window_steps is None:
            self._evidence = deque([(ends_s[-1], self._joined())])

    def _places_m(self, weights: Floats) -> Floats:
        count = max(_PEAKS, _SPARE_PEAKS + (self._options.n_sources or 0))
        peaks = peaks_m(self._lattice, weights, count)
        order = np.argsort(-weights.ravel()[self._lattice.index_of(self._cells_m)], kind="stable")
        cells_m = self._cells_m[order[:_CELLS]]
        return np.concatenate(
            [peaks, cells_m[distances_m(cells_m, peaks).min(axis=1) > _SAME_ATOM_M]]
        )

    def _joined(self) -> Evidence:
        evidence = Evidence.join(part for _, part in self._evidence)
        return evidence.merged(self._lattice.index_of(evidence.places_m))

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)
