"""Long Hann frames with half overlap, in which a room's echoes act as one factor a frequency."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from earmesh_center.geometry import Geometry
from earmesh_center.model import Step
from earmesh_protocol.arrays import Bools, Complexes, Floats
from earmesh_protocol.codec import mdct
from earmesh_protocol.constants import BLOCK_SAMPLES, RATE_HZ

FRAME = 4096
HOP = FRAME // 2
FRAMES_A_STEP = BLOCK_SAMPLES // HOP
BIN_HZ = RATE_HZ / FRAME
DELAYS_S = -(mdct.HOP + HOP * np.arange(FRAMES_A_STEP, 0, -1)) / RATE_HZ
"""From a step's end to the middle of each of its frames."""

_WINDOW = np.hanning(FRAME + 1)[:-1].astype(np.float32)


def analyse(audio: Floats) -> Complexes:
    """From ``(n_samples, n_mics)`` to ``(n_freqs, n_frames, n_mics)``, whole frames only.

    Phases refer to each frame's middle, so that neighbouring bins correlate positively.
    """
    frames = sliding_window_view(audio, FRAME, axis=0)[::HOP] * _WINDOW
    return fft.rfft(fft.fftshift(frames, axes=-1)).transpose(2, 0, 1).astype(np.complex64)


def synthesise(spectra: Complexes) -> Floats:
    """Undo `analyse`. The first and last hop are complete once their neighbours' are added."""
    frames = fft.ifftshift(fft.irfft(spectra, axis=0), axes=0).transpose(1, 0, 2)
    hops = np.zeros((len(frames) + 1, HOP, frames.shape[-1]), np.float32)
    hops[:-1] = frames[:, :HOP]
    hops[1:] += frames[:, HOP:]
    return hops.reshape(-1, frames.shape[-1])


def mics_in_phase(step: Step, geometry: Geometry) -> Bools:
    """The most usable microphones that send full coefficients and share a clock."""
    full = np.array([bool(feed and feed.stream.audio) for feed in step.feeds])
    locked = np.array([bool(feed and feed.clock.locked) for feed in step.feeds])
    clock_of_mic = np.where(locked, 0, 1 + np.arange(len(locked)))[geometry.node_of_mic]
    usable = step.usable & full[geometry.node_of_mic]
    return usable & (clock_of_mic == np.bincount(clock_of_mic, usable).argmax())


def spectra_of(step: Step, geometry: Geometry, bins: slice) -> Complexes:
    """``(n_bins, FRAMES_A_STEP, n_mics)`` on the common clock; zero where nothing arrived."""
    span = BLOCK_SAMPLES + HOP
    radians = 2 * np.pi * np.arange(bins.start, bins.stop) / FRAME
    middles = HOP * np.arange(1, FRAMES_A_STEP + 1)
    spectra = np.zeros((len(radians), FRAMES_A_STEP, len(geometry.mics_m)), np.complex64)
    for feed, mics in zip(step.feeds, geometry.mics_of_node, strict=True):
        if feed and feed.stream.audio:
            # A block's last short hop is complete only with the next block.
            start = feed.clock.sample_at(step.end_s - (span + mdct.HOP) / RATE_HZ)
            late = start - round(start) + middles * (feed.clock.rate_hz / RATE_HZ - 1)
            audio = feed.stream.audio.read(round(start), span).T
            spectra[..., mics] = (
                analyse(audio)[bins] * np.exp(1j * np.outer(radians, late))[..., None]
            )
    return spectra * step.polarity
