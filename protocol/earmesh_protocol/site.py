"""The site: where the microphones are and where to search."""

import numpy as np
from pydantic import BaseModel, ConfigDict

from earmesh_protocol.arrays import Floats

Point = tuple[float, float, float]
Span = tuple[float, float]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Room(Section):
    """A box with one corner at the origin."""

    size: Point
    rt60: float


class Box(Section):
    """A region that is left out of the search."""

    x: Span
    y: Span
    z: Span | None = None


class Area(Section):
    x: Span
    y: Span
    z: float | Span
    cell: float = 0.25
    exclude: tuple[Box, ...] = ()

    @property
    def bounds_m(self) -> Floats:
        """``(2, 3)``: the low and the high corner; equal along z in a plane search."""
        z = self.z if isinstance(self.z, tuple) else (self.z, self.z)
        return np.array([self.x, self.y, z], float).T


class Node(Section):
    name: str
    mics: tuple[Point, ...]

    @property
    def mics_m(self) -> Floats:
        """``(n_mics, 3)`` in the room frame, in channel order."""
        return np.array(self.mics, float)


class Site(Section):
    room: Room | None = None
    area: Area
    speed_of_sound: float | None = None
    band: Span | None = None
    """Frequencies to listen to, in Hz."""
    nodes: tuple[Node, ...]

    @property
    def speed_m_s(self) -> float:
        return self.speed_of_sound or 343.0

    @property
    def mics_m(self) -> Floats:
        """``(n_mics, 3)``: every node's microphones, in the site's order."""
        return np.concatenate([node.mics_m for node in self.nodes])
