import numpy as np
import pytest

from earmesh_center.solvers import SOLVERS, Dictionary, Problem


@pytest.mark.filterwarnings("error")
def test_ibal0_does_not_diverge_on_coherent_atoms_that_miss_the_data():
    rng = np.random.default_rng(0)
    for _ in range(400):
        atoms = rng.standard_normal((60, 3)) @ rng.standard_normal((3, 48)) * rng.choice([1, 0.1])
        atoms += rng.standard_normal((60, 1)) * rng.choice([0, 1])
        atoms += rng.standard_normal((60, 48)) * rng.choice([0, 0.01, 0.3])
        unit = np.linalg.norm(atoms, axis=0).mean()
        data = rng.standard_normal(60) * rng.choice([0.1, 1, 10, 100])
        equations = Dictionary(np.vstack([atoms, np.full(48, unit)]), np.append(data, unit))
        problem = Problem(equations, block_size=4, non_negative=True, fit_weight=20, sparsity=3)
        assert SOLVERS["ibal0"](problem).residual < 1.001
