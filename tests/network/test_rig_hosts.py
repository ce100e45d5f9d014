"""A center and four nodes, each in a network namespace, through loss, a partition and kills.

Needs: root, iproute2 and nftables. Figures show with `-s`.
"""

import json
import os
import shutil
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import pytest

from earmesh_bench.commands import Command
from earmesh_protocol.keys import Keyring
from earmesh_protocol.messages import Location
from earmesh_sim.files import write_take
from earmesh_sim.scene import demo_scene
from network.rigging import NAMES, channels_of, errors_m, until

pytestmark = [
    pytest.mark.rig,
    pytest.mark.skipif(not shutil.which("nft") or os.geteuid(), reason="needs root and nftables"),
]

SCENE = demo_scene()
INLET, OUTLET = 17_460, 17_461


def on(host):
    return ["ip", "netns", "exec", f"earmesh-{os.getpid()}-{host}"]


def run(host, command):
    words = [*on(host), *command.split()]
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


class Hosts:
    """The nodes loop one take against the wall clock, so the truth is known at any time."""

    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder
        for host in ("center", *NAMES):
            subprocess.run(["ip", "netns", "add", on(host)[-1]], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "del", on(host)[-1]], check=True)
            run(host, "ip link set lo up")
        for index, name in enumerate(NAMES):
            run(name, f"ip link add eth0 type veth peer name {name} netns {on('center')[-1]}")
            for host, link, number in ("center", name, 1), (name, "eth0", 2):
                run(host, f"ip address add 10.77.{index}.{number}/24 dev {link}")
                run(host, f"ip link set {link} up")
        self.running = {}
        self.start("center").address("nodes")
        self._listener = stack.enter_context(
            Command("listen", f"localhost:{OUTLET}", prefix=on("center"))
        )
        for name in NAMES:
            self.start(name)

    def start(self, host):
        site = self._folder / "site.yaml"
        if host == "center":
            ports = [f"--nodes=*:{INLET}", f"--publish=localhost:{OUTLET}", "--page=off"]
            words = ["center", site, *ports]
        else:
            words = [
                *("node", "--key", Keyring.beside(site).key_path(host)),
                f"--center=10.77.{NAMES.index(host)}.1:{INLET}",
                *("--file", self._folder / "take.wav", "--loop"),
                f"--channels={','.join(map(str, channels_of(host)))}",
            ]
        self.running[host] = self._stack.enter_context(Command(*words, prefix=on(host)))
        return self.running[host]

    def lose(self, percent):
        """Drop so many of the packets that reach each host."""
        for host in ("center", *NAMES):
            run(host, "nft flush ruleset")
            if percent:
                run(host, "nft add table inet rig")
                run(host, "nft add chain inet rig in { type filter hook input priority 0 ; }")
                chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
                run(host, f"nft add rule inet rig in iifname != lo {chance} drop")

    def traffic_bytes(self):
        """What the first node has sent and received, with Ethernet's headers."""
        (link,) = json.loads(run(NAMES[0], "ip -json -statistics link show eth0"))
        return np.array([link["stats64"][way]["bytes"] for way in ("tx", "rx")])

    def locations(self, after_s):
        lines = [line for line in self._listener.output.split("\n")[:-1] if line.startswith("{")]
        return [each for each in map(Location.model_validate_json, lines) if each.time > after_s]

    def wait_for_fix(self, nodes=NAMES):
        """Seconds until a source is published that these nodes have heard from now on."""
        start_s = time.time()
        until(lambda: any(e.sources and e.nodes == nodes for e in self.locations(start_s - 0.5)))
        return time.time() - start_s


def looped_errors_m(locations):
    looped = [each.model_copy(update={"time": each.time % SCENE.duration}) for each in locations]
    return errors_m(looped, SCENE, 0)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    write_take(SCENE, folder)
    with ExitStack() as stack:
        hosts = Hosts(stack, folder)
        hosts.wait_for_fix()
        yield hosts


def test_a_node_sends_at_most_16_kbit_s_with_all_headers(hosts):
    time.sleep(5)  # pings are frequent at first

    def at_next_block():
        before = hosts.traffic_bytes()
        after = until(
            lambda: [*now] if ((now := hosts.traffic_bytes()) - before)[0] > 300 else None
        )
        return np.array(after), time.monotonic()

    start_bytes, start_s = at_next_block()
    time.sleep(10)
    end_bytes, end_s = at_next_block()
    sent, received = (end_bytes - start_bytes) * 8e-3 / (end_s - start_s)
    print(f"\na node sends {sent:.2f} kbit/s and receives {received:.2f}")
    assert 10 < sent <= 16


def test_fixes_go_on_when_a_tenth_of_the_packets_is_lost(hosts):
    until(lambda: any(location.locked for location in hosts.locations(0)))
    hosts.lose(10)
    start_s = time.time()
    time.sleep(12)
    hosts.lose(0)
    errors = looped_errors_m(locations := hosts.locations(start_s))
    print(f"\n{len(locations)} locations in 12 s, median error {np.median(errors):.3f} m")
    assert len(locations) > 30
    assert np.median(errors) < 0.1


def test_fixes_resume_after_a_partition_and_nothing_stale_is_located(hosts):
    hosts.lose(100)
    start_s = time.time()
    time.sleep(30)
    hosts.lose(0)
    print(f"\nfixes resume {(waited_s := hosts.wait_for_fix()):.1f} s after a partition")
    assert waited_s < 6  # TCP alone would take over 20 s
    assert not [e for e in hosts.locations(start_s + 1) if e.sources and e.time < start_s + 28]


def test_three_nodes_give_fixes_and_the_fourth_rejoins(hosts):
    for name in NAMES[::3]:
        hosts.running[name].process.kill()
        hosts.wait_for_fix(tuple(other for other in NAMES if other != name))
        hosts.start(name)
        print(f"\n{name} is in the fixes {hosts.wait_for_fix():.1f} s after its launch")


def test_the_nodes_rejoin_a_center_that_was_killed(hosts):
    hosts.running["center"].process.kill()
    time.sleep(1)
    hosts.start("center")
    print(f"\nfixes resume {hosts.wait_for_fix():.1f} s after the center's launch")
    assert all(hosts.running[name].process.poll() is None for name in NAMES)
