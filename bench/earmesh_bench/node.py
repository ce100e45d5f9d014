"""What a node process costs: its start-up, memory and CPU."""

import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
import numpy as np
import soundfile

from earmesh_bench.commands import Command
from earmesh_center.service.gate import Gate
from earmesh_center.service.inlet import Inlet
from earmesh_protocol.keys import Keyring
from earmesh_sim.signals import voice

_RATE_HZ = 48_000
_STARTS = 5
_BLOCKS = 8


@click.command()
def command() -> None:
    """Start `earmesh node` on three channels at 48 kHz, five times; print the medians."""
    with tempfile.TemporaryDirectory() as name:
        keyring, sound = Keyring(Path(name) / "keys"), Path(name) / "sound.wav"
        soundfile.write(sound, np.tile(0.03 * voice(60, 1000)[:, None], 3), _RATE_HZ)
        runs = [_run(keyring, keyring.enrol(f"node{n}"), sound) for n in range(_STARTS)]
    start_s, peak_mb, load = map(statistics.median, zip(*runs, strict=True))
    click.echo(f"capture begins after {start_s:.2f} s")
    click.echo(f"{peak_mb:.0f} MB at the peak, {load:.1%} of a core")


def _run(keyring: Keyring, key: Path, sound: Path) -> tuple[float, float, float]:
    with Gate(keyring) as gate, Inlet(gate, "127.0.0.1:0", Counter()) as inlet:
        launched_ns = time.monotonic_ns()
        with Command("node", "--key", key, "--center", inlet.address, "--file", sound) as node:
            arrivals = inlet.receive(60)
            if not arrivals:
                raise RuntimeError(f"the node sent nothing:\n{node.output}")
            first, cpu_s = arrivals[0], node.cpu_s
            for _ in range(_BLOCKS):
                inlet.receive(1)
            load = (node.cpu_s - cpu_s) / (time.monotonic_ns() - first.center_time_ns) * 1e9
            return ((first.block.node_time_ns or 0) - launched_ns) / 1e9, node.peak_mb, load
