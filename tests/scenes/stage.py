"""Short ways to put sound into a room and run it through the whole pipeline."""

import math
from functools import cache

import numpy as np

from earmesh.takes import Take
from earmesh_center.options import Options
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.site import Area, Node, Site
from earmesh_sim import acoustics
from earmesh_sim.scene import box_site

SITE = box_site()
SEAT, SOFA = (1.7, 3.2, 1.4), (3.4, 1.9, 1.4)


@cache
def _responses(site, position_m):
    return acoustics.impulse_responses(site.room, np.array(position_m), site.mics_m, max_order=12)


def heard(signal, position_m, site=SITE):
    """A signal from a point as the site hears it, scaled as the signal is."""
    audio = acoustics.reverberate(signal, _responses(site, position_m))
    return audio * (signal.std() / audio.std())


def recorded(audio, snr_db=20, seed=1000):
    """With sensor noise, at 34 dB below full scale."""
    noisy = acoustics.add_noise(audio, snr_db, np.random.default_rng(seed))
    return (noisy * (0.02 / noisy.std())).astype(np.float32)


def delayed(signal, start_s, duration_s):
    """A signal that starts late, within silence."""
    count = round(duration_s * RATE_HZ)
    return np.pad(signal, (round(start_s * RATE_HZ), count))[:count]


def site_of(*nodes_m, z=1.4):
    """The standard room with other microphones."""
    nodes = [Node(name=f"node{i + 1}", mics=np.array(m).tolist()) for i, m in enumerate(nodes_m)]
    return Site(room=SITE.room, area=Area(x=(0, 5), y=(0, 5), z=z), nodes=nodes)


def run(audio, site=SITE, **options):
    """The locations of a take, and the pipeline that gave them."""
    take = Take(site, RATE_HZ, Options(**options))
    chunks = np.split(audio, range(take.chunk_samples, len(audio), take.chunk_samples))
    return list(take.run(chunks)), take.pipeline


def lines(audio, site=SITE, **options):
    return run(audio, site, **options)[0]


def whole(audio, site=SITE, **options):
    """The sources of a take as one window."""
    (location,) = lines(audio, site, window_s=None, **options)
    return location.sources


def error_m(source, position_m):
    return math.dist((source.x, source.y, source.z), position_m)


def near(locations, position_m, within_m=0.35):
    return [s for line in locations for s in line.sources if error_m(s, position_m) < within_m]
