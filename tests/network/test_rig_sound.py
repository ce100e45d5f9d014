"""Real node processes capture through real PortAudio, from PulseAudio's virtual devices.

Needs: libportaudio2 pulseaudio pulseaudio-utils libasound2-plugins. Figures show with `-s`.
"""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import soxr

from earmesh.client import read_status, subscribe
from earmesh_bench.commands import FREE_PORTS, Command
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.keys import Keyring
from earmesh_sim.files import write_yaml
from earmesh_sim.render import render
from earmesh_sim.scene import demo_scene
from network.rigging import NAMES, PATIENCE_S, errors_m, first, until

pytestmark = [
    pytest.mark.rig,
    pytest.mark.skipif(not shutil.which("pulseaudio"), reason="needs PulseAudio"),
]

CHANNELS = [
    *("front-left", "front-right", "rear-left", "rear-right", "front-center", "lfe"),
    *("side-left", "side-right", "aux0", "aux1", "aux2", "aux3"),
]
ROOM_MAP = ",".join(CHANNELS)
FORMAT = {"format": "s16le", "rate": 48_000, "channels": 12}


class SoundServer:
    """One loudspeaker-side device for the whole room, and a capture device for each node."""

    def __init__(self, folder):
        self.folder = folder
        places = {"HOME": folder, "XDG_RUNTIME_DIR": folder, "PULSE_SERVER": f"unix:{folder}/sock"}
        self.env = os.environ | {name: str(place) for name, place in places.items()}
        stream = " ".join(f"{key}={value}" for key, value in FORMAT.items())
        modules = [
            f"module-native-protocol-unix socket={folder}/sock auth-anonymous=1",
            f"module-null-sink sink_name=room {stream} channel_map={ROOM_MAP} norewinds=1",
            *(
                f"module-remap-source source_name={name} master=room.monitor remix=no channels=3 "
                f"master_channel_map={','.join(CHANNELS[3 * index :][:3])} "
                "channel_map=front-left,front-right,aux0"
                for index, name in enumerate(NAMES)
            ),
        ]
        (folder / "rig.pa").write_text("".join(f"load-module {line}\n" for line in modules))
        devices = (f"pcm.{name} {{ type pulse; device {name} }}\n" for name in NAMES)
        (folder / ".asoundrc").write_text("".join(devices))

    def start(self):
        options = "--exit-idle-time=-1 --use-pid-file=no --disable-shm=yes --realtime=no"
        command = ["pulseaudio", "-n", "-F", self.folder / "rig.pa", *options.split()]
        self.process = subprocess.Popen(command, env=self.env, stderr=subprocess.DEVNULL)
        probe = ["pactl", "get-source-mute", NAMES[-1]]
        until(lambda: not subprocess.run(probe, env=self.env, capture_output=True).returncode)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def play(self, audio):
        samples = soxr.resample(audio, RATE_HZ, FORMAT["rate"]) * 32_767
        (self.folder / "sound").write_bytes(samples.round().astype("<i2").tobytes())
        options = [f"--{key}={value}" for key, value in FORMAT.items()]
        options += [f"--channel-map={ROOM_MAP}", "--latency-msec=500"]
        command = ["paplay", "--raw", "-d", "room", *options, self.folder / "sound"]
        return subprocess.Popen(command, env=self.env)


@pytest.fixture
def server():
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        server = SoundServer(Path(folder))
        server.start()
        yield server
        server.kill()


@pytest.fixture
def network(server, tmp_path):
    site = tmp_path / "site.yaml"
    write_yaml(demo_scene().site, site)
    with ExitStack() as stack:
        center = stack.enter_context(Command("center", site, *FREE_PORTS))
        options = ["--center", center.address("nodes"), "--board=triangle", "--rate=48000"]
        nodes = [
            stack.enter_context(
                Command("node", "--key", key, "--device", name, *options, env=server.env)
            )
            for name, key in zip(NAMES, map(Keyring.beside(site).key_path, NAMES), strict=True)
        ]
        yield nodes, center.address("locations")


def test_a_scene_is_located_and_capture_outlives_the_devices(server, network):
    nodes, address = network
    scene = demo_scene().replace(duration=90)
    sound = render(scene)
    for node in nodes:
        node.expect("the mixer is probably muted")
    with server.play(sound) as player, subscribe(address, timeout_s=PATIENCE_S) as locations:
        epoch_s = time.time()
        assert any(location.locked for location in islice(locations, 300))
        later = list(islice(locations, 40))
        player.kill()
    # When playing began is known only roughly, so the talker's own track tells it.
    errors = min(
        (errors_m(later, scene, epoch_s + delay_s) for delay_s in np.arange(-0.3, 1, 0.005)),
        key=lambda errors: np.minimum(errors, 0.35).mean(),
    )
    gaps = [node.gaps for node in read_status(address, timeout_s=PATIENCE_S).nodes]
    print(f"\nlocked after {later[0].time - epoch_s:.0f} s; gaps {gaps}; {nodes[0].peak_mb:.0f} MB")
    print(f"median error {np.median(errors):.3f} m, failures {np.mean(errors > 0.35):.0%}")
    assert np.median(errors) < 0.1

    server.process.send_signal(signal.SIGSTOP)
    until(lambda: all("opening it again" in node.output for node in nodes))
    server.kill()
    server.start()
    with server.play(sound) as player, subscribe(address) as locations:
        first(locations, lambda location: location.sources and location.nodes == NAMES)
        player.kill()
    assert all(node.restarts for node in read_status(address, timeout_s=PATIENCE_S).nodes)
