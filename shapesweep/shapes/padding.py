"""The smallest shape that a request can be padded to."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Sequence

from shapesweep.shapes.axes import Signature
from shapesweep.shapes.profiles import Box, Point, at_most, moved
from shapesweep.shapes.rules import Condition

_STEPS = 5000


def smallest(
    signature: Signature,
    point: Point,
    profiles: Sequence[tuple[Box, Collection[Point]]],
    conditions: Sequence[Condition],
    will_do: Callable[[Point], bool],
) -> Point | None:
    """Best-first search upwards, by volume, over the sizes that each axis allows.

    Each of `profiles` comes with the points that passed in it. A cache is never padded, and an empty axis stays empty.
    """

    def upwards(axis: int, start: int, stop: int) -> int | None:
        name = signature.axes[axis]
        own = [each for each in conditions if each.axes == (name,)]
        return next((n for n in range(start, stop + 1) if all(c.holds({name: n}) for c in own)), None)

    queue: list[tuple[int, Point, Point]] = []
    for (low, high), passed in profiles:
        ends = zip(signature.axes, point, high, strict=True)
        high = tuple(
            most if size and a not in signature.caches else min(size, most) for a, size, most in ends
        )
        first = [upwards(axis, max(size, low[axis]), high[axis]) for axis, size in enumerate(point)]
        starts = [p for p in (*passed, high) if at_most(point, p) and Box(low, high).holds(p)]
        starts += [] if None in first else [tuple(first)]  # type: ignore[arg-type]
        queue += [(math.prod(start), start, high) for start in starts]
    heapq.heapify(queue)
    seen: set[tuple[Point, Point]] = set()
    while queue and len(seen) < _STEPS:
        _, candidate, high = heapq.heappop(queue)
        if (candidate, high) in seen:
            continue
        seen.add((candidate, high))
        if will_do(candidate):
            return candidate
        for axis, size in enumerate(candidate):
            if (larger := upwards(axis, size + 1, high[axis])) is not None:
                grown = moved(candidate, axis, larger)
                heapq.heappush(queue, (math.prod(grown), grown, high))
    return next((p for _, p, _ in sorted(queue)[:_STEPS] if will_do(p)), None)
