"""The acoustic stage: listens, solves, and says which nodes are in phase and which are trusted."""

import math
from dataclasses import replace

import numpy as np

from earmesh_center.clock.base import ClockMap
from earmesh_center.clock.changes import find_jumps, find_move
from earmesh_center.clock.hearing import CLEAR, SPAN_S, Ears, Sighting
from earmesh_center.clock.history import AGREES, SAME_PLACE_M, History, Life
from earmesh_center.clock.lock import Belief
from earmesh_center.clock.pace import Outcome
from earmesh_center.clock.solve import Solution, Sounds, Tolerance
from earmesh_center.clock.tally import Tally
from earmesh_center.clock.watch import Watch
from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.model import Feed, Step

TAPED = Tolerance(shift_m=0.03, yaw_rad=0.08, height_m=0.15, path_m=0.006)
"""A site that was measured with a tape, and real talkers."""
EXACT = Tolerance(shift_m=0.001, yaw_rad=0.002, height_m=0.02, path_m=0.001)

_GUIDING, _PROOF = 2.5, 6.0  # independent sounds before a line steers the search, and may lock
_N_JOINING = 3  # sounds shared with a locked group that prove a node
_SHARE = 0.5
_WIDEN, _GIVE_UP = 2, 10  # sounds that a node may miss before it is searched for, and unlocked
_BATCH = 3  # sightings for each solve: twice as many when locked, and more in a long history
_N_LATELY = 12
_MOST_URGENT = 200  # sightings; a longer history is solved in batches only
_NOVEL_S = 60.0


class Aligner:
    """Rough lines come in by `restart` and `steer`, sound by `listen`; maps go out by `maps`."""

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
        self._capacity = capacity or 88 + 8 * geometry.n_nodes
        self._watch = Watch(geometry, self.ears.bearings)
        self._belief: Belief | None = None
        self._guiding: set[Life] = set()
        self._tolerance = tolerances[0]
        self._outcome = Outcome.NEWS
        self._told: dict[int, tuple[Life, ClockMap]] = {}

    @property
    def is_locked(self) -> bool:
        """Whether every node was in phase at the last solve."""
        return all(life.locked for life in self.history.present.values())

    def restart(self, node: int, start_s: float, coarse: ClockMap, drift_sigma: float) -> None:
        """A node has begun to count afresh, or has lost its phase."""
        life = Life(node, start_s, coarse, drift_sigma)
        if before := self.history.present.get(node):
            life.start_s, life.loose = max(start_s, before.start_s), before.loose
        self.history.begin(life)
        del self._watch.missed[node]

    def steer(self, node: int, coarse: ClockMap, drift_sigma: float) -> None:
        """Renew what is known of a node's line without sound."""
        life = self.history.present[node]
        life.coarse, life.drift_sigma = coarse, drift_sigma

    def listen(self, step: Step) -> Outcome:
        """Learn from the second of sound that ends with a step."""
        sighting = self._hear(step)
        if sighting is None:
            return Outcome.NOTHING
        history = self.history
        history.add(sighting)
        self._watch.count(sighting, step.usable)
        n_fresh, n_all = len(history.fresh), len(history.sightings)
        if n_fresh >= max(_BATCH * (1 + self.is_locked), n_all**2 // 8000) or (
            n_all <= _MOST_URGENT and self._is_urgent(sighting)
        ):
            self.update()
        return self._outcome

    def update(self) -> None:
        """Solve with all that has been heard, and lock or unlock."""
        history, n_fresh = self.history, len(self.history.fresh)
        if not n_fresh:
            return
        sounds, solutions, best, tally = self._solve()
        if find_jumps(history, tally, best) or find_move(history, sounds, tally, best):
            sounds, solutions, best, tally = self._solve()
        history.adopt(best)
        self._tolerance = best.tolerance
        self._belief = Belief.of(history, sounds, solutions)
        locked = self._belief.locked(history.now_s, self._proven(tally))
        for life in history.lives:
            life.locked = life in locked
            life.verified |= life.locked
        sure = (np.abs(best.misfits) < AGREES) & (sounds.clarity > CLEAR)
        placed = (sure.sum(axis=1) >= 2) & (sure == (sounds.clarity > CLEAR)).all(axis=1)
        fresh = np.flatnonzero(placed[-n_fresh:]) - n_fresh
        self._watch.face([(history.sightings[index], best.places_m[index]) for index in fresh])
        self._outcome = self._judge(tally, n_fresh, self._belief.wanting(history.now_s))
        history.prune(sounds, best, self._capacity)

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

    def _hear(self, step: Step) -> Sighting | None:
        """Read each node by its best line, and search as widely as that is in doubt."""
        lives = self.history.present
        feeds, since_s = list(step.feeds), [0.0] * len(step.feeds)
        doubt_s2 = np.zeros((len(feeds), len(feeds)))
        for node, feed in enumerate(step.feeds):
            if feed:
                feeds[node] = Feed(feed.stream, self.line_of(lives[node]))
                since_s[node] = lives[node].start_s
                doubt_s2[node, node] = lives[node].coarse.sigma_s ** 2
        nodes = [n for n in lives if lives[n] in self._guiding and self._watch.missed[n] < _WIDEN]
        if self._belief and nodes:
            own = [self._belief.lives.index(lives[node]) for node in nodes]
            doubt_s2[np.ix_(nodes, nodes)] = 4 * self._belief.doubt_s2(step.end_s)[np.ix_(own, own)]
        # An untrusted node is not usable, yet must be heard to be trusted again.
        untrusted = np.array([bool(feed and not feed.clock.trusted) for feed in step.feeds])
        usable = step.usable | untrusted[self._geometry.node_of_mic]
        return self.ears.hear(replace(step, feeds=tuple(feeds), usable=usable), since_s, doubt_s2)

    def _is_urgent(self, sighting: Sighting) -> bool:
        """Whether a node has just lost its phase, or a locked one is at odds with a sighting."""
        history, lives = self.history, self.history.present.values()
        lately_s = history.sightings[-_N_LATELY:][0].end_s
        if any(life.start_s > lately_s and not life.locked for life in lives):
            return True
        if not any(life.locked for life in lives):
            return False
        return any(
            self._watch.missed[life.node] for life in lives if life.locked
        ) or not history.fits(sighting, self._tolerance)

    def _solve(self) -> tuple[Sounds, list[Solution], Solution, Tally]:
        """The solution under each tolerance, and the likeliest with its tally."""
        history, (loosest, *tighter) = self.history, self._tolerances
        sounds = history.sounds()
        solutions = [history.solve(sounds, loosest)]
        solutions += [history.solve(sounds, tolerance, solutions[0]) for tolerance in tighter]
        best = max(solutions, key=lambda solution: solution.evidence)
        return sounds, solutions, best, Tally.of(history, sounds, best)

    def _proven(self, tally: Tally) -> list[Life]:
        """The lives that enough sounds bear out, their latest among them."""
        lives, support, share = self.history.lives, tally.support, tally.share
        with_locked = tally.agrees[:, [life.locked for life in lives]].sum(axis=1) >= 3
        self._guiding, proven = set(), []
        for index, life in enumerate(lives):
            agrees = tally.agrees[:, index]
            if life.locked or (support[index] > _GUIDING and share[index] > 0.8 * _SHARE):
                self._guiding.add(life)
            enough = support[index] > _PROOF or (agrees & with_locked).sum() >= _N_JOINING
            enough &= share[index] > _SHARE and agrees[tally.linked[:, index]][-3:].sum() >= 2
            if (enough or (life.locked and support[index] > 1)) and not (
                life.suspect or life.loose
            ):
                proven.append(life)
        return proven

    def _is_vouched_for(self, life: Life, time_s: float) -> bool:
        """Beside a jump, whose moment is never sure, a lock reaches only as far as its sounds."""
        if self._belief is None or life not in self._belief.lives or not life.verified:
            return False
        heard_s = self._belief.heard_s[self._belief.lives.index(life)]
        is_first = life is self.history.life_at(life.node, -math.inf)
        goes_on = (
            life.end_s == math.inf and life.locked and self._watch.missed[life.node] < _GIVE_UP
        )
        return (is_first or time_s > heard_s.min(initial=math.inf) - SPAN_S / 2) and (
            goes_on or time_s < heard_s.max(initial=-math.inf) + SPAN_S / 2
        )

    def _judge(self, tally: Tally, n_fresh: int, wanting: list[Life]) -> Outcome:
        """What the latest sightings have brought."""
        known = tally.ends_s[:-n_fresh] > self.history.now_s - _NOVEL_S
        near = distances_m(tally.places_m[-n_fresh:], tally.places_m[:-n_fresh]) < SAME_PLACE_M
        outcome = Outcome.NOTHING
        for index, life in enumerate(self.history.lives):
            linked, agrees = tally.linked[:, index], tally.agrees[:, index]
            novel = linked[-n_fresh:] & ~(near & known & agrees[:-n_fresh]).any(axis=1)
            if life.end_s < math.inf or life.loose:
                continue
            if (life in wanting or not life.locked) and novel.any():
                return Outcome.NEWS
            if self._watch.missed[life.node] or (linked[-1] and not agrees[-1]):
                outcome = Outcome.DOUBT if life.locked else outcome
        return outcome

    def _tell(self, life: Life, line: ClockMap) -> ClockMap:
        """A map as it goes out, with its trust and its epoch."""
        trusted = not life.loose and life.node not in self._watch.turned
        before, told = self._told.get(life.node, (life, line))
        epoch = told.epoch + (life is not before or line.locked != told.locked)
        self._told[life.node] = life, replace(line, trusted=trusted, epoch=epoch)
        return self._told[life.node][1]
