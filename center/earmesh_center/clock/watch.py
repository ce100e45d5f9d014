"""Watches, from one sighting to the next, for a node that is absent from them or faces wrongly."""

from collections import Counter, deque

import numpy as np

from earmesh_center.clock.bearings import Bearings
from earmesh_center.clock.facing import better_facing
from earmesh_center.clock.hearing import CLEAR, Sighting, members_of
from earmesh_center.geometry import Geometry
from earmesh_protocol.arrays import Bools, Floats

_N_NEAR = 4  # arrays that are expected to hear a clear sound
_N_FACING = 8  # sounds behind a verdict


class Watch:
    def __init__(self, geometry: Geometry, bearings: Bearings) -> None:
        self.missed: Counter[int] = Counter()
        """How often in a row each node has not shared a sound that its neighbours heard clearly."""
        self.turned: set[int] = set()
        self._geometry, self._bearings = geometry, bearings
        self._node_of_array = geometry.node_of_mic[members_of(geometry)[:, 0]]
        self._recent: deque[tuple[Floats, Floats]] = deque(maxlen=_N_FACING)

    def count(self, sighting: Sighting, usable: Bools) -> None:
        nodes = self._node_of_array[sighting.arrays]
        if np.count_nonzero(sighting.clarity > CLEAR) >= 2:
            self.missed.update({*nodes[:_N_NEAR]} & {*self._geometry.node_of_mic[usable]})
        for node in nodes[sighting.clarity > 0.8 * CLEAR]:
            del self.missed[node]

    def face(self, placed: list[tuple[Sighting, Floats]]) -> None:
        """Take sightings with their sure places. Only the worst of the nodes is newly blamed."""
        self._recent.extend((sighting.within, place_m) for sighting, place_m in placed)
        if not placed or len(self._recent) < _N_FACING:
            return
        within, places_m = map(np.array, zip(*self._recent, strict=True))
        gains = {}
        for node in {*self._node_of_array[placed[-1][0].arrays[:_N_NEAR]].tolist()}:
            facing = better_facing(self._geometry, self._bearings, node, within, places_m)
            if facing:
                gains[node] = facing.gain
            elif not self.missed[node]:
                self.turned.discard(node)
        if gains:
            self.turned.add(max(gains, key=lambda node: gains[node]))
