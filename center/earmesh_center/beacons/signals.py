"""Beacon signals that suit the sketch and small loudspeakers."""

import numpy as np

from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ

BAND_HZ = (800.0, 6800.0)
DURATION_S = 1.024
_HOP_S = 0.016
_SWEEP_HZ = 750.0
_PEAK = 0.7


def beacon(
    number: int,
    duration_s: float = DURATION_S,
    band_hz: tuple[float, float] = BAND_HZ,
    rate_hz: int = RATE_HZ,
) -> Floats:
    """Short sweeps that hop about the band in an order that ``number`` decides.

    Each hop is an onset in a part of the band whose echoes have died away, which is what the
    sketch keeps. The level is nearly constant, so a small loudspeaker can play it loud. The
    signal loops without a click, and is the same at every rate.

    >>> beacon(1, 0.256).shape
    (4096,)
    """
    rng = np.random.default_rng(number)
    n_hops = max(1, round(duration_s / _HOP_S))
    low_hz, high_hz = band_hz
    n_slots = max(1, round((high_hz - low_hz) / _SWEEP_HZ))
    rounds = [rng.permutation(n_slots) for _ in range(-(-n_hops // n_slots))]
    slots = np.concatenate(rounds)[:n_hops] + 0.5 + rng.uniform(-0.3, 0.3, n_hops)
    width_hz = (high_hz - low_hz) / n_slots
    slopes_hz_s = rng.choice([-1, 1], n_hops) * width_hz / _HOP_S
    phases = rng.uniform(0, 1, n_hops)

    hop, share = np.divmod(np.arange(round(n_hops * _HOP_S * rate_hz)) / (_HOP_S * rate_hz), 1)
    hop, time_s = hop.astype(int), (share - 0.5) * _HOP_S
    turns = phases[hop] + (low_hz + slots[hop] * width_hz + slopes_hz_s[hop] * time_s / 2) * time_s
    fade = np.sin(np.pi / 2 * np.minimum(1, 16 * np.minimum(share, 1 - share))) ** 2
    return _PEAK * fade * np.sin(2 * np.pi * turns)
