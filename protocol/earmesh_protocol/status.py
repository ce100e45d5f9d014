"""What a center says about its nodes."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, Self

from earmesh_protocol.messages import Message

MicState = Literal["ok", "silent", "weak", "clipped", "noisy"]
NodeState = Literal["waiting", "ok", "stale", "muted", "faulty", "moved"]


class MicStatus(Message):
    level_db: float
    state: MicState


class NodeStatus(Message):
    name: str
    state: NodeState
    mics: tuple[MicStatus, ...] = ()
    locked: bool = False
    drift_ppm: float = 0.0
    clock_sigma_s: float | None = None
    blocks: int = 0
    lost_blocks: int = 0
    gaps: int = 0
    lost_samples: int = 0
    restarts: int = 0


class Status(Message):
    nodes: tuple[NodeStatus, ...]
    drops: dict[str, int]
    """Messages dropped since the start, by reason."""

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Several zones or centers as one."""
        drops: Counter[str] = sum((Counter(part.drops) for part in parts), Counter())
        return cls(nodes=tuple(node for part in parts for node in part.nodes), drops=drops)
