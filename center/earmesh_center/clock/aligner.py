"""The acoustic stage: listens, solves, and says which nodes are in phase and which are trusted."""

import math
from collections import Counter, deque
from dataclasses import replace

import numpy as np

from earmesh_center.clock.base import ClockMap
from earmesh_center.clock.changes import find_jumps, find_move
from earmesh_center.clock.facing import better_facing
from earmesh_center.clock.hearing import CLEAR, N_FRAMES, Ears, Sighting, members_of
from earmesh_center.clock.history import SAME_PLACE_M, History, Life
from earmesh_center.clock.lock import Belief
from earmesh_center.clock.pace import Outcome
from earmesh_center.clock.solve import Solution, Sounds, Tolerance
from earmesh_center.clock.tally import Tally
from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.model import Feed, Step
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import BLOCK_S

TAPED = Tolerance(shift_m=0.03, yaw_rad=0.08, height_m=0.15, path_m=0.006)
EXACT = Tolerance(shift_m=0.003, yaw_rad=0.005, height_m=0.02, path_m=0.001)
SUPPORT = 6.0
SHARE = 0.5
_GUIDING_SUPPORT = 2.5
_RELOCK_HEARINGS = 2
_MOST_MISSED = 12
_FINE_S = 15e-6  # a node that is this sure gains nothing from more sound
_NOVEL_S = 60.0
_N_FACING = 8
_TRIAL_S = 1.0


class Aligner:
    """Lines come from `restart`, sound from `listen`, and the maps go out through `maps`."""

    def __init__(
        self,
        geometry: Geometry,
        tolerances: tuple[Tolerance, ...] = (TAPED, EXACT),
        capacity: int | None = None,
    ) -> None:
        """``tolerances`` are the hypotheses about the site, the loosest first."""
        self.history = History(geometry)
        self.ears = Ears(geometry)
        self._geometry, self._tolerances = geometry, tolerances
        self._capacity = capacity or 48 + 8 * geometry.n_nodes
        self._node_of_array = geometry.node_of_mic[members_of(geometry)[:, 0]]
        self._belief: Belief | None = None
        self._guiding: set[Life] = set()
        self._missed: Counter[Life] = Counter()
        self._recent: deque[tuple[Floats, Floats]] = deque(maxlen=_N_FACING)
        self._turned: set[int] = set()
        self._trial_s = -math.inf
        self._told: dict[int, tuple[Life, ClockMap]] = {}

    @property
    def is_locked(self) -> bool:
        """Whether every node was in phase at the last solve."""
        return all(life.locked for life in self.history.lives if life.end_s == math.inf)

    def restart(self, node: int, start_s: float, coarse: ClockMap, drift_sigma: float) -> None:
        """A node has begun to count afresh, or has lost its phase."""
        lives = self.history.lives_of(node)
        life = Life(node, start_s, coarse, drift_sigma)
        if lives:
            life.start_s, life.loose = max(start_s, lives[-1].start_s), lives[-1].loose
            if lives[-1].state is None and len(lives) > 1:  # nothing was heard in it
                self.history.lives.remove(lives[-1])
        self.history.begin(life)

    def steer(self, node: int, coarse: ClockMap, drift_sigma: float) -> None:
        """Renew what is known of a node's line without sound."""
        life = self.history.lives_of(node)[-1]
        life.coarse, life.drift_sigma = coarse, drift_sigma

    def listen(self, step: Step) -> Outcome:
        """Learn from the second of sound that ends with a step."""
        sightings = self._hear(step)
        if not sightings:
            return Outcome.NOTHING
        history = self.history
        history.add(sightings)
        if sum(s not in history.places_m for s in history.sightings) < len(history.sightings) / 90:
            return Outcome.NEWS  # a large history is solved less often
        sounds, solutions, tally = self._solve()
        best = max(solutions, key=lambda solution: solution.evidence)
        history.adopt(best)
        self._belief = Belief.of(history, sounds, solutions)
        self._count_missed(step, sightings)
        locked = self._belief.locked(history.now_s, self._verified(tally))
        for life in history.lives:
            life.locked = life in locked
            life.verified |= life.locked
        self._check_facing(sightings[-1], tally.places_m[-1])
        outcome = self._outcome(step, tally, locked)
        history.prune(sounds, best, self._capacity)
        return outcome

    def maps(self, time_s: float, *, present: bool = False) -> list[ClockMap | None]:
        """Each node's map at a time, which may lie behind the listening; or its ``present`` map."""
        when_s = math.inf if present else time_s
        lives = [self.history.life_at(node, when_s) for node in range(self._geometry.n_nodes)]
        locked: dict[Life, ClockMap] = {}
        if self._belief:
            vouched = [life for life in lives if life and self._is_vouched_for(life, when_s)]
            locked = self._belief.locked(time_s, vouched)
        return [life and self._tell(life, locked.get(life, life.coarse)) for life in lives]

    def line_of(self, life: Life) -> ClockMap:
        """The best guess at a life's line, verified or not."""
        if self._belief is None or life not in self._guiding:
            return life.coarse
        return self._belief.lines[self._belief.lives.index(life)]

    def _hear(self, step: Step) -> list[Sighting]:
        """Read each node by its best line, and search as widely as that is in doubt."""
        lives = {life.node: life for life in self.history.lives if step.feeds[life.node]}
        feeds, since_s = list(step.feeds), [0.0] * len(step.feeds)
        doubt_s2 = np.zeros((len(feeds), len(feeds)))
        for node, feed in enumerate(step.feeds):
            if feed:
                feeds[node] = Feed(feed.stream, self.line_of(lives[node]))
                since_s[node] = lives[node].start_s
                doubt_s2[node, node] = lives[node].coarse.sigma_s ** 2
        if self._belief:
            guides = [
                life for life in lives.values() if life in self._guiding and self._missed[life] < 3
            ]
            nodes = np.array([life.node for life in guides], int)
            own = np.array([self._belief.lives.index(life) for life in guides], int)
            doubt_s2[np.ix_(nodes, nodes)] = 4 * self._belief.doubt_s2(step.end_s)[np.ix_(own, own)]
        # An untrusted node is not usable, yet must be heard to be trusted again.
        untrusted = np.array([bool(feed and not feed.clock.trusted) for feed in step.feeds])
        usable = step.usable | untrusted[self._geometry.node_of_mic]
        return self.ears.hear(replace(step, feeds=tuple(feeds), usable=usable), since_s, doubt_s2)

    def _solve(self) -> tuple[Sounds, list[Solution], Tally]:
        """Solve under each tolerance, and again if a jump or a move has come to light."""
        history, loosest = self.history, self._tolerances[0]
        sounds = history.sounds()
        solutions = [history.solve(sounds, loosest)]
        solutions += [history.solve(sounds, tight, solutions[0]) for tight in self._tolerances[1:]]
        best = int(np.argmax([solution.evidence for solution in solutions]))
        tally = Tally.of(history, sounds, solutions[best])
        if history.now_s >= self._trial_s:
            self._trial_s = history.now_s + _TRIAL_S * len(history.sightings) / 90
            tolerance = self._tolerances[best]
            if find_jumps(history, tally, solutions[best], tolerance) or find_move(
                history, sounds, tally, solutions[best], tolerance
            ):
                return self._solve()
        return sounds, solutions, tally

    def _verified(self, tally: Tally) -> list[Life]:
        """The present lives that enough sounds bear out, the latest among them."""
        lives = self.history.lives
        support, share = tally.support, tally.share
        self._guiding = {
            life
            for life, n, part in zip(lives, support, share, strict=True)
            if life.locked or (n > _GUIDING_SUPPORT and part > 0.8 * SHARE)
        }
        among_locked = tally.agrees[:, [life.locked for life in lives]].sum(axis=1) >= 3
        verified = []
        for index, life in enumerate(lives):
            agrees = tally.agrees[:, index]
            if life.locked:
                enough = support[index] > 1 or life in self._guiding and agrees[-8:].any()
            else:
                joins = tally.n_hearings(agrees & among_locked) >= _RELOCK_HEARINGS
                latest = agrees[tally.linked[:, index]][-3:].sum() >= 2
                enough = (support[index] > SUPPORT or joins) and share[index] > SHARE and latest
            if enough and not life.suspect and not life.loose:
                verified.append(life)
        return verified

    def _is_vouched_for(self, life: Life, time_s: float) -> bool:
        """Beside a jump, whose moment is never certain, a lock reaches only as far as its sounds."""
        if self._belief is None or life not in self._belief.lives or not life.verified:
            return False
        heard_s = self._belief.heard_s[self._belief.lives.index(life)]
        margin_s = N_FRAMES * BLOCK_S / 2
        is_first = life is self.history.lives_of(life.node)[0]
        goes_on = life.locked and life.end_s == math.inf and self._missed[life] < _MOST_MISSED
        return (is_first or time_s > heard_s.min(initial=math.inf) - margin_s) and (
            goes_on or time_s < heard_s.max(initial=-math.inf) + margin_s
        )

    def _count_missed(self, step: Step, sightings: list[Sighting]) -> None:
        """Count how often in a row a near node has not shared a sound that others heard clearly."""
        lives = {life.node: life for life in self.history.lives}
        heard = {n for s in sightings for n in self._node_of_array[s.arrays[s.clarity > 0]]}
        clear = [s for s in sightings if np.sort(s.clarity)[-2] > CLEAR]
        near = {node for s in clear for node in self._node_of_array[s.arrays[:4]]}
        usable = set(self._geometry.node_of_mic[step.usable])
        self._missed = Counter(
            {
                life: self._missed[life] + (node in near and node in usable)
                for node, life in lives.items()
                if node not in heard
            }
        )

    def _check_facing(self, sighting: Sighting, place_m: Floats) -> None:
        """Distrust the node whose bearings fit another layout best, and trust those that fit."""
        if np.count_nonzero(sighting.clarity > CLEAR) < 2:
            return
        self._recent.append((sighting.within, place_m))
        if len(self._recent) < _N_FACING:
            return
        within, places_m = map(np.array, zip(*self._recent, strict=True))
        gains = {}
        for node in set(self._node_of_array[sighting.arrays[:4]].tolist()):
            facing = better_facing(self._geometry, self.ears.bearings, node, within, places_m)
            if facing:
                gains[node] = facing.gain
            elif self._missed[self.history.lives_of(node)[-1]] == 0:
                self._turned.discard(node)
        if gains:
            self._turned.add(max(gains, key=lambda node: gains[node]))

    def _outcome(self, step: Step, tally: Tally, locked: dict[Life, ClockMap]) -> Outcome:
        latest = tally.ends_s == step.end_s
        known = ~latest & (tally.ends_s > step.end_s - _NOVEL_S)
        apart_m = distances_m(tally.places_m[latest], tally.places_m)
        outcome = Outcome.NOTHING
        for index, life in enumerate(self.history.lives):
            linked, agrees = tally.linked[:, index], tally.agrees[:, index]
            if life.locked and (self._missed[life] or (linked & ~agrees)[latest].any()):
                outcome = Outcome.DOUBT
            seen = (apart_m[:, known & agrees] < SAME_PLACE_M).any(axis=1)
            hungry = life not in locked or locked[life].sigma_s > _FINE_S
            if hungry and not life.loose and (linked[latest] & ~seen).any():
                return Outcome.NEWS
        return outcome

    def _tell(self, life: Life, line: ClockMap) -> ClockMap:
        """A map as it goes out, with its trust and its epoch."""
        trusted = not life.loose and life.node not in self._turned
        before, told = self._told.get(life.node, (life, line))
        epoch = told.epoch + (life is not before or line.locked != told.locked)
        self._told[life.node] = life, replace(line, trusted=trusted, epoch=epoch)
        return self._told[life.node][1]
