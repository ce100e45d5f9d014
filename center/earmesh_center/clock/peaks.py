"""Picks one delay for each array from the circular correlations of all pairs of arrays."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from earmesh_center.timing.interpolate import TAPS, upsampler
from earmesh_protocol.arrays import Floats, Ints

_FINE = 32  # steps a sample
_N_KEPT = 4
_SURPRISE = 0.8  # what a squared deviation from the expected delay costs, in peak height
_MOST_SURPRISE = 10.0  # so that a clear peak is found wherever it is


def peak_near(curves: Floats, lags: Ints, reach: int) -> tuple[Floats, Floats]:
    """The place and the height of each circular curve's highest point near its lag."""
    near = (lags[:, None] + np.arange(-reach - TAPS, reach + TAPS + 1)) % curves.shape[1]
    fine = curves[np.arange(len(curves))[:, None], near] @ upsampler(reach, _FINE)
    return lags - reach + fine.argmax(axis=1) / _FINE, fine.max(axis=1)


def common_peak(pairs: Floats, doubt: Floats) -> Ints:
    """The delays that line up the most correlation, by a beam search over one array at a time.

    Parameters
    ----------
    pairs : (n_pairs, n_lags)
        In the order of `numpy.triu_indices`, and in standard deviations. Each peaks at its first
        array's delay less its second's.
    doubt : (n, n)
        Covariance of the delays, whose expected value is 0, in samples squared.

    Returns
    -------
    (n,)
        Whole samples, up to a constant.
    """
    n, length = len(doubt), pairs.shape[1]
    a, b = np.triu_indices(n, 1)
    curves = np.zeros((n, n, length), np.float32)
    curves[a, b], curves[b, a] = pairs, np.roll(pairs[:, ::-1], 1, axis=1)
    beside = np.maximum(np.roll(curves, 1, axis=-1), np.roll(curves, -1, axis=-1))
    wide = np.roll(np.maximum(curves, 0.8 * beside), length // 2, axis=-1)
    rolled = sliding_window_view(np.tile(wide, 2)[..., :-1], length, axis=-1)
    lags = np.arange(length, dtype=np.float32) - length // 2
    doubt = doubt + 1e8  # a delay that all share means nothing

    def scores(array: int, placed: list[int], delays: Ints) -> Floats:
        """``(n_hypotheses, n_lags)``: the worth of each delay, given those that are placed."""
        gain = np.linalg.solve(doubt[np.ix_(placed, placed)], doubt[placed, array])
        variance = float(doubt[array, array] - gain @ doubt[placed, array])
        errors = lags - (delays[:, placed] @ gain).astype(np.float32)[:, None]
        surprise = np.minimum(errors**2 * (_SURPRISE / variance), _MOST_SURPRISE)
        return rolled[array, placed, -delays[:, placed]].sum(axis=1) - surprise

    order = np.argsort(-curves.max(axis=-1).sum(axis=1)).tolist()
    delays, totals = np.zeros((1, n), int), np.zeros((1, 1), np.float32)
    for count, array in enumerate(order[1:], 1):
        rows, peaks, totals = _highest(scores(array, order[:count], delays) + totals)
        delays = delays[rows]
        delays[:, array] = peaks - length // 2
    best = delays[:1]
    for array in order[:-1]:
        others = [other for other in order if other != array]
        best[0, array] = scores(array, others, best).argmax() - length // 2
    return best[0]


def _highest(scores: Floats) -> tuple[Ints, Ints, Floats]:
    """Row, column and height of the highest few separate peaks. ``scores`` is spoilt."""
    found = []
    for _ in range(_N_KEPT):
        row, column = divmod(int(scores.argmax()), scores.shape[1])
        found.append((row, column, scores[row, column]))
        scores[row, max(0, column - 2) : column + 3] = -np.inf
    rows, columns, heights = map(np.array, zip(*found, strict=True))
    return rows, columns, heights[:, None]


def sharpen(pairs: Floats, n: int) -> tuple[Floats, Floats]:
    """The delays near 0 to a fraction of a sample, and each array's peak against all the others."""
    a, b = np.triu_indices(n, 1)
    lags, heights = peak_near(pairs, np.zeros(len(a), np.intp), 1)
    incidence = np.eye(n)[a] - np.eye(n)[b]
    weighted = incidence.T * np.maximum(heights, 0.1) ** 2
    delays = np.linalg.solve(weighted @ incidence + 1, weighted @ lags)
    return delays, heights @ np.abs(incidence) / np.sqrt(n - 1)
