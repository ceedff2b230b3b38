"""Which tensors outgrow fp16, by the reference's values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shapesweep.graphs.precisions.sizes import HALF_MAX
from shapesweep.repair.services.tracing import Arrays, Tracer
from shapesweep.repair.terms import Overflow
from shapesweep.shapes.profiles import Point

_FILL = 1e30  # Beyond this a value stands for minus infinity in a mask, and converting clamps it.
_AT_ONCE = 128  # Tensors held in memory together.


def peak(value: object) -> float:
    """The largest magnitude in a float tensor. It is infinite for one that is fp16 and has overflowed."""
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return 0.0
    if value.dtype == np.float16:
        return float("inf") if np.isposinf(value).any() else 0.0
    magnitude = np.abs(value)
    return float(magnitude.max(where=magnitude < _FILL, initial=0))


def find(tracer: Tracer, point: Point, case: str, spoils: Callable[[Arrays], bool]) -> list[Overflow]:
    """In graph order. `spoils` says whether the outputs go wrong with these values in place.

    An infinity can be harmless, as in `1 / (1 + exp(x))`, so each is put to that test.
    """
    graph = tracer.graph
    names = [name for name, maker in graph.maker.items() if graph.nodes[maker].op_type != "Constant"]
    large: dict[str, float] = {}
    for start in range(0, len(names), _AT_ONCE):
        values = tracer.values(names[start : start + _AT_ONCE], point, case)
        large.update((name, top) for name, value in values.items() if (top := peak(value)) > HALF_MAX)
    found = []
    for tensor, top in large.items():
        origin = graph.maker[tensor]
        if not large.keys().isdisjoint(graph.reads[origin]):
            continue
        region, carried = [origin], {tensor}
        for name, node in graph.nodes.items():
            if node.op_type != "Shape" and not carried.isdisjoint(graph.reads[name]):
                region.append(name)
                carried.update(large.keys() & set(node.output))
        value = tracer.values([tensor], point, case)[tensor]
        with np.errstate(over="ignore"):
            rounded = value.astype(np.float16).astype(value.dtype)
        if spoils({tensor: rounded}):
            found.append(Overflow(origin, tensor, top, tuple(region)))
    return found
