"""The part of the envelope that is worth covering, once --memory and an assumed minimum have had their say."""

from __future__ import annotations

from collections.abc import Sequence

from shapesweep.shapes.profiles import Box, Point, moved, volume
from shapesweep.shapes.space import Space
from shapesweep.store.sweeps import Plan

_CORNER = 4  # A corner ends within this share of its axis.


def roomiest(boxes: Sequence[Box], plan: Plan) -> Box:
    """Of those that fit in memory: the one with most of the traffic, else the largest sizes, else the largest batch."""
    batch = plan.signature.batch

    def worth(box: Box) -> tuple[int, int, int]:
        sizes = volume(box.max if batch is None else moved(box.max, batch, 1))
        return (
            sum(count for point, count in plan.requests.items() if box.holds(point)),
            sizes,
            volume(box.max) * 2**32 - volume(box.min),
        )

    return max(boxes, key=worth)


def _ours_to_raise(plan: Plan) -> list[int]:
    signature = plan.signature
    return [
        n
        for n, axis in enumerate(signature.axes)
        if axis in plan.assumed and n != signature.batch and axis not in signature.caches
    ]


def lacks_only_corner(box: Box, whole: Box, plan: Plan) -> bool:
    """Whether it leaves out nothing but small sizes that nobody asked for."""
    axes = _ours_to_raise(plan)
    lows = enumerate(zip(box.min, whole.min, whole.max, strict=True))
    near = all(own <= (max(high // _CORNER, low) if n in axes else low) for n, (own, low, high) in lows)
    served = filter(whole.holds, plan.requests)
    return near and box.max == whole.max and all(map(box.holds, served))


def above_corner(space: Space, bad: Sequence[Box], plan: Plan) -> Box | None:
    """From the next round size, if all that is `bad` lies in a corner that is ours to leave out."""
    (whole, *others) = space.boxes() or [space.box]
    periods = space.periods
    low: Point = whole.min
    for axis in _ours_to_raise(plan) if bad and not others else ():
        top, period = max(each.max[axis] for each in bad), periods.get(plan.signature.axes[axis], 0)
        size = top + period - top % period if period > 2 else 1 << top.bit_length()
        if (values := space.values(axis, whole.with_axis(axis, size, whole.max[axis] // _CORNER))).size:
            low = moved(low, axis, int(values[0]))
    box = Box(low, whole.max)
    return box if low != whole.min and space.accepts(low) and lacks_only_corner(box, whole, plan) else None
