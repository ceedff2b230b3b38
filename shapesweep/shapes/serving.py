"""Which of several profiles serves a shape."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from shapesweep.shapes.profiles import Point, Profile, volume


def distance(a: Point, b: Point) -> float:
    """In doublings, summed over the axes."""
    return sum(abs(math.log2((x + 1) / (y + 1))) for x, y in zip(a, b, strict=True))


def heaviest(requests: Mapping[Point, int], most: int) -> list[Point]:
    """The shapes that make the most work: requests times size."""
    return sorted(requests, key=lambda point: -requests[point] * volume(point))[:most]


def serving(profiles: Sequence[Profile], point: Point) -> int | None:
    """The index of the profile that holds it and whose opt is nearest, as its kernels were chosen for that."""
    holders = [index for index, each in enumerate(profiles) if each.box.holds(point)]
    return min(holders, key=lambda index: distance(profiles[index].opt, point), default=None)
