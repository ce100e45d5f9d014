"""Block orthogonal matching pursuit (Eldar, Kuppinger and Bölcskei, 2010)."""

from dataclasses import replace

import numpy as np

from earmesh_center.solvers.equations import Dictionary, Numbers
from earmesh_center.solvers.problem import Problem, solver


@solver
def bomp(problem: Problem) -> tuple[Numbers, bool]:
    """Add the block that best matches the residual and refit, until none is worth its price."""
    equations = problem.equations
    scores = problem.block_power(equations.correlations)
    limit = problem.sparsity or scores.shape[-1]
    if isinstance(equations, Dictionary):
        limit = min(limit, max(1, equations.atoms.shape[-2] // problem.block_size))
    blocks = np.zeros(scores.shape, bool)
    weights = np.zeros_like(equations.correlations)
    for _ in range(limit):
        scores[blocks] = 0
        best = problem.best(scores)
        if not best.any():
            break
        blocks |= best
        weights = problem.fit(blocks)
        scores = problem.block_power(equations.correlations - equations.normal(weights))
    return weights, True


def noise_of(problem: Problem) -> float:
    """The noise's norm over the data's: as stated, or else what BOMP leaves unexplained."""
    if problem.noise is not None:
        return problem.noise
    return bomp(replace(problem, equations=problem.equations.explicit())).residual
