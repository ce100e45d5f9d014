"""From the votes for atoms to sources, and how far to trust each."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from earmesh_center.geometry import distances_m
from earmesh_protocol.arrays import Floats, Ints

_SAME_PLACE_M = 0.1
_MOST_PLACES, _MOST_TALKERS = 512, 64
_CHANCE_WINS, _CHANCE_WINS_A_SECOND, _GHOST_SHARE = 0.85, 0.15, 0.03
"""The wins that noise gives a place, and that a talker gives to its strongest ghost."""
_MOST_STRAY_SHARE = 0.1
"""With more of all wins scattered over chance places, the room is not the one that the site has."""
_FLOOR_M, _ONE_WIN_M = 0.011, 0.022


@dataclass(frozen=True, eq=False)
class Evidence:
    """What some frames say about some places; see `recovery.vote` for scores and wins."""

    places_m: Floats  # (n, 3)
    scores: Floats  # (n,), positive
    wins: Floats  # (n,)
    times_s: Floats  # (n,), the centre of the sound that gave the score

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        columns = zip(*((p.places_m, p.scores, p.wins, p.times_s) for p in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def merged(self, labels: Ints) -> Self:
        """One row for each label, so that a long take needs no more memory than a short one."""
        index = np.unique(labels, return_inverse=True)[1]
        weighted = self.scores * np.vstack([self.times_s, self.places_m.T])
        sums = np.array([np.bincount(index, v) for v in (self.scores, self.wins, *weighted)], float)
        return type(self)((sums[3:] / sums[0]).T, sums[0], sums[1], sums[2] / sums[0])


@dataclass(frozen=True, eq=False)
class Talker:
    position_m: Floats  # (3,)
    time_s: float
    score: float
    is_heard: bool
    """It has more wins than noise or another talker's ghost would."""
    sigma_m: float
    """Infinite if the place may be altogether wrong."""


def talkers(evidence: Evidence, apart_m: float, duration_s: float) -> list[Talker]:
    """The places with the most votes around them, best first and at least ``apart_m`` apart."""
    groups = _gather(evidence, apart_m)
    wins = np.array([evidence.wins[rows].sum() for rows, _ in groups])
    chance = _CHANCE_WINS + _CHANCE_WINS_A_SECOND * duration_s + _GHOST_SHARE * wins.max(initial=0)
    room_fits = wins[wins <= chance].sum() <= _MOST_STRAY_SHARE * wins.sum()
    return [
        Talker(
            position_m,
            time_s=float(np.average(evidence.times_s[rows], weights=evidence.scores[rows])),
            score=float(evidence.scores[rows].sum()),
            is_heard=won > chance,
            sigma_m=math.hypot(_FLOOR_M, _ONE_WIN_M / won**0.5)
            if won > chance and room_fits
            else math.inf,
        )
        for (rows, position_m), won in zip(groups, wins, strict=True)
    ]


def _gather(evidence: Evidence, apart_m: float) -> list[tuple[Ints, Floats]]:
    """The rows of each talker, and its position."""
    rows = np.argsort(-evidence.scores, kind="stable")[:_MOST_PLACES]
    places_m, scores = evidence.places_m[rows], evidence.scores[rows]
    near = distances_m(places_m, places_m) < _SAME_PLACE_M
    free = np.ones(len(rows), bool)
    groups: list[tuple[Ints, Floats]] = []
    while free.any() and len(groups) < _MOST_TALKERS:
        members = free & near[(near @ (scores * free) * free).argmax()]
        position_m = np.average(places_m[members], axis=0, weights=scores[members] ** 2)
        groups.append((rows[members], position_m))
        free &= ~members & (distances_m(position_m, places_m) >= apart_m)
    return groups
