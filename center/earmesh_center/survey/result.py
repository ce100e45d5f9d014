"""What a survey is told, and what it finds."""

from dataclasses import dataclass
from typing import NamedTuple

from earmesh_center.clock.facing import Facing
from earmesh_protocol.arrays import Floats

ADVICE = "Talk for longer, and from more places: near each node, along the walls, in the middle."


class KnownPoint(NamedTuple):
    """A stretch of the take, in seconds from its start, whose sound came from a measured place."""

    start_s: float
    stop_s: float
    position_m: tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class NodeSurvey:
    """One node's pose. Changes are from the typed pose, and deviations in the room's frame."""

    mics_m: Floats  # (n_mics, 3)
    shift_m: Floats  # (3,)
    shift_sigma_m: Floats  # (3,)
    yaw_rad: float
    """The turn that remains after ``facing``."""
    yaw_sigma_rad: float
    facing: Facing | None
    """What was grossly wrong with the typed layout."""
    n_places: float
    """From about how many separate places it heard sounds that fit."""
    is_surveyed: bool
    """False if the sound could not improve its pose, which is then kept."""


@dataclass(frozen=True, eq=False)
class Survey:
    nodes: list[NodeSurvey]
    distance_sigma_m: float
    """The mean deviation of the distances between neighbouring nodes."""
    is_confirmed: bool
    """The typed poses fit the sound as well as any others, and are kept."""
    unheard: list[KnownPoint]
    """Known points that were not used: no sound, or none near that place, was found then."""
