"""What the solver, the image-model atoms and the sketch each add."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

import earmesh
from earmesh_bench import accuracy, takes
from earmesh_bench.cases import Errors
from earmesh_bench.papers import setups
from earmesh_center.options import Options
from earmesh_center.solvers import SOLVERS, Dictionary, Problem, Solver
from earmesh_center.solvers.equations import Numbers
from earmesh_center.solvers.problem import solver
from earmesh_center.timing.fit import R95
from earmesh_protocol.arrays import Bools, Floats
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.site import Room, Site

_PLANTED_ROWS, _PLANTED_BLOCKS, _PLANTED_SIZE, _PLANTED_USED = 60, 80, 3, 6
_N_TALKERS = 3
_SEED = 2009


@solver
def smoothed_l0(problem: Problem) -> tuple[Numbers, bool]:
    """Mohimani, Babaie-Zadeh and Jutten (2009): a Gaussian, steepest descent, and no blocks.

    The blocks that it leaves are then pruned and refitted as IBAL0's are.
    """
    equations = problem.equations.explicit()
    inverse = np.linalg.pinv(equations.atoms, rtol=1e-6)
    weights = inverse @ equations.data
    for sigma in np.abs(weights).max() * np.geomspace(2, 0.01, 40):
        for _ in range(3):
            weights = weights - 2 * weights * np.exp(-0.5 * (weights / sigma) ** 2)
            weights = weights - inverse @ (equations.forward(weights) - equations.data)
    block_power = problem.block_power(weights)
    return problem.fit(problem.strongest(block_power, block_power.max() / problem.fit_weight)), True


RIVALS: dict[str, Solver] = {
    "IBAL0": SOLVERS["ibal0"],
    "BOMP": SOLVERS["bomp"],
    "L1L2": SOLVERS["l1l2"],
    "smoothed L0": smoothed_l0,
}


def run(speech: list[Floats], trials: int) -> None:
    rng = np.random.default_rng(_SEED)
    site = setups.paper_site()
    cases = list(setups.trials_of(site, setups.clips(speech, rng), 10, trials, rng))
    feature = Options(window_s=None, n_sources=1, model="fingerprint")
    print(f"\nAblation: Ke et al.'s room, 10 dB, {trials} trials, the count given")
    rooms = {
        "the right room": site.room,
        "RT60 0.4 s for 0.3 s": Room(size=(5, 5, 3), rt60=0.4),
        "two walls 5 cm off": Room(size=(5.05, 5.05, 3), rt60=0.3),
        "a wrong room": setups.WRONG_ROOM,
        "no room": None,
    }
    for name, room in rooms.items():
        told = setups.with_room(site, room)
        print(f"  feature, {name:24}{_errors(told, cases, feature)}")
        print(f"    {_windows(told, cases)}", flush=True)
    roomless, sketch = setups.with_room(site, None), replace(feature, model="timing")
    print(f"  sketch, {'no room':25}{_errors(roomless, cases, sketch)}")
    print(f"  sketch, {'no room or reference':25}{_errors(roomless, cases, sketch, known=False)}")

    crowds = [
        takes.talkers(site, speech, rng, duration_s=3, places_m=places_m)
        for places_m in (takes.random_places(site, rng, _N_TALKERS) for _ in range(trials))
    ]
    planted = [_planted(rng) for _ in range(4 * trials)]
    for name, rival in RIVALS.items():
        right = [np.array_equal(rival(problem).weights != 0, used) for problem, used in planted]
        with _as_default(rival):
            errors = _errors(site, cases, feature)
            found_m = [accuracy.places_of(accuracy.sources_in(take)) for take in crowds]
        hits = sum(accuracy.hits(f, take.truth_m) for f, take in zip(found_m, crowds, strict=True))
        recall, precision = hits / (_N_TALKERS * trials), hits / max(sum(map(len, found_m)), 1)
        print(f"  {name}\n    planted blocks all found in {np.mean(right):.0%} of {len(planted)}")
        print(f"    fingerprint: {errors}")
        print(
            f"    {_N_TALKERS} talkers: recall {recall:.1%}, precision {precision:.1%}", flush=True
        )


def _errors(site: Site, cases: list[setups.Trial], options: Options, known: bool = True) -> Errors:
    errors_m = []
    for trial in cases:
        told = replace(options, references={"clip": trial.reference} if known else {})
        errors_m.append(setups.error_m(setups.locate_m(site, trial, told), trial))
    return Errors.of(errors_m)


def _windows(site: Site, cases: list[setups.Trial]) -> str:
    """What the fingerprint model reports with the default window, when not told the count."""
    fixes = []
    for trial in cases:
        options = Options(references={"clip": trial.reference}, model="fingerprint")
        for location in earmesh.locate(site, trial.audio, RATE_HZ, options):
            fixes += [
                (setups.error_m(accuracy.places_of([s])[0], trial), s.sigma)
                for s in location.sources
            ]
    if not fixes:
        return "default window: no fix"
    errors_m, sigmas_m = np.transpose(fixes)
    inside = np.mean(errors_m <= R95 * sigmas_m)
    return (
        f"default window: {len(fixes) / len(cases):.1f} fixes a take, "
        f"median {np.median(errors_m):.3f} m, {inside:.0%} within the 95% region"
    )


def _planted(rng: np.random.Generator) -> tuple[Problem, Bools]:
    """A random block-sparse problem at 20 dB, with the count given, and its true support."""
    atoms = rng.standard_normal((_PLANTED_ROWS, _PLANTED_BLOCKS * _PLANTED_SIZE))
    used = (rng.permutation(_PLANTED_BLOCKS) < _PLANTED_USED).repeat(_PLANTED_SIZE)
    data = atoms @ (used * rng.choice([-1, 1], len(used)))
    data += 0.1 * data.std() * rng.standard_normal(len(data))
    return Problem(Dictionary(atoms, data), block_size=_PLANTED_SIZE, sparsity=_PLANTED_USED), used


@contextmanager
def _as_default(rival: Solver) -> Iterator[None]:
    """Plain smoothed L0 is no option of the product, so each rival takes the default's place."""
    with mock.patch.dict(SOLVERS, ibal0=rival):
        yield
