"""Group basis pursuit with SPGL1: Asaei et al. (2014), equation 8."""

import math

import numpy as np

from earmesh_center.solvers.ar import ar1_covariance, mix_blocks
from earmesh_center.solvers.bomp import noise_of
from earmesh_center.solvers.equations import Numbers, Stack
from earmesh_center.solvers.problem import Problem, solver
from earmesh_protocol.arrays import Floats

_TOLERANCE = 1e-3
_LAST_GOOD_STATUS = 4  # SPGL1's higher codes mean that it gave up


@solver
def l1l2(problem: Problem) -> tuple[Numbers, bool]:
    """Minimise the sum of the blocks' norms, leaving no more misfit than the noise.

    With an AR coefficient, the norms are those of the process's input (equation 6).
    """
    import spgl1  # imports SciPy, which the other solvers do without
    from scipy.sparse.linalg import LinearOperator

    if problem.non_negative and problem.ar_coefficient:
        raise ValueError("L1L2 cannot keep autoregressive weights non-negative")
    equations = problem.equations.explicit()
    shape, data = equations.correlations.shape, equations.data
    size = shape[1] if isinstance(equations, Stack) else problem.block_size
    root = np.linalg.cholesky(ar1_covariance(size, problem.ar_coefficient))

    def colour(inputs: Numbers, matrix: Floats) -> Numbers:
        return mix_blocks(inputs, matrix) if problem.ar_coefficient else inputs

    def norms(inputs: Numbers) -> Floats:
        return np.sqrt(problem.block_power(inputs.reshape(shape)))

    def project(inputs: Numbers, _: float, radius: float) -> Numbers:
        before = norms(inputs)
        after = spgl1.oneprojector(before.ravel(), 1, float(radius)).reshape(before.shape)
        inputs = np.maximum(inputs, 0) if problem.non_negative else inputs
        return (inputs.reshape(shape) * problem.spread(after / (before + 1e-30))).ravel()

    def forward(inputs: Numbers) -> Numbers:
        return equations.forward(colour(inputs.reshape(shape), root)).ravel()

    def adjoint(misfit: Numbers) -> Numbers:
        return colour(equations.adjoint(misfit.reshape(data.shape)), root.T).ravel()

    dtype = equations.correlations.dtype
    operator = LinearOperator((data.size, math.prod(shape)), forward, adjoint, dtype=dtype)
    # SPGL1 calls `numpy.isreal(operator).all()`, which from NumPy 2.5 on needs this attribute.
    vars(operator)["imag"] = np.float64(dtype.kind == "c")
    inputs, _, _, report = spgl1.spgl1(
        operator,
        data.ravel().astype(dtype),
        sigma=noise_of(problem) * math.sqrt(equations.energy),
        iter_lim=problem.max_steps,
        opt_tol=_TOLERANCE,
        project=project,
        primal_norm=lambda inputs, _: norms(inputs).sum(),
        dual_norm=lambda inputs, _: norms(inputs).max(),
    )
    weights = colour(inputs.reshape(shape), root)
    blocks = problem.strongest(problem.block_power(weights), problem.price)
    return weights * problem.spread(blocks), report["stat"] <= _LAST_GOOD_STATUS
