"""Accelerated iterative hard thresholding: Asaei et al. (2014), equation 7."""

import math

import numpy as np

from earmesh_center.solvers.equations import Numbers, power
from earmesh_center.solvers.problem import Problem, solver
from earmesh_protocol.arrays import Floats

_TOLERANCE = 1e-3


@solver
def iht(problem: Problem) -> tuple[Numbers, bool]:
    """Gradient steps with Nesterov's momentum, each cut back to the blocks worth their price.

    The step is the inverse of the curvature along the gradient, so no Lipschitz constant is
    needed. On coherent atoms, admitting every block that passes the threshold admits each true
    block's neighbours too. So one enters a step, once its gradient outweighs that of those in use.
    """
    correlations, normal = problem.equations.correlations, problem.equations.normal
    weights = point = np.zeros_like(correlations)
    blocks = problem.block_power(weights) > 0
    momentum, converged = 1.0, False
    for _ in range(problem.max_steps):
        descent = correlations - normal(point)
        outside = problem.block_power(descent) * ~blocks
        inside = _total(problem.block_sum(power(descent)) * blocks)
        entering = problem.best(outside) & (outside >= inside)
        descent *= problem.spread(blocks | entering)
        step = _total(power(descent)) / (_total((descent.conj() * normal(descent)).real) + 1e-30)
        moved = point + step * descent
        blocks = problem.strongest(problem.block_power(moved), problem.price / 4)
        moved = (np.maximum(moved, 0) if problem.non_negative else moved) * problem.spread(blocks)
        change, weights = moved - weights, moved
        if converged := power(change).sum() <= _TOLERANCE**2 * power(weights).sum():
            break
        if np.vdot(descent, change).real < 0:  # the momentum has overshot
            momentum = 1.0
        last, momentum = momentum, (1 + math.sqrt(1 + 4 * momentum**2)) / 2
        point = weights + (last - 1) / momentum * change * problem.spread(blocks)
    return problem.fit(problem.block_power(weights) > problem.price), bool(converged)


def _total(values: Floats) -> Floats:
    """The sum over each independent problem."""
    return values.sum(axis=(1, -1) if values.ndim > 1 else -1, keepdims=True)
