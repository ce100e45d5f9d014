"""The Green's functions of a site: at its cells, and at a finer lattice that is searched first."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from earmesh_center.geometry import Geometry
from earmesh_center.images import ImageModel
from earmesh_center.spectral.frames import BIN_HZ, FRAME
from earmesh_center.spectral.recovery import BLOCK_BINS, SOLVER_BYTES, group_bytes
from earmesh_protocol.arrays import Complexes, Floats, Ints
from earmesh_protocol.errors import InputError
from earmesh_protocol.site import Site

MAX_BYTES = 750 << 20
"""For the model's arrays; with the libraries, the process stays under 1 GB."""
SCAN_FRAMES = 8
LOWEST_HZ = 100.0
_FINEST_M = 0.5 / 7
_MOST_POINTS_A_CELL = 7
_SCAN_WAVELENGTHS = 0.36  # between lattice points, at the highest frequency that is scanned
_SOLVE_WAVELENGTHS = 0.55  # refined atoms lie nearer to a talker than lattice points do
_DEPTH_DB = 20
_CHUNK_POINTS = 256


@dataclass(frozen=True, eq=False)
class Lattice:
    images: ImageModel
    points_m: Floats  # (n_x, n_y, n_z, 3)
    spacing_m: Floats  # (3,); zero along an axis that is not searched
    bins: slice
    """The frequencies that the solver sees; the scan sees the lowest of them."""
    atoms: Complexes  # (n_scanned_bins, n_mics, n_points)

    def index_of(self, positions_m: Floats) -> Ints:
        """The flat index of the lattice point that is nearest to each position ``(n, 3)``."""
        steps = (positions_m - self.points_m[0, 0, 0]) / np.maximum(self.spacing_m, 1e-9)
        indices = np.rint(steps).astype(int).T
        return np.ravel_multi_index(tuple(indices), self.points_m.shape[:3], mode="clip")


def image_model(site: Site) -> ImageModel:
    """The site's microphones and their reflections, or `InputError` if it has no room."""
    if site.room is None:
        raise InputError(
            "the spectral model and separation need the walls' echoes: add a line such as"
            " 'room: {size: [5, 4, 3], rt60: 0.3}' to the site file"
        )
    return ImageModel.of(site.room, site.mics_m, speed_m_s=site.speed_m_s, depth_db=_DEPTH_DB)


def greens(images: ImageModel, points_m: Floats, bins: slice) -> Complexes:
    """``(n_bins, n_mics, n_points)``: what each microphone hears of a unit source at each point."""
    return images.spectra(points_m, FRAME, bins.stop)[..., bins].T


@lru_cache(maxsize=1)  # several takes of one site share it
def lattice_of(site: Site) -> Lattice:
    """Build the lattice, or raise `InputError` with advice if it cannot serve."""
    images, geometry = image_model(site), Geometry.of(site)
    n_mics = len(geometry.mics_m)
    if n_mics < 2:
        raise InputError("the spectral model needs at least two microphones")
    step_m = max(_FINEST_M, site.area.cell / _MOST_POINTS_A_CELL)
    low_m, high_m = geometry.bounds_m
    shape = np.maximum(np.ceil((high_m - low_m) / step_m - 1e-6), 1).astype(int)
    bins = _bins(site, _SOLVE_WAVELENGTHS * site.speed_m_s / step_m)
    scanned = _bins(site, _SCAN_WAVELENGTHS * site.speed_m_s / step_m)
    n_points, n_scanned = int(shape.prod()), scanned.stop - scanned.start
    _check_memory(n_points, n_scanned, n_mics)
    spacing_m = (high_m - low_m) / shape
    points_m = low_m + (np.moveaxis(np.indices(tuple(shape)), 0, -1) + 0.5) * spacing_m
    atoms = np.empty((n_scanned, n_mics, n_points), np.complex64)
    for first in range(0, n_points, _CHUNK_POINTS):
        chunk = slice(first, first + _CHUNK_POINTS)
        atoms[..., chunk] = greens(images, points_m.reshape(-1, 3)[chunk], scanned)
    return Lattice(images, points_m, spacing_m, bins, atoms)


def _bins(site: Site, top_hz: float) -> slice:
    """Whole blocks of the bins that lie in the site's band and below ``top_hz``."""
    low_hz, high_hz = site.band or (0, math.inf)
    first = math.ceil(max(low_hz, LOWEST_HZ) / BIN_HZ)
    n_blocks = int((min(high_hz, top_hz) / BIN_HZ - first) // BLOCK_BINS)
    if n_blocks < 2:
        raise InputError(
            f"the spectral model listens from {LOWEST_HZ:.0f} to {top_hz:.0f} Hz with cells of"
            f" {site.area.cell} m, and too little of that is left: widen the site's band, or"
            " make area.cell smaller"
        )
    return slice(first, first + n_blocks * BLOCK_BINS)


def _check_memory(n_points: int, n_scanned: int, n_mics: int) -> None:
    scan_bytes = n_points * n_scanned * (8 * n_mics + 4 * (SCAN_FRAMES + 1))
    solver_bytes = max(SOLVER_BYTES, group_bytes(SCAN_FRAMES, n_mics, is_ar=True))
    if (needed := scan_bytes + solver_bytes) > MAX_BYTES:
        raise InputError(
            f"the spectral model would need {needed >> 20:,} MB for {n_points:,} points and"
            f" {n_mics} microphones, and may take {MAX_BYTES >> 20} MB: search a smaller area or"
            " at one height, set area.cell above 0.5, use fewer microphones, or use --model timing"
        )
