"""Microphone boards: their geometry and channels. Plain data, so that a node imports it cheaply."""

from typing import NamedTuple


class Board(NamedTuple):
    title: str
    n_channels: int
    """Channels in the device's stream, processed and loopback ones included."""
    rate_hz: int
    """A rate that the device offers."""
    mics_m: dict[int, tuple[float, float]]
    """Each raw channel, counted from 0, with its ``(x, y)`` from the board's centre."""

    @property
    def channels(self) -> tuple[int, ...]:
        """The stream's channels that carry raw microphones."""
        return tuple(self.mics_m)


def _mics(*points_mm: tuple[float, float], first: int = 0) -> dict[int, tuple[float, float]]:
    return {channel: (x / 1000, y / 1000) for channel, (x, y) in enumerate(points_mm, first)}


# Coordinates are in millimetres here; docs/site.md credits their sources.
# fmt: off
BOARDS = {
    "triangle": Board("Three microphones, 10 cm apart", 3, 48_000, _mics(
        (57.735, 0), (-28.8675, 50), (-28.8675, -50))),
    "respeaker-2mic": Board("ReSpeaker 2-Mic HAT", 2, 48_000, _mics((-29, 0), (29, 0))),
    "respeaker-4mic": Board("ReSpeaker 4-Mic HAT", 4, 16_000, _mics(
        (-40.5, 0), (0, 40.5), (40.5, 0), (0, -40.5))),
    "respeaker-6mic": Board("ReSpeaker 6-Mic circular", 8, 48_000, _mics(
        (-23.2, 40.1), (-46.3, 0), (-23.2, -40.1), (23.2, -40.1), (46.3, 0), (23.2, 40.1))),
    "respeaker-4mic-linear": Board("ReSpeaker 4-Mic linear", 8, 48_000, _mics(
        (-74.8, 0), (-24.9, 0), (24.9, 0), (74.8, 0))),
    "respeaker-usb-v2": Board("ReSpeaker USB v2.0", 6, 16_000, _mics(
        (-32, 0), (0, -32), (32, 0), (0, 32), first=1)),
    "respeaker-xvf3800": Board("ReSpeaker XVF3800", 6, 16_000, _mics(
        (33, -33), (33, 33), (-33, 33), (-33, -33), first=2)),
    "respeaker-usb-7mic": Board("ReSpeaker USB 6+1", 8, 16_000, _mics(
        (0, 0), (-16, 27.7), (-32, 0), (-16, -27.7), (16, -27.7), (32, 0), (16, 27.7))),
    "matrix-creator": Board("MATRIX Creator", 8, 16_000, _mics(
        (20.091, -48.504), (-20.091, -48.504), (-48.504, -20.091), (-48.504, 20.091),
        (-20.091, 48.504), (20.091, 48.504), (48.504, 20.091), (48.504, -20.091))),
    "matrix-voice": Board("MATRIX Voice", 8, 16_000, _mics(
        (0, 0), (-38.13, 3.58), (-20.98, 32.04), (11.97, 36.38),
        (35.91, 13.32), (32.81, -19.77), (5, -37.97), (-26.57, -27.58))),
    "minidsp-uma-8": Board("miniDSP UMA-8", 8, 48_000, _mics(
        (0, 0), (0, 43), (37, 21), (37, -21), (0, -43), (-37, -21), (-37, 21))),
    "minidsp-uma-16": Board("miniDSP UMA-16", 16, 48_000, _mics(
        (21, -63), (63, -63), (21, -21), (63, -21), (21, 21), (63, 21), (21, 63), (63, 63),
        (-63, 63), (-21, 63), (-63, 21), (-21, 21), (-63, -21), (-21, -21), (-63, -63),
        (-21, -63))),
    "ps3-eye": Board("PlayStation 3 Eye", 4, 16_000, _mics((0, -30), (0, 10), (0, -10), (0, 30))),
}
# fmt: on
