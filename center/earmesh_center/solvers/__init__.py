"""Sparse solvers for any real or complex dictionary, behind one interface.

>>> import numpy as np
>>> atoms = np.random.default_rng(0).standard_normal((20, 50))
>>> problem = Problem(Dictionary(atoms, 2 * atoms[:, 7] - atoms[:, 31]))
>>> weights = SOLVERS["ibal0"](problem).weights
>>> weights.nonzero()[0], weights[[7, 31]].round(6)
(array([ 7, 31]), array([ 2., -1.]))
"""

from earmesh_center.options import SolverName
from earmesh_center.solvers.ar import average_ar
from earmesh_center.solvers.bomp import bomp
from earmesh_center.solvers.bsbl import bsbl
from earmesh_center.solvers.equations import Dictionary, Gram, Stack
from earmesh_center.solvers.ibal0 import ibal0
from earmesh_center.solvers.iht import iht
from earmesh_center.solvers.l1l2 import l1l2
from earmesh_center.solvers.pairing import SOLVERS_OF_MODEL, check_pairing
from earmesh_center.solvers.problem import Problem, Solution, Solver

SOLVERS: dict[SolverName, Solver] = {
    "ibal0": ibal0,
    "bomp": bomp,
    "iht": iht,
    "l1l2": l1l2,
    "bsbl": bsbl,
}

__all__ = [
    "SOLVERS",
    "SOLVERS_OF_MODEL",
    "Dictionary",
    "Gram",
    "Problem",
    "Solution",
    "Solver",
    "Stack",
    "average_ar",
    "check_pairing",
]
