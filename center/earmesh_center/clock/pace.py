"""When to listen: often while that teaches something, and ever more rarely once it does not."""

import math
from enum import Enum, auto

from earmesh_protocol.constants import BLOCK_S

_SHORTEST_S = 2 * BLOCK_S
_PATIENCE = 6  # hearings without news before the pace slackens
_GROWTH = 1.25
_MOST_FOLLOW_UPS = 16


class Outcome(Enum):
    """What a hearing brought."""

    NOTHING = auto()
    NEWS = auto()
    """A sound from a new place, for a node that needs more."""
    DOUBT = auto()
    """A locked node did not fit."""


class Pace:
    def __init__(self) -> None:
        self._last_s = -math.inf
        self._calm = 0
        self._doubts = 0

    def hurry(self) -> None:
        self._calm = 0

    def is_due(self, time_s: float, longest_s: float) -> bool:
        interval_s = min(_SHORTEST_S * _GROWTH ** max(0, self._calm - _PATIENCE), longest_s)
        if 0 < self._doubts <= _MOST_FOLLOW_UPS:
            interval_s = _SHORTEST_S
        return time_s - self._last_s > interval_s - BLOCK_S / 2

    def note(self, time_s: float, outcome: Outcome) -> None:
        self._last_s = time_s
        self._calm = 0 if outcome is Outcome.NEWS else min(self._calm + 1, 100)
        self._doubts = self._doubts + 1 if outcome is Outcome.DOUBT else 0
