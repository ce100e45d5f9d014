"""The model that locates known signals and names them."""

from dataclasses import replace

import numpy as np

from earmesh_center.beacons.history import History
from earmesh_center.beacons.locator import Locator
from earmesh_center.beacons.matched import Cutter, correlate, fold
from earmesh_center.beacons.template import template_of
from earmesh_center.geometry import Geometry
from earmesh_center.model import Arrivals, Fix, Step
from earmesh_center.options import Options
from earmesh_center.timing.fit import clock_sigmas_s
from earmesh_center.timing.pairs import Pairs
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import BLOCK_S, RATE_HZ

_COHERENT_STEPS = 4  # a loudspeaker's clock, 100 ppm off, slips by 1.6 samples in this time
_LONGEST_STEPS = 16
_MOST_PARTS = 64
_EVIDENCE = 25.0
_SAME_PLACE_M = 0.35


class BeaconModel:
    """One fix for each reference that is heard in the window."""

    def __init__(
        self, geometry: Geometry, options: Options, band_hz: tuple[float, float] | None = None
    ) -> None:
        pairs = Pairs.of(geometry)
        self._geometry = geometry
        self._window_steps = options.window_steps
        self._templates = {
            name: template_of(reference, band_hz) for name, reference in options.references.items()
        }
        self._history = History(geometry, min(self._window_steps or np.inf, _LONGEST_STEPS))
        self._cutter = Cutter(geometry, pairs.max_lag)
        self._locator = Locator(geometry, pairs)
        self._clock_s = np.zeros(geometry.n_nodes)
        self._parts: dict[str, list[Fix]] = {name: [] for name in self._templates}
        self._pending = 0
        self._is_long = (self._window_steps or np.inf) > _COHERENT_STEPS

    def push(self, step: Step) -> None:
        self._history.push(step)
        self._clock_s = clock_sigmas_s(step)
        self._pending += 1
        if self._is_long and self._pending == _COHERENT_STEPS:
            self._pending = 0
            oldest_s = step.end_s - (self._window_steps or np.inf) * BLOCK_S
            for name, parts in self._parts.items():
                parts += self._find(name, _COHERENT_STEPS)
                parts[:] = _strongest([p for p in parts if p.time_s > oldest_s])[:_MOST_PARTS]

    def locate(self) -> list[Fix]:
        fixes = []
        for name, parts in self._parts.items():
            if not self._is_long:
                fixes += self._find(name, _COHERENT_STEPS)
                continue
            found = parts + (self._find(name, _COHERENT_STEPS) if self._pending else [])
            fixes += [_combine(found)] if found else self._find(name, _LONGEST_STEPS)
        return _strongest(fixes)

    def _find(self, name: str, n_steps: int) -> list[Fix]:
        """The fix, if any, from the last steps taken as one stretch."""
        start_s, waves = self._history.read(n_steps)
        template = self._templates[name]
        period, n_samples = len(template), waves.shape[1]
        locked = np.isfinite(self._clock_s)
        clock_of_mic = np.where(locked, -1, np.arange(len(locked)))[self._geometry.node_of_mic]
        correlation = correlate(waves, template)
        playing = self._cutter.best(fold(correlation, period), clock_of_mic, 0)
        first, last = 0, n_samples
        single = self._cutter.best(correlation, clock_of_mic, -period)
        if single.score >= playing.score:
            playing = single
            first, last = max(0, single.lag), min(n_samples, single.lag + period)
        sightings = self._locator.sightings(playing, clock_of_mic, self._clock_s)
        self.debug = sightings, playing
        if not sightings or sightings[0].evidence < _EVIDENCE:
            return []
        best = sightings[0]
        covariance_m2 = best.fit.covariance_m2
        ambiguous = False
        for other in sightings[1:]:
            apart_m = other.fit.position_m - best.fit.position_m
            if other.score > 0.9 * best.score and np.linalg.norm(apart_m) > _SAME_PLACE_M:
                covariance_m2, ambiguous = covariance_m2 + np.outer(apart_m, apart_m) / 2, True
        sigma_m = np.sqrt(np.linalg.eigvalsh(covariance_m2)[-1])
        return [
            Fix(
                position_m=best.fit.position_m,
                covariance_m2=covariance_m2,
                strength=float(np.sqrt(2 * best.evidence)),
                time_s=start_s + (first + last) / 2 / RATE_HZ,
                duration_s=(last - first) / RATE_HZ,
                arrivals=Arrivals(best.arrivals.time_s + start_s, best.arrivals.sigma_s),
                confirmed=bool(locked.all() and sigma_m < 0.05 and best.fit.misfit < 3),
                ambiguous=bool(ambiguous or sigma_m > 0.5),
                name=name,
            )
        ]


def merge(beacons: list[Fix], others: list[Fix], n_sources: int | None) -> list[Fix]:
    """The beacons, and then the sources that are not one of them heard again."""
    fresh = [fix for fix in others if not any(_same_place(fix, beacon) for beacon in beacons)]
    return _strongest((beacons + fresh)[:n_sources])


def _same_place(one: Fix, other: Fix) -> bool:
    reach_m = _SAME_PLACE_M + 2 * np.hypot(one.sigma_m, other.sigma_m)
    return bool(np.linalg.norm(one.position_m - other.position_m) < reach_m)


def _strongest(fixes: list[Fix]) -> list[Fix]:
    return sorted(fixes, key=lambda fix: -fix.strength)


def _combine(parts: list[Fix]) -> Fix:
    """The mean of the parts that agree. They share the room's errors, so it is no surer."""
    positions_m = np.array([part.position_m for part in parts])
    weights: Floats = np.array([part.strength / (part.sigma_m + 1e-4) for part in parts])
    agree = np.linalg.norm(positions_m[:, None] - positions_m, axis=2) < 0.1
    weights = weights * agree[(agree @ weights).argmax()]
    return replace(
        parts[weights.argmax()],
        position_m=weights @ positions_m / weights.sum(),
        time_s=float(np.average([part.time_s for part in parts], weights=weights)),
        duration_s=sum(part.duration_s for part in parts),
    )
