"""What a layout of microphones can do, before any sound is recorded."""

from dataclasses import dataclass

import numpy as np

from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.images import ImageModel
from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.site import Site

RANGE_NOISE_M = 0.003
"""How well a microphone next to the source times it: about 9 µs."""
RANGE_NOISE_PER_M = 0.002
"""What each metre of distance adds, as the direct sound sinks into the echoes."""
_MAP_POINTS = 40
_MAX_CELLS = 600
_N_FFT = 512
_BAND_HZ = (100, 2600)


@dataclass(frozen=True, eq=False)
class Advice:
    """The maps are ``(n_x, n_y)``, tile the area from its low corner, and lie at mid height."""

    error_m: Floats
    """Expected RMS error of a talker's position with locked clocks; NaN where excluded."""
    unlocked_error_m: Floats
    """The same before the clocks lock, from the microphones within each node alone."""
    coherence: float
    """How alike the two most alike cells sound: 0 for orthogonal atoms, 1 for identical ones."""
    mean_coherence: float
    alike_m: Floats
    """``(2, 3)``: those two cells."""


def advise(site: Site) -> Advice:
    """The expected error over the area, and the coherence of the dictionary of its cells."""
    geometry = Geometry.of(site)
    low_m, high_m = geometry.bounds_m
    steps = (np.arange(_MAP_POINTS) + 0.5) / _MAP_POINTS
    shares = np.stack(np.meshgrid(steps, steps, [0.5], indexing="ij"), axis=-1)[:, :, 0]
    points_m = low_m + shares * (high_m - low_m)
    cells_m = geometry.cell_centres_m(site.area.cell).reshape(-1, 3)
    off_centre_m = np.linalg.norm(cells_m - (low_m + high_m) / 2, axis=1)
    excluded = geometry.is_excluded(cells_m)
    n_cells = int(np.clip((~excluded).sum(), 1, _MAX_CELLS))
    cells_m = cells_m[np.lexsort((off_centre_m, excluded))[:n_cells]]
    pairs = coherences(site, cells_m)
    return Advice(
        error_m=expected_error_m(geometry, points_m, locked=True),
        unlocked_error_m=expected_error_m(geometry, points_m, locked=False),
        coherence=float(pairs.max()),
        mean_coherence=float(pairs.sum() / max(1, n_cells * (n_cells - 1))),
        alike_m=cells_m[list(np.unravel_index(pairs.argmax(), pairs.shape))],
    )


def expected_error_m(geometry: Geometry, points_m: Floats, *, locked: bool) -> Floats:
    """The Cramér-Rao bound on the RMS error at each point ``(..., 3)``; NaN where excluded.

    Ranges can be compared only on one clock, so each clock's mean direction tells nothing.
    """
    ranges_m = distances_m(points_m, geometry.mics_m)[..., None] + 1e-9
    directions = ((points_m[..., None, :] - geometry.mics_m) / ranges_m)[..., geometry.searched]
    weights = (RANGE_NOISE_M + RANGE_NOISE_PER_M * ranges_m) ** -2
    information = np.diag(12 / np.ptp(geometry.bounds_m, axis=0)[geometry.searched] ** 2)
    for mics in [slice(None)] if locked else geometry.mics_of_node:
        own, weight = directions[..., mics, :], weights[..., mics, :]
        own = own - (own * weight).sum(axis=-2, keepdims=True) / weight.sum(axis=-2, keepdims=True)
        information = information + (own * weight).mT @ own
    error_m = np.sqrt(np.linalg.trace(np.linalg.inv(information)))
    return np.where(geometry.is_excluded(points_m), np.nan, error_m)


def coherences(site: Site, cells_m: Floats) -> Floats:
    """``(n_cells, n_cells)``: the cosine between image-model atoms, as an RMS over frequency.

    The diagonal is zero. With ``m`` microphones, unrelated atoms have ``1 / sqrt(m)``.
    """
    images = ImageModel.of(site.room, site.mics_m, speed_m_s=site.speed_m_s, depth_db=12)
    first, end = (round(hz * _N_FFT / RATE_HZ) for hz in _BAND_HZ)
    squares = np.zeros((len(cells_m), len(cells_m)))
    for atoms in images.spectra(cells_m, _N_FFT, end).transpose(2, 0, 1)[first:]:
        atoms = atoms / np.linalg.norm(atoms, axis=1, keepdims=True)
        squares += np.abs(atoms @ atoms.conj().T) ** 2
    np.fill_diagonal(squares, 0)
    return np.sqrt(squares / (end - first))
