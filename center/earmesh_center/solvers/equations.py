"""The three ways to state ``data ≈ atoms @ weights``. Atoms run along the last axis of weights."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from earmesh_protocol.arrays import Bools, Floats

Numbers = NDArray[Any]
"""Real or complex, in single or double precision."""

_RANK_TOLERANCE = 1e-10
_STACK_RIDGE = 1e-5


def power(values: Numbers) -> Floats:
    """The squared magnitude of each value."""
    return np.square(np.abs(values) if values.dtype.kind == "c" else values)


@dataclass(frozen=True, eq=False)
class Dictionary:
    """Atoms of any norm as columns, and the data that they must explain."""

    atoms: Numbers  # (n_rows, n_atoms)
    data: Numbers  # (n_rows,)

    def __post_init__(self) -> None:
        atoms, data = self.atoms.shape, self.data.shape
        stacked = isinstance(self, Stack)
        rows = (*data[:2], *data[3:]) if stacked else data
        if len(atoms) != (4 if stacked else 2) or atoms[:-1] != rows:
            raise ValueError(f"atoms of shape {atoms} cannot explain data of shape {data}")

    @cached_property
    def correlations(self) -> Numbers:
        return self.adjoint(self.data)

    @cached_property
    def energy(self) -> float:
        return float(np.vdot(self.data, self.data).real)

    @cached_property
    def _conjugate(self) -> Numbers:
        return self.atoms.conj()

    def forward(self, weights: Numbers) -> Numbers:
        """``H θ``."""
        return weights @ self.atoms.mT

    def adjoint(self, data: Numbers) -> Numbers:
        """``Hᴴ y``."""
        return data @ self._conjugate

    def normal(self, weights: Numbers) -> Numbers:
        """``Hᴴ H θ``."""
        return self.adjoint(self.forward(weights))

    def fit(self, support: Bools) -> Numbers:
        """The least-squares weights that are zero outside ``support``."""
        weights = np.zeros_like(self.correlations)
        weights[support] = np.linalg.lstsq(self.atoms[:, support], self.data)[0]
        return weights

    def explicit(self) -> Self:
        return self


class Stack(Dictionary):
    """Many small problems at once, such as one for each band and frame of a spectrogram.

    ``atoms`` is ``(n_groups, n_bins, n_rows, n_atoms)``, ``data`` is ``(n_groups, n_bins,
    n_frames, n_rows)`` and the weights are ``(n_groups, n_bins, n_frames, n_atoms)``. Each bin
    has its own atoms, but within one group and frame all bins use the same few of them.
    """

    def fit(self, support: Bools) -> Numbers:
        """``support`` is ``(n_groups, 1, n_frames, n_atoms)``."""
        count = max(1, int(support.sum(axis=-1).max()))
        chosen = np.argsort(~support, axis=-1, kind="stable")[..., :count]
        used = np.take_along_axis(support, chosen, axis=-1)[..., None, :]
        atoms = np.take_along_axis(self.atoms[:, :, None], chosen[..., None, :], axis=-1) * used
        adjoint = atoms.conj().mT
        gram = adjoint @ atoms + _STACK_RIDGE * np.eye(count, dtype=atoms.dtype)
        values = np.linalg.solve(gram, adjoint @ self.data[..., None])[..., 0]
        weights = np.zeros_like(self.correlations)
        np.put_along_axis(weights, chosen, values, axis=-1)
        return weights


@dataclass(frozen=True, eq=False)
class Gram:
    """Atoms of unit norm, known only by their inner products with each other and the data."""

    matrix: Numbers  # (n_atoms, n_atoms), Hᴴ H
    correlations: Numbers  # (n_atoms,), Hᴴ y
    energy: float = math.nan
    """``yᴴ y``; needed only for the residual of the solution."""

    def normal(self, weights: Numbers) -> Numbers:
        return self.matrix.dot(weights)

    def fit(self, support: Bools) -> Numbers:
        weights = np.zeros(len(support), self.correlations.dtype)
        (chosen,) = support.nonzero()
        if len(chosen) == 1:
            weights[chosen] = self.correlations[chosen]
        else:
            gram = self.matrix[chosen[:, None], chosen].astype(np.result_type(self.matrix, float))
            gram.flat[:: len(chosen) + 1] += _RANK_TOLERANCE
            weights[chosen] = np.linalg.solve(gram, self.correlations[chosen])
        return weights

    def explicit(self) -> Dictionary:
        """The smallest dictionary with these inner products."""
        values, vectors = np.linalg.eigh(self.matrix)
        kept = values > values[-1] * len(values) * np.finfo(values.dtype).eps
        roots, basis = np.sqrt(values[kept]), vectors[:, kept].conj().T
        return Dictionary(roots[:, None] * basis, basis @ self.correlations / roots)
