"""Accuracy of the default model on unknown speech, beside SRP-PHAT on the raw audio."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import click
import numpy as np
from scipy.optimize import linear_sum_assignment

from earmesh.takes import Take as Run
from earmesh_bench import takes
from earmesh_bench.cases import FAILURE_M, FOLDER, Errors, read_speech
from earmesh_bench.peers import LookUp
from earmesh_bench.takes import Take
from earmesh_center.clock.base import ClockMap, Clocks, SharedClock
from earmesh_center.geometry import distances_m
from earmesh_center.options import Options
from earmesh_center.timing.fit import R95
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.messages import Source
from earmesh_sim.scene import box_site

Rng = np.random.Generator


def sources_in(
    take: Take, n_sources: int | None = None, clocks: Clocks | None = None
) -> tuple[Source, ...]:
    """Of the take as one window."""
    options = Options(window_s=None, n_sources=n_sources)
    (location,) = Run(take.site, RATE_HZ, options, clocks).run([take.audio])
    return location.sources


def places_of(sources: Iterable[Source]) -> Floats:
    return np.array([(source.x, source.y, source.z) for source in sources]).reshape(-1, 3)


def error_m(take: Take) -> float:
    """Of the strongest source, with the count not told; infinite without one."""
    found_m = places_of(sources_in(take)[:1])
    return float(distances_m(found_m, take.truth_m).min(initial=np.inf))


def peer_error_m(take: Take) -> float:
    return float(distances_m(LookUp(take.site).locate(take.audio), take.truth_m).min())


def hits(found_m: Floats, truth_m: Floats) -> int:
    """How many sources were found, each estimate serving one at most."""
    is_near = distances_m(found_m, truth_m) <= FAILURE_M
    return int(is_near[linear_sum_assignment(is_near, maximize=True)].sum())


def _compare(title: str, cases: Iterable[Take]) -> Iterator[str]:
    ours, theirs = zip(*((error_m(take), peer_error_m(take)) for take in cases), strict=True)
    yield f"{title} ({len(ours)} takes)\n  earmesh   {Errors.of(ours)}"
    yield f"  SRP-PHAT  {Errors.of(theirs)}"


def _one_talker(speech: list[Floats], rng: Rng, trials: int) -> Iterator[str]:
    def cases(snr_db: float, rt60_s: float | None = None) -> Iterator[Take]:
        for _ in range(trials):
            yield takes.talkers(takes.random_site(rng, rt60_s), speech, rng, snr_db=snr_db)

    paper = (takes.talkers(box_site(), speech, rng, snr_db=10) for _ in range(trials))
    yield from _compare("The room of Ke et al., 10 dB", paper)
    yield from _compare("Other rooms, 15 dB", cases(15))
    yield from _compare("Other rooms at RT60 0.6 s, 15 dB", cases(15, 0.6))
    off = (replace(take, site=takes.misplaced(take.site, rng, 0.03, 5)) for take in cases(15))
    yield from _compare("Other rooms, 15 dB, every node off by 3 cm and 5°", off)


def _space(speech: list[Floats], rng: Rng, trials: int) -> Iterator[str]:
    errors_m = []
    for _ in range(trials):
        site = takes.random_site(rng)
        site = site.model_copy(update={"area": site.area.model_copy(update={"z": (0.5, 2.0)})})
        errors_m.append(error_m(takes.talkers(site, speech, rng)))
    yield f"3-D search, 20 dB ({trials} takes)\n  earmesh   {Errors.of(errors_m)}"


def _several(speech: list[Floats], rng: Rng, trials: int) -> Iterator[str]:
    yield f"Talkers at once, 3 s, 20 dB ({trials // 2} takes each); SRP-PHAT is told the count"
    totals = np.zeros(4)
    for count in range(1, 5):
        sums = np.zeros(4)
        for _ in range(trials // 2):
            site = takes.random_site(rng)
            truth_m = takes.random_places(site, rng, count)
            take = takes.talkers(site, speech, rng, duration_s=3, places_m=truth_m)
            ours_m = places_of(sources_in(take))
            theirs_m = LookUp(site).locate_several(take.audio, count)
            sums += count, len(ours_m), hits(ours_m, truth_m), hits(theirs_m, truth_m)
        totals += sums
        yield _recall(str(count), *sums)
    yield _recall("all", *totals)


def _recall(title: str, present: float, reported: float, right: float, peer: float) -> str:
    return (
        f"  {title:>3}: recall {right / present:.1%}, precision {right / max(reported, 1):.1%}; "
        f"SRP-PHAT recall {peer / present:.1%}"
    )


class _Unlocked(SharedClock):
    def map_of(self, node: int) -> ClockMap:
        return ClockMap(locked=False)


def _sigma(speech: list[Floats], rng: Rng, trials: int) -> Iterator[str]:
    yield f"Fixes given of {trials // 3}, truth within the 95% region, and median sigma"
    everything: dict[str, list[bool]] = {"locked": [], "unlocked": []}
    for rt60_s, snr_db in product((0.2, 0.5, 0.9), (0, 15, 30)):
        sites = (takes.random_site(rng, rt60_s) for _ in range(trials // 3))
        cases = [takes.talkers(site, speech, rng, snr_db=snr_db) for site in sites]
        row = f"  RT60 {rt60_s} s, {snr_db:2} dB"
        for name, clocks in ("locked", SharedClock()), ("unlocked", _Unlocked()):
            fixes = [(s, take.truth_m) for take in cases for s in sources_in(take, clocks=clocks)]
            inside = [distances_m(places_of([s]), at).item() <= R95 * s.sigma for s, at in fixes]
            everything[name] += inside
            sigma_m = np.median([source.sigma for source, _ in fixes] or np.nan)
            row += f"; {name} {len(fixes)}, {sum(inside)}, {sigma_m:.3f} m"
        yield row
    yield "  all: " + ", ".join(f"{name} {np.mean(x):.1%}" for name, x in everything.items())


_PARTS: dict[str, Callable[[list[Floats], Rng, int], Iterator[str]]] = {
    "one": _one_talker,
    "several": _several,
    "3d": _space,
    "sigma": _sigma,
}


@click.command()
@click.argument("speech_folder", metavar="SPEECH", type=FOLDER)
@click.option("--dechorate", type=FOLDER, help="Also these measured rooms.")
@click.option("--only", type=click.Choice([*_PARTS, "real"]), multiple=True)
@click.option("--trials", type=click.IntRange(3), default=100, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=2001, show_default=True)
def command(
    speech_folder: Path, dechorate: Path | None, only: tuple[str, ...], trials: int, seed: int
) -> None:
    """Accuracy on unknown speech, beside SRP-PHAT on the raw audio."""
    speech = read_speech(speech_folder)
    for index, (name, part) in enumerate(_PARTS.items()):
        if name in only or not only:
            for line in part(speech, np.random.default_rng([seed, index]), trials):
                click.echo(line)
    if dechorate and ("real" in only or not only):
        cases = takes.dechorate(dechorate, speech, np.random.default_rng(seed), -(-trials // 10))
        for line in _compare("dEchorate, 30 dB", cases):
            click.echo(line)
