"""The target of the fuzzers. With atheris installed: `python tests/network/fuzz.py SECONDS`."""

import sys
import tempfile
import warnings
from pathlib import Path

from earmesh_center.options import Options
from earmesh_center.pipeline import Pipeline
from earmesh_node.core import NodeCore
from earmesh_protocol.constants import BLOCK_S, BLOCK_SAMPLES, RATE_HZ
from earmesh_protocol.messages import Block, MalformedError, Ping, pack, unpack
from earmesh_sim.render import render
from earmesh_sim.scene import Scene, box_site
from earmesh_sim.sources import Source

SITE = box_site((2, 2, 3), n_nodes=3)
N_STEPS = 4


def end_ns(step):
    return round((1000 + step) * BLOCK_S * 1e9) + 1_000_000


def record(payload):
    """For each step, each node's message."""
    audio = render(Scene(site=SITE, sources=[Source(position=(1, 1.2, 1.4))], duration=2))
    cores = [NodeCore(node.name, 3, RATE_HZ, payload=payload) for node in SITE.nodes]
    steps = []
    for step in range(N_STEPS):
        for index, core in enumerate(cores):
            core.receive(pack(Ping(center_time_ns=end_ns(step - 1))), end_ns(step - 1))
            part = audio[step * BLOCK_SAMPLES :, 3 * index :][:BLOCK_SAMPLES, :3]
            core.capture(part, end_ns(step))
        steps.append([core.messages(end_ns(step))[0] for core in cores])
    return steps


VALID = record("sketch")


def feed(messages):
    """Send these in the first node's stead. The others must be served, with finite numbers."""
    pipeline = Pipeline.live(SITE, Options())
    locations = []
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        for step, (message, (_, *others)) in enumerate(zip(messages, VALID, strict=True)):
            for data in (message, *others):
                try:
                    block = unpack(Block, data)
                except MalformedError:
                    continue
                if data is not message or block.node == "node1":  # the inlet checks names
                    locations += pipeline.push(block, end_ns(step))
        locations += pipeline.tick(end_ns(N_STEPS + 3), 0)
        pipeline.status().model_dump_json()
    assert any({"node2", "node3"} <= set(location.nodes) for location in locations)


def _main(seconds):
    import atheris

    def target(data):
        try:
            unpack(Block, data)
        except MalformedError:
            return
        feed([VALID[0][0], data, *(step[0] for step in VALID[2:])])

    for name, module in list(sys.modules.items()):
        if name.startswith(("earmesh_protocol", "earmesh_center")):
            for owner in (module, *(v for v in vars(module).values() if isinstance(v, type))):
                for value in list(vars(owner).values()):
                    if getattr(value, "__module__", "") == name and hasattr(value, "__code__"):
                        atheris.instrument_func(value)
    with tempfile.TemporaryDirectory() as corpus:
        for payload in ("feature", "sketch", "full"):
            Path(corpus, payload).write_bytes(record(payload)[1][0])
        atheris.Setup([sys.argv[0], corpus, f"-max_total_time={seconds}"], target)
        atheris.Fuzz()


if __name__ == "__main__":
    _main(int(sys.argv[1]))
