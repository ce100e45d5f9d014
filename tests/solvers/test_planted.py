"""Every solver, through the one interface, on problems whose answer is known."""

import math
import subprocess
import sys

import numpy as np
import pytest

from earmesh_center.solvers import SOLVERS, Dictionary, Gram, Problem, Stack, check_pairing
from earmesh_protocol.errors import InputError

every_solver = pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)


def normal(rng, shape, kind):
    values = rng.standard_normal(shape)
    return values + 1j * rng.standard_normal(shape) if kind is complex else values


def planted(seed, kind=float, block_size=1, n_blocks=4):
    """Atoms of unequal norms, and weights that make each used block about equally loud."""
    rng = np.random.default_rng(seed)
    norms = rng.uniform(0.2, 5, 120 // block_size).repeat(block_size)
    atoms = normal(rng, (60, 120), kind) * norms
    used = (rng.permutation(120 // block_size) < n_blocks).repeat(block_size)
    return atoms, used * np.sign(normal(rng, 120, kind)) * rng.uniform(0.6, 1, 120) / norms


def error(weights, truth):
    return np.linalg.norm(weights - truth) / np.linalg.norm(truth)


@every_solver
@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("block_size", [1, 4])
def test_planted_blocks_are_recovered(solve, kind, block_size):
    for seed in range(3):
        atoms, truth = planted(seed, kind, block_size)
        solution = solve(Problem(Dictionary(atoms, atoms @ truth), block_size, max_steps=500))
        assert np.array_equal(solution.weights != 0, truth != 0)
        assert error(solution.weights, truth) < 0.01
        assert solution.residual < 0.01
        assert solution.converged


@every_solver
def test_noise_adds_no_atoms_and_is_the_residual(solve):
    atoms, truth = planted(5)
    data = atoms @ truth
    data += 0.05 * data.std() * np.random.default_rng(0).standard_normal(len(data))
    solution = solve(Problem(Dictionary(atoms, data)))
    assert np.array_equal(solution.weights != 0, truth != 0)
    assert error(solution.weights, truth) < 0.08
    assert solution.residual == pytest.approx(0.05, abs=0.025)


@every_solver
def test_the_gram_form_gives_the_same_answer(solve):
    atoms, truth = planted(6, complex)
    norms = np.linalg.norm(atoms, axis=0)
    atoms, truth = atoms / norms, truth * norms
    data = atoms @ truth
    gram = Gram(atoms.conj().T @ atoms, atoms.conj().T @ data, np.vdot(data, data).real)
    solution = solve(Problem(gram))
    assert error(solution.weights, truth) < 0.01
    assert solution.residual < 0.01


@every_solver
def test_each_group_and_frame_of_a_stack_has_its_own_support(solve):
    rng = np.random.default_rng(7)
    atoms = normal(rng, (3, 16, 6, 12), complex)
    used = rng.permuted(np.broadcast_to(np.arange(12) < 2, (3, 1, 5, 12)), axis=-1)
    truth = used * np.sign(normal(rng, (3, 16, 5, 12), complex)) * 10 ** rng.uniform(-3, 0, (5, 1))
    weights = solve(Problem(Stack(atoms, truth @ atoms.mT), sparsity=2, max_steps=500)).weights
    assert np.array_equal(weights != 0, truth != 0)
    assert error(weights, truth) < 0.02


@every_solver
def test_sparsity_caps_the_count(solve):
    atoms, truth = planted(8)
    weights = solve(Problem(Dictionary(atoms, atoms @ truth), sparsity=2)).weights
    assert np.count_nonzero(weights) == np.count_nonzero(weights * truth) == 2


@every_solver
def test_silence_gives_no_atoms(solve):
    assert not solve(Problem(Dictionary(planted(0)[0], np.zeros(60)))).weights.any()


@pytest.mark.parametrize("name", ["ibal0", "bomp", "iht", "l1l2"])
def test_non_negative_weights_drop_a_ghost_and_an_inverted_atom(name):
    rng = np.random.default_rng(9)
    atoms = (rng.random((200, 12)) < 0.1).astype(float)
    atoms[:, 2] = atoms[:, 0] * (np.arange(200) < 100) + atoms[:, 1] * (np.arange(200) < 60)
    atoms /= np.linalg.norm(atoms, axis=0)
    data = atoms[:, 0] + 0.8 * atoms[:, 1] - 0.5 * atoms[:, 5]
    problem = Problem(Gram(atoms.T @ atoms, atoms.T @ data), non_negative=True, fit_weight=10)
    weights = SOLVERS[name](problem).weights
    assert weights.nonzero()[0].tolist() == [0, 1]
    assert weights[:2] == pytest.approx([1, 0.8], abs=0.1)


def test_the_printed_projection_fits_exactly_and_finds_a_faint_atom():
    atoms, truth = planted(10, block_size=2, n_blocks=6)
    truth[truth.nonzero()[0][:2]] *= 0.003
    problem = Problem(Dictionary(atoms, atoms @ truth), block_size=2, fit_weight=math.inf)
    assert SOLVERS["ibal0"](problem).weights == pytest.approx(truth, abs=1e-9)


def test_ibal0_recovers_denser_vectors_than_bomp():
    problems = [planted(seed, n_blocks=15) for seed in range(12)]
    solved = {
        name: sum(
            error(SOLVERS[name](Problem(Dictionary(atoms, atoms @ truth))).weights, truth) < 1e-6
            for atoms, truth in problems
        )
        for name in ("ibal0", "bomp")
    }
    assert solved["ibal0"] >= 10 > solved["bomp"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"block_size": 7}, "no blocks of 7"),
        ({"sparsity": 0}, "positive"),
        ({"ar_coefficient": 1}, "ar_coefficient"),
        ({"non_negative": True}, "complex"),
    ],
)
def test_impossible_settings_are_refused(settings, cause):
    atoms, truth = planted(0, complex)
    with pytest.raises(ValueError, match=cause):
        Problem(Dictionary(atoms, atoms @ truth), **settings)


def test_data_that_do_not_fit_the_atoms_are_refused():
    with pytest.raises(ValueError, match=r"\(3, 3\).*\(4,\)"):
        Dictionary(np.eye(3), np.ones(4))
    with pytest.raises(ValueError, match="finite"):
        SOLVERS["bomp"](Problem(Dictionary(np.eye(2), np.array([1, np.nan]))))


def test_a_model_refuses_a_solver_that_cannot_serve_it():
    check_pairing("spectral", "bsbl")
    with pytest.raises(InputError, match=r"--solver bsbl cannot go with --model timing.*ibal0"):
        check_pairing("timing", "bsbl")


def test_importing_the_solvers_does_not_import_scipy_sparse():
    code = "import sys, earmesh_center.solvers; sys.exit('scipy.sparse' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
