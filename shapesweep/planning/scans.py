"""Scans in which any prefix is informative, for work that a budget may cut short."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

T = TypeVar("T")

_RUN = 34


def alternate(*streams: Iterable[T]) -> Iterator[T]:
    """One from each in turn, until all are spent."""
    live = [iter(stream) for stream in streams]
    while live:
        for stream in list(live):
            try:
                yield next(stream)
            except StopIteration:
                live.remove(stream)


def scan_sizes(sizes: np.ndarray, near: int, rng: np.random.Generator) -> list[int]:
    """Both ends; a run of neighbours, which shows a period; the smallest, which are special; the rest."""
    start = min(int(np.searchsorted(sizes, near)), max(len(sizes) - _RUN, 0))
    rest = rng.permutation(sizes)[:65536].tolist()
    first = [*sizes[:1].tolist(), *sizes[-1:].tolist(), *sizes[start : start + _RUN].tolist()]
    return list(dict.fromkeys([*first, *alternate(sizes[:_RUN].tolist(), rest)]))
