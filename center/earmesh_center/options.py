"""How a pipeline locates."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from earmesh_protocol.arrays import Floats
from earmesh_protocol.codec import Payload
from earmesh_protocol.constants import BLOCK_S
from earmesh_protocol.errors import InputError

ModelName = Literal["auto", "timing", "fingerprint", "spectral"]
SolverName = Literal["ibal0", "bomp", "iht", "l1l2", "bsbl"]
StructureName = Literal["block", "harmonic", "ar"]

LONG_WINDOW_S = 1.6
"""A longer window is for sources that stand still: each place in it is a source of its own."""
MAX_WINDOW_S = 600
MAX_SOURCES = 32
MAX_REFERENCES = 32
_PAYLOADS: dict[ModelName, Payload] = {"spectral": "full", "fingerprint": "feature"}


@dataclass(frozen=True, eq=False)
class Options:
    """The options that `earmesh locate` and `earmesh center` share."""

    window_s: float | None = 4 * BLOCK_S
    """Sound behind each location; None gives one location for a whole take."""
    n_sources: int | None = None
    """Report this many; None finds the count from the data."""
    references: dict[str, Floats] = field(default_factory=dict)
    """Known signals by name, each ``(n_samples,)`` at 16 kHz."""
    model: ModelName = "auto"
    solver: SolverName = "ibal0"
    learn: bool = True
    structure: StructureName = "block"
    """Which frequencies the spectral model recovers together."""

    def __post_init__(self) -> None:
        if self.window_s is not None and not 0 < self.window_s <= MAX_WINDOW_S:
            raise InputError(f"the window must be above 0 and at most {MAX_WINDOW_S} s, or 'all'")
        if self.n_sources is not None and not 1 <= self.n_sources <= MAX_SOURCES:
            raise InputError(f"the number of sources must be from 1 to {MAX_SOURCES}")
        if len(self.references) > MAX_REFERENCES:
            raise InputError(f"at most {MAX_REFERENCES} references can be given")
        kinds = {self.model: ModelName, self.solver: SolverName, self.structure: StructureName}
        for name, kind in kinds.items():
            if name not in get_args(kind):
                raise InputError(f"{name!r} is not one of {', '.join(get_args(kind))}")

    @property
    def payload(self) -> Payload:
        """What the nodes must send for this model."""
        return _PAYLOADS.get(self.model, "sketch")

    @property
    def window_steps(self) -> int | None:
        """The window in blocks."""
        return None if self.window_s is None else max(1, round(self.window_s / BLOCK_S))
