"""How a pipeline locates."""

from dataclasses import dataclass, field
from typing import Literal

from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import BLOCK_S

ModelName = Literal["auto", "timing", "fingerprint", "spectral"]
SolverName = Literal["ibal0", "bomp", "iht", "l1l2", "bsbl"]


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

    @property
    def window_steps(self) -> int | None:
        """The window in blocks."""
        return None if self.window_s is None else max(1, round(self.window_s / BLOCK_S))
