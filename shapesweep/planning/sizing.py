"""Finds the largest parts of a profile that fit in memory, in few builds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from shapesweep.analysis import goals
from shapesweep.shapes.profiles import Point, Profile, volume
from shapesweep.shapes.rounds import round_sizes
from shapesweep.shapes.space import Space
from shapesweep.store.sweeps import Plan

# The bytes that a profile's engine takes, and how many of those no smaller profile saves.
Bytes = Callable[[Profile], tuple[float, float]]
_GUESSES = 4


def roomiest(space: Space, asked: Profile, plan: Plan, limit: int, taken: Bytes) -> Profile | None:
    """Of the ways to make it fit, the one that gives up least."""
    ways = (
        by_batch(space, asked, limit, taken),
        by_size(space, asked, limit, taken),
        for_traffic(space, asked, plan.requests, limit, taken),
    )
    found = {each.box: each for each in ways if each}
    return found[goals.roomiest(list(found), plan)] if found else None


def by_batch(space: Space, asked: Profile, limit: int, taken: Bytes) -> Profile | None:
    """Gives up batch before size."""
    if (batch := space.signature.batch) is None:
        return by_size(space, asked, limit, taken)
    sizes = space.values(batch, asked.box).tolist()
    smaller = [each for size in sizes if (each := _cut(space, asked, {batch: size}))]
    return _largest(smaller, limit, taken) or by_size(space, smaller[0], limit, taken) if smaller else None


def by_size(space: Space, asked: Profile, limit: int, taken: Bytes) -> Profile | None:
    """Keeps the batch, and shrinks the other axes together, through their round sizes."""
    axes = [axis for axis in asked.box.varying if axis != space.signature.batch]
    sizes = {axis: [asked.min[axis], *round_sizes(space, asked.box, axis).tolist()] for axis in axes}
    shares = sorted({size / asked.max[axis] for axis in axes for size in sizes[axis]})
    tops = (
        {a: max(n for n in sizes[a] if n <= max(share * asked.max[a] + 1e-6, asked.min[a])) for a in axes}
        for share in shares
    )
    smaller = dict.fromkeys(each for top in tops if (each := _cut(space, asked, top)) and each != asked)
    return _largest([*smaller, asked], limit, taken)


def for_traffic(
    space: Space, asked: Profile, requests: Mapping[Point, int], limit: int, taken: Bytes
) -> Profile | None:
    """The largest that fits, of those that reach just as far as the busiest shapes."""
    tops = itertools.accumulate(space.held(requests, asked.box), lambda a, b: tuple(map(max, a, b)))
    own = dict.fromkeys(
        each for top in dict.fromkeys(tops) if (each := _cut(space, asked, dict(enumerate(top))))
    )
    return _largest(list(own), limit, taken) if own else None


def _cut(space: Space, asked: Profile, tops: dict[int, int]) -> Profile | None:
    box = asked.box._replace(max=tuple(tops.get(axis, size) for axis, size in enumerate(asked.max)))
    for own in space.boxes(box, most=1):
        return Profile(own.min, space.snap(asked.opt, own) or own.max, own.max)
    return None


def _largest(profiles: Sequence[Profile], limit: int, taken: Bytes) -> Profile | None:
    """They grow, and the last is the first to be asked about. Memory is nearly linear in volume, which guides it."""
    low, high = -1, len(profiles) - 1
    above, weights = taken(profiles[high])
    if above <= limit:
        return profiles[high]
    below, turn = (0, weights), 0
    while high - low > 1:
        middle, turn = (low + high) // 2, turn + 1
        if turn <= _GUESSES and math.isfinite(above) and above > below[1]:
            reach = below[0] + (volume(profiles[high].max) - below[0]) * (limit - below[1]) / (
                above - below[1]
            )
            middle = max(
                [n for n in range(low + 1, high) if volume(profiles[n].max) <= reach], default=low + 1
            )
        if (own := taken(profiles[middle])[0]) <= limit:
            low, below = middle, (volume(profiles[middle].max), own)
        else:
            high, above = middle, own
    return profiles[low] if low >= 0 else None
