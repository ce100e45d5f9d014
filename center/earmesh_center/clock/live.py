"""Alignment for a live center: the network stage gives rough lines, and sound makes them exact."""

import math
from dataclasses import replace

import numpy as np

from earmesh_center.clock.aligner import Aligner
from earmesh_center.clock.base import ClockMap
from earmesh_center.clock.network import NetworkClock
from earmesh_center.clock.pace import Pace
from earmesh_center.geometry import Geometry
from earmesh_center.model import Fix, Step
from earmesh_protocol.constants import BLOCK_SAMPLES
from earmesh_protocol.messages import Block

_LEAST_DRIFT_SIGMA = 20e-6  # stamps pass through drivers, so sound has the last word on the rate
_RENEW_S = 4.0
_LOCKED_S, _UNLOCKED_S, _SILENT_S = 30.0, 3.0, 10.0  # the longest times between hearings
_PAUSE_S = 3.0
_FAINT = 3.0  # how many times less sure than the others a node's arrival may be
_FAINT_STEPS = 4


class LiveClocks:
    """Puts free-running nodes on the center's monotonic clock."""

    def __init__(self, geometry: Geometry, aligner: Aligner | None = None) -> None:
        self._geometry = geometry
        self._aligner = aligner or Aligner(geometry)
        self._pace = Pace()
        self._networks: dict[int, tuple[int, NetworkClock]] = {}
        self._maps: list[ClockMap | None] = [None] * geometry.n_nodes
        self._all_locked = False
        self._renewed_s = self._fixed_s = -math.inf
        self._n_faint = 0

    def receive(self, node: int, block: Block, center_time_ns: int) -> None:
        boot, network = self._networks.get(node, (None, None))
        if network is None or boot != block.boot:
            network = NetworkClock()
            self._networks[node] = (block.boot, network)
        steps = network.steps
        if not network.add(block, center_time_ns):
            return
        line, told = network.map(), self._maps[node]
        drift_sigma = max(network.drift_sigma, _LEAST_DRIFT_SIGMA)
        if told is None or boot != block.boot or steps != network.steps:
            # After a gap, the block that reports it may still hold sound from before.
            start_s = line.time_of(block.first_sample + (boot == block.boot) * BLOCK_SAMPLES)
            self._aligner.restart(node, start_s, line, drift_sigma)
            self._pace.hurry()
            self._renew(center_time_ns / 1e9)
            return
        self._aligner.steer(node, line, drift_sigma)
        if not told.locked:
            self._maps[node] = replace(line, trusted=told.trusted, epoch=told.epoch)

    def map_of(self, node: int) -> ClockMap | None:
        return self._maps[node]

    def observe(self, step: Step, fixes: list[Fix]) -> None:
        if fixes:
            self._n_faint = self._n_faint + 1 if self._has_faint_node(step, fixes[0]) else 0
            resumed = step.end_s - self._fixed_s > _PAUSE_S and not self._all_locked
            if resumed or self._n_faint == _FAINT_STEPS:
                self._pace.hurry()
            self._fixed_s = step.end_s
        longest_s = _UNLOCKED_S if fixes else _SILENT_S
        if self._pace.is_due(step.end_s, _LOCKED_S if self._all_locked else longest_s):
            self._pace.note(step.end_s, self._aligner.listen(step))
            self._renewed_s = -math.inf
        if step.end_s > self._renewed_s + _RENEW_S:
            self._renew(step.end_s)

    def _renew(self, time_s: float) -> None:
        self._maps = self._aligner.maps(time_s, present=True)
        self._all_locked = all(line.locked and line.trusted for line in self._maps if line)
        self._renewed_s = time_s

    def _has_faint_node(self, step: Step, fix: Fix) -> bool:
        """Whether a locked node's part in a fix is as weak as it would be if it were out of phase."""
        if fix.arrivals is None:
            return False
        edges = [mics.start for mics in self._geometry.mics_of_node]
        sigmas_s = np.minimum.reduceat(fix.arrivals.sigma_s, edges)
        sigmas_s = np.sort(sigmas_s[[bool(feed and feed.clock.locked) for feed in step.feeds]])[:4]
        return len(sigmas_s) > 2 and sigmas_s[-1] > _FAINT * sigmas_s[-2]
