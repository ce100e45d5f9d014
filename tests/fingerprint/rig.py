"""A small room, a known voice, and a pipeline that hears it."""

from functools import cache

import numpy as np

from earmesh_center.clock.base import ClockMap, SharedClock
from earmesh_center.options import Options
from earmesh_center.pipeline import Pipeline
from earmesh_protocol.codec import Encoder
from earmesh_sim import acoustics
from earmesh_sim.scene import box_site
from earmesh_sim.signals import voice

SITE = box_site(size=(4, 3.5, 2.8), rt60=0.25)
ROOMLESS = SITE.model_copy(update={"room": None})
REFERENCE = voice(2.5, seed=3)
PLACE_M = (2.63, 1.29, 1.4)


class UnlockedClocks(SharedClock):
    def map_of(self, node):
        return ClockMap(sigma_s=0.03, locked=False)


@cache
def responses(place_m):
    return acoustics.impulse_responses(SITE.room, np.array(place_m), SITE.mics_m, max_order=20)


def heard(place_m=PLACE_M, signal=REFERENCE, snr_db=10, start=5321):
    clean = acoustics.reverberate(np.pad(signal, (start, 3000)), responses(tuple(place_m)))
    return 0.01 * acoustics.add_noise(clean, snr_db, np.random.default_rng(start))


def pipeline_of(site=SITE, clocks=None, **options):
    defaults = {"window_s": None, "references": {"voice": REFERENCE}, "model": "fingerprint"}
    return Pipeline(site, Options(**defaults | options), clocks or SharedClock())


def run(pipeline, audio, payload="feature"):
    blocks = []
    for node, mics in zip(pipeline.site.nodes, pipeline.geometry.mics_of_node, strict=True):
        encoder = Encoder(node.name, len(node.mics_m), payload=payload)
        blocks += encoder.push(audio[:, mics]) + encoder.flush()
    blocks.sort(key=lambda block: block.first_sample)
    return [found for block in blocks for found in pipeline.push(block)] + pipeline.finish()


def sources(audio, site=SITE, payload="feature", **options):
    return run(pipeline_of(site, **options), audio, payload)[-1].sources


def error_m(source, place_m=PLACE_M):
    return np.linalg.norm(np.subtract((source.x, source.y, source.z), place_m))
