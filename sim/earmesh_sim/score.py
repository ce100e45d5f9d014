"""A location beside the truth."""

import math

from pydantic import Field

from earmesh_center.options import Options
from earmesh_protocol.messages import Location, Message
from earmesh_sim.scene import Scene


class TrueSource(Message):
    """A source that was on during the window, in metres."""

    name: str
    x: float
    y: float
    z: float
    error: float = Field(allow_inf_nan=True)
    """The distance to the nearest reported source; infinite (null in JSON) if there is none."""


class Observation(Location):
    """What the center published, and what it should have."""

    truth: tuple[TrueSource, ...]
    error: float = Field(allow_inf_nan=True)
    """The largest error of a true source; NaN (null in JSON) if all were silent."""


def observe(location: Location, scene: Scene, epoch_s: float, options: Options) -> Observation:
    """``epoch_s`` is what the location's clock read when the scene began."""
    reported_m = [(source.x, source.y, source.z) for source in location.sources]
    truth = []
    for true in scene.truth(location.time - epoch_s, options.window_s or 0):
        error_m = min((math.dist(true.position_m, at_m) for at_m in reported_m), default=math.inf)
        truth.append(TrueSource.model_validate(true.to_dict() | {"error": round(error_m, 4)}))
    worst_m = max((source.error for source in truth), default=math.nan)
    return Observation(**dict(location), truth=tuple(truth), error=worst_m)
