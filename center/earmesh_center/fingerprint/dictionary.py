"""The dictionary H = Φ + Γ of equation 6: the modelled atoms, and what was learned beyond them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from earmesh_center.fingerprint.atoms import ROWS_PER_FRAME, Atoms, contrast
from earmesh_center.fingerprint.follower import Sighting
from earmesh_center.fingerprint.grid import Grid
from earmesh_center.state import DamagedError, State
from earmesh_protocol.arrays import Floats, Ints

CHANCE_MISFIT = 0.02
"""The squared error of one frame's contrast that comes of its phase, which atoms do not keep."""

_EVERY_POINT = slice(None)
_ERRATIC_SPREAD = 6.0  # the error of a wholly erratic frame over that of the others
_STEP = 0.05  # of the finite differences
_PRIORS = np.array([0.05, 0.05, 1.0, 10.0])
"""How hard a run's shift, noise level, noise colour and offset are held, in frames' worth."""
_LONGEST_MOVE = np.array([1.0, 0.8, 0.4])

_REACH, _REACH_ROWS = 1.2, 1.3  # of a lesson, in grid spacings and in rows
_USUAL_MISFIT, _LEAST_SURPRISE = 1.2, 0.05  # over chance; in lessons
_LOCAL_PRIOR, _LOCAL_MEMORY = 0.4, 8.0  # in lessons
_SHARED_PRIOR, _SHARED_MEMORY = 3.0, 300.0
_AGREEMENT_PRIOR, _AGREEMENT_KEPT = 5.0, 0.998  # in squared contrast; the share kept a lesson
_CREDIBLE = (0.45, 0.75)  # the share of Φ that lessons bear out, to keep none and all of it


class Correction:
    """A part of Γ, and the diagonal A of equation 24 for each of its entries."""

    def __init__(self, shape: tuple[int, ...], prior: float, memory: float) -> None:
        self.offsets, self.weights = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self._prior, self._memory = prior, memory

    def update(self, index: tuple[Ints, ...], code: Floats, residual: Floats) -> None:
        """Equation 24 for one more lesson, which is all that ``b - H a`` still holds.

        Dividing by the row sum of A, not its diagonal entry, lets all the atoms in use move at
        once without overshooting.
        """
        weights = self.weights[index] * (1 - code / self._memory) + code
        self.weights[index] = weights
        self.offsets[index] += code * residual / (weights + self._prior)


class Dictionary:
    """Γ has a part for each point, one that all points share, and one for the nodes' gains."""

    def __init__(self, atoms: Atoms, grid: Grid) -> None:
        self.atoms, self.grid = atoms, grid
        self._shared = Correction((*atoms.peak.shape[:2], 1), _SHARED_PRIOR, _SHARED_MEMORY)
        self._local = Correction(atoms.peak.shape, _LOCAL_PRIOR, _LOCAL_MEMORY)
        self._gain = Correction(atoms.gain.shape, _LOCAL_PRIOR, _LOCAL_MEMORY)
        self._taught = np.zeros(len(grid.points_m), bool)
        self._agreement = np.full(2, _AGREEMENT_PRIOR)  # of Φ with the lessons, and with itself

    @property
    def gain(self) -> Floats:
        """``(n_nodes, n_points)``: the log of how loud each node hears each point."""
        return self.atoms.gain + self._gain.offsets

    @property
    def _credit(self) -> float:
        """How much of Φ's pattern is kept. A wrong room's is finer than Γ could undo."""
        return float(np.interp(self._agreement[0] / self._agreement[1], _CREDIBLE, (0, 1)))

    @cached_property
    def _typical(self) -> list[Floats]:
        """The peak and mean of an atom with no place, each ``(n_rows, n_mics, 1)``."""
        tables = self.atoms.peak, self.atoms.mean
        return [np.exp(np.log(t[..., ::7] + 1e-6).mean(axis=-1, keepdims=True)) for t in tables]

    def expect(self, sighting: Sighting, points: Ints | slice = _EVERY_POINT) -> Floats:
        """``(n, n_points)``: the contrasts that a source at each point would have given."""
        expected = _contrasts((self.atoms.peak, self.atoms.mean), sighting, points)
        if self._taught.any():
            if (credit := self._credit) < 1:
                expected = credit * expected + (1 - credit) * _contrasts(self._typical, sighting)
            expected += _read(self._local.offsets, sighting, points)
            expected += _read(self._shared.offsets, sighting)
        return expected

    def linearise(self, sighting: Sighting, points: Ints, code: Floats) -> tuple[Floats, ...]:
        """Compare with a blend of atoms, and allow for what a run does not know of itself.

        Returns
        -------
        weights : (n,)
            Low for frames that no atom predicts well. The other two are multiplied by them.
        residual : (n,)
        slopes : (n + 4 n_runs, 4 n_runs)
            Against each run's shift, noise level, noise colour and offset; then their priors.
        """
        rows, noise = sighting.rows, sighting.noise
        expected, late, early, louder, darker = (
            self.expect(replace(sighting, rows=rows + shift, noise=noise + more), points) @ code
            for shift, *more in [(0, 0, 0), (0.5, 0, 0), (-0.5, 0, 0), (0, _STEP, 0), (0, 0, _STEP)]
        )
        columns = [late - early, (louder - expected) / _STEP, (darker - expected) / _STEP]
        erratic = np.interp(rows, np.arange(len(self.atoms.erratic)), self.atoms.erratic)
        weights = 1 / np.hypot(1, _ERRATIC_SPREAD * erratic * (1 - columns[2]))
        slopes = np.zeros((len(rows), len(noise), 4))
        slopes[np.arange(len(rows)), sighting.runs] = np.column_stack(
            [*columns, np.ones(len(rows))]
        )
        slopes = slopes.reshape(len(rows), -1) * weights[:, None]
        priors = np.diag(np.tile(np.sqrt(_PRIORS), len(noise)))
        return weights, weights * (sighting.contrast - expected), np.vstack([slopes, priors])

    def align(self, sighting: Sighting, points: Ints, code: Floats) -> Sighting:
        """Gauss-Newton steps of each run's shift and noise towards a blend of atoms."""
        for _ in range(2):
            _, residual, slopes = self.linearise(sighting, points, code)
            pull = residual @ slopes[: len(residual)]
            moves = np.linalg.solve(slopes.T @ slopes, pull).reshape(-1, 4)[:, :3]
            moves = moves.clip(-_LONGEST_MOVE, _LONGEST_MOVE)
            rows = sighting.rows + moves[sighting.runs, 0]
            sighting = replace(sighting, rows=rows, noise=sighting.noise + moves[:, 1:])
        return sighting

    def learn(self, sighting: Sighting, position_m: Floats) -> None:
        """Move the atoms near a known position towards what was heard from there."""
        patch = self.grid.patch(position_m)
        blend = patch.weights(position_m)[:, 0]
        sighting = self.align(sighting, patch.points, blend)
        spacings = np.linalg.norm(self.grid.points_m - position_m, axis=1) / self.grid.spacing_m
        near = np.flatnonzero(spacings < 2.5 * _REACH)
        closeness = np.exp(-0.5 * (spacings[near] / _REACH) ** 2)
        self._taught[near] = True

        # Where the atoms are right already, the residual is chance, and would only blur them.
        weights, residual, _ = self.linearise(sighting, patch.points, blend)
        misfit = residual @ residual / (weights @ weights)
        surprise = np.clip(misfit / CHANCE_MISFIT - _USUAL_MISFIT, _LEAST_SURPRISE, 1)
        closeness *= surprise

        typical = _contrasts(self._typical, sighting)[:, 0]
        modelled = _contrasts((self.atoms.peak, self.atoms.mean), sighting, patch.points) @ blend
        departures = weights * np.array([sighting.contrast - typical, modelled - typical])
        self._agreement = _AGREEMENT_KEPT * self._agreement + departures @ departures[1]

        nodes, runs = sighting.best_runs()
        quieter = sighting.noise[runs, 0] + self.gain[nodes[:, None], patch.points] @ blend
        self._gain.update((nodes[:, None], near), closeness, quieter.mean() - quieter[:, None])

        for run in range(len(sighting.nodes)):  # one at a time, as repeats share their rows
            part = sighting.run(run)
            rows = np.floor(part.rows).astype(int)[:, None] + np.arange(ROWS_PER_FRAME) - 1
            overlap = np.exp(-0.5 * ((rows - part.rows[:, None]) / _REACH_ROWS) ** 2)
            frame, tap = np.nonzero((rows >= 0) & (rows < len(self.atoms.peak)))
            index = rows[frame, tap, None], part.mics[frame, None]
            for correction, points, code in (
                (self._shared, np.zeros(1, int), surprise),
                (self._local, near, closeness),
            ):
                residual = part.contrast - self.expect(part, patch.points) @ blend
                correction.update(
                    (*index, points), overlap[frame, tap, None] * code, residual[frame, None]
                )

    def state(self) -> State:
        """A copy of what was learned, for the points that have been taught."""
        if not self._taught.any():
            return {}
        local = [table[..., self._taught] for table in (self._local.offsets, self._local.weights)]
        return {
            "taught": self._taught.copy(),
            "local": np.array(local, np.float16),
            "shared": np.array([self._shared.offsets, self._shared.weights]),
            "agreement": self._agreement.copy(),
            "gain": np.array([self._gain.offsets, self._gain.weights]),
        }

    def restore(self, state: State) -> None:
        taught = state.get("taught", np.zeros(0))
        shapes = {name: array.shape for name, array in state.items()}
        rows_and_mics = self.atoms.peak.shape[:2]
        if taught.dtype != bool or shapes != {
            "taught": self._taught.shape,
            "local": (2, *rows_and_mics, taught.sum()),
            "shared": (2, *rows_and_mics, 1),
            "agreement": (2,),
            "gain": (2, *self.atoms.gain.shape),
        }:
            raise DamagedError("the learned fingerprints do not fit this site and reference")
        self._taught, self._agreement = taught.copy(), state["agreement"].copy()
        self._local.offsets[..., taught], self._local.weights[..., taught] = state["local"]
        self._shared.offsets[:], self._shared.weights[:] = state["shared"]
        self._gain.offsets[:], self._gain.weights[:] = state["gain"]


def _read(table: Floats, sighting: Sighting, points: Ints | slice = _EVERY_POINT) -> Floats:
    """``(n, n_points)`` from a table of the atoms' shape, interpolated between its rows."""
    rows = sighting.rows.clip(0, len(table) - 1.001)
    whole, mics = rows.astype(int), sighting.mics
    share = (rows - whole).astype(np.float32)[:, None]
    if not isinstance(points, slice):
        whole, mics = whole[:, None], mics[:, None]
    early = table[whole, mics, points]
    return early + share * (table[whole + 1, mics, points] - early)


def _contrasts(
    tables: Sequence[Floats], sighting: Sighting, points: Ints | slice = _EVERY_POINT
) -> Floats:
    peak, mean = (_read(table, sighting, points) for table in tables)
    return contrast(peak, mean, sighting.noise[sighting.runs, None])
