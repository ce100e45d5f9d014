"""One center process under the load of many nodes: its CPU, memory, drops and latency."""

import json
import logging
import math
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from earmesh.client import Subscription, read_status, subscribe
from earmesh_bench.commands import FREE_PORTS, Command
from earmesh_center.options import Options
from earmesh_node.frontend import Frontend
from earmesh_node.link import CenterLink
from earmesh_protocol.constants import BLOCK_S, RATE_HZ
from earmesh_protocol.keys import Credential, Keyring
from earmesh_protocol.messages import Block, Echo, Location, Ping, pack, unpack
from earmesh_protocol.site import Site
from earmesh_sim.render import render
from earmesh_sim.scene import Scene, box_site
from earmesh_sim.sources import Source

_HEADING = "until s  core  locations  complete  located  locked  ms each  latency 50%, 99%"
_ROW = "{:7.0f} {:5.0%} {:10.0%} {:9.0%} {:8.0%} {:7.0%} {:8.2f} {:8.1f} {:5.1f} ms"
_WARM_UP_S = 5.0
_N_SPANS = 3
_STAGGER_S = 0.1
_MARGIN_S = 0.01  # no block ends this near a step's end, so which one completes the step is clear


class _Sender(NamedTuple):
    first_s: float
    name: str
    zone: str
    blocks: list[Block]
    link: CenterLink


@click.command()
@click.option("--rooms", type=click.IntRange(1, 1024), default=64, show_default=True)
@click.option("--nodes", type=click.IntRange(2, 128), default=4, show_default=True, help="A room.")
@click.option("--size", type=(float, float), default=(6, 5), show_default=True, help="In metres.")
@click.option("--seconds", type=click.FloatRange(10), default=66, show_default=True)
@click.option("--walk", is_flag=True, help="The talkers walk, and do not stay 4 s at each place.")
def command(rooms: int, nodes: int, size: tuple[float, float], seconds: float, walk: bool) -> None:
    """Send one center pre-encoded blocks over real sockets, with a talker in every room."""
    logging.getLogger(CenterLink.__module__).setLevel(logging.WARNING)
    rng = np.random.default_rng(1000)
    site = box_site((*size, 3), n_nodes=nodes)
    delays_s, streams = _encode(site, seconds, rng, walk=walk)
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "site.yaml"
        _write_building(path, site, rooms)
        center = stack.enter_context(Command("center", path, *FREE_PORTS, "--state", path.parent))
        inlet, outlet = center.address("nodes"), center.address("locations")
        subscription = stack.enter_context(subscribe(outlet))
        epoch_s = math.ceil((time.monotonic() + 1 + rooms * nodes / 100) / BLOCK_S) * BLOCK_S
        senders = []
        for room in range(rooms):
            start_s = epoch_s + rng.uniform(_MARGIN_S, BLOCK_S - _STAGGER_S - _MARGIN_S)
            for node, delay_s, blocks in zip(site.nodes, delays_s, streams, strict=True):
                name = f"{room}-{node.name}"
                credential = Credential.load(Keyring.beside(path).key_path(name))
                link = stack.enter_context(CenterLink(inlet, credential))
                senders.append(_Sender(start_s + delay_s, name, str(room), blocks, link))
        sending = stack.enter_context(ThreadPoolExecutor(1)).submit(_send, sorted(senders))
        phases_s = {sender.zone: sender.first_s % BLOCK_S for sender in sorted(senders)}
        click.echo(f"{rooms * nodes} nodes in {rooms} x {size[0]:g} x {size[1]:g} m")
        click.echo(_HEADING)
        _collect(subscription, epoch_s + _WARM_UP_S)
        for until_s in np.linspace(_WARM_UP_S, seconds - 1, _N_SPANS + 1)[1:]:
            cpu_s, start_s = center.cpu_s, time.monotonic()
            received = _collect(subscription, epoch_s + until_s)
            cpu_s, span_s = center.cpu_s - cpu_s, time.monotonic() - start_s
            due = rooms * span_s / BLOCK_S
            marks = [(1, len(e.nodes) == nodes, bool(e.sources), e.locked) for _, e in received]
            shares = np.reshape(marks, (-1, 4)).sum(axis=0) / due
            latencies_s = [_latency_s(*each, phases_s) for each in received] or [math.nan]
            click.echo(
                _ROW.format(
                    *(until_s, cpu_s / span_s, *shares, 1e3 * cpu_s / max(1, len(received))),
                    *(1e3 * np.percentile(latencies_s, [50, 99])),
                )
            )
        drops = read_status(outlet).drops
        click.echo(f"{center.peak_mb:.0f} MB at the peak; dropped: {drops or 'nothing'}")
        sending.result()


def _collect(subscription: Subscription[Location], until_s: float) -> list[tuple[float, Location]]:
    """Each location that comes until then, with the wall time at which it came."""
    received = []
    while time.monotonic() < until_s:
        if location := subscription.poll(0.01):
            received.append((time.time(), location))
    return received


def _encode(
    site: Site, seconds: float, rng: np.random.Generator, *, walk: bool
) -> tuple[list[float], list[list[Block]]]:
    """When each node of a room starts, and its blocks."""
    low_m, high_m = site.area.bounds_m
    path = low_m + (high_m - low_m) * rng.uniform(0.2, 0.8, (12, 3))
    talkers = [Source(path=path.tolist(), speed=0.7, pause=1.5, loop=True)]
    if not walk:
        turn_s = 4.0
        talkers = [
            Source(
                position=place, start=i * turn_s, stop=(i + 1) * turn_s, every=len(path) * turn_s
            )
            for i, place in enumerate(path.tolist())
        ]
    audio = render(Scene(site=site, sources=tuple(talkers), duration=seconds + 2, seed=1000))
    firsts = rng.integers(round(_STAGGER_S * RATE_HZ), size=len(site.nodes)).tolist()
    parts = np.split(audio, len(site.nodes), axis=1)
    streams = [
        Frontend("node", part.shape[1], RATE_HZ).push(part[first:])
        for first, part in zip(firsts, parts, strict=True)
    ]
    return [first / RATE_HZ for first in firsts], streams


def _write_building(path: Path, site: Site, n_rooms: int) -> None:
    layout = site.model_dump(mode="json", exclude_defaults=True)
    zones = [
        layout
        | {
            "name": str(room),
            "nodes": [node | {"name": f"{room}-{node['name']}"} for node in layout["nodes"]],
        }
        for room in range(n_rooms)
    ]
    path.write_text(json.dumps({"zones": zones}))


def _send(senders: list[_Sender]) -> None:
    """Each block goes when it ends. The clock is the center's, so a ping takes no time."""
    for index in range(min(len(sender.blocks) for sender in senders)):
        for first_s, name, _, blocks, link in senders:
            start_s = first_s + index * BLOCK_S
            if (wait_s := start_s + BLOCK_S - time.monotonic()) > 0:
                time.sleep(wait_s)
            stamps = {"node": name, "node_time_ns": round(start_s * 1e9)}
            if message := link.receive(0):
                ping_ns = unpack(Ping, message).center_time_ns
                stamps["echo"] = Echo(ping_ns, ping_ns, time.monotonic_ns())
            link.send(pack(blocks[index].model_copy(update=stamps)))


def _latency_s(received_s: float, location: Location, phases_s: dict[str, float]) -> float:
    """From the end of the last block that the location needed; times are on the wall clock."""
    step_end_s = location.time + (Options.window_s or 0) / 2
    return received_s - step_end_s - phases_s[location.zone or ""]
