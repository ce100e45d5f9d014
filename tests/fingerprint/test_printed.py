import numpy as np
import pytest

from earmesh_bench.papers import ablation, printed
from earmesh_center.geometry import Geometry
from earmesh_center.solvers import Dictionary, Problem
from fingerprint.rig import REFERENCE, SITE


@pytest.mark.parametrize("name", printed.METHODS)
def test_the_printed_methods_are_exact_where_their_own_model_holds(name):
    reference, cell_m = REFERENCE[:32_768], np.array([2.625, 1.125, 1.4])
    delays = np.rint(Geometry.of(SITE).travel_time_s(cell_m) * 16_000).astype(int)
    audio = np.column_stack([np.pad(reference, (d, 0))[: len(reference)] / d for d in delays])
    assert printed.METHODS[name](SITE, reference).locate_m(audio) == pytest.approx(cell_m)


def test_plain_smoothed_l0_recovers_a_planted_vector():
    atoms = np.random.default_rng(0).standard_normal((30, 80))
    weights = np.zeros(80)
    weights[[3, 41, 77]] = 1, -2, 1.5
    found = ablation.smoothed_l0(Problem(Dictionary(atoms, atoms @ weights))).weights
    assert found == pytest.approx(weights, abs=1e-6)
