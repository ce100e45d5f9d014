"""`earmesh bench calibration`: the self-survey, from poses that are 10 cm and 10° off."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np

from earmesh.calibration import from_files
from earmesh.recordings import locate_recordings
from earmesh_bench import takes, tours
from earmesh_bench.cases import FOLDER, Errors, read_speech
from earmesh_center.clock.facing import turned
from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.survey.poses import survey
from earmesh_center.survey.result import KnownPoint, Survey
from earmesh_protocol.arrays import Floats
from earmesh_protocol.errors import InputError
from earmesh_protocol.site import Site
from earmesh_sim.render import render
from earmesh_sim.scene import Scene
from earmesh_sim.sources import Source

_N_PLACES = 60


def roughly(site: Site, rng: np.random.Generator) -> Site:
    """The site as it might be typed: deviations of 10 cm along each axis, and of 10° in yaw."""
    mics_m = []
    for node in site.nodes:
        centre_m = node.mics_m.mean(axis=0)
        levers_m = turned(node.mics_m - centre_m, np.radians(rng.normal(0, 10)))
        mics_m.append(centre_m + rng.normal(0, 0.1, 3) + levers_m)
    return takes.with_mics(site, mics_m)


def distance_error_m(site: Site, truth: Site) -> float:
    """The mean error of the distances between nodes."""
    found_m, true_m = (distances_m(c := Geometry.of(s).centres_m, c) for s in (site, truth))
    return float(np.abs(found_m - true_m)[np.triu_indices(len(true_m), 1)].mean())


def _surveyed(
    site: Site, paths: dict[str, Path], known: Sequence[KnownPoint] = ()
) -> tuple[Site, Survey]:
    found = survey(Geometry.of(site), from_files(site, paths), known)
    return takes.with_mics(site, [node.mics_m for node in found.nodes]), found


def _spread_out(sources: list[Source], site: Site, start_s: float) -> list[KnownPoint]:
    """The four places of a tour that lie nearest to the nodes, as known points."""
    places_m = np.array([source.position for source in sources])
    chosen = [sources[i] for i in distances_m(Geometry.of(site).centres_m, places_m).argmin(axis=1)]
    return [
        KnownPoint(s.start - start_s, s.start + tours.STAY_S - start_s, s.position)
        for s in chosen
        if s.position
    ]


def _rooms(speech: list[Floats], rng: np.random.Generator, n_rooms: int) -> Iterator[str]:
    after_m, fixes_m, harm_m, spent_s = [], [], [], []
    for _ in range(n_rooms):
        site = takes.random_site(rng)
        sources, typed = tours.tour(site, speech, rng, _N_PLACES), roughly(site, rng)
        scene = Scene(site=site, sources=tuple(sources), duration=_N_PLACES * tours.STAY_S)
        audio = render(scene)
        with TemporaryDirectory() as folder:
            paths, start_s = tours.write_files(site, audio, rng, Path(folder), 2)
            began_s = time.process_time()
            better, found = _surveyed(typed, paths)
            spent_s.append(time.process_time() - began_s)
            pinned = _surveyed(typed, paths, _spread_out(sources, site, start_s))[0]
            harm_m.append(np.abs(_surveyed(site, paths)[0].mics_m - site.mics_m).max())
            paths, start_s = tours.write_files(site, audio[: len(audio) // 3], rng, Path(folder))
            errors_m = tours.errors_m(scene, locate_recordings(pinned, paths), start_s)
        after_m.append(distance_error_m(better, site))
        fixes_m.append(Errors.of(errors_m).median_m)
        yield (
            f"distances {distance_error_m(typed, site):.3f} m off, then {after_m[-1]:.3f} m "
            f"(said ±{found.distance_sigma_m:.3f}); with four known points, "
            f"median fix {fixes_m[-1]:.3f} m; a correct site moves by {harm_m[-1]:.3f} m"
        )
    yield (
        f"{n_rooms} rooms: distances within 0.03 m in {np.sum(np.array(after_m) <= 0.03)}, "
        f"mean {np.mean(after_m):.3f} m; fixes within 0.03 m in "
        f"{np.sum(np.array(fixes_m) <= 0.03)}, median {np.median(fixes_m):.3f} m; "
        f"harm at most {max(harm_m):.3f} m; CPU at most {max(spent_s):.0f} s"
    )


def _dechorate(folder: Path, speech: list[Floats], rng: np.random.Generator) -> Iterator[str]:
    """Each measured set of arrays heard a single place."""
    for _, group in groupby(takes.dechorate(folder, speech, rng, 10), lambda take: id(take.site)):
        parts = list(group)
        site, audio = parts[0].site, np.concatenate([take.audio for take in parts])
        typed = roughly(site, rng)
        with TemporaryDirectory() as files:
            try:
                better = _surveyed(typed, tours.write_files(site, audio, rng, Path(files))[0])[0]
                verdict = f"then {distance_error_m(better, site):.3f} m"
            except InputError:
                verdict = "and the data are not enough"
        off_m = distance_error_m(typed, site)
        yield f"dEchorate, {len(site.nodes)} arrays: {off_m:.3f} m off, {verdict}"


@click.command()
@click.argument("speech_folder", metavar="SPEECH", type=FOLDER)
@click.option("--dechorate", type=FOLDER, help="Also these measured rooms.")
@click.option("--rooms", type=click.IntRange(1), default=10, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=4000, show_default=True)
def command(speech_folder: Path, dechorate: Path | None, rooms: int, seed: int) -> None:
    """The self-survey, from two minutes of speech at 60 places on free-running clocks."""
    speech = read_speech(speech_folder)
    if dechorate:
        for line in _dechorate(dechorate, speech, np.random.default_rng([seed, 1])):
            click.echo(line)
    for line in _rooms(speech, np.random.default_rng([seed, 0]), rooms):
        click.echo(line)
