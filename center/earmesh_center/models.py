"""Chooses the models for a site and its options, and lets one teach the other."""

from earmesh_center.geometry import Geometry
from earmesh_center.model import Fix, Step
from earmesh_center.options import Options
from earmesh_center.timing.model import TimingModel
from earmesh_protocol.site import Site


class Models:
    def __init__(self, site: Site, geometry: Geometry, options: Options) -> None:
        self.timing = TimingModel(geometry, options, site.band)

    def push(self, step: Step) -> None:
        self.timing.push(step)

    def locate(self) -> list[Fix]:
        return self.timing.locate()
