"""The timing model: decides how hard to look at each step, and learns from what it finds.

A full search is made every two seconds, and whenever anything changes. In between, a quiet room
is left alone, a lone source that stands still is followed, and a walker's path is carried on
through the newest sound only.
"""

import math
from itertools import islice

import numpy as np

from earmesh_center.geometry import Geometry
from earmesh_center.model import Fix, Step
from earmesh_center.options import MAX_SOURCES, Options
from earmesh_center.solvers import SOLVERS
from earmesh_center.timing.background import Background
from earmesh_center.timing.beams import Beams
from earmesh_center.timing.correlate import Correlator
from earmesh_center.timing.fit import clock_sigmas_s
from earmesh_center.timing.fixer import Fixer
from earmesh_center.timing.follow import Follower
from earmesh_center.timing.pairs import Pairs
from earmesh_center.timing.pick import APART_M
from earmesh_center.timing.pursuit import Found, Pursuit
from earmesh_center.timing.walks import Walks
from earmesh_center.timing.window import Window
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import BLOCK_S

_SEARCH_EVERY_S = 7.5 * BLOCK_S
_MOST_CROWDING = 16  # each step with several sources keeps one later step from following


class TimingModel:
    def __init__(self, geometry: Geometry, options: Options, band_hz: tuple[float, float] | None):
        self._area, self._options = geometry, options
        # A source just outside the area must be found there, or it would leave a ghost inside.
        geometry = geometry.with_surroundings()
        self._pairs = Pairs.of(geometry)
        self._correlator = Correlator(geometry, self._pairs, band_hz)
        self._window = Window(geometry, self._pairs, self._correlator, options.window_steps)
        self._pursuit = Pursuit(geometry, self._pairs, self._window, SOLVERS[options.solver])
        self._fixer = Fixer(geometry, self._correlator.frame_s)
        self._background = Background()
        self._walks = Walks(geometry, self._window, Beams(geometry, self._pairs, self._correlator))
        self._clock_sigma_s: Floats = np.zeros(geometry.n_nodes)
        self._follower: Follower | None = None
        self._latest: list[Fix] = []
        self._crowding = 0
        self._now_s = self._searched_s = -math.inf

    @property
    def polarity(self) -> Floats:
        """``(n_mics,)``: -1 for each microphone that was found to be wired upside down."""
        return self._pursuit.polarity

    def push(self, step: Step) -> None:
        self._window.push(step)
        self._clock_sigma_s = clock_sigmas_s(step)
        self._now_s = step.end_s

    def locate(self) -> list[Fix]:
        """Until a walk shows, each syllable gives a fix, so there may be more than the count."""
        heard = self._glance()
        if heard is None:
            heard = self._search()
            if self._options.window_s is not None:  # a whole take has no one time to follow
                heard = self._walks.refine(heard)
        before, self._latest = self._latest, heard
        if before and not self._options.n_sources:
            heard = [fix for fix in heard if not _is_stray(fix, heard, before)]
        self._background.fade()
        inside = [fix for fix in heard if self._area.holds(fix.position_m)]
        fixes = [fix for fix in inside if not self._background.holds(fix)]
        if count := self._options.n_sources:  # a fan that is really there is better than a guess
            sure = [fix for fix in fixes if not fix.ambiguous]
            others = sorted((f for f in inside if f not in sure), key=lambda fix: fix.ambiguous)
            fixes = sure + others[: max(0, count - len(sure))]
        return sorted(fixes, key=lambda fix: -fix.strength)

    def heat_map(self) -> Floats:
        """``(n_x, n_y)`` over the area: the latest steered map, from 0 to 1."""
        picker = self._pursuit.picker
        grid_m = picker.search.points_m.reshape(*picker.search.shape, 3)[:, :, 0, :2]
        apart_m = np.abs(grid_m.clip(*self._area.bounds_m[:, :2]) - grid_m)
        inside = apart_m <= picker.search.cell_m / 2
        plan = picker.steered_map.max(axis=2)[inside[:, 0, 0]][:, inside[0, :, 1]]
        return ((plan - plan.mean()) / max(np.ptp(plan), 8 * plan.std(), 1e-9)).clip(0, 1)

    def state(self) -> dict[str, Floats]:
        """A copy of what was learned. It holds no sound."""
        return {name: getattr(owner, field).copy() for name, owner, field in self._learned()}

    def restore(self, state: dict[str, Floats]) -> None:
        for name, owner, field in self._learned():
            if name in state:
                setattr(owner, field, np.array(state[name]))

    def _learned(self) -> list[tuple[str, object, str]]:
        echoes = self._pursuit.echoes
        return [
            ("background", self._background, "places"),
            ("polarity", self._pursuit, "polarity"),
            ("echo_places", echoes, "places_m"),
            ("echo_atoms", echoes, "atoms"),
            ("echo_counts", echoes, "counts"),
        ]

    def _glance(self) -> list[Fix] | None:
        """The step's fixes, if they can be had without a search."""
        count = self._options.n_sources
        if self._now_s - self._searched_s > _SEARCH_EVERY_S or (count or 1) > 1:
            return None
        if self._follower:
            found = self._follower.follow()
            return [self._fix(found)] if found else None
        if not self._latest:
            return None if self._window.slices[-1].has_onsets or count else []
        return self._walks.follow()

    def _search(self) -> list[Fix]:
        count = self._options.n_sources
        sources = self._pursuit.sources(-math.inf if count else 0, walking=self._walks.is_walking)
        heard: list[tuple[Found, Fix]] = []
        wanted = 0
        for found in islice(sources, 2 * MAX_SOURCES):
            heard.append((found, fix := self._fix(found)))
            if self._options.learn and fix.confirmed and not found.is_brief:
                self._pursuit.echoes.learn(found.correlations, found.polished.times, fix.position_m)
            wanted += self._area.holds(fix.position_m) and not self._background.holds(fix)
            if count and wanted >= count and (not found.is_brief or found.odds < 0):
                break
            if count and sum(found.odds < 0 for found, _ in heard) > count + 2:
                break  # the guesses keep falling outside the area
        is_crowded = sum(found.odds > 0 for found, _ in heard) > 1
        self._crowding = min(max(self._crowding + (1 if is_crowded else -1), 0), _MOST_CROWDING)
        self._follower = None
        if self._window.is_full:
            self._searched_s = self._now_s
            is_alone = heard and not (self._crowding or self._walks.is_walking)
            if is_alone and heard[0][1].confirmed and not heard[0][0].is_brief:
                self._follower = Follower(
                    self._pairs, self._correlator, self._window, self._pursuit.polisher, heard[0][0]
                )
        return [fix for _, fix in heard]

    def _fix(self, found: Found) -> Fix:
        fix = self._fixer.fix(found, self._window.frame_times_s, self._clock_sigma_s)
        if self._options.learn and found.odds > 0:
            self._background.hear(fix, found.fill, alone=not self._crowding)
        return fix


def _is_stray(fix: Fix, heard: list[Fix], before: list[Fix]) -> bool:
    """Whether a doubtful fix stands beside a sure one for the first time, as most ghosts do."""
    is_known = any(math.dist(fix.position_m, other.position_m) < APART_M for other in before)
    return fix.ambiguous and not is_known and not all(other.ambiguous for other in heard)
