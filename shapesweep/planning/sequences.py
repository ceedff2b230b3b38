"""Sequences of calls that a service might make. Each is run on a fresh context."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from shapesweep.shapes import cases
from shapesweep.shapes.profiles import Box, Point, Profile, moved, volume
from shapesweep.shapes.space import Space, as_points
from shapesweep.store.trials import Call, Calls

_MOST_AXES = 4
_WARY = 4  # More first shapes at random, once some first shape is known to do harm.


def first_shapes(space: Space, profile: Profile, seed: int, harmful: Sequence[Box] = ()) -> list[Point]:
    """Besides opt, min and max: each axis at its minimum, and the shapes next to any that are `harmful`."""
    box = profile.box
    wanted = [moved(box.middle, axis, box.min[axis]) for axis in box.varying[:_MOST_AXES]]
    found = [point for each in wanted if (point := space.snap(each, box)) is not None]
    found += space.neighbours(harmful, box)
    if harmful:
        found += as_points(space.sample(box, _WARY, seed + 1))
    return list(dict.fromkeys(found))


def covering(
    points: Sequence[Point], firsts: Sequence[Point], flags: Sequence[str], seed: int
) -> list[Calls]:
    """Sequences that together hold every one of `points` at each setting of the flags.

    They begin with the first of the points, the smallest, the largest, and each of `firsts`. One more is
    shuffled and repeats a shape with new data, and the last ones switch the flags within a context.
    """
    by_size = sorted(points, key=volume)
    low, middle, high = by_size[0], by_size[len(by_size) // 2], by_size[-1]
    starts = {points[0]: [low, high], high: [low, middle], low: [middle, high]}
    starts |= {point: [middle if point != middle else high] for point in firsts if point not in starts}
    sequences = [list(dict.fromkeys([first, *rest])) for first, rest in starts.items()]
    placed = {point for sequence in sequences for point in sequence}
    rest = [point for point in points if point not in placed]
    rng = np.random.default_rng(seed)
    sequences.append([points[index] for index in rng.permutation(len(points))[:2]])
    for sequence, point in zip(itertools.cycle(sequences), rest):
        if point not in sequence:
            sequence.append(point)
    found: list[Calls] = []
    for flag in flags:
        *plain, shuffled = (tuple(Call(point, flag) for point in sequence) for sequence in sequences)
        again = Call(shuffled[-1].point, cases.redrawn(flag, cases.REPEATED))
        if len(points) > 1:
            found += plain
        found.append((*shuffled, again))
    for turn in (flags, flags[::-1]) if len(flags) > 1 else ():
        found.append(tuple(Call(point, flag) for point in dict.fromkeys((middle, low)) for flag in turn))
    return found
