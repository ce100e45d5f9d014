"""Block sparse Bayesian learning with an AR(1) Toeplitz prior: Asaei et al. (2014), equation 9."""

import numpy as np

from earmesh_center.solvers.ar import ar1_covariance, mix_blocks
from earmesh_center.solvers.bomp import noise_of
from earmesh_center.solvers.equations import Numbers, Stack, power
from earmesh_center.solvers.problem import Problem, solver

_TOLERANCE = 1e-3
_LEAST_NOISE = 1e-3
_LEAST_VARIANCE = 1e-9
_OVER_RELAXATION = 1.3


@solver
def bsbl(problem: Problem) -> tuple[Numbers, bool]:
    """Learn one variance a block by maximising the evidence; return the posterior mean."""
    if problem.non_negative:
        raise ValueError("BSBL's Gaussian prior cannot keep the weights non-negative")
    equations = problem.equations.explicit()
    if isinstance(equations, Stack):
        weights, converged = _learn(problem, equations, problem.ar_coefficient)
    else:  # the process's inputs are independent, so the prior moves into the atoms
        root = np.linalg.cholesky(ar1_covariance(problem.block_size, problem.ar_coefficient))
        atoms = mix_blocks(equations.atoms.astype(equations.correlations.dtype), root.T)
        inputs, converged = _learn(
            problem, Stack(atoms[None, None], equations.data[None, None, None]), 0.0
        )
        weights = mix_blocks(inputs.ravel(), root)
    blocks = problem.strongest(problem.block_power(weights), problem.price)
    return weights * problem.spread(blocks), converged


def _learn(problem: Problem, stack: Stack, coefficient: float) -> tuple[Numbers, bool]:
    """Fixed-point steps on the variances γ; ``coefficient`` correlates neighbouring bins.

    With ``C = σ² I + Φ Σ₀ Φᴴ`` and ``v = Φᴴ C⁻¹ y``, the evidence is stationary where each
    block has ``vᴴ B v = trace(B Φᴴ C⁻¹ Φ)``, and γ is multiplied by the ratio of the two.
    """
    n_groups, n_bins, n_frames, n_rows = stack.data.shape
    mean_power = power(stack.data).mean(axis=(1, 3), keepdims=True) + _LEAST_VARIANCE
    real = mean_power.dtype
    prior = ar1_covariance(n_bins, coefficient).astype(real)
    # Uncorrelated bins are separate small systems; correlated ones form one large system.
    n_systems = 1 if coefficient else n_bins
    coupling = np.kron(prior, np.ones((n_rows, n_rows), real)) if coefficient else real.type(1)
    atoms = stack.atoms.reshape(n_groups, n_systems, 1, -1, stack.atoms.shape[-1])
    data = stack.data.reshape(n_groups, n_systems, -1, n_frames, n_rows).transpose(0, 1, 3, 2, 4)
    data = data.reshape(n_groups, n_systems, n_frames, -1, 1)
    size, adjoint = data.shape[-2], atoms.conj().mT
    noise = max(noise_of(problem), _LEAST_NOISE) ** 2 * mean_power[..., None]
    noise = noise * np.eye(size, dtype=real)
    variances = mean_power * n_rows / atoms.shape[-1] * np.ones(atoms.shape[-1], real)

    def times(left: Numbers, right: Numbers) -> Numbers:
        """A product with the frames folded into the rows, which makes it one large one."""
        folded = left.reshape(n_groups, n_systems, 1, n_frames * size, -1)
        return (folded @ right).reshape(n_groups, n_systems, n_frames, size, -1)

    weights, converged = np.zeros_like(stack.correlations), False
    for _ in range(problem.max_steps):
        covariance = times(atoms * variances[..., None, :], adjoint) * coupling + noise
        precision = np.linalg.inv(covariance)
        whitened = (precision @ data).reshape(n_groups, n_systems, n_frames, -1, n_rows)
        matches = stack.adjoint(whitened.transpose(0, 1, 3, 2, 4).reshape(stack.data.shape))
        smoothed = mix_blocks(matches, prior) if coefficient else matches
        last, weights = weights, variances * smoothed
        if converged := power(weights - last).sum() <= _TOLERANCE**2 * power(weights).sum():
            break
        seen = problem.block_sum((matches.conj() * smoothed).real)
        spread = (times(precision * coupling, atoms) * adjoint.mT).real.sum(axis=-2)
        ratio = np.maximum(seen / (problem.block_sum(spread) + 1e-30), 0)
        variances = variances * problem.spread(ratio) ** _OVER_RELAXATION
        variances = np.maximum(variances, _LEAST_VARIANCE * mean_power)
    return weights, bool(converged)
