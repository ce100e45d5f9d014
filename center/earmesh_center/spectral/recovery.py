"""Structured sparse recovery of spectrograms: Asaei et al. (2014), sections 3 and 4."""

from collections.abc import Iterable

import numpy as np

from earmesh_center.options import SolverName, StructureName
from earmesh_center.solvers import SOLVERS, Problem, Stack, average_ar
from earmesh_center.solvers.equations import power
from earmesh_center.spectral.frames import BIN_HZ, analyse
from earmesh_protocol.arrays import Complexes, Floats, Ints

BLOCK_BINS = 16
SPEECH_AR = 0.48
"""What `speech_ar` gives for read English speech; the paper found 0.45."""
_INDEPENDENT_BINS, _CHANCE_DEVIATIONS = 8, 4.0
_RIVAL_RANK = 3  # the best two may be a peak and its cell's centre
_HARMONICS = np.arange(2, 10)
_PITCHES_HZ = np.geomspace(70, 320, 300)
SOLVER_BYTES = 128 << 20
"""Groups are solved in batches that take about this much memory."""
AR_SOLVERS: tuple[SolverName, ...] = ("l1l2", "bsbl")
_NOISE: dict[SolverName, float] = {"l1l2": 0.5, "bsbl": 0.28}
"""Mostly the error of the room's model, so it does not depend on the noise in the sound."""
_MAX_STEPS: dict[SolverName, int] = {"ibal0": 2, "bomp": 1, "iht": 8, "l1l2": 20, "bsbl": 7}
"""Votes settle long before the weights do."""


def group_bytes(n_frames: int, n_mics: int, *, is_ar: bool) -> int:
    """The most memory that a solver takes for one group: BSBL's atoms and covariances."""
    return BLOCK_BINS * n_frames * n_mics * (2500 + 60 * n_mics * (BLOCK_BINS if is_ar else 1))


def recover(
    atoms: Complexes, spectra: Complexes, solver: SolverName, ar_coefficient: float = 0.0
) -> Complexes:
    """The sources' spectra, with each group of bins in each frame shared by few sources.

    Parameters
    ----------
    atoms : (n_groups, n_bins, n_mics, n_atoms)
    spectra : (n_groups, n_bins, n_frames, n_mics)

    Returns
    -------
    (n_groups, n_bins, n_frames, n_atoms)
    """
    is_greedy = solver not in _NOISE
    n_frames, n_mics = spectra.shape[2:]
    batch = max(1, SOLVER_BYTES // group_bytes(n_frames, n_mics, is_ar=bool(ar_coefficient)))
    problems = (
        Problem(
            Stack(atoms[first : first + batch], spectra[first : first + batch]),
            fit_weight=20 if is_greedy else 1000,
            sparsity=max(1, n_mics // 2) if is_greedy else None,
            noise=_NOISE.get(solver),
            ar_coefficient=ar_coefficient,
            max_steps=_MAX_STEPS[solver],
        )
        for first in range(0, len(atoms), batch)
    )
    return np.concatenate([SOLVERS[solver](problem).weights for problem in problems])


def in_blocks(values: Complexes) -> Complexes:
    """Equation 3: split the first axis into groups of adjacent bins."""
    return np.ascontiguousarray(values).reshape(-1, BLOCK_BINS, *values.shape[1:])


def vote(
    atoms: Complexes,
    spectra: Complexes,
    first_bin: int,
    solver: SolverName,
    structure: StructureName,
) -> tuple[Floats, Floats]:
    """Recover the sources, and let each group of bins in each frame vote for their atoms.

    Parameters
    ----------
    atoms : (n_bins, n_mics, n_atoms)
    spectra : (n_bins, n_frames, n_mics)
        Both are whitened, start at ``first_bin`` and hold whole blocks.

    Returns
    -------
    scores : (n_frames, n_atoms)
        The atom's shares of the recovered sound, less what the typical atom gets. Quiet groups
        count as much as loud ones, so a quiet talker is not drowned.
    wins : (n_frames, n_atoms)
        Its shares, each weighted by how far it matches the group better than noise would.
    """
    n_frames, n_mics = spectra.shape[1:]
    if structure == "harmonic":
        bins = harmonic_groups(power(spectra).sum(axis=-1).T, first_bin).swapaxes(0, 1)
        spectra = spectra[bins, np.arange(n_frames)[:, None]].reshape(-1, bins.shape[-1], 1, n_mics)
        atoms = atoms[bins.reshape(-1, bins.shape[-1])]
    else:
        atoms, spectra = in_blocks(atoms), in_blocks(spectra)
    weights = recover(atoms, spectra, solver, SPEECH_AR if structure == "ar" else 0.0)
    gains = power(atoms).sum(axis=2, keepdims=True)
    heard = power(weights).sum(axis=1) * gains.sum(axis=1)
    shares = heard / (heard.sum(axis=-1, keepdims=True) + 1e-30)
    scales = gains * power(spectra).sum(axis=-1, keepdims=True) + 1e-30
    matches = (power(spectra.conj() @ atoms) / scales).mean(axis=1)
    # Sound that fits no atom, but reaches one array most, matches many places about equally.
    rival = np.sort(matches, axis=-1)[..., -_RIVAL_RANK:][..., :1]
    chance = _chance_match(n_mics)
    clarity = np.maximum(matches - np.maximum(rival, chance), 0) / (1 - chance)
    scores, wins = (
        votes.reshape(-1, n_frames, votes.shape[-1]).sum(axis=0)
        for votes in (shares**1.5, shares * clarity)
    )
    return scores - np.median(scores.mean(axis=0)), wins


def _chance_match(n_mics: int) -> float:
    """What a group of noise seldom reaches: its squared cosine with an atom is Beta(1, m - 1)."""
    variance = (n_mics - 1) / (n_mics**2 * (n_mics + 1)) / _INDEPENDENT_BINS
    return min(1 / n_mics + _CHANCE_DEVIATIONS * variance**0.5, 0.9)


def harmonic_groups(powers: Floats, first_bin: int) -> Ints:
    """Equation 2: in each frame, the harmonics of one fundamental after another, best first.

    Parameters
    ----------
    powers : (n_frames, n_bins)

    Returns
    -------
    (n_frames, n_groups, n_harmonics)
        Indices into the bins. A group is chosen for the level of bins that no earlier one holds.
    """
    n_frames, n_bins = powers.shape
    combs = np.rint(_PITCHES_HZ[:, None] * _HARMONICS / BIN_HZ).astype(int) - first_bin
    combs = combs.clip(0, n_bins - 1)
    levels = np.log1p(powers / (np.median(powers, axis=1, keepdims=True) + 1e-30))
    groups = np.empty((n_frames, n_bins // BLOCK_BINS, len(_HARMONICS)), int)
    for group in groups.swapaxes(0, 1):
        group[:] = combs[levels[:, combs].sum(axis=-1).argmax(axis=-1)]
        np.put_along_axis(levels, group, 0, axis=1)
    return groups


def speech_ar(clips: Iterable[Floats], order: int = 1) -> Floats:
    """The average AR model ``(order,)`` along the blocks of bins of mono clips at 16 kHz."""
    blocks = [in_blocks(analyse(clip[:, None])[:-1, :, 0]) for clip in clips]
    return average_ar(np.concatenate(blocks, axis=-1).swapaxes(1, 2), order)
