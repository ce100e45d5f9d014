"""What the tests of sockets and sound cards share."""

import time
from contextlib import ExitStack, contextmanager
from threading import Event, Thread

import numpy as np
import soundfile

from earmesh_center.options import Options
from earmesh_node.audiofile import AudioFile
from earmesh_node.link import CenterLink
from earmesh_node.playback import Playback
from earmesh_node.runner import run_node
from earmesh_protocol.codec import Encoder
from earmesh_protocol.constants import BLOCK_SAMPLES, RATE_HZ
from earmesh_protocol.keys import Credential
from earmesh_protocol.messages import pack
from earmesh_sim.files import write_yaml
from earmesh_sim.render import render
from earmesh_sim.scene import Scene, box_site
from earmesh_sim.score import observe
from earmesh_sim.sources import Source

PATIENCE_S = 60
SITE = box_site()
NAMES = tuple(node.name for node in SITE.nodes)
TALKER_M = (2.0, 3.0, 1.4)
COARSE_M = 0.6
"""A talker who never moves cannot lock the clocks."""


def until(condition):
    """Wait for ``condition()`` to give something, and return that."""
    end_s = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < end_s, "waited in vain"
        time.sleep(0.01)
    return result


def first(locations, condition):
    """The next location that meets a condition."""
    return until(lambda: (each := locations.poll(0.1)) and condition(each) and each)


def is_fix(location, nodes=NAMES):
    """Whether exactly these nodes have found the talker."""
    points_m = [(source.x, source.y, source.z) for source in location.sources[:1]]
    errors_m = [np.linalg.norm(np.subtract(point_m, TALKER_M)) for point_m in points_m]
    return location.nodes == tuple(nodes) and min(errors_m, default=np.inf) < COARSE_M


def errors_m(locations, scene, epoch_s):
    return np.array([observe(each, scene, epoch_s, Options()).error for each in locations])


def block_of(name, payload="sketch", n_mics=3):
    audio = np.random.default_rng(0).normal(0, 0.01, (BLOCK_SAMPLES, n_mics))
    return Encoder(name, n_mics, payload=payload).push(audio)[0]


def message_of(name):
    return pack(block_of(name))


def write_room(folder):
    """`site.yaml`, and in `take.wav` eight seconds of a talker at `TALKER_M`."""
    scene = Scene(site=SITE, sources=[Source(position=TALKER_M)], duration=8)
    soundfile.write(folder / "take.wav", render(scene), RATE_HZ, "PCM_24")
    write_yaml(SITE, folder / "site.yaml")


def channels_of(name):
    return [3 * NAMES.index(name) + mic for mic in range(3)]


@contextmanager
def playing(take, keyring, address, names=NAMES):
    """Real nodes on threads, which play their channels of a take in step."""
    stop = Event()

    def be(name):
        credential = Credential.load(keyring.key_path(name))
        with AudioFile(take) as file, CenterLink(address, credential) as link:
            run_node(name, Playback(file, channels_of(name), 0, loop=True), link, stop=stop)

    with ExitStack() as stack:
        for name in names:
            thread = Thread(target=be, args=[name])
            thread.start()
            stack.callback(thread.join)
        stack.callback(stop.set)
        yield
