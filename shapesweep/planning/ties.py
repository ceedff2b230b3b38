"""Finds axes that the model needs to be equal to another, or to the sum of two, when no name says so."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from shapesweep.shapes.axes import Signature, Tie
from shapesweep.shapes.profiles import Point
from shapesweep.shapes.request import Request

# Whether the model accepts each set of sizes, given for every axis; None where that is not known.
Oracle = Callable[[Sequence[Mapping[str, int]]], Sequence[bool | None]]

_SMALL = (3, 5, 7, 11, 13, 17)  # None is the sum of two others, and none broadcasts.
_MOST_SUMMED = 6


def discover(request: Request, oracle: Oracle) -> Signature:
    """The signature with the ties found, and each tie marked if the model refuses to do without it."""
    signature = request.signature
    equal = _equal_axes(request)
    options = [[*equal, each] for each in _sums(request, signature.tied(equal))]
    for ties in (*options, equal, *([[]] if equal else [])):
        tied = signature.tied(ties)
        if not tied.ties:
            break
        base = next((sizes for sizes in map(tied.sizes, _bases(request, tied)) if oracle([sizes])[0]), None)
        if base is None:
            continue
        needed = {tie.axis for tie in tied.ties if _needed(tie, base, oracle)}
        summed = ties[-1] if ties in options else None
        if summed is None or summed.axis in needed or _least(summed, base, oracle):
            declared = tuple(replace(tie, required=tie.axis in needed) for tie in signature.ties)
            found = [
                replace(tie, required=tie.axis in needed)
                for tie in ties
                if tie.axis in needed or tie == summed
            ]
            return replace(signature, ties=declared).tied(found)
    return signature


def _equal_axes(request: Request) -> list[Tie]:
    """Axes at the same place in different inputs, which the user gave the same maximum."""
    signature = request.signature
    first: dict[tuple[int, int | None], str] = {}
    ties: dict[str, Tie] = {}
    seen = set()
    for tensor in signature.inputs:
        for place, axis in enumerate(tensor.dims):
            if isinstance(axis, str) and axis in signature.axes and axis not in seen:
                seen.add(axis)
                if (leader := first.setdefault((place, request.high(axis)), axis)) != axis:
                    ties[axis] = Tie(axis, leader)
    return list(ties.values())


def _sums(request: Request, signature: Signature) -> Iterator[Tie]:
    """A total sits in another input than its parts. Those that the user's maximum satisfies come first."""
    axes = [axis for index, axis in enumerate(signature.axes) if index != signature.batch][:_MOST_SUMMED]
    high = {axis: request.high(axis) or 0 for axis in axes}
    candidates = [
        (high[total] != high[a] + high[b], Tie(total, f"{a} + {b}"))
        for total in axes
        for a, b in itertools.combinations([axis for axis in axes if axis != total], 2)
        if high[total] >= max(high[a], high[b])
        and not any(total in each.dims and (a in each.dims or b in each.dims) for each in signature.inputs)
    ]
    return (tie for _, tie in sorted(candidates, key=lambda pair: pair[0]))


def _bases(request: Request, signature: Signature) -> list[Point]:
    """Shapes that keep the ties and may well work: a small one, and the maximum at batch 2 and at 1."""
    small = tuple(itertools.islice(itertools.cycle(_SMALL), len(signature.axes)))
    high = tuple(request.high(axis) or 1 for axis in signature.axes)
    return list(
        dict.fromkeys(
            tuple(batch if index == signature.batch else size for index, size in enumerate(point))
            for point in (small, high)
            for batch in (2, 1)
        )
    )


def _needed(tie: Tie, base: Mapping[str, int], oracle: Oracle) -> bool:
    size = base[tie.axis]
    others = sorted({size - 1, size + 1, size // 2, size * 2, size + 32} - {0, 1, size})
    return all(oracle([{**base, tie.axis: other}])[0] is False for other in others if other > 0)


def _least(tie: Tie, base: Mapping[str, int], oracle: Oracle) -> bool:
    """Whether the sum is the smallest size that works. Transformers 5 lets a mask run on past its end."""
    size = base[tie.axis]
    parts = tie.expression.split(" + ")
    if oracle([{**base, tie.axis: size - 1}])[0] is not False:
        return False
    # A fixed minimum that happens to equal the sum would not move with the parts.
    grown = [{**base, part: base[part] + 1} for part in parts]
    return all(list(oracle([each, {**each, tie.axis: size + 1}])) == [False, True] for each in grown)
