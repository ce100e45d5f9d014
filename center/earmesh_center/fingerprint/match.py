"""From a sighting to a position: sparse recovery over the cells, then refinement between them."""

import math
from dataclasses import dataclass

import numpy as np

from earmesh_center import solvers
from earmesh_center.fingerprint.dictionary import CHANCE_MISFIT, Dictionary
from earmesh_center.fingerprint.follower import Sighting
from earmesh_center.fingerprint.grid import Grid
from earmesh_protocol.arrays import Floats

_SHORTLIST_ATOMS = 48
_FIT_WEIGHT = 20.0
_MAX_STARTS = 3
_LEVEL_WEIGHT = 2.5
"""A node's loudness over the noise counts as much as this many squared frames."""
_ALIKE_FRAMES = 2.5
"""Neighbouring frames and microphones err alike, so this many count as one."""
_CHANCE_EVIDENCE = 12.0
"""The log likelihood ratio that the best atom of a wrong dictionary can reach."""
_WRONG_ROOM_M = 0.15  # how far walls that are a little off move a fix, times the lost trust
_FLOOR_SPACINGS = 0.05  # what interpolating between atoms costs


@dataclass(frozen=True, eq=False)
class Match:
    position_m: Floats  # (3,)
    covariance_m2: Floats  # (3, 3)
    strength: float
    ambiguous: bool


@dataclass(frozen=True, eq=False)
class Equations:
    """``data ≈ trust * patterns + levels``, less the mean atom and all that is unknown of a run.

    The room's pattern may be wrong, so it counts only as far as the data bear it out: the trust
    is fitted, between 0 and 1. Loudness falls with distance in any room.
    """

    data: Floats  # (n,)
    patterns: Floats  # (n, n_points)
    levels: Floats  # (n, n_nodes), to be multiplied by the gains
    gains: Floats  # (n_nodes, n_points)

    def misfits(self) -> tuple[Floats, Floats]:
        """Each point's squared misfit, and its trust."""
        with_levels = np.einsum("np,np->p", self.levels.T @ self.patterns, self.gains)
        match = self.data @ self.patterns - with_levels
        energy = np.einsum("np,np->p", self.patterns, self.patterns) + 1e-9
        trust = np.clip(match / energy, 0, 1)
        pull = self.levels.T @ self.levels @ self.gains - 2 * (self.data @ self.levels)[:, None]
        plain = self.data @ self.data + np.einsum("np,np->p", pull, self.gains)
        return np.maximum(plain - trust * (2 * match - trust * energy), 1e-9), trust


@dataclass(frozen=True, eq=False)
class _Fit:
    position_m: Floats
    residual: Floats
    curvature: Floats  # (3, 3), JᵀJ
    trust: float

    @property
    def misfit(self) -> float:
        return float(self.residual @ self.residual)


def match(dictionary: Dictionary, sighting: Sighting, solver: solvers.Solver) -> Match:
    grid = dictionary.grid
    equations = centred_equations(dictionary, sighting)
    misfits, trusts = equations.misfits()
    misfits[~grid.allowed] = np.inf
    starts_m = _recover(equations, grid, misfits, trusts[misfits.argmin()], solver)
    fit = min((_refine(equations, grid, start_m) for start_m in starts_m), key=lambda f: f.misfit)
    variance = _variance(equations, fit.residual)

    # Near the best place the posterior is Gaussian, and the grid samples the rest of it. The
    # dictionary may also be wrong, and then the source is anywhere.
    offsets_m = grid.points_m - fit.position_m
    distance_m = np.linalg.norm(offsets_m, axis=1)
    lead = max(float(np.median(misfits[grid.allowed])) - fit.misfit, 0) / variance
    n_frames = len(set(zip(sighting.runs.tolist(), sighting.ages.tolist(), strict=True)))
    evidence = n_frames / 2 * math.log1p(lead / n_frames)  # few frames prove little: Student's t
    doubt = 1 / (1 + np.exp(min(evidence - _CHANCE_EVIDENCE, 50)))
    odds = np.exp(np.minimum((fit.misfit - misfits) / (2 * variance), 10))
    odds *= distance_m > grid.spacing_m
    elsewhere = (1 - doubt) * odds / (odds.sum() + 1) + doubt * grid.allowed / grid.allowed.sum()
    spread_m2 = (offsets_m.T * elsewhere) @ offsets_m
    searched = np.diag(grid.geometry.searched)
    bias_m = np.hypot(_FLOOR_SPACINGS * grid.spacing_m, _WRONG_ROOM_M * (1 - fit.trust))
    local_m2 = np.linalg.inv(fit.curvature / variance + np.eye(3) / grid.cell_m**2)
    return Match(
        position_m=fit.position_m,
        covariance_m2=spread_m2 + searched @ (local_m2 + np.eye(3) * bias_m**2),
        strength=math.sqrt(2 * evidence),
        ambiguous=bool(elsewhere[distance_m > 2 * grid.cell_m].sum() > 0.1),
    )


def _variance(equations: Equations, residual: Floats) -> float:
    """The variance of a frame that tells places apart, raised for the errors that frames share.

    What exceeds chance comes of a wrong dictionary, and does not average out.
    """
    telling = np.einsum("np,np->n", equations.patterns, equations.patterns) + 1e-9
    misfit = max(float(telling @ residual**2 / telling.sum()), CHANCE_MISFIT / 2)
    return misfit * _ALIKE_FRAMES * max(misfit / CHANCE_MISFIT, 1)


def centred_equations(dictionary: Dictionary, sighting: Sighting) -> Equations:
    grid, n_frames = dictionary.grid, len(sighting.contrast)
    sample = np.random.default_rng(0).choice(len(grid.points_m), 24)
    evenly = np.full(len(sample), 1 / len(sample))
    sighting = dictionary.align(sighting, sample, evenly)
    weights, _, slopes = dictionary.linearise(sighting, sample, evenly)

    # One more row a node: its noise level is the room's, which is unknown, less its own gain.
    nodes, runs = sighting.best_runs()
    level_rows = np.zeros((len(nodes), slopes.shape[1] + 1))
    level_rows[np.arange(len(nodes)), 4 * runs + 1] = level_rows[:, -1] = -_LEVEL_WEIGHT
    basis = np.linalg.qr(np.vstack([np.pad(slopes, ((0, 0), (0, 1))), level_rows]))[0]
    basis = basis.astype(np.float32)

    expected = dictionary.expect(sighting)
    mean = expected.mean(axis=1)
    patterns = np.zeros((len(basis), expected.shape[1]), np.float32)
    np.subtract(expected, mean[:, None], out=patterns[:n_frames])
    patterns[:n_frames] *= weights[:, None].astype(np.float32)
    data = np.zeros(len(basis), np.float32)
    data[:n_frames] = weights * (sighting.contrast - mean)
    data[-len(nodes) :] = _LEVEL_WEIGHT * sighting.noise[runs, 0]
    levels = np.zeros((len(basis), grid.geometry.n_nodes), np.float32)
    levels[np.arange(-len(nodes), 0), nodes] = -_LEVEL_WEIGHT
    for values in (data, patterns, levels):
        values -= basis @ (basis.T @ values)
    return Equations(data, patterns, levels, dictionary.gain)


def _recover(
    equations: Equations, grid: Grid, misfits: Floats, trust: float, solver: solvers.Solver
) -> list[Floats]:
    """The centres of the strongest blocks of the sparse solution, among the likeliest cells."""
    cell_misfits = misfits[grid.blocks].min(axis=1)
    block_size = grid.blocks.shape[1]
    cells = np.argsort(cell_misfits)[: _SHORTLIST_ATOMS // block_size]
    points = grid.blocks[cells[np.isfinite(cell_misfits[cells])]].ravel()
    atoms = trust * equations.patterns[:, points] + equations.levels @ equations.gains[:, points]
    # Equation 5's weights add up to 1; a constant row says so.
    unit = np.linalg.norm(atoms, axis=0).mean() + 1e-6
    atoms = np.vstack([atoms, np.full(len(points), unit)]) * grid.allowed[points]
    problem = solvers.Problem(
        solvers.Dictionary(atoms.astype(float), np.append(equations.data, unit).astype(float)),
        block_size=block_size,
        non_negative=True,
        fit_weight=_FIT_WEIGHT,
        sparsity=_MAX_STARTS,
    )
    weights = solver(problem).weights.real.reshape(-1, block_size)
    blocks = zip(weights, grid.points_m[points].reshape(-1, block_size, 3), strict=True)
    starts_m = [weight @ points_m / weight.sum() for weight, points_m in blocks if weight.any()]
    return starts_m or [grid.points_m[misfits.argmin()]]


def _refine(equations: Equations, grid: Grid, position_m: Floats) -> _Fit:
    """Gauss-Newton steps on interpolated atoms."""
    fits = []
    for _ in range(5):
        position_m = np.clip(position_m, *grid.geometry.bounds_m)
        patch = grid.patch(position_m)
        weights = patch.weights(position_m)
        pattern = equations.patterns[:, patch.points] @ weights
        level = equations.levels @ (equations.gains[:, patch.points] @ weights)
        rest = equations.data - level[:, 0]
        trust = np.clip(rest @ pattern[:, 0] / (pattern[:, 0] @ pattern[:, 0] + 1e-9), 0, 1)
        residual, slopes = rest - trust * pattern[:, 0], (trust * pattern + level)[:, 1:]
        curvature = slopes.T @ slopes
        fits.append(_Fit(position_m, residual, curvature, float(trust)))
        move_m = np.linalg.solve(curvature + 1e-6 * np.eye(3), residual @ slopes)
        move_m = move_m.clip(-grid.spacing_m / 2, grid.spacing_m / 2)
        position_m = position_m + move_m
        if np.abs(move_m).max() < 1e-3 or grid.geometry.is_excluded(position_m):
            break
    return min(fits, key=lambda fit: fit.misfit)
