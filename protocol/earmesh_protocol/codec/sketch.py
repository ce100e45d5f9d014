"""The sign sketch: the signs of the MDCT in the tiles where a sound sets in."""

import numpy as np

from earmesh_protocol.arrays import Complexes, Floats
from earmesh_protocol.codec.mdct import HOP
from earmesh_protocol.constants import BLOCK_SAMPLES, RATE_HZ
from earmesh_protocol.messages import MalformedError

N_FRAMES = BLOCK_SAMPLES // HOP
TILE_BINS = 4
N_BANDS = HOP // TILE_BINS
N_TILES = N_FRAMES * N_BANDS
_KEPT = 110
_DECAY = np.exp(-HOP / RATE_HZ / 0.05)
_AGE = np.arange(N_FRAMES + 1)[:, None] - np.arange(N_FRAMES + 1)
_PAST = np.tril(_DECAY ** _AGE.clip(0)) * np.r_[1, np.full(N_FRAMES, 1 - _DECAY)]


class Sketcher:
    def __init__(self) -> None:
        self._past: Floats | None = None

    def encode(self, spectra: Complexes) -> bytes:
        n_mics = len(spectra)
        power = (np.abs(spectra) ** 2).sum(0).reshape(N_FRAMES, N_BANDS, TILE_BINS).sum(-1)
        if self._past is None:
            self._past = power.mean(0)
        past = _PAST @ np.vstack([self._past, power])
        self._past = past[-1]
        score = power / (past[:-1] + 1e-20)
        score[:, 0] = 0
        mask = np.zeros(N_TILES, bool)
        mask[np.argpartition(score.ravel(), -_KEPT)[-_KEPT:]] = True
        signs = spectra.real.reshape(n_mics, N_TILES, TILE_BINS)[:, mask] > 0
        return np.packbits(np.concatenate([mask, signs.ravel()])).tobytes()


def decode(data: bytes, n_mics: int) -> Floats:
    bits = np.unpackbits(np.frombuffer(data, np.uint8))
    kept = np.flatnonzero(bits[:N_TILES])
    n_signs = n_mics * len(kept) * TILE_BINS
    if len(data) != (N_TILES + n_signs + 7) // 8:
        raise MalformedError("malformed", "the sketch's length does not match its mask")
    tiles = np.zeros((n_mics, N_TILES, TILE_BINS), np.float32)
    tiles[:, kept] = bits[N_TILES : N_TILES + n_signs].reshape(n_mics, -1, TILE_BINS) * 2.0 - 1
    return tiles.reshape(n_mics, N_FRAMES, HOP)
