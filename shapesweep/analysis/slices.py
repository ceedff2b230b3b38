"""Holds an error against rounding noise: over the whole output, and over each channel on its own.

This file needs only numpy, and reproducers carry a copy of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

MULTIPLE = 10.0  # Of the noise. docs/accuracy.md says how near right and wrong engines come to it.
LEVELS = -1  # In place of an axis: the elements grouped by the magnitude of their right value.
_THIN = 16  # Fewer elements than this have no scale of their own.
_OCTAVES = 280


class Excess(NamedTuple):
    """`ratio` is the error over what is allowed, where that is worst. Above 1, the output is wrong.

    The slices `indices` along `axis` are those that are off, if only some are. `error` is the largest
    relative error of any slice that is off.
    """

    ratio: float
    axis: int | None = None
    indices: tuple[int, ...] = ()
    error: float = 0.0


def levels(want: np.ndarray) -> np.ndarray:
    """Each element's octave, counted upwards from 1. Zeros are at 0."""
    return np.where(want == 0, 0, np.clip(np.frexp(want)[1] + _OCTAVES // 2 + 20, 1, _OCTAVES - 1))


def sums(squares: np.ndarray, octaves: np.ndarray | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """The sum over each slice, for each way of slicing."""
    for axis, size in enumerate(squares.shape):
        if size > 1:
            yield axis, squares.sum(tuple(set(range(squares.ndim)) - {axis}), np.float64)
    if octaves is not None:
        yield LEVELS, np.bincount(octaves.ravel(), squares.ravel(), _OCTAVES)


def excess(
    error: np.ndarray, want: np.ndarray, noise: np.ndarray, multiple: float, coarse: np.ndarray | None = None
) -> Excess:
    """`noise` is each element's standard deviation, and `multiple` of it is allowed over the whole output.

    Near a tie, a few times the rounding moves an element by far more than a few times its noise. So the tests
    that one element can decide allow its `coarse` deviation, under the coarsest rounding that may be used.
    """
    if not error.size:
        return Excess(0.0)
    unit = float(noise.max())
    errors = np.square(np.divide(error, unit, dtype=np.float64))
    variance = np.square(np.divide(noise, unit, dtype=np.float64))
    widest = (
        variance
        if coarse is None
        else np.maximum(variance, np.square(np.divide(coarse, unit, dtype=np.float64)))
    )
    ratio = float(
        max(
            np.sqrt(errors.sum(dtype=np.float64) / variance.sum()) / multiple,
            np.sqrt(errors.max() / widest.max()) / (3 * MULTIPLE),
        )
    )
    off = {}
    for axis, ratios in _by_slice(errors, variance, widest, levels(want)):
        ratio = max(ratio, float(ratios.max()))
        if axis != LEVELS and ratios.max() > 1:
            off[axis] = ratios
    return _located(ratio, off, error, want) if off else Excess(ratio)


def _by_slice(
    errors: np.ndarray, variance: np.ndarray, widest: np.ndarray, octaves: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Each slice's squared `errors` over what is allowed. A slice with few elements that count is allowed more.

    It may be off in its total, which its noisiest elements rule, or in most of its elements.
    """
    roots = np.sqrt(np.sqrt(errors / variance))
    arrays = (errors, widest, widest**2, roots, np.ones(errors.shape, np.float32))
    for parts in zip(*(sums(each, octaves) for each in arrays), strict=True):
        own, usual, fourth, root, count = (np.maximum(total, 1e-300) for _, total in parts)
        in_total = np.sqrt(own / usual) / (1 + 2 * np.sqrt(fourth) / usual)
        in_most = (root / count) ** 2 / (1 + 2 / np.sqrt(count))
        yield parts[0][0], np.maximum(in_total, in_most) / (1.5 * MULTIPLE)


def _located(ratio: float, off: dict[int, np.ndarray], error: np.ndarray, want: np.ndarray) -> Excess:
    errors, sizes = (dict(sums(np.square(each, dtype=np.float64))) for each in (error, want))
    worst = 0.0
    for axis, ratios in off.items():
        scale = np.maximum(sizes[axis], sizes[axis].mean() * (want.size < _THIN * len(ratios)))
        relative = errors[axis] / np.maximum(np.maximum(scale, errors[axis]), 1e-300)
        worst = max(worst, float(np.sqrt(relative[ratios > 1].max())))
    # The axis that tells the slices apart best: a fault in one channel shows a little in every row.
    contrast = {axis: ratios.max() / max(np.quantile(ratios, 0.1), 1e-3) for axis, ratios in off.items()}
    axis = max(contrast, key=contrast.__getitem__)
    indices = np.flatnonzero(off[axis] > 1).tolist()
    if len(indices) == len(off[axis]):
        return Excess(ratio, error=worst)
    return Excess(ratio, axis, tuple(indices), worst)
