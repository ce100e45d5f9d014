"""A survey in words."""

import math

import numpy as np

from earmesh_center.clock.facing import Facing
from earmesh_center.survey.result import ADVICE, NodeSurvey, Survey
from earmesh_protocol.arrays import Floats
from earmesh_protocol.site import Site

_GOOD_M = 0.03


def describe(site: Site, found: Survey) -> list[str]:
    """A line for each change, with one standard deviation, and a verdict."""
    lines, n_places = [], max(pose.n_places for pose in found.nodes)
    for node, pose in zip(site.nodes, found.nodes, strict=True):
        if pose.facing:
            lines.append(f"{node.name}: {_mend(node.mics_m, pose.facing, pose.yaw_rad)}; mended")
        if not (found.is_confirmed and pose.is_surveyed):
            lines.append(f"{node.name}: {_change(pose)}")
    lines += [
        f"The known point {point.position_m} was not used: nothing was heard near it "
        f"from {point.start_s:g} to {point.stop_s:g} s."
        for point in found.unheard
    ]
    if found.is_confirmed:
        lines.append("The typed positions fit the sound as well as any others, and are kept.")
    lines.append(
        f"Sound from about {n_places:.0f} places gives the distances between nodes "
        f"to ±{found.distance_sigma_m:.3f} m."
    )
    if found.distance_sigma_m > _GOOD_M:
        lines.append(f"The sound was not varied enough for better. {ADVICE}")
    return lines


def _change(pose: NodeSurvey) -> str:
    if not pose.is_surveyed:
        return f"kept, because it heard only about {pose.n_places:.0f} places"
    shifts = zip("xyz", pose.shift_m, pose.shift_sigma_m, strict=True)
    text = "  ".join(f"{axis} {shift:+.3f} ±{sigma:.3f} m" for axis, shift, sigma in shifts)
    if len(pose.mics_m) == 1:
        return text
    yaw_deg, sigma_deg = math.degrees(pose.yaw_rad), math.degrees(pose.yaw_sigma_rad)
    return f"{text}  yaw {yaw_deg:+.1f} ±{sigma_deg:.1f}°"


def _mend(mics_m: Floats, facing: Facing, yaw_rad: float) -> str:
    """Name a wrong layout. On a round board, a turn and rotated channels are the same thing."""
    if facing.mirrored:
        return "is mirrored: it lies upside down, or its channels run the other way round"
    if facing.rotation:
        return f"has its channels rotated by {facing.rotation}"
    text = f"is turned by {math.degrees(facing.yaw_rad + yaw_rad):+.0f}°"
    levers_m = mics_m - mics_m.mean(axis=0)
    seen_m = facing._replace(yaw_rad=facing.yaw_rad + yaw_rad).of(levers_m)
    for shift in range(1, len(mics_m)):
        if np.abs(Facing(0, False, shift).of(levers_m) - seen_m).max() < 0.3 * levers_m.max():
            return f"{text}, or has its channels rotated by {shift}"
    return text
