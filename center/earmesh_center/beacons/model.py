"""The model that locates known signals and names them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from earmesh_center.beacons.history import History
from earmesh_center.beacons.locator import Locator
from earmesh_center.beacons.template import Sound, templates_of
from earmesh_center.geometry import Geometry
from earmesh_center.model import Fix, Step
from earmesh_center.options import Options
from earmesh_center.timing.fit import clock_sigmas_s
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import BLOCK_S

_PART_STEPS = 4  # a loudspeaker's clock, 100 ppm off, slips by 1.6 samples in this time
_LONGEST_STEPS = 16
_MOST_PARTS = 64
_GHOST_M = 0.7  # a beacon's floor and ceiling echoes focus this far from it
_STILL_M = 0.015
_SMEARED = 0.52  # one step of a still beacon has half the strength of four, or less
_STRENGTH = 7.1  # noise, talkers and other beacons reach about 3, and 6 in a window of a thousand
_STRENGTH_IF_COUNTED = 6.0


@dataclass
class _Beacon:
    name: str
    templates: list[Sound]
    """One, or the overlapping pieces of a long reference."""
    piece: int = 0
    """The one that is expected next."""
    last: Fix | None = None
    parts: list[Fix] = field(default_factory=list)
    """The best fixes from the seconds that make up a long window."""


class BeaconModel:
    """One fix for each reference that is heard in the window."""

    def __init__(
        self, geometry: Geometry, options: Options, band_hz: tuple[float, float] | None = None
    ) -> None:
        self._window_steps = options.window_steps or math.inf
        self._beacons = [
            _Beacon(name, templates_of(reference, band_hz))
            for name, reference in options.references.items()
        ]
        self._history = History(geometry, int(min(self._window_steps, _LONGEST_STEPS)))
        self._locator = Locator(geometry)
        self._least_strength = _STRENGTH_IF_COUNTED if options.n_sources else _STRENGTH
        self._clock_s: Floats = np.zeros(geometry.n_nodes)
        self._new_steps = 0

    def push(self, step: Step) -> None:
        self._history.push(step)
        self._clock_s = clock_sigmas_s(step)
        self._new_steps = (self._new_steps + 1) % _PART_STEPS
        if self._window_steps > _PART_STEPS:
            oldest_s = step.end_s - self._window_steps * BLOCK_S
            for beacon in self._beacons:
                parts = beacon.parts + (
                    [] if self._new_steps else self._find([beacon], _PART_STEPS)
                )
                beacon.parts = _strongest([p for p in parts if p.time_s > oldest_s])[:_MOST_PARTS]

    def locate(self) -> list[Fix]:
        if self._window_steps <= _PART_STEPS:
            return _strongest(self._follow())
        newest = self._find(self._beacons, _PART_STEPS) if self._new_steps else []
        fixes = []
        for beacon in self._beacons:
            parts = beacon.parts + [fix for fix in newest if fix.name == beacon.name]
            fixes += [_combine(parts)] if parts else self._find([beacon], _LONGEST_STEPS)
        return _strongest(fixes)

    def _follow(self) -> list[Fix]:
        """The fixes of a short window. Motion smears it, and then its last step does better."""
        fixes = {fix.name: fix for fix in self._find(self._beacons, _PART_STEPS)}
        restless = [
            beacon
            for beacon in self._beacons
            if len(beacon.templates) == 1 and not _is_still(fixes.get(beacon.name), beacon.last)
        ]
        for fix in self._find(restless, 1) if restless and self._window_steps > 1 else []:
            if fix.name not in fixes or fix.strength > _SMEARED * fixes[fix.name].strength:
                fixes[fix.name] = fix
        for beacon in self._beacons:
            beacon.last = fixes.get(beacon.name)
        return list(fixes.values())

    def _find(self, beacons: list[_Beacon], n_steps: int) -> list[Fix]:
        """The fixes from the last steps, taken as one stretch of sound."""
        start_s, waves = self._history.read(n_steps)
        sketch, fixes = Sound.of(waves), []
        for beacon in beacons:
            # A running center tries two pieces a step, so that a long reference costs no more.
            count = len(beacon.templates)
            for _ in range(min(count, 2) if self._window_steps <= _PART_STEPS else count):
                template = beacon.templates[beacon.piece]
                fix = self._locator.find(sketch, template, start_s, self._clock_s)
                if fix and (fix.strength > self._least_strength or _is_still(fix, beacon.last)):
                    fixes.append(replace(fix, name=beacon.name))
                    runs_out = fix.time_s < start_s + n_steps * BLOCK_S / 2 - 0.01
                    beacon.piece = (beacon.piece + runs_out) % count
                    break
                beacon.piece = (beacon.piece + 1) % count
        return fixes


def merge(beacons: list[Fix], others: list[Fix], n_sources: int | None) -> list[Fix]:
    """The beacons, and the other fixes unless they are a beacon's or the count is reached."""
    if n_sources is not None and len(beacons) >= n_sources:
        return beacons[:n_sources]
    fresh = [fix for fix in others if not any(_same_place(fix, beacon) for beacon in beacons)]
    return beacons + fresh


def _is_still(now: Fix | None, before: Fix | None) -> bool:
    return bool(now and before and np.linalg.norm(now.position_m - before.position_m) < _STILL_M)


def _same_place(one: Fix, other: Fix) -> bool:
    reach_m = max(_GHOST_M, 3 * math.hypot(one.sigma_m, other.sigma_m))
    return bool(np.linalg.norm(one.position_m - other.position_m) < reach_m)


def _strongest(fixes: list[Fix]) -> list[Fix]:
    return sorted(fixes, key=lambda fix: -fix.strength)


def _combine(parts: list[Fix]) -> Fix:
    """The mean of the parts that agree. They share the room's errors, so it is no surer."""
    positions_m = np.array([part.position_m for part in parts])
    weights = np.array([part.strength / (part.sigma_m + 1e-4) for part in parts])
    agree = np.linalg.norm(positions_m[:, None] - positions_m, axis=2) < 0.1
    weights = weights * agree[(agree @ weights).argmax()]
    return replace(
        parts[weights.argmax()],
        position_m=weights @ positions_m / weights.sum(),
        time_s=float(np.average([part.time_s for part in parts], weights=weights)),
        duration_s=sum(part.duration_s for part in parts),
    )
