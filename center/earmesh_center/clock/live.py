"""Alignment for a live center."""

from dataclasses import replace

from earmesh_center.clock.base import ClockMap
from earmesh_center.clock.network import NetworkClock
from earmesh_center.geometry import Geometry
from earmesh_center.model import Fix, Step
from earmesh_protocol.messages import Block


class LiveClocks:
    """Puts free-running nodes on the center's monotonic clock."""

    def __init__(self, geometry: Geometry) -> None:
        self._networks: dict[int, tuple[int, NetworkClock]] = {}
        self._maps: list[ClockMap | None] = [None] * geometry.n_nodes

    def receive(self, node: int, block: Block, center_time_ns: int) -> None:
        boot, network = self._networks.get(node, (None, None))
        if network is None or boot != block.boot:
            network = NetworkClock()
            self._networks[node] = (block.boot, network)
        steps = network.steps
        if network.add(block, center_time_ns):
            old = self._maps[node]
            jumped = boot != block.boot or steps != network.steps
            self._maps[node] = replace(network.map(), epoch=old.epoch + jumped if old else 0)

    def map_of(self, node: int) -> ClockMap | None:
        return self._maps[node]

    def observe(self, step: Step, fixes: list[Fix]) -> None:
        pass
