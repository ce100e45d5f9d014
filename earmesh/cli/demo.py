"""`earmesh demo`: a center and four emulated node processes."""

import logging
import math
import statistics
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from socket import gethostname
from tempfile import TemporaryDirectory
from threading import Event
from typing import TYPE_CHECKING

import click

from earmesh.cli.common import FILE
from earmesh.cli.output import printer
from earmesh.cli.signals import stop_event

if TYPE_CHECKING:
    from earmesh_center.options import Options
    from earmesh_center.service import Center
    from earmesh_sim.live import Stage
    from earmesh_sim.scene import Scene
    from earmesh_sim.score import Observation

_POLL_S = 0.1
_LOOPBACK = "//127.0.0.1:"
_SUMMARY_LINES = 100_000

log = logging.getLogger(__name__)


def seconds_of(text: str) -> float:
    with suppress(ValueError):
        if 0.001 <= float(text) <= 1e7:
            return float(text)
    raise ValueError(f"{text!r} is not a number of seconds between 0.001 and 10,000,000")


scene_argument = click.argument("scene_path", metavar="[SCENE]", required=False, type=FILE)
seconds_option = click.option(
    "--seconds",
    type=seconds_of,
    metavar="N",
    help="Stop after this long. Otherwise it runs until Ctrl-C.",
)
record_option = click.option(
    "--record",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Record the blocks in a new file, for `earmesh replay`.",
)


def read_scene(path: Path | None) -> "Scene":
    """A scene file, or without one the demo's scene."""
    from earmesh_sim.scene import demo_scene, load_scene

    return load_scene(path) if path else demo_scene()


@click.command()
@scene_argument
@seconds_option
@record_option
@click.option(
    "--page",
    default="127.0.0.1:0",
    metavar="HOST:PORT",
    help="Where to serve the live page; a free port on loopback by default.",
)
def command(scene_path: Path | None, seconds: float | None, record: Path | None, page: str) -> None:
    """Run a center and emulated node processes, and show estimate, truth and error.

    Without a SCENE file, a talker moves about a room with four nodes whose clocks run free.
    """
    with stop_event() as stop, TemporaryDirectory(prefix="earmesh-demo-") as folder:
        from dataclasses import replace

        from earmesh_center.options import Options
        from earmesh_center.service import Addresses, Center
        from earmesh_protocol.keys import Keyring
        from earmesh_sim.live import Stage
        from earmesh_sim.processes import node_processes

        scene, options, keyring = read_scene(scene_path), Options(), Keyring(Path(folder))
        keyring.provide(node.name for node in scene.site.nodes)
        addresses = replace(Addresses.free(), page=page)
        with (
            node_processes(scene, keyring, options.payload) as begin,
            Center(scene.site, options, keyring, addresses, record=record) as center,
        ):
            stage = Stage(scene, time.time())
            begin(center.addresses.nodes, stage.epoch_s)
            watch(center, stage, options, seconds, stop)


def watch(
    center: "Center", stage: "Stage", options: "Options", seconds: float | None, stop: Event
) -> None:
    """Run a center; print each location with the truth, and put the truth on its page."""
    from earmesh.client import subscribe
    from earmesh_sim.live import running
    from earmesh_sim.score import observe

    # A page that is served on every interface is named after the host, which for a container
    # means nothing outside it.
    log.info("Live page: %s", str(center.addresses.page).replace(f"//{gethostname()}:", _LOOPBACK))
    end_s = stage.now_s + (seconds or math.inf)
    locked_m: deque[float] = deque(maxlen=_SUMMARY_LINES)
    with (
        subscribe(center.addresses.publish[0]) as locations,
        printer() as show,
        running([center.run], stop),
    ):
        while not stop.is_set() and stage.now_s < end_s:
            if location := locations.poll(_POLL_S):
                seen = observe(location, stage.scene, stage.epoch_s, options)
                show(seen, _note(seen))
                if center.page:
                    center.page.show_truth([(t.x, t.y, t.z) for t in seen.truth], seen.zone)
                if seen.locked:
                    locked_m += [true.error for true in seen.truth]
    if locked_m:
        log.info("Median error with locked clocks: %.3f m", statistics.median(locked_m))


def _note(seen: "Observation") -> str:
    return "  ".join(
        f"truth {true.x:.3f} {true.y:.3f}  "
        + (f"error {true.error:.3f}" if seen.sources else "not found")
        for true in seen.truth
    )
