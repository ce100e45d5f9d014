"""Which model goes with which solver."""

from earmesh_center.options import ModelName, SolverName
from earmesh_protocol.errors import InputError

_NON_NEGATIVE: tuple[SolverName, ...] = ("ibal0", "bomp", "iht", "l1l2")

SOLVERS_OF_MODEL: dict[ModelName, tuple[SolverName, ...]] = {
    "auto": _NON_NEGATIVE,
    "timing": _NON_NEGATIVE,
    "fingerprint": _NON_NEGATIVE,
    "spectral": (*_NON_NEGATIVE, "bsbl"),
}


def check_pairing(model: ModelName, solver: SolverName) -> None:
    """Raise `InputError` for a solver that cannot solve the model's problem."""
    if solver not in SOLVERS_OF_MODEL[model]:
        raise InputError(
            f"--solver {solver} cannot go with --model {model}, whose weights are non-negative:"
            f" choose one of {', '.join(SOLVERS_OF_MODEL[model])}, or --model spectral"
        )
