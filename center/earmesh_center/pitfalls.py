"""Layouts that are valid, but cannot give a fix or cannot be what was meant."""

from collections.abc import Iterator

import numpy as np

from earmesh_center.adviser import Advice
from earmesh_center.geometry import Geometry
from earmesh_protocol.arrays import Floats
from earmesh_protocol.site import Site

_FLAT_M = 0.15
"""Points this close to a line or a plane hardly tell its two sides apart."""
_WALL_SLACK_M = 0.05
_FAILURE_M = 0.35


def pitfalls(site: Site, advice: Advice) -> Iterator[str]:
    """One sentence for each, with the cure."""
    geometry = Geometry.of(site)
    n_mics, n_axes = len(geometry.mics_m), int(geometry.searched.sum())
    if n_mics <= n_axes:
        yield f"a fix in {n_axes}-D needs {n_axes + 1} microphones or more, and there are {n_mics}"
    elif len(geometry.arrays_m) == 1:
        yield "one compact array gives a direction but no distance; add a node far from it"
    elif _has_mirror(geometry.mics_m, geometry):
        shape = "in one plane" if n_axes == 3 else "on one line"
        yield (
            f"the nodes lie {shape} through the area, so a place and its mirror image sound "
            "almost alike; move one node off it, or search one side only"
        )
    if len(site.nodes) > 1 and sum(len(node.mics_m) > 1 for node in site.nodes) < 2:
        yield (
            "free-running clocks lock from bearings, which take two nodes with several "
            "microphones; these nodes need a shared clock"
        )
    if np.isnan(advice.error_m).all():
        yield "area.exclude covers the whole area"
    elif (share := np.mean(advice.error_m > _FAILURE_M)) > 0.1:
        yield f"the error passes {_FAILURE_M} m in {share:.0%} of the area; put nodes around it"
    if site.room:
        parts = {f"node {node.name!r}": node.mics_m for node in site.nodes}
        for name, points_m in ({"the area": geometry.bounds_m} | parts).items():
            if np.abs(points_m - points_m.clip(0, site.room.size)).max() > _WALL_SLACK_M:
                yield f"{name} reaches outside the room, which has one corner at the origin"


def _has_mirror(points_m: Floats, geometry: Geometry) -> bool:
    """Whether the points lie on a line (in 3-D, a plane) that has some area on both sides."""
    points_m, bounds_m = points_m[:, geometry.searched], geometry.bounds_m[:, geometry.searched]
    centre_m = points_m.mean(axis=0)
    normal = np.linalg.svd(points_m - centre_m, full_matrices=False).Vh[-1]
    ends_m = np.sort((bounds_m - centre_m) * normal, axis=0).sum(axis=1)
    is_flat = np.abs((points_m - centre_m) @ normal).max() < _FLAT_M
    return bool(is_flat and ends_m[0] < -_FLAT_M and ends_m[1] > _FLAT_M)
