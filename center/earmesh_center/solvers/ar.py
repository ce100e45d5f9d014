"""Autoregressive structure within a block: Asaei et al. (2014), equations 4 to 6."""

import numpy as np

from earmesh_center.solvers.equations import Numbers
from earmesh_protocol.arrays import Floats


def toeplitz(first_row: Floats) -> Floats:
    """The symmetric matrix whose diagonals are constant."""
    index = np.arange(len(first_row))
    return first_row[np.abs(index[:, None] - index)]


def ar1_covariance(size: int, coefficient: float) -> Floats:
    """The covariance of ``size`` values of a first-order process of unit variance.

    >>> ar1_covariance(3, 0.5)[0]
    array([1.  , 0.5 , 0.25])
    """
    return toeplitz(coefficient ** np.arange(size, dtype=float))


def mix_blocks(weights: Numbers, matrix: Floats) -> Numbers:
    """Multiply each block by a matrix: along the bins of a stack, or else along the atoms."""
    matrix = matrix.astype(weights.dtype)
    if weights.ndim == 4:
        return (matrix @ weights.reshape(*weights.shape[:2], -1)).reshape(weights.shape)
    return (weights.reshape(-1, len(matrix)) @ matrix.T).reshape(weights.shape)


def average_ar(blocks: Numbers, order: int = 1) -> Floats:
    """The Yule-Walker coefficients ``(order,)`` that the blocks ``(..., block_size)`` share.

    Each block is scaled to unit norm first, so that quiet ones count as much as loud ones.
    """
    size = blocks.shape[-1]
    if not 0 < order < size or not blocks.any():
        raise ValueError(f"order {order} needs blocks that are longer than it and not all zero")
    blocks = blocks / (np.linalg.norm(blocks, axis=-1, keepdims=True) + 1e-30)
    products = [np.vdot(blocks[..., : size - lag], blocks[..., lag:]) for lag in range(order + 1)]
    covariances = np.real(products) / (size - np.arange(order + 1))
    return np.linalg.solve(toeplitz(covariances[:-1]), covariances[1:])
