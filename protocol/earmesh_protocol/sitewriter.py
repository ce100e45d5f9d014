"""Writes a site file again with its nodes moved, in the form that its author chose."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from earmesh_protocol.arrays import Floats
from earmesh_protocol.errors import InputError
from earmesh_protocol.pose import fit_pose
from earmesh_protocol.site import MIN_SPACING_M, Node
from earmesh_protocol.sitefile import load_zones


def write_new(path: Path, text: str) -> None:
    """Write a text file that must not exist yet."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path}: exists already and is left as it is; name a new file") from None


def write_moved(source: Path, target: Path, mics_m: Mapping[str, Floats]) -> None:
    """Copy a site file to a new one, with the named nodes' microphones at ``(n_mics, 3)``.

    Listed microphones stay listed, a board gets the pose that fits best, and comments are kept.
    """
    nodes = [node for site in load_zones(source) for node in site.nodes]
    yaml = YAML()
    yaml.preserve_quotes, yaml.width, yaml.default_flow_style = True, 4096, None
    yaml.indent(mapping=2, sequence=4, offset=2)
    document = yaml.load(source.read_bytes().replace(b"\r\n", b"\n"))
    entries = [entry for zone in document.get("zones") or [document] for entry in zone["nodes"]]
    for node, entry in zip(nodes, entries, strict=True):
        if not isinstance(entry["name"], str):  # as a number, +1 would come back as 1
            entry["name"] = node.name
        moved_m = mics_m.get(node.name, node.mics_m)
        if node.board:
            _set_pose(entry, node, moved_m)
        else:
            for point, point_m in zip(entry["mics"], moved_m, strict=True):
                _set_point(point, point_m)
    text = io.StringIO()
    yaml.dump(document, text)
    write_new(target, text.getvalue())


def _set_point(point: list[float], point_m: Floats) -> None:
    """In place, which keeps the list's style and comments."""
    for axis, value_m in enumerate(point_m.tolist()):
        if abs(float(point[axis]) - value_m) > 5e-5:
            point[axis] = round(value_m, 4) + 0.0


def _set_pose(entry: Any, node: Node, mics_m: Floats) -> None:
    """Rotated channels are a turn of a round board; on other boards they change `channels`."""
    boards_m = [np.roll(node.board_m, shift, axis=0) for shift in range(len(mics_m))]
    poses = [fit_pose(board_m, mics_m, node.pose) for board_m in boards_m]
    placed_m = np.array([p.place(board_m) for p, board_m in zip(poses, boards_m, strict=True)])
    misfits_m = np.abs(placed_m - mics_m).max(axis=(1, 2))
    shift = int(np.argmax(misfits_m < misfits_m.min() + MIN_SPACING_M))
    pose = poses[shift]
    _set_point(entry["position"], np.array(pose.position_m))
    values = {
        "channels": (list(node.board_channels), np.roll(node.board_channels, shift).tolist()),
        "yaw": (node.yaw, round(pose.yaw_deg, 2) + 0.0),
        "tilt": (node.tilt, round(pose.tilt_deg, 2) + 0.0),
        "roll": (node.roll, round(pose.roll_deg, 2) + 0.0),
        "flip": (node.flip, pose.flip),
    }
    for key, (typed, fitted) in values.items():
        if fitted != typed or entry.merge:  # what it copies with `<<` may have moved too
            entry[key] = fitted
