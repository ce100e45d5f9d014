"""How a flat board lies in the room."""

from typing import NamedTuple

import numpy as np

from earmesh_protocol.arrays import Floats


class Pose(NamedTuple):
    """The board is flipped and rolled about x, then tilted about y, then yawed about z."""

    position_m: tuple[float, float, float]
    yaw_deg: float = 0.0
    """Anticlockwise, seen from above."""
    tilt_deg: float = 0.0
    """Raises the board's +x edge."""
    roll_deg: float = 0.0
    """Raises the board's +y edge."""
    flip: bool = False
    """Upside down, which mirrors the board's y."""

    def place(self, board_m: Floats) -> Floats:
        """``(n, 3)`` in the room frame, from ``(n, 2)`` on the board.

        >>> Pose((1, 1, 0), yaw_deg=90).place(np.array([[0.5, 0]])).round(3)
        array([[1. , 1.5, 0. ]])
        """
        roll_deg = self.roll_deg + 180 * self.flip
        rotation = _turn(0, 1, self.yaw_deg) @ _turn(0, 2, self.tilt_deg) @ _turn(1, 2, roll_deg)
        return board_m @ rotation[:, :2].T + self.position_m


def fit_pose(board_m: Floats, mics_m: Floats, near: Pose) -> Pose:
    """The pose that puts ``board_m`` ``(n, 2)`` closest to ``mics_m`` ``(n, 3)``.

    This is Kabsch's method. What the points leave open, such as a linear board's turn about its
    own axis, stays as in ``near``.
    """
    near_axes = near.place(np.eye(2)) - near.position_m
    scatter = (mics_m - mics_m.mean(axis=0)).T @ (board_m - board_m.mean(axis=0))
    left, _, right = np.linalg.svd(scatter + 1e-9 * near_axes.T, full_matrices=False)
    axes = left @ right
    x, y, z = (mics_m.mean(axis=0) - axes @ board_m.mean(axis=0)).tolist()
    forward, side = axes.T
    level = np.hypot(*forward[:2])
    yaw_deg = np.degrees(np.arctan2(forward[1], forward[0])) if level > 1e-6 else near.yaw_deg
    tilt_deg = np.degrees(np.arctan2(forward[2], level))
    side = side @ _turn(0, 1, yaw_deg) @ _turn(0, 2, tilt_deg)
    roll_deg = np.degrees(np.arctan2(side[2], side[1]))
    flip = bool(abs(roll_deg) > 90 + (-1e-3 if near.flip else 1e-3))
    return Pose(
        (x, y, z),
        _near(yaw_deg, near.yaw_deg),
        float(tilt_deg),
        _near(roll_deg - 180 * flip, 0),
        flip,
    )


def _near(angle_deg: float, typed_deg: float) -> float:
    """The same angle, within half a turn of another."""
    return float(typed_deg + (angle_deg - typed_deg + 180) % 360 - 180)


def _turn(start: int, end: int, angle_deg: float) -> Floats:
    """The rotation that takes one axis towards another."""
    cos, sin = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
    rotation = np.eye(3)
    rotation[np.ix_([start, end], [start, end])] = [[cos, -sin], [sin, cos]]
    return rotation
