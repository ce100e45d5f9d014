"""Chooses the models for a site and its options, and lets one teach the other.

Models are imported only when they are used, which keeps a short `locate` quick.
"""

import logging
import math
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from earmesh_center.geometry import Geometry
from earmesh_center.model import Fix, Model, Step
from earmesh_center.options import Options
from earmesh_center.solvers import check_pairing
from earmesh_center.state import State, site_digest
from earmesh_center.timing.model import TimingModel
from earmesh_protocol.arrays import Floats
from earmesh_protocol.errors import InputError
from earmesh_protocol.site import Site

if TYPE_CHECKING:
    from earmesh_center.fingerprint.model import FingerprintModel

_GOOD_SIGMA_M = 0.05  # the fingerprint cannot halve this
_STILL_M = 0.05

logger = logging.getLogger(__name__)


class Models:
    """What `Options.model` asks for, as one model.

    ``auto`` is the timing model, and with references the beacon model too. Their sure fixes teach
    the fingerprint model, which stands in while clocks are unlocked or nodes send no sketch.
    """

    def __init__(self, site: Site, geometry: Geometry, options: Options) -> None:
        check_pairing(options.model, options.solver)
        self._site, self._geometry, self._options = site, geometry, options
        self.timing: TimingModel | None = None
        self._main: Model | None = None
        self._beacons: Model | None = None
        self._fingerprints: dict[str, FingerprintModel] = {}
        self._restored: State = {}
        self._is_teaching = False
        self._can_time = True
        self._still: list[Fix] = []
        if options.model == "spectral":
            from earmesh_center.spectral.model import SpectralModel

            self._main = SpectralModel(site, geometry, options)
        elif options.model != "fingerprint":
            self._add_timing()
        elif not options.references:
            raise InputError("the fingerprint model locates a known signal: give --reference FILE")
        if options.references and options.model in ("auto", "fingerprint"):
            self._add_fingerprints()

    def push(self, step: Step) -> None:
        for model in (self._main, self._beacons, *self._fingerprints.values()):
            if model is not None:
                model.push(step)
        if self._fingerprints:
            feeds = [step.feeds[node] for node in set(self._geometry.node_of_mic[step.usable])]
            self._can_time = all(f and f.clock.locked and f.stream.sketch.end for f in feeds)

    def locate(self) -> list[Fix]:
        """The sources in the current window, strongest first."""
        others = self._main.locate() if self._main else []
        if not self._beacons and not self._fingerprints:
            return others
        beacons = self._beacons.locate() if self._beacons else []
        named = {fix.name: fix for fix in beacons}
        if self._options.model == "fingerprint":
            fixes = self._merge(self._from_fingerprints(named), [], self._options.n_sources)
        else:
            named.update((fix.name, fix) for fix in self._stand_ins(named))
            fixes = self._merge(list(named.values()), others, self._options.n_sources)
        if self._is_teaching:
            self._learn_from(beacons, others)
        return fixes

    def teach(self, position_m: Floats) -> list[str]:
        """Learn that the window's sound came from a known point; the references heard in it."""
        return [name for name, model in self._fingerprints.items() if model.teach(position_m)]

    def state(self) -> State:
        """A copy of what was learned, and of what was restored for other references or sites."""
        state = dict(self._restored)
        for prefix, model in self._learners().items():
            state.update((prefix + name, array) for name, array in model.state().items())
        return state

    def restore(self, state: State) -> None:
        """Start from what `state` gave, or from ``{}``, before the first step.

        This also says that learning will be kept. Without it the fingerprint model is not taught,
        so a one-off take builds no dictionary that it does not need.
        """
        self._is_teaching = self._options.learn and bool(self._fingerprints)
        if self._is_teaching and self.timing is None:
            self._add_timing()
        self._restored = dict(state)
        for prefix, model in self._learners().items():
            names = [name for name in state if name.startswith(prefix)]
            model.restore({name.removeprefix(prefix): state[name] for name in names})
            for name in names:
                del self._restored[name]

    def _add_timing(self) -> None:
        self._main = self.timing = TimingModel(self._geometry, self._options, self._site.band)
        if self._options.references:
            from earmesh_center.beacons.model import BeaconModel

            self._beacons = BeaconModel(self._geometry, self._options, self._site.band)

    def _add_fingerprints(self) -> None:
        from earmesh_center.fingerprint.model import FingerprintModel

        for name in self._options.references:
            model = FingerprintModel(self._site, self._geometry, self._options, name)
            if (refusal := model.refusal()) is None:
                self._fingerprints[name] = model
            elif self._options.model == "fingerprint":
                raise InputError(f"reference {name}: {refusal}")

    def _learners(self) -> dict[str, "TimingModel | FingerprintModel"]:
        """The models that learn, by the prefix of their part of the state."""
        parts = {"timing": self.timing, **{m.key: m for m in self._fingerprints.values()}}
        return {f"{site_digest(self._site)}/{key}/": m for key, m in parts.items() if m}

    def _merge(self, named: list[Fix], others: list[Fix], n_sources: int | None) -> list[Fix]:
        from earmesh_center.beacons.model import merge

        return merge(sorted(named, key=lambda f: -f.strength), others, n_sources)

    def _from_fingerprints(self, beacons: dict[str | None, Fix]) -> list[Fix]:
        for name, model in self._fingerprints.items():
            if not model.knows_room:
                _warn_untaught(name)
        return [
            _with_arrivals(fix, beacons.get(name))
            for name, model in self._fingerprints.items()
            for fix in model.locate()
        ]

    def _stand_ins(self, beacons: dict[str | None, Fix]) -> list[Fix]:
        """The fingerprint fixes that are clearly surer than what arrival times gave."""
        fixes = []
        for name, model in self._fingerprints.items():
            beacon = beacons.get(name)
            sigma_m = beacon.sigma_m if beacon else math.inf
            if model.knows_room and not self._can_time and sigma_m > _GOOD_SIGMA_M:
                surer = [fix for fix in model.locate() if fix.sigma_m < min(sigma_m / 2, 0.25)]
                fixes += [_with_arrivals(fix, beacon) for fix in surer]
        return fixes

    def _learn_from(self, beacons: list[Fix], others: list[Fix]) -> None:
        """Teach each window in which one reference sounded alone, from one confirmed place."""
        is_alone = len(beacons) == 1 and len(self._merge(beacons, others, None)) == 1
        sure = [fix for fix in beacons + others if fix.confirmed]
        if not is_alone or not sure or beacons[0].name not in self._fingerprints:
            self._still = []
            return
        fix = replace(sure[0], name=beacons[0].name)
        self._still = [
            earlier
            for earlier in self._still
            if earlier.name == fix.name
            and np.linalg.norm(earlier.position_m - fix.position_m) < _STILL_M
        ]
        self._still.append(fix)
        if len(self._still) >= (self._options.window_steps or 1):
            self._fingerprints[str(fix.name)].teach(fix.position_m)
            self._still = []


@cache  # once, not for every window
def _warn_untaught(name: str) -> None:
    logger.warning(
        "reference %s: the site has no room and nothing has been learned, so the fingerprint "
        "model cannot place it yet; add room to the site, or use --model auto",
        name,
    )


def _with_arrivals(fix: Fix, beacon: Fix | None) -> Fix:
    """Alignment needs arrival times to regain the lock, whichever model gave the place."""
    return replace(fix, arrivals=beacon.arrivals) if beacon else fix
