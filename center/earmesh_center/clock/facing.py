"""Finds a node that is turned or mirrored, or whose channels are rotated, from bearings alone."""

from typing import NamedTuple

import numpy as np

from earmesh_center.clock.bearings import Bearings
from earmesh_center.clock.solve import turned
from earmesh_center.geometry import Geometry, distances_m
from earmesh_protocol.arrays import Floats

_YAWS_RAD = np.radians(np.arange(-180, 180, 10))
_TYPED_RAD = np.radians(25)  # the joint solve copes with less
_SIMPLER = 0.93  # the share of the best score at which a simpler account is preferred
_WRONG = 0.65  # the share below which the typed layout is rejected
_WRONG_AT_ONE_PLACE = 0.3  # where an echo may outdo the direct sound
_VARIED_M = 0.5
_LEAST_GAIN = 0.7  # standard deviations, for each pair and sound


class Facing(NamedTuple):
    """A layout that fits a node's sound much better than the typed one."""

    yaw_rad: float
    mirrored: bool
    rotation: int
    """Channel ``i`` is the microphone that was typed as ``i + rotation``."""
    gain: float
    """By how much it is better, in standard deviations for each pair and sound."""

    def apply(self, mics_m: Floats) -> Floats:
        centre_m = mics_m.mean(axis=0)
        return centre_m + turned(
            _layout(mics_m - centre_m, self.mirrored, self.rotation), self.yaw_rad
        )


def better_facing(
    geometry: Geometry, bearings: Bearings, node: int, correlations: Floats, places_m: Floats
) -> Facing | None:
    """The layout that explains a node's own pairs, if the typed one does not.

    Parameters
    ----------
    correlations : (n, n_pairs, n_lags)
        From `Bearings.correlate`.
    places_m : (n, 3)
        Where each of those sounds came from.
    """
    mics = geometry.mics_of_node[node]
    pairs = np.flatnonzero(geometry.node_of_mic[bearings.first] == node)
    first, second = bearings.first[pairs] - mics.start, bearings.second[pairs] - mics.start
    curves = correlations[:, pairs]
    if not curves.any():
        return None
    levers_m = geometry.mics_m[mics] - geometry.centres_m[node]
    sounds = np.arange(len(curves))[:, None, None]

    def scores(mirrored: bool, rotation: int, yaws_rad: Floats) -> Floats:
        layouts_m = turned(_layout(levers_m, mirrored, rotation), yaws_rad[:, None])
        ranges_m = distances_m(places_m[:, None] - geometry.centres_m[node], layouts_m)
        columns = bearings.columns(
            (ranges_m[..., first] - ranges_m[..., second]) / geometry.speed_m_s
        )
        return curves[sounds, np.arange(len(pairs)), columns].mean(axis=(0, 2))

    typed = scores(False, 0, _YAWS_RAD[np.abs(_YAWS_RAD) < _TYPED_RAD]).max()
    varied = np.linalg.norm(places_m.std(axis=0)) > _VARIED_M
    wrong = _WRONG if varied else _WRONG_AT_ONE_PLACE
    if typed > wrong * curves.max(axis=-1).mean():
        return None
    kinds = [(False, 0), (True, 0), *((False, shift) for shift in range(1, len(levers_m)))]
    table = np.array([scores(*kind, _YAWS_RAD) for kind in kinds])
    if typed > wrong * table.max() or table.max() - typed < _LEAST_GAIN:
        return None
    kind = int(np.argmax(table.max(axis=1) >= _SIMPLER * table.max()))
    return Facing(float(_YAWS_RAD[table[kind].argmax()]), *kinds[kind], float(table.max() - typed))


def _layout(levers_m: Floats, mirrored: bool, rotation: int) -> Floats:
    return np.roll(levers_m, -rotation, axis=0) * [1, -1 if mirrored else 1, 1]
