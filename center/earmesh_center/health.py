"""Judges every microphone and node, step by step; `docs/health.md` has the rules."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from earmesh_center.clock.base import ClockMap
from earmesh_center.geometry import ARRAY_SIZE_M, Geometry, distances_m
from earmesh_center.joiner import STALE_S
from earmesh_center.model import Feed
from earmesh_protocol.arrays import Bools, Floats
from earmesh_protocol.codec import Decoded
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.messages import Block
from earmesh_protocol.site import Site
from earmesh_protocol.status import MicState, MicStatus, NodeState, NodeStatus

log = logging.getLogger(__name__)

_SILENCE_DB = -127.0
_WEAK_DB = 30.0
_APART_DB = 40.0  # a talker beside one microphone, or another gain, explains up to this
_LOUD_DB = 10.0
_STEADY_DB, _CHANGE_DB = 2.0, 6.0
_CLIPPED_SHARE = 0.02
_COHERENT = 0.25  # unrelated sketches reach 0.15
_PAROLE_BLOCKS = 40
_MUTED_BLOCKS = 4

_NODE_NEWS: dict[NodeState, str] = {
    "ok": "is back",
    "stale": "has stopped sending",
    "muted": "sends only zeros; check the mixer of its sound card",
    "faulty": "has no working microphone",
    "moved": "no longer fits its pose and is left out; put it back or run `earmesh calibrate`",
}


@dataclass
class _Mic:
    close: list[int]
    """The channels of the same node that are right beside it."""
    levels_db: deque[float] = field(default_factory=lambda: deque(maxlen=4))
    state: MicState = "ok"
    fault_db: float = 0.0
    """The level that showed the fault: its own if it is noisy, else that of its peers."""
    good_blocks: int = 0
    gain_db: float = 0.0
    """How much louder than its peers it has been while hearing what they heard."""

    @property
    def swing_db(self) -> float:
        return max(self.levels_db) - min(self.levels_db)


@dataclass
class _Node:
    name: str
    mics: list[_Mic]
    state: NodeState = "waiting"
    block: Block | None = None
    decoded: Decoded | None = None
    heard_s: float = math.inf
    zero_blocks: int = 0
    blocks: int = 0
    lost_blocks: int = 0
    gaps: int = 0
    lost_samples: int = 0
    restarts: int = 0


class Health:
    """Decides which microphones a step may use, and logs each change of state."""

    def __init__(self, site: Site, geometry: Geometry) -> None:
        self._max_lag = int(ARRAY_SIZE_M / geometry.speed_m_s * RATE_HZ) + 1
        self._nodes = []
        for node, mics in zip(site.nodes, geometry.mics_of_node, strict=True):
            close = distances_m(geometry.mics_m[mics], geometry.mics_m[mics]) <= ARRAY_SIZE_M
            np.fill_diagonal(close, False)
            self._nodes.append(_Node(node.name, [_Mic(np.flatnonzero(c).tolist()) for c in close]))

    def receive(self, index: int, block: Block, decoded: Decoded) -> None:
        """Note the header of a block that the joiner has accepted."""
        node = self._nodes[index]
        last = node.block
        if last is not None and last.boot != block.boot:
            log.warning("node %s has restarted", node.name)
            node.restarts += 1
            last = None
        if last is not None:
            node.lost_blocks += max(0, block.sequence - last.sequence - 1)
        node.gaps += max(0, block.gaps - (last.gaps if last else 0))
        node.lost_samples += max(0, block.lost_samples - (last.lost_samples if last else 0))
        node.block, node.decoded = block, decoded
        node.blocks += 1
        levels_db = decoded.level_db.tolist()
        node.zero_blocks = node.zero_blocks + 1 if max(levels_db) < _SILENCE_DB else 0
        for mic, level_db in zip(node.mics, levels_db, strict=True):
            mic.levels_db.append(level_db)

    def usable(self, feeds: Sequence[Feed | None], end_s: float) -> Bools:
        """``(n_mics,)``: the microphones that are sound in the step that ends at ``end_s``."""
        pairs = list(zip(self._nodes, feeds, strict=True))
        hearing = [node for node, feed in pairs if feed and not node.zero_blocks]
        for node in hearing:
            self._judge(node, hearing)
        for node, feed in pairs:
            if feed:
                node.heard_s = end_s
            self._update_state(node, feed.clock if feed else None, end_s)
        return np.array(
            [mic.state == "ok" and not node.zero_blocks for node, _ in pairs for mic in node.mics]
        )

    def status(self, clocks: Sequence[ClockMap | None], now_s: float) -> tuple[NodeStatus, ...]:
        """Every node as it stands at ``now_s`` on the common clock."""
        report = []
        for node, clock in zip(self._nodes, clocks, strict=True):
            self._update_state(node, clock, now_s)  # no step comes once every node has stopped
            mics = [
                MicStatus(level_db=m.levels_db[-1], state="silent" if node.zero_blocks else m.state)
                for m in node.mics
                if m.levels_db
            ]
            report.append(
                NodeStatus(
                    name=node.name,
                    state=node.state,
                    mics=tuple(mics),
                    locked=clock is not None and clock.locked and node.state != "stale",
                    drift_ppm=(clock.rate_hz / RATE_HZ - 1) * 1e6 if clock else 0.0,
                    clock_sigma_s=clock.sigma_s if clock and clock.sigma_s < math.inf else None,
                    blocks=node.blocks,
                    lost_blocks=node.lost_blocks,
                    gaps=node.gaps,
                    lost_samples=node.lost_samples,
                    restarts=node.restarts,
                )
            )
        return tuple(report)

    def _update_state(self, node: _Node, clock: ClockMap | None, now_s: float) -> None:
        state: NodeState = "ok"
        if node.block is None:
            return
        if now_s - node.heard_s > STALE_S:
            state = "stale"
        elif clock is None:
            return
        elif node.zero_blocks >= _MUTED_BLOCKS:
            state = "muted"
        elif not clock.trusted:
            state = "moved"
        elif all(mic.state != "ok" for mic in node.mics):
            state = "faulty"
        if state != node.state and (state, node.state) != ("ok", "waiting"):
            log.warning("node %s %s", node.name, _NODE_NEWS[state])
        node.state = state

    def _judge(self, node: _Node, hearing: list[_Node]) -> None:
        assert node.decoded is not None and node.block is not None
        levels_db = [mic.levels_db[-1] for mic in node.mics]
        if (
            len(levels_db) > 1
            and max(levels_db) - min(levels_db) < _LOUD_DB
            and not node.block.clipping
            and all(mic.state == "ok" for mic in node.mics)
        ):
            return
        room = [mic for other in hearing if other is not node for mic in other.mics]
        room = [mic for mic in room if mic.state == "ok"]
        peers_db = _typical_db(node.mics, room)
        room_clips = 2 * sum(bool(n.block and n.block.clipping) for n in hearing) > len(hearing)
        for channel, mic in enumerate(node.mics):
            fault: MicState = "clipped"
            if not _clips_alone(node.decoded.clipped, channel, room_clips):
                fault = self._fault(node.decoded.sketch, channel, mic, peers_db, room)
            if fault == "noisy" and mic.state == "clipped":
                continue  # too much gain makes a microphone loud in the pauses too
            if fault != "ok":
                mic.fault_db = mic.levels_db[-1] if fault == "noisy" else peers_db
                mic.good_blocks = 0
            elif mic.state != "ok" and not _has_recovered(mic, peers_db):
                mic.good_blocks += 1
                continue
            if fault != mic.state:
                news = "is back" if fault == "ok" else f"is {fault} and is left out"
                log.warning("node %s: microphone %d %s", node.name, channel, news)
                mic.state = fault

    def _fault(
        self, sketch: Floats | None, channel: int, mic: _Mic, peers_db: float, room: list[_Mic]
    ) -> MicState:
        """What the level and the sound of this block say."""
        excess_db = mic.levels_db[-1] - peers_db
        if mic.levels_db[-1] < _SILENCE_DB:
            return "silent"
        if excess_db < -(_WEAK_DB if mic.close else _APART_DB):
            return "weak"
        if excess_db < max(_LOUD_DB, mic.gain_db + _CHANGE_DB):
            return "ok"
        if mic.close and sketch is not None:
            if _coherence(sketch[channel], sketch[mic.close], self._max_lag) < _COHERENT:
                return "noisy"
            mic.gain_db, mic.fault_db = excess_db, math.inf
            return "ok"
        steady = len(mic.levels_db) > 2 and mic.swing_db <= _STEADY_DB
        room_swing_db = median(peer.swing_db for peer in room) if room else 0.0
        return "noisy" if steady and (room_swing_db > _CHANGE_DB or excess_db > _APART_DB) else "ok"


def _has_recovered(mic: _Mic, peers_db: float) -> bool:
    """A pause hides a fault, so only a block as loud as the one that showed it can clear it."""
    if mic.state == "noisy":
        return mic.levels_db[-1] < mic.fault_db - _CHANGE_DB
    return mic.state == "silent" or peers_db > mic.fault_db or mic.good_blocks >= _PAROLE_BLOCKS


def _coherence(wave: Floats, others: Floats, max_lag: int) -> float:
    """The highest correlation coefficient between a wave and others ``(n, n_samples)``."""
    peak = max(np.abs(np.correlate(other, wave[max_lag:-max_lag])).max() for other in others)
    return float(peak / (wave @ wave + 1e-9))  # a node's sketches all have the same energy


def _typical_db(mics: list[_Mic], room: list[_Mic]) -> float:
    """The level that a sound microphone of a node has now. The room breaks a tie."""
    levels_db = [mic.levels_db[-1] for mic in mics if mic.levels_db[-1] >= _SILENCE_DB]
    if len(levels_db) > 2 or not room:
        return median(levels_db)
    room_db = median(mic.levels_db[-1] for mic in room)
    if len(mics) == 1:
        return room_db
    return min(levels_db, key=lambda level_db: abs(level_db - room_db))


def _clips_alone(shares: Floats, channel: int, room_clips: bool) -> bool:
    """Whether a channel clips where its peers do not; a loud sound clips them all."""
    if len(shares) == 1:
        return bool(shares[0] > 5 * _CLIPPED_SHARE) and not room_clips
    return bool(shares[channel] > max(_CLIPPED_SHARE, 10 * np.median(np.delete(shares, channel))))
