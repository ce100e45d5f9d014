"""Figure 3 of Asaei et al. (2014), as printed and with earmesh's spectral model."""

import itertools
import logging
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import earmesh
from earmesh_bench.cases import excerpt
from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.options import Options, SolverName, StructureName
from earmesh_center.solvers.equations import power
from earmesh_center.spectral import frames
from earmesh_center.spectral.lattice import LOWEST_HZ, greens, image_model, lattice_of
from earmesh_center.spectral.recovery import BLOCK_BINS, in_blocks, recover, speech_ar
from earmesh_center.timing.fit import R95
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.messages import Source
from earmesh_protocol.site import Area, Node, Room, Site
from earmesh_sim import acoustics

SIDE_M, CELL_M, HEIGHT_M, RT60_S, SNR_DB, MAX_ORDER = 3.0, 0.5, 1.5, 0.2, 20, 15
COUNTS = range(5, 11)
LAYOUTS = ("ad hoc", "compact")
PAPER_SOLVERS: tuple[SolverName, ...] = ("iht", "l1l2", "bsbl")
_COMPACT_RADIUS_M = 0.1
_FOUND_M = 0.2
_SEED = 2014


@dataclass(frozen=True)
class Condition:
    name: str
    is_clean: bool = False
    """No echoes and no noise."""
    offset_m: float = 0.0
    """Of each talker from its cell's centre. With an offset, the RT60 is also 25% off."""


@dataclass(frozen=True)
class Method:
    solver: SolverName
    structure: StructureName = "block"
    is_printed: bool = False

    def __str__(self) -> str:
        structure = "" if self.structure == "block" else f", {self.structure}"
        return f"{'printed' if self.is_printed else 'earmesh'} {self.solver}{structure}"


CLEAN, NOISY = Condition("clean", is_clean=True), Condition("reverberant and noisy")
OFF_CENTRE = [Condition(f"{cm} cm off centre, RT60 off", offset_m=cm / 100) for cm in (5, 20)]
FIGURE_METHODS = [Method(s, is_printed=p) for p in (True, False) for s in PAPER_SOLVERS]
HEADLINE, HEADLINE_FACTOR = Method("bsbl"), 5
"""With the most talkers, this method gets this many times the trials."""
OTHER_METHODS = [Method("ibal0"), Method("bomp"), Method("bsbl", "harmonic"), Method("bsbl", "ar")]


def cube_site(layout: str, rng: np.random.Generator, rt60_s: float = RT60_S) -> Site:
    """The paper's room, with four nodes of one microphone."""
    ring_m = SIDE_M / 2 + _COMPACT_RADIUS_M * np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
    mics_m = ring_m if layout == "compact" else rng.uniform(0.2, SIDE_M - 0.2, (4, 2))
    return Site(
        room=Room(size=(SIDE_M,) * 3, rt60=rt60_s),
        area=Area(x=(0, SIDE_M), y=(0, SIDE_M), z=HEIGHT_M, cell=CELL_M),
        nodes=tuple(
            Node(name=f"mic{i}", mics=((x, y, HEIGHT_M),)) for i, (x, y) in enumerate(mics_m)
        ),
    )


def voices_of(speech: list[Floats], count: int, rng: np.random.Generator) -> list[Floats]:
    """One second each, of equal power, from different clips as far as there are enough."""
    clips = np.resize(rng.permutation(len(speech)), count)
    return [excerpt(speech[clip], RATE_HZ, rng) for clip in clips]


def mixture(
    site: Site, voices: list[Floats], condition: Condition, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """The talkers' positions, each in another cell, and what the microphones hear."""
    cells_m = Geometry.of(site).cell_centres_m(CELL_M).reshape(-1, 3)
    angles = rng.uniform(0, 2 * np.pi, len(voices))
    offsets = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    talkers_m = rng.permutation(cells_m)[: len(voices)] + condition.offset_m * offsets
    rt60_s = RT60_S * (rng.choice([0.75, 1.25]) if condition.offset_m else 1)
    room = Room(size=(SIDE_M,) * 3, rt60=0 if condition.is_clean else rt60_s)
    responses = [
        acoustics.impulse_responses(room, at_m, site.mics_m, max_order=MAX_ORDER)
        for at_m in talkers_m
    ]
    audio = np.sum(list(map(acoustics.reverberate, voices, responses)), axis=0)
    if not condition.is_clean:
        audio = acoustics.add_noise(audio, SNR_DB, rng)
    return talkers_m, audio * (0.03 / audio.std())


def right_cells(found_m: Floats, talkers_m: Floats) -> float:
    """The share of the talkers in whose cell something was found."""
    found, true = (np.floor(points_m[:, :2] / CELL_M) for points_m in (found_m, talkers_m))
    return float((found[:, None] == true).all(axis=-1).any(axis=0).mean())


def locate(site: Site, audio: Floats, count: int, method: Method) -> Floats:
    """``(up to count, 3)``."""
    if method.is_printed:
        return _as_printed(site, audio, count, method.solver)
    options = Options(
        None, count, model="spectral", solver=method.solver, structure=method.structure
    )
    (location,) = earmesh.locate(site, audio, RATE_HZ, options)
    return _positions_m(location.sources)


def _as_printed(site: Site, audio: Floats, count: int, solver: SolverName) -> Floats:
    """One atom at each cell's centre, all bins above 100 Hz, and the cells of most energy."""
    cells_m = Geometry.of(site).cell_centres_m(CELL_M).reshape(-1, 3)
    first = round(LOWEST_HZ / frames.BIN_HZ)
    bins = slice(first, first + (frames.FRAME // 2 - first) // BLOCK_BINS * BLOCK_BINS)
    atoms = in_blocks(greens(image_model(site), cells_m, bins))
    spectra = frames.analyse(np.pad(audio, ((frames.HOP, frames.HOP), (0, 0))))[bins]
    energies = power(recover(atoms, in_blocks(spectra), solver)).sum(axis=(0, 1, 2))
    return cells_m[np.argsort(-energies)[:count]]


Results = dict[tuple[Condition, str, Method, int], list[tuple[float, float]]]
"""The share of right cells and the CPU seconds of each trial, by condition, layout and count."""


def measure(speech: list[Floats], trials: int) -> Results:
    """Each trial has new places and voices, and for the ad hoc layout new microphones."""
    results: Results = defaultdict(list)
    for layout, trial, condition, count in itertools.product(
        LAYOUTS, range(HEADLINE_FACTOR * trials), (CLEAN, NOISY, *OFF_CENTRE), COUNTS
    ):
        is_main = count == COUNTS[-1] and not condition.is_clean
        methods = [HEADLINE] if is_main else []
        if trial < trials and (is_main or not condition.offset_m):
            methods = FIGURE_METHODS + (OTHER_METHODS if is_main else [])
        if not methods:
            continue
        rt60_s = 0 if condition.is_clean else RT60_S
        site = cube_site(layout, np.random.default_rng([_SEED, trial]), rt60_s)
        lattice_of(site)  # built once a site, so it is kept out of the times
        rng = np.random.default_rng([_SEED, trial, count, LAYOUTS.index(layout)])
        talkers_m, audio = mixture(site, voices_of(speech, count, rng), condition, rng)
        for method in methods:
            start_s = time.process_time()
            share = right_cells(locate(site, audio, count, method), talkers_m)
            results[condition, layout, method, count].append((share, time.process_time() - start_s))
    return results


def run(speech: list[Floats], out: Path, trials: int) -> None:
    """Print the tables, and draw Figure 3 and the average AR model of Figure 4."""
    logging.getLogger("earmesh_center").setLevel(logging.ERROR)
    results = measure(speech, trials)
    print(f"Asaei et al.: % of talkers in the right cell, {trials} trials each")
    print(f"({HEADLINE_FACTOR * trials} for {HEADLINE} with {COUNTS[-1]} talkers and echoes)")
    _figure_3(results).savefig(out / "asaei-figure-3.png", dpi=100)
    _most_talkers(results)
    count_unknown(speech, 2 * trials)
    _figure_4(speech).savefig(out / "asaei-figure-4.png", dpi=100)


def _figure_3(results: Results) -> Figure:
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True).ravel()
    cases = itertools.product(LAYOUTS, (CLEAN, NOISY))
    for axes, (layout, condition) in zip(panels, cases, strict=True):
        title = f"{layout}, {condition.name}"
        print(f"\n{title:32}", *(f"{count:6}" for count in COUNTS))
        for method in FIGURE_METHODS:
            percents = [100 * np.mean(results[condition, layout, method, n], 0)[0] for n in COUNTS]
            print(f"{method!s:32}", *(f"{percent:6.1f}" for percent in percents))
            style = f"C{PAPER_SOLVERS.index(method.solver)}{'x--' if method.is_printed else 'o-'}"
            axes.plot(COUNTS, percents, style, label=str(method))
        axes.set(title=title, xlabel="talkers", ylabel="in the right cell (%)")
        axes.label_outer()
    panels[1].plot(9, 95, "k*", markersize=11, label="published best")
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _most_talkers(results: Results) -> None:
    conditions = (NOISY, *OFF_CENTRE)
    print(
        f"\n{COUNTS[-1]} talkers; ad hoc, then compact, for:", *(f"[{c.name}]" for c in conditions)
    )
    for method in FIGURE_METHODS + OTHER_METHODS:
        cases = itertools.product(conditions, LAYOUTS)
        means = np.array([np.mean(results[*case, method, COUNTS[-1]], 0) for case in cases])
        percents = " ".join(f"{100 * share:6.1f}" for share in means[:, 0])
        print(f"{method!s:32} {percents}   {means[:, 1].mean():.3f} s of CPU a second")


def count_unknown(speech: list[Floats], trials: int) -> None:
    """Print what the default window and counting give, for talkers far from any cell's centre."""
    rows = defaultdict(list)
    solvers: tuple[SolverName, ...] = ("ibal0", "iht", "l1l2", "bsbl")
    for trial in range(trials):
        rng = np.random.default_rng([_SEED, trial, 0])
        site = cube_site(LAYOUTS[trial % 2], rng)
        lattice_of(site)
        for count in (1, 3, 6, 10):
            talkers_m, audio = mixture(site, voices_of(speech, count, rng), OFF_CENTRE[-1], rng)
            for solver in solvers:
                start_s = time.process_time()
                options = Options(model="spectral", solver=solver)
                sources = earmesh.locate(site, audio, RATE_HZ, options)[-1].sources
                spent_s = time.process_time() - start_s
                gaps_m = distances_m(_positions_m(sources), talkers_m)
                found = (gaps_m < _FOUND_M).any(axis=0).mean()
                errors = np.column_stack([gaps_m.min(axis=1), [s.sigma for s in sources]])
                rows[solver, count].append((found, spent_s, errors))
    print(f"\nCount unknown, {OFF_CENTRE[-1].name}, {trials} trials; found is within {_FOUND_M} m")
    for (solver, count), results in sorted(rows.items()):
        founds, spents_s, parts = zip(*results, strict=True)
        errors_m, sigmas_m = np.concatenate(parts).T
        print(
            f"{solver:6}{count:3} talkers: recall {np.mean(founds):.1%},"
            f" precision {np.mean(errors_m < _FOUND_M):.1%}, median {np.median(errors_m):.3f} m,"
            f" in the 95% region {np.mean(errors_m < R95 * sigmas_m):.1%},"
            f" {np.mean(spents_s):.3f} s of CPU a second"
        )


def _positions_m(sources: tuple[Source, ...]) -> Floats:
    return np.reshape([(source.x, source.y, source.z) for source in sources], (-1, 3))


def _figure_4(speech: list[Floats]) -> Figure:
    coefficients = speech_ar(speech, 10)
    print(f"\nAverage AR(1) coefficient: {speech_ar(speech)[0]:.2f} (published: 0.45)")
    print("AR(10):", *(f"{value:.2f}" for value in coefficients))
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    axes.stem(range(1, 11), coefficients)
    axes.set(title="Average AR model of speech", xlabel="lag (bins)", ylabel="coefficient")
    return figure
