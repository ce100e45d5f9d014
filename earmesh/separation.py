"""Writes each located source of a take as its own sound file."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import soundfile
import soxr

from earmesh.takes import check_channels
from earmesh_center.options import MAX_SOURCES, SolverName
from earmesh_center.spectral.lattice import image_model
from earmesh_center.spectral.separate import Separator
from earmesh_node.audiofile import AudioFile
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.errors import InputError
from earmesh_protocol.messages import Location
from earmesh_protocol.site import Site

_CHUNK_S = 0.5
_REACH_S = 2.0

logger = logging.getLogger(__name__)


def write_sources(
    site: Site,
    path: str | Path,
    locations: Iterable[Location],
    folder: Path,
    solver: SolverName = "bsbl",
) -> list[Path]:
    """Read a take again and write ``folder/STEM-source-ID.wav`` for each source in ``locations``.

    The files are 16 kHz floats, as long as the take and in time with it. None is overwritten.
    """
    images, locations = image_model(site), list(locations)
    tracks = _tracks(locations)
    targets = [folder / f"{Path(path).stem}-source-{number}.wav" for number in tracks]
    if taken := next((target for target in targets if target.exists()), None):
        raise InputError(f"{taken}: exists already; move it, or choose another folder")
    if not tracks:
        logger.warning("%s: no source was found, so none is written", path)
        return []
    times_s = np.array([location.time for location in locations])
    separator = Separator(images, len(tracks), solver)
    with AudioFile(path) as take, ExitStack() as stack:
        check_channels(site, take.n_channels, path)
        folder.mkdir(parents=True, exist_ok=True)
        files = [
            stack.enter_context(soundfile.SoundFile(target, "x", RATE_HZ, 1, "FLOAT"))
            for target in targets
        ]
        resampler = soxr.ResampleStream(take.rate_hz, RATE_HZ, take.n_channels)
        done = 0
        for chunk in take.chunks(round(_CHUNK_S * take.rate_hz)):
            nearest_s = times_s[np.abs(times_s - done / take.rate_hz).argmin()]
            positions_m = np.array([_position_m(track, nearest_s) for track in tracks.values()])
            done += len(chunk)
            last = done >= take.n_samples
            signals = separator.push(resampler.resample_chunk(chunk, last), positions_m, last=last)
            for file, signal in zip(files, signals.T, strict=True):
                file.write(signal)
    return targets


def _tracks(locations: list[Location]) -> dict[int, Floats]:
    """Rows of time, x, y and z by id, for the sources that were heard longest."""
    rows = defaultdict(list)
    for location in locations:
        for source in location.sources:
            rows[source.id].append((location.time, source.x, source.y, source.z))
    if len(rows) > MAX_SOURCES:
        logger.warning("writing the %d longest of %d sources", MAX_SOURCES, len(rows))
    longest = sorted(rows, key=lambda number: -len(rows[number]))[:MAX_SOURCES]
    return {number: np.array(rows[number]) for number in sorted(longest)}


def _position_m(track: Floats, time_s: float) -> Floats:
    """Where a source was heard nearest to a time; NaN if it was silent for long around it."""
    row = track[np.abs(track[:, 0] - time_s).argmin()]
    return row[1:] if abs(row[0] - time_s) <= _REACH_S else np.full(3, np.nan)
