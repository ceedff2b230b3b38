"""Flags win over a spec file, also where the two give one axis in different ways."""

from __future__ import annotations

from shapesweep.options import Options
from shapesweep.shapes import request
from shapesweep.shapes.axes import Signature


def moved_ends(signature: Signature, chosen: Options, flags: Options) -> tuple[str, ...]:
    """More `dim` values, for each inherited one that a --min or --max among the flags contradicts.

    Left alone it would beat the flag, as `dim` beats a shape that is given beside it.
    """
    inherited = request.read(signature, dims=chosen.dim).dims
    given = request.read(signature, flags.min, (), flags.max, flags.dim)
    moved = []
    for axis, sizes in inherited.items():
        lows, highs = ([each[axis] for each in end if axis in each] for end in (given.mins, given.maxes))
        if axis in given.dims or not (lows or highs):
            continue
        low = min(lows) if lows else min(sizes[0], *highs)
        high = max(highs) if highs else max(sizes[-1], *lows)
        if isinstance(sizes, range) or low > high:
            moved.append(f"{axis}={low}..{high}:{getattr(sizes, 'step', 1)}")
        else:
            listed = sorted({low, high, *(size for size in sizes if low < size < high)})
            moved.append(f"{axis}={','.join(map(str, listed))}")
    return tuple(moved)
