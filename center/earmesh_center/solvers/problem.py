"""What every solver takes and gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps

import numpy as np

from earmesh_center.solvers.equations import Dictionary, Gram, Numbers, Stack, power
from earmesh_protocol.arrays import Bools, Floats

_TINY = 1e-30
_LEAST_PRICE = 1e-9


@dataclass(frozen=True, eq=False)
class Problem:
    """Explain the data with few blocks of atoms."""

    equations: Dictionary | Gram
    block_size: int = 1
    """This many adjacent atoms are used together or not at all."""
    non_negative: bool = False
    fit_weight: float = 100.0
    """γ of Ke et al., equation 20: the price of misfit in blocks, once the largest correlation
    is scaled to 1. A block weaker than about ``1 / sqrt(γ)`` is left out; infinity asks for an
    exact fit."""
    sparsity: int | None = None
    """Use at most this many blocks."""
    noise: float | None = None
    """For L1L2 and BSBL: the noise's norm over the data's. By default, what BOMP leaves."""
    ar_coefficient: float = 0.0
    """For L1L2 and BSBL: the correlation of neighbouring weights of a block (bins of a `Stack`)."""
    max_steps: int = 150
    """For IHT, L1L2 and BSBL: the most iterations; for IBAL0, the most at each σ."""

    def __post_init__(self) -> None:
        correlations = self.equations.correlations
        if self.block_size < 1 or correlations.shape[-1] % self.block_size:
            raise ValueError(f"{correlations.shape[-1]} atoms make no blocks of {self.block_size}")
        if self.non_negative and correlations.dtype.kind == "c":
            raise ValueError("complex weights cannot be non-negative")
        if (
            not self.fit_weight > 0
            or self.max_steps < 1
            or (self.sparsity is not None and self.sparsity < 1)
        ):
            raise ValueError("fit_weight, max_steps and sparsity must be positive")
        if not (abs(self.ar_coefficient) < 1 and 0 <= (self.noise or 0) < 1):
            raise ValueError("ar_coefficient must lie in (-1, 1), and noise in [0, 1)")

    @property
    def price(self) -> float:
        """The least squared norm that pays for a block; the strongest can always pay it."""
        return min(max(1 / self.fit_weight, _LEAST_PRICE), 0.5)

    def block_sum(self, values: Floats) -> Floats:
        """Add up values of the weights' shape within each block."""
        if values.ndim > 1:
            values = values.sum(axis=1, keepdims=True)
        if self.block_size > 1:
            values = values.reshape(*values.shape[:-1], -1, self.block_size).sum(axis=-1)
        return values

    def block_power(self, weights: Numbers) -> Floats:
        """The squared norm of each block, of its positive part where only that may be used."""
        return self.block_sum(power(np.maximum(weights, 0) if self.non_negative else weights))

    def spread(self, values: Numbers) -> Numbers:
        """From one value a block to an array that broadcasts against the weights."""
        return values.repeat(self.block_size, axis=-1) if self.block_size > 1 else values

    def best(self, block_power: Floats) -> Bools:
        """The strongest block alone, if it is worth its price."""
        index = block_power.argmax(axis=-1, keepdims=True)
        return (np.arange(block_power.shape[-1]) == index) & (block_power > self.price)

    def strongest(self, block_power: Floats, floor: float) -> Bools:
        """The blocks above ``floor``, but no more than the sparsity allows."""
        blocks = block_power > floor
        if self.sparsity is not None and self.sparsity < block_power.shape[-1]:
            rank = -self.sparsity
            kept = np.zeros_like(blocks)
            np.put_along_axis(kept, block_power.argpartition(rank)[..., rank:], True, axis=-1)
            blocks &= kept
        return blocks

    def fit(self, blocks: Bools) -> Numbers:
        """Least squares on ``blocks``, without the atoms that would break non-negativity."""
        support = self.spread(blocks)
        weights = self.equations.fit(support)
        while self.non_negative and (lowest := weights.min()) < 0:
            worst = weights == lowest
            support = support & ~(worst.any(axis=1, keepdims=True) if worst.ndim > 1 else worst)
            weights = self.equations.fit(support)
        return weights


@dataclass(frozen=True, eq=False)
class Solution:
    weights: Numbers
    """``(n_atoms,)``, or the shape that `Stack` states; exactly zero where a block is unused."""
    residual: float
    """The misfit's norm over the data's; not a number for a `Gram` without its energy."""
    converged: bool


Solver = Callable[[Problem], Solution]


def solver(core: Callable[[Problem], tuple[Numbers, bool]]) -> Solver:
    """Make a solver of a function that may assume unit atoms and a largest correlation of 1."""

    @wraps(core)
    def solve(problem: Problem) -> Solution:
        unit, scale = _normalised(problem)
        equations = unit.equations
        if not equations.correlations.any():
            return Solution(np.zeros_like(equations.correlations), 1.0, True)
        weights, converged = core(unit)
        weights = weights * scale
        return Solution(weights, _residual(problem.equations, weights), converged)

    return solve


def _normalised(problem: Problem) -> tuple[Problem, Floats]:
    """The scaled problem, and the factor that turns its weights into the original's."""
    equations = problem.equations
    norms: Floats | float = 1.0
    if isinstance(equations, Dictionary):
        squares = power(equations.atoms).sum(axis=-2, keepdims=isinstance(equations, Stack))
        count = problem.block_sum(np.ones_like(squares))
        norms = problem.spread(np.sqrt(problem.block_sum(squares) / count + _TINY))
    peak = problem.block_power(equations.correlations / norms).max(axis=-1, keepdims=True)
    if not math.isfinite(peak.sum()):
        raise ValueError("the atoms and the data must be finite")
    peak = np.sqrt(peak + _TINY)
    if isinstance(equations, Gram):
        equations = Gram(equations.matrix, equations.correlations / peak)
    else:
        equations = type(equations)(equations.atoms / norms, equations.data / peak)
    return replace(problem, equations=equations), peak / norms


def _residual(equations: Dictionary | Gram, weights: Numbers) -> float:
    if isinstance(equations, Dictionary):
        misfit = power(equations.data - equations.forward(weights)).sum()
    else:
        explained = np.vdot(weights, 2 * equations.correlations - equations.normal(weights)).real
        misfit = max(equations.energy - explained, 0)
    return math.sqrt(misfit / equations.energy)
