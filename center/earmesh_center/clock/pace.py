"""When to listen: often while that teaches something, and ever more rarely once it does not."""

import math
from enum import Enum, auto

from earmesh_protocol.constants import BLOCK_S

_SHORTEST_S = 2 * BLOCK_S
_PATIENCE = 6  # hearings of one kind before the pace slackens
_GROWTH = 1.25


class Outcome(Enum):
    """What a hearing brought."""

    NOTHING = auto()
    NEWS = auto()
    """A sound from a new place, for a node that needs more."""
    DOUBT = auto()
    """A sound that did not bear the lock out."""


class Pace:
    def __init__(self) -> None:
        self._last_s = -math.inf
        self._n_calm = 0  # hearings since the last news
        self._n_doubts = 0  # in a row

    def hurry(self) -> None:
        self._n_calm = 0

    def is_due(self, time_s: float, longest_s: float) -> bool:
        count = min(self._n_calm, self._n_doubts or math.inf, 100)
        interval_s = min(_SHORTEST_S * _GROWTH ** max(0, count - _PATIENCE), longest_s)
        return time_s - self._last_s > interval_s - BLOCK_S / 2

    def note(self, time_s: float, outcome: Outcome) -> None:
        self._last_s = time_s
        self._n_calm = 0 if outcome is Outcome.NEWS else self._n_calm + 1
        self._n_doubts = self._n_doubts + 1 if outcome is Outcome.DOUBT else 0
