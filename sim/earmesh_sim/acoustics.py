"""Image-model sound of a box-shaped room, from pyroomacoustics."""

import numpy as np
import pyroomacoustics as pra
from scipy.signal import fftconvolve

from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.site import Room

MAX_ORDER = 50


def impulse_responses(
    room: Room, source_m: Floats, mics_m: Floats, *, speed_m_s: float = 343.0
) -> Floats:
    """``(n_taps, n_mics)`` at 16 kHz, late by 40 samples. An RT60 of 0 is the free field."""
    absorption, order = (1.0, 0)
    if room.rt60:
        absorption, order = pra.inverse_sabine(room.rt60, room.size, speed_m_s)
    box = pra.ShoeBox(
        room.size, fs=RATE_HZ, materials=pra.Material(absorption), max_order=min(order, MAX_ORDER)
    )
    box.set_sound_speed(speed_m_s)
    box.add_source(source_m)
    box.add_microphone_array(mics_m.T)
    box.compute_rir()
    responses = np.zeros((max(len(rir[0]) for rir in box.rir), len(mics_m)))
    for column, (rir,) in zip(responses.T, box.rir, strict=True):
        column[: len(rir)] = rir
    return responses


def reverberate(signal: Floats, responses: Floats) -> Floats:
    """A mono signal as the microphones hear it: ``(n_samples, n_mics)``, cut to its length."""
    return fftconvolve(signal[:, None], responses, axes=0)[: len(signal)]


def add_noise(audio: Floats, snr_db: float, rng: np.random.Generator) -> Floats:
    """Add white noise that is ``snr_db`` below the mean power of all channels."""
    return audio + rng.standard_normal(audio.shape) * audio.std() * 10 ** (-snr_db / 20)
