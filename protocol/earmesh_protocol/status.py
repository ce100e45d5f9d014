"""What a center says about its nodes."""

from typing import Literal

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
