"""Surveys a site from the nodes' own files or from a center's record."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from earmesh.recordings import encoded, open_recordings
from earmesh_center.clock.aligner import Aligner
from earmesh_center.clock.live import LiveClocks
from earmesh_center.clock.take import Arrival, Reel, Scout, steps_of
from earmesh_center.geometry import Geometry
from earmesh_center.models import Models
from earmesh_center.options import Options
from earmesh_center.record import Push, Record
from earmesh_center.state import State
from earmesh_center.survey.poses import Listening
from earmesh_center.survey.result import KnownPoint
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import BLOCK_S
from earmesh_protocol.errors import InputError
from earmesh_protocol.site import Site

LONGEST_S = 600.0
"""A survey uses this much of a take, which it holds in memory as blocks."""


def from_files(site: Site, paths: Mapping[str, str | Path]) -> Listening:
    """A take of one file for each node of the site."""
    with open_recordings(site, paths) as files:
        n_blocks = int(LONGEST_S / BLOCK_S)
        nodes = [list(islice(blocks, n_blocks)) for blocks in encoded(site, files, "sketch")]
    return lambda geometry, aligner: Scout(geometry, list(map(Reel, nodes)), aligner).steps()


def from_record(site: Site, path: str | Path) -> Listening:
    """What a center recorded of the site's nodes. The site in the record plays no part."""
    index = {(node.name, len(node.mics_m)): number for number, node in enumerate(site.nodes)}
    with Record(path) as record:
        pushes = (call for call in record.calls() if isinstance(call, Push))
        arrivals: Iterator[Arrival] = (
            (index[key], push.block, push.center_time_ns)
            for push in pushes
            if (key := (push.block.node, push.block.n_mics)) in index
        )
        first = next(arrivals, None)
        if first is None:
            raise InputError(f"{path}: holds no sound of any node of the site")
        kept = [first, *takewhile(lambda one: one[2] < first[2] + LONGEST_S * 1e9, arrivals)]
    return lambda geometry, aligner: steps_of(geometry, LiveClocks(geometry, aligner), kept)


def teach(
    site: Site,
    listening: Listening,
    known: Sequence[KnownPoint],
    references: dict[str, Floats],
    state: State,
) -> tuple[State, int]:
    """The state after the fingerprint model has heard each known point, and how many taught it."""
    geometry, n_taught = Geometry.of(site), 0
    options = Options(window_s=None, references=references, model="fingerprint")
    for point in known:
        models = Models(site, geometry, options)
        models.restore(state)
        for index, step in enumerate(listening(geometry, Aligner(geometry))):
            if index * BLOCK_S > point.stop_s:
                break
            if (index + 1) * BLOCK_S > point.start_s:
                models.push(step)
        n_taught += bool(models.teach(np.array(point.position_m)))
        state = models.state()
    return state, n_taught
