"""CPU time through each interface, beside the peers, on one core."""

import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np
import soundfile
import soxr

from earmesh.takes import Take, locate
from earmesh_bench import peers, takes
from earmesh_bench.cases import FOLDER, excerpt, read_speech
from earmesh_bench.commands import Command
from earmesh_center.options import Options
from earmesh_node.frontend import Frontend
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import BLOCK_S, BLOCK_SAMPLES, RATE_HZ
from earmesh_protocol.messages import Block, pack, unpack
from earmesh_protocol.site import Site
from earmesh_sim.files import write_yaml
from earmesh_sim.render import render
from earmesh_sim.scene import Scene, box_site
from earmesh_sim.sources import Source

SITE = box_site((6, 5, 3))
_SECONDS = 80 * BLOCK_S


def cpu_ms(work: Callable[[], object], count: float = 1, repeats: int = 3) -> float:
    """The best of a few runs, divided by ``count``."""
    times_s = []
    for _ in range(repeats):
        start_s = time.process_time()
        work()
        times_s.append(time.process_time() - start_s)
    return 1000 * min(times_s) / count


def _encoded(site: Site, audio: Floats, options: Options) -> list[bytes]:
    edges = np.cumsum([len(node.mics_m) for node in site.nodes])[:-1]
    streams = [
        Frontend(node.name, part.shape[1], RATE_HZ, payload=options.payload).push(part)
        for node, part in zip(site.nodes, np.split(audio, edges, axis=1), strict=True)
    ]
    return [pack(block) for blocks in zip(*streams, strict=True) for block in blocks]


def _center_ms(site: Site, audio: Floats, options: Options) -> float:
    """For each line, from the bytes of the blocks to the tracked sources."""
    messages = _encoded(site, audio, options)
    pipelines = [Take(site, RATE_HZ, options).pipeline for _ in range(3)]

    def work() -> None:
        pipeline = pipelines.pop()
        for message in messages:
            pipeline.push(unpack(Block, message))

    return cpu_ms(work, len(audio) // BLOCK_SAMPLES)


def _against_peers(audio: Floats) -> Iterator[tuple[str, str]]:
    ours_ms = _center_ms(SITE, audio, Options())
    whole_ms = cpu_ms(lambda: locate(SITE, audio, RATE_HZ), len(audio) // BLOCK_SAMPLES)
    yield "Center, each fix of one talker", f"{ours_ms:.2f} ms"
    yield "earmesh.locate, each line, with encoding", f"{whole_ms:.2f} ms"
    kinds: list[type[peers.Peer]] = [peers.LookUp, peers.Pyroomacoustics]
    if importlib.util.find_spec("acoular"):
        kinds.append(peers.Acoular)
    for kind in kinds:
        peer, repeats = kind(SITE), 30 if kind is peers.LookUp else 1
        peer_ms = cpu_ms(partial(peer.locate, audio[:RATE_HZ]), repeats=repeats)
        ratios = f"the center takes {ours_ms / peer_ms:.2g} of it, locate {whole_ms / peer_ms:.2g}"
        yield f"Peer {kind.__name__}, each fix", f"{peer_ms:.1f} ms: {ratios}"


def _scenes(speech: list[Floats], rng: np.random.Generator) -> Iterator[tuple[str, str]]:
    def talkers(site: Site, count: int, seconds: float = _SECONDS / 2) -> Floats:
        places_m = takes.random_places(site, rng, count)
        return takes.talkers(site, speech, rng, duration_s=seconds, places_m=places_m).audio

    voice = excerpt(speech[0], round(_SECONDS * RATE_HZ), rng)
    corners_m = [(1, 1, 1.4), (5, 1, 1.4), (5, 4, 1.4), (1, 4, 1.4)]
    walk = Source(path=corners_m, loop=True, signal=voice)
    space = SITE.model_copy(update={"area": SITE.area.model_copy(update={"z": (0.5, 2.0)})})
    hall = box_site((20, 20, 4), 0.4, 32)
    known = Options(references={"voice": voice[: 4 * RATE_HZ]})
    played = Source(position=(2, 3, 1.4), signal=known.references["voice"])
    beacon = render(Scene(site=SITE, sources=[played], duration=_SECONDS / 2))
    cases = {
        "a quiet room": (SITE, rng.standard_normal((len(voice), 12), np.float32) / 1000, Options()),
        "three talkers": (SITE, talkers(SITE, 3), Options()),
        "a walker": (SITE, render(Scene(site=SITE, sources=[walk], duration=_SECONDS)), Options()),
        "one talker in 3-D": (space, talkers(space, 1), Options()),
        "one talker, 32 nodes in 20 x 20 m": (hall, talkers(hall, 1), Options()),
        "a known signal": (SITE, beacon, known),
        "the fingerprint model": (SITE, beacon, replace(known, model="fingerprint")),
    }
    for title, case in cases.items():
        yield f"Center, each step: {title}", f"{_center_ms(*case):.2f} ms"


def _encoder(audio: Floats) -> Iterator[tuple[str, str]]:
    for rate_hz in (RATE_HZ, 48_000):
        sound = soxr.resample(audio[:, :3], RATE_HZ, rate_hz)
        chunks = np.split(sound, len(audio) // BLOCK_SAMPLES)

        def work(rate_hz: int = rate_hz, chunks: list[Floats] = chunks) -> None:
            frontend = Frontend("node1", 3, rate_hz)
            for chunk in chunks:
                for block in frontend.push(chunk):
                    pack(block)

        speed = 1000 * len(audio) / RATE_HZ / cpu_ms(work)
        yield f"Encoding 3 channels from {rate_hz} Hz", f"{speed:.0f} x real time"


def _run(*words: str) -> str:
    """How long an `earmesh` command takes, and its peak memory."""
    start_s, peak_mb = time.perf_counter(), 0.0
    with Command(*words) as running:
        while running.process.poll() is None:
            with suppress(IndexError):  # it has just ended
                peak_mb = running.peak_mb
            time.sleep(0.01)
        if running.process.returncode:
            raise click.ClickException(running.output)
    return f"{time.perf_counter() - start_s:.2f} s, {peak_mb:.0f} MB"


def _commands(audio: Floats, speech: list[Floats], minutes: int) -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as name, chdir(name):
        folder = Path(name)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        write_yaml(box_site(), folder / "paper.yaml")
        write_yaml(SITE, folder / "site.yaml")
        soundfile.write(folder / "second.wav", audio[:RATE_HZ], RATE_HZ)
        soundfile.write(folder / "voice.wav", np.resize(speech[0], 65_536), RATE_HZ)
        for length in (minutes // 10, minutes):
            with soundfile.SoundFile(folder / f"{length}.wav", "w", RATE_HZ, 12) as file:
                for _ in range(round(60 * length / _SECONDS)):
                    file.write(audio)
        fingerprint = "locate paper.yaml second.wav --model fingerprint --reference voice.wav"
        runs = {
            "--help": "--help",
            "locate, a take of 1 s": "locate site.yaml second.wav",
            f"locate, {minutes // 10} min": f"locate site.yaml {minutes // 10}.wav",
            f"locate, {minutes} min": f"locate site.yaml {minutes}.wav",
            "locate, fingerprint, cold cache": fingerprint,
            "locate, fingerprint, warm cache": fingerprint,
            "check": "check site.yaml",
            "demo, 10 s, recording": "demo --seconds 10 --record demo.rec",
            "replay of that": "replay demo.rec",
        }
        for title, words in runs.items():
            yield f"earmesh {title}", _run(*words.split())


@click.command()
@click.argument("speech_folder", metavar="SPEECH", type=FOLDER)
@click.option(
    "--only", type=click.Choice(["peers", "scenes", "encoder", "commands"]), multiple=True
)
@click.option("--minutes", type=click.IntRange(10, 120), default=60, help="Of the longest take.")
def command(speech_folder: Path, only: tuple[str, ...], minutes: int) -> None:
    """CPU time beside the peers, for four nodes in a 6 x 5 m room."""
    speech, rng = read_speech(speech_folder), np.random.default_rng(2000)
    turns = [takes.talkers(SITE, speech, rng, duration_s=_SECONDS / 2).audio for _ in range(2)]
    audio = np.vstack(turns)
    parts = {
        "peers": _against_peers(audio),
        "scenes": _scenes(speech, rng),
        "encoder": _encoder(audio),
        "commands": _commands(audio, speech, minutes),
    }
    for name, rows in parts.items():
        if name in only or not only:
            for title, figure in rows:
                click.echo(f"{title:56}{figure}")
