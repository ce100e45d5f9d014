"""The messages of the wire; `docs/wire.md` is their specification."""

from typing import Annotated, NamedTuple, TypeVar

import msgpack
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from earmesh_protocol.constants import BLOCK_SAMPLES, MAX_MICS, WIRE_VERSION

MAX_MESSAGE_BYTES = 1 << 18

Count = Annotated[int, Field(ge=0, lt=1 << 48)]
Nanoseconds = Annotated[int, Field(ge=-(1 << 62), le=1 << 62)]


class MalformedError(ValueError):
    """A message that must be dropped; ``reason`` is the word that it is counted under."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason


class Message(BaseModel):
    """Fields are immutable and finite; unknown ones are ignored."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, validate_by_name=True)


class Ping(Message):
    """Center to node. The node answers with an `Echo` in its next block."""

    center_time_ns: Nanoseconds = Field(alias="p")


class Echo(NamedTuple):
    """Three stamps of an NTP-style exchange; the block's arrival is the fourth."""

    ping_center_time_ns: Nanoseconds
    received_node_time_ns: Nanoseconds
    sent_node_time_ns: Nanoseconds


class Block(Message):
    """Node to center: 256 ms of every microphone. `earmesh_protocol.codec` fills and reads it."""

    node: str = Field(alias="n", min_length=1, max_length=64)
    boot: Count = Field(alias="b")
    """Drawn afresh whenever the sample counter restarts."""
    sequence: int = Field(alias="q", ge=0, lt=1 << 36)
    levels: bytes = Field(alias="l", min_length=1, max_length=MAX_MICS)
    clipping: bytes = Field(b"", alias="c", max_length=MAX_MICS)
    feature: bytes = Field(alias="f")
    sketch: bytes = Field(b"", alias="s")
    coefficients: bytes = Field(b"", alias="x")
    node_time_ns: Nanoseconds | None = Field(None, alias="t")
    """The node's monotonic clock at the first sample, late by the unknown capture latency."""
    echo: Echo | None = Field(None, alias="e")
    gaps: Count = Field(0, alias="g")
    """How often capture has lost samples since boot. After one, the counter's phase is unsure."""
    lost_samples: Count = Field(0, alias="d")

    @property
    def first_sample(self) -> int:
        """Index of the first sample since boot, at 16 kHz."""
        return self.sequence * BLOCK_SAMPLES

    @property
    def n_mics(self) -> int:
        return len(self.levels)


class Source(Message):
    """One sound source, in the room frame and in metres."""

    id: int
    x: float
    y: float
    z: float
    sigma: float
    """One standard deviation, along the least certain direction."""
    strength: float = 0.0
    velocity: tuple[float, float, float] | None = None
    name: str | None = None
    """The reference signal that this source plays."""
    ambiguous: bool = False
    """Another place explains the sound about as well; `sigma` spans both."""


class Location(Message):
    """Center to subscribers: the sources of one window, strongest first."""

    file: str | None = None
    zone: str | None = None
    time: float
    sources: tuple[Source, ...]
    nodes: tuple[str, ...] = ()
    locked: bool = False

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)


M = TypeVar("M", bound=Message)


def pack(message: Message) -> bytes:
    """The bytes of a message."""
    fields = message.model_dump(by_alias=True, exclude_defaults=True)
    return msgpack.packb({"v": WIRE_VERSION, **fields})


def unpack(kind: type[M], data: bytes) -> M:
    """Parse and validate a message, or raise `MalformedError`.

    >>> unpack(Ping, pack(Ping(center_time_ns=7)))
    Ping(center_time_ns=7)
    """
    if len(data) > MAX_MESSAGE_BYTES:
        raise MalformedError("oversized", f"{len(data)} bytes")
    try:
        fields = msgpack.unpackb(
            data, use_list=False, max_array_len=1024, max_map_len=64, max_ext_len=0
        )
    except ValueError as error:
        raise MalformedError("malformed", str(error)) from error
    if not isinstance(fields, dict) or fields.get("v") != WIRE_VERSION:
        raise MalformedError("version", f"not a message of version {WIRE_VERSION}")
    try:
        return kind.model_validate(fields, strict=True)
    except ValidationError as error:
        raise MalformedError("malformed", error.errors()[0]["msg"]) from error
