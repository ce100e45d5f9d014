"""The dictionary H = Φ + Γ of equation 6: the modelled atoms, and what was learned beyond them."""

from dataclasses import replace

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

_REACH = 1.2  # of a lesson, in grid spacings
_REACH_ROWS = 1.3
_LOCAL_PRIOR, _LOCAL_MEMORY = 0.4, 8.0  # in lessons
_SHARED_PRIOR, _SHARED_MEMORY = 3.0, 300.0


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
    def __init__(self, atoms: Atoms, grid: Grid) -> None:
        self.atoms, self.grid = atoms, grid
        self._shared = Correction((*atoms.peak.shape[:2], 1), _SHARED_PRIOR, _SHARED_MEMORY)
        self._local = Correction(atoms.peak.shape, _LOCAL_PRIOR, _LOCAL_MEMORY)
        self._gain = Correction(atoms.gain.shape, _LOCAL_PRIOR, _LOCAL_MEMORY)
        self._taught = np.zeros(len(grid.points_m), bool)

    @property
    def gain(self) -> Floats:
        """``(n_nodes, n_points)``: the log of how loud each node hears each point."""
        return self.atoms.gain + self._gain.offsets

    def expect(self, sighting: Sighting, points: Ints | slice = _EVERY_POINT) -> Floats:
        """``(n, n_points)``: the contrasts that a source at each point would have given."""
        rows = np.clip(sighting.rows, 0, len(self.atoms.peak) - 1.001)
        whole = rows.astype(int)
        share = (rows - whole).astype(np.float32)[:, None]

        def read(table: Floats, points: Ints | slice) -> Floats:
            row, mic = whole, sighting.mics
            if not isinstance(points, slice):
                row, mic = row[:, None], mic[:, None]
            early = table[row, mic, points]
            return early + share * (table[row + 1, mic, points] - early)

        noise = sighting.noise[sighting.runs, None]
        expected = contrast(read(self.atoms.peak, points), read(self.atoms.mean, points), noise)
        if self._taught.any():
            expected += read(self._local.offsets, points)
            expected += read(self._shared.offsets, _EVERY_POINT)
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
        surprise = np.clip(misfit / CHANCE_MISFIT - 1.2, 0.05, 1)
        closeness *= surprise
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
            "gain": (2, *self.atoms.gain.shape),
        }:
            raise DamagedError("the learned fingerprints do not fit this site and reference")
        self._taught = taught.copy()
        self._local.offsets[..., taught], self._local.weights[..., taught] = state["local"]
        self._shared.offsets[:], self._shared.weights[:] = state["shared"]
        self._gain.offsets[:], self._gain.weights[:] = state["gain"]
