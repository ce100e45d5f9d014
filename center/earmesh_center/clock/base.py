"""What the pipeline asks of alignment, and the answer for channels that share a clock."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.messages import Block

if TYPE_CHECKING:
    from earmesh_center.model import Fix, Step


@dataclass(frozen=True)
class ClockMap:
    """The line from a node's sample counter to the common clock."""

    origin_s: float = 0.0
    """Common time of sample 0."""
    rate_hz: float = RATE_HZ
    sigma_s: float = 0.0
    """Uncertainty against the locked nodes."""
    locked: bool = True
    """Verified to be in phase with every other locked node."""
    trusted: bool = True
    """False once the node's sound no longer fits its pose: it has been moved or turned."""
    epoch: int = 0
    """Changes when the line jumps, so that what was computed on the old one is dropped."""
    close: bool = False
    """Not verified yet, but probably within centimetres of sound; `sigma_s` says how many."""

    @property
    def coherent(self) -> bool:
        """Whether it pays to correlate this node with the others that are."""
        return self.locked or self.close

    def sample_at(self, time_s: float) -> float:
        return (time_s - self.origin_s) * self.rate_hz

    def time_of(self, sample: float) -> float:
        return self.origin_s + sample / self.rate_hz


class Clocks(Protocol):
    """Live, the common clock follows the center's monotonic one; in a take it starts at 0."""

    def receive(self, node: int, block: Block, center_time_ns: int) -> None:
        """Note the stamps of a block that has just arrived."""

    def map_of(self, node: int) -> ClockMap | None:
        """The node's current line; None until it has sent something."""

    def observe(self, step: Step, fixes: list[Fix]) -> None:
        """Learn from the sound up to ``step``, and from what the timing model made of it."""


class SharedClock:
    """All channels come from one converter."""

    _MAP = ClockMap()

    def receive(self, node: int, block: Block, center_time_ns: int) -> None:
        pass

    def map_of(self, node: int) -> ClockMap:
        return self._MAP

    def observe(self, step: Step, fixes: list[Fix]) -> None:
        pass
