"""Each solver against a slow, obvious form or another library."""

import itertools

import numpy as np
import pytest
from scipy import linalg, optimize, signal

from earmesh_center.solvers import SOLVERS, Dictionary, Problem, Stack, average_ar
from earmesh_center.solvers.ibal0 import MIX, count_slope


def noisy_problem(seed, shape=(20, 30), n_used=3, noise=0.03):
    rng = np.random.default_rng(seed)
    atoms = rng.standard_normal(shape)
    atoms /= np.linalg.norm(atoms, axis=0)
    return atoms, atoms[:, :n_used] @ rng.uniform(0.6, 1, n_used) + rng.normal(0, noise, shape[0])


def least_squares(atoms, data, support):
    weights = np.zeros(atoms.shape[1])
    weights[list(support)] = linalg.lstsq(atoms[:, support], data)[0]
    return weights


@pytest.mark.parametrize("name", ["ibal0", "iht"])
@pytest.mark.parametrize("seed", range(4))
def test_the_l0_solvers_match_an_exhaustive_search(name, seed):
    atoms, data = noisy_problem(seed, (12, 16))
    gamma = 30 / np.abs(atoms.T @ data).max() ** 2
    supports = (s for k in range(1, 5) for s in itertools.combinations(range(16), k))
    best = min(
        (least_squares(atoms, data, support) for support in supports),
        key=lambda w: np.count_nonzero(w) + gamma * np.sum((data - atoms @ w) ** 2),
    )
    weights = SOLVERS[name](Problem(Dictionary(atoms, data), fit_weight=30)).weights
    assert weights == pytest.approx(best, abs=1e-9)


def smoothed_count(square, sigma):
    rational = 1 - sigma**2 / (square + sigma**2)
    return MIX * rational + (1 - MIX) * (1 - np.exp(-square / (MIX * sigma**2)))


def test_the_slope_is_the_derivative_of_equation_16():
    squares, step = np.geomspace(1e-4, 1, 20), 1e-8
    difference = smoothed_count(squares + step, 0.3) - smoothed_count(squares - step, 0.3)
    assert count_slope(squares, 0.3) == pytest.approx(difference / (2 * step), rel=1e-4)


def test_bomp_matches_the_textbook_loop():
    atoms, data = noisy_problem(0, noise=0.3)
    support, expected = [], np.zeros(30)
    for _ in range(4):
        block = np.linalg.norm(
            (atoms.T @ (data - atoms @ expected)).reshape(-1, 2), axis=1
        ).argmax()
        support += [2 * block, 2 * block + 1]
        expected = least_squares(atoms, data, support)
    problem = Problem(Dictionary(atoms, data), block_size=2, sparsity=4, fit_weight=1e6)
    assert SOLVERS["bomp"](problem).weights == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("coefficient", [0.0, 0.7])
def test_l1l2_matches_a_general_optimiser(coefficient):
    atoms, data = noisy_problem(1, (12, 18), n_used=6)
    precision = linalg.inv(linalg.toeplitz(coefficient ** np.arange(3)))

    def mixed_norm(weights):
        blocks = weights.reshape(-1, 3)
        return np.sqrt(np.vecdot(blocks @ precision, blocks) + 1e-12).sum()

    fits = {"type": "ineq", "fun": lambda w: 0.01 * data @ data - np.sum((data - atoms @ w) ** 2)}
    start = linalg.lstsq(atoms, data)[0]
    expected = optimize.minimize(mixed_norm, start, constraints=fits, options={"maxiter": 500}).x
    problem = Problem(
        Dictionary(atoms, data), 3, fit_weight=1e6, noise=0.1, ar_coefficient=coefficient
    )
    assert SOLVERS["l1l2"](problem).weights == pytest.approx(expected, abs=0.02)


def em_bsbl(atoms, data, prior, noise):
    """Zhang and Rao's EM rule with dense matrices; ``prior`` is the Toeplitz matrix of a block."""
    size, variances = len(prior), np.ones(atoms.shape[1] // len(prior))
    floor = noise**2 * np.mean(np.abs(data) ** 2) * np.eye(len(data))
    for _ in range(1500):
        covariance = np.kron(np.diag(variances), prior)
        gain = covariance @ atoms.conj().T @ linalg.inv(floor + atoms @ covariance @ atoms.conj().T)
        mean = gain @ data
        moments = covariance - gain @ atoms @ covariance + np.outer(mean, mean.conj())
        blocks = np.einsum("gigj->gij", moments.reshape(len(variances), size, -1, size))
        variances = np.linalg.trace(linalg.inv(prior) @ blocks).real / size
    return mean


@pytest.mark.parametrize("coefficient", [0.0, 0.7])
def test_bsbl_matches_the_em_rule(coefficient):
    atoms, data = noisy_problem(2, (16, 24), n_used=8, noise=0.1)
    expected = em_bsbl(atoms, data, linalg.toeplitz(coefficient ** np.arange(4)), 0.2)
    problem = Problem(
        Dictionary(atoms, data), 4, fit_weight=1e6, noise=0.2, ar_coefficient=coefficient
    )
    assert SOLVERS["bsbl"](problem).weights == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("coefficient", [0.0, 0.7])
def test_bsbl_on_a_stack_matches_the_em_rule_on_the_papers_matrix(coefficient):
    rng = np.random.default_rng(3)
    atoms, data = (rng.standard_normal((*s, 2)) @ [1, 1j] for s in [(4, 3, 5), (4, 3)])
    data = 0.1 * data + atoms[..., 1] + 0.5 * atoms[..., 3]
    manifold = np.einsum("bmg,bc->bmgc", atoms, np.eye(4)).reshape(12, 20)
    expected = em_bsbl(manifold, data.ravel(), linalg.toeplitz(coefficient ** np.arange(4)), 0.2)
    stack = Stack(atoms[None], data[None, :, None])
    problem = Problem(stack, fit_weight=1e6, noise=0.2, ar_coefficient=coefficient)
    assert SOLVERS["bsbl"](problem).weights[0, :, 0].T.ravel() == pytest.approx(expected, abs=0.01)


def test_the_average_ar_model_of_a_known_process():
    inputs = np.random.default_rng(4).standard_normal(64_000)
    blocks = signal.lfilter([1], [1, -0.5, 0.3], inputs).reshape(-1, 64)
    assert average_ar(blocks, 3) == pytest.approx([0.5, -0.3, 0], abs=0.02)
