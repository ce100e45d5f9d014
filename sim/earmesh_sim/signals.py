"""Seeded test sounds: mono, ``(n_samples,)`` at 16 kHz, with an RMS of 1."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from earmesh_protocol.arrays import Floats
from earmesh_protocol.constants import RATE_HZ

# The first three formants of a man's vowels, from "heed" round to "heard", in Hz.
_VOWELS_HZ = np.array(
    [
        [270, 2290, 3010],
        [390, 1990, 2550],
        [530, 1840, 2480],
        [660, 1720, 2410],
        [730, 1090, 2440],
        [570, 840, 2410],
        [440, 1020, 2240],
        [300, 870, 2240],
        [640, 1190, 2390],
        [490, 1350, 1690],
    ]
)
_NASAL_HZ = (250, 1100, 2300)
_UPPER_FORMANTS_HZ = (3400, 4400, 5400, 6400)
_BANDWIDTHS_HZ = (90, 120, 170, 250, 350, 500, 700)
_HOP = 128


def voice(duration_s: float, seed: int = 0, *, speaker: int | None = None) -> Floats:
    """Babble with the rhythm and spectrum of speech, from a source-filter model.

    ``seed`` picks the words, and the speaker (pitch, vocal tract, tempo) unless one is given.
    It speaks from its first sample, in phrases of 1 to 3 s with pauses of 0.15 to 0.5 s.

    >>> voice(2.0, seed=1).shape
    (32000,)
    """
    person = np.random.default_rng([0, seed if speaker is None else speaker])
    pitch_hz, tempo = 90 * 2.6 ** person.random(), person.uniform(0.85, 1.2)
    tract = (pitch_hz / 110) ** 0.2 * person.uniform(0.95, 1.05)
    rng = np.random.default_rng([1, seed])
    time_s = _times_s(duration_s)
    frame_s = np.arange(len(time_s) // _HOP + 2) * _HOP / RATE_HZ
    knot_s, voicing, friction, pitch, hiss_hz, *formants = _gestures(duration_s, tempo, rng)

    # Pitch wavers by about 1%, which blurs the high harmonics as in a real voice.
    contour_hz = pitch_hz * np.interp(frame_s, knot_s, pitch) * rng.normal(1, 0.012, len(frame_s))
    cycle = np.cumsum(np.interp(time_s, frame_s, contour_hz)) / RATE_HZ % 1
    glottis = 0.5 - cycle + 0.02 * rng.standard_normal(len(time_s))
    formants_hz: list[Floats] = [np.interp(frame_s, knot_s, track) for track in formants]
    formants_hz += [np.full(1, float(fixed_hz)) for fixed_hz in _UPPER_FORMANTS_HZ]
    voiced = _resonate(glottis, [tract * hz for hz in formants_hz], _BANDWIDTHS_HZ)
    air = np.diff(rng.standard_normal(len(time_s) + 1))
    hiss = _resonate(air, [np.interp(frame_s, knot_s, hiss_hz)], (1800,))
    speech = _unit(voiced) * np.interp(time_s, knot_s, voicing)
    speech += _unit(hiss) * np.interp(time_s, knot_s, friction)
    speech[1:] += 0.5 * speech[:-1]  # recorded speech falls off above 5 kHz
    return _unit(speech)


def clap(duration_s: float = 0.2, seed: int = 0) -> Floats:
    """One hand clap at the start, then silence."""
    time_s = _times_s(duration_s)
    rng = np.random.default_rng([2, seed])
    burst = np.diff(rng.standard_normal(len(time_s) + 1)) * np.exp(-time_s / 0.007)
    return _unit(_resonate(burst, [rng.uniform(900, 2000, 1)], (900,)))


def click(duration_s: float = 0.005, seed: int = 0) -> Floats:
    """5 ms of white noise at the start, then silence."""
    return _unit(noise(duration_s, seed) * (_times_s(duration_s) < 0.005))


def tone(duration_s: float, frequency_hz: float = 1000.0) -> Floats:
    """A steady sine."""
    return np.sqrt(2) * np.sin(2 * np.pi * frequency_hz * _times_s(duration_s))


def hum(duration_s: float, frequency_hz: float = 50.0) -> Floats:
    """Mains hum: the fundamental and its odd harmonics up to the 19th."""
    return _unit(np.sum([tone(duration_s, k * frequency_hz) / k for k in range(1, 20, 2)], axis=0))


def noise(duration_s: float, seed: int = 0, *, slope_db: float = 0.0) -> Floats:
    """Gaussian noise that changes by ``slope_db`` an octave above 100 Hz: -3 is like a fan."""
    white = np.random.default_rng([3, seed]).standard_normal(len(_times_s(duration_s)))
    octaves = np.log2(np.fft.rfftfreq(len(white), 1 / RATE_HZ).clip(100) / 100)
    return _unit(np.fft.irfft(np.fft.rfft(white) * 10 ** (slope_db * octaves / 20), len(white)))


def _times_s(duration_s: float) -> Floats:
    return np.arange(round(duration_s * RATE_HZ)) / RATE_HZ


def _unit(signal: Floats) -> Floats:
    return signal / (np.sqrt(np.mean(signal**2)) or 1)


def _gestures(duration_s: float, tempo: float, rng: np.random.Generator) -> Floats:
    """``(8, n_knots)``: time, voicing, friction, pitch, the hiss's centre and three formants."""
    knots, now_s = [], 0.0
    while now_s < duration_s:
        n_syllables = rng.integers(4, 13)
        for index in range(n_syllables):
            pitch = (1.15 - 0.3 * index / n_syllables) * rng.uniform(0.88, 1.15)
            hiss_hz = rng.uniform(2500, 6500)
            for step_s, voicing, friction, formants_hz in _syllable(rng):
                now_s += step_s / tempo
                knots.append((now_s, voicing, friction, pitch, hiss_hz, *formants_hz))
                pitch *= rng.uniform(0.95, 1.04)
        for step_s in (0.04, rng.uniform(0.15, 0.5)):
            now_s += step_s
            knots.append((now_s, 0, 0, *knots[-1][3:]))
    return np.array(knots).T


def _syllable(rng: np.random.Generator) -> Iterator[tuple[float, float, float, Floats]]:
    """A consonant and a gliding vowel, as targets: seconds to get there, levels and formants."""
    vowel_hz, glide_hz = _VOWELS_HZ[rng.integers(len(_VOWELS_HZ), size=2)]
    stress, kind = 10 ** rng.uniform(-0.6, 0), rng.random()
    if kind < 0.35:  # fricative
        friction = 10 ** rng.uniform(-1.3, -0.6)
        yield 0.025, 0, friction, glide_hz
        yield rng.uniform(0.04, 0.08), 0, friction, glide_hz
    elif kind < 0.7:  # stop: a closure, a burst and aspiration
        yield 0.015, 0, 0, glide_hz
        yield rng.uniform(0.03, 0.06), 0, 0, glide_hz
        yield 0.002, 0, 0.3 * stress, glide_hz
        yield rng.uniform(0.01, 0.04), 0, 0.03 * stress, glide_hz
    else:  # nasal
        yield 0.02, 0.2 * stress, 0, np.array(_NASAL_HZ)
        yield 0.04, 0.25 * stress, 0, np.array(_NASAL_HZ)
    yield 0.025, stress, 0, vowel_hz
    yield rng.uniform(0.03, 0.11), 0.9 * stress, 0, vowel_hz
    yield 0.04, 0.3 * stress, 0, (vowel_hz + glide_hz) / 2


def _resonate(signal: Floats, centres_hz: list[Floats], widths_hz: tuple[int, ...]) -> Floats:
    """Pass through two-pole resonators in series, whose centres are given once or for each hop."""
    n_frames = len(signal) // _HOP + 2
    padded = np.pad(signal, (_HOP, n_frames * _HOP - len(signal)))
    frames = sliding_window_view(padded, 2 * _HOP)[::_HOP] * np.hanning(2 * _HOP + 1)[:-1]
    delay = np.exp(-2j * np.pi * np.fft.rfftfreq(4 * _HOP)).astype(np.complex64)
    denominator = np.ones(1, np.complex64)
    for centre_hz, width_hz in zip(centres_hz, widths_hz, strict=True):
        radius = float(np.exp(-np.pi * width_hz / RATE_HZ))
        b = 2 * radius * np.cos(2 * np.pi * centre_hz[:, None] / RATE_HZ, dtype=np.float32)
        denominator = denominator * (1 + radius**2 * delay**2 - b * delay)
    gain = np.sqrt(np.mean(np.abs(denominator) ** -2, axis=1, keepdims=True))
    hops = np.fft.irfft(np.fft.rfft(frames, 4 * _HOP) / (denominator * gain)).reshape(-1, 4, _HOP)
    output = np.zeros((n_frames + 3, _HOP))
    for lag in range(4):
        output[lag : lag + n_frames] += hops[:, lag]
    return output.ravel()[_HOP : _HOP + len(signal)]
