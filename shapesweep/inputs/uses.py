"""Follows an input's values through the graph, to see what they must be for every path to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from shapesweep.graphs.walking import Index, attribute, to_array

# Operators whose first output holds values of their input, rearranged or in another type.
CARRIERS = {
    *("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Slice", "Expand"),
    *("Tile", "Gather", "GatherElements", "Split", "Pad", "Clip", "Abs"),
}
_KEEPERS = CARRIERS - {"Clip", "Abs"}  # These change no value.
_SCREENS = {"Clip", "Slice", "Split", "Gather", "GatherElements"}
GATHERS = ("Gather", "GatherElements", "GatherBlockQuantized")
COMPARISONS = {"Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual"}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "GreaterOrEqual": np.greater_equal,
    "LessOrEqual": np.less_equal,
    "Not": np.logical_not,
    "Neg": np.negative,
    "Where": np.where,
}
_MASKED = -1e3  # A score this low is meant to vanish in a softmax.
_DOMAINS = {"Div": 1, "Mod": 1, "Log": 0, "Sqrt": 0, "Reciprocal": 0}
_MARGIN = 0.1


def of(name: str, index: Index, through: Container[str] = ()) -> Iterator[tuple[NodeProto, int, int]]:
    """Every node and slot that an input's values reach, with the constant added on the way.

    They pass through operators that only move them or add a constant, and through those in `through`.
    """
    stack, seen = [(name, 0)], {name}
    while stack:
        tensor, offset = stack.pop()
        for node, slot in index.consumers.get(tensor, ()):
            yield node, slot, offset
            shift = 0
            other = index.value(node.input[1 - slot]) if node.op_type in ("Add", "Sub") else None
            if other is not None and other.dtype.kind == "i":
                shift = int(other.max()) if node.op_type == "Add" else -int(other.max())
            carried = node.op_type in CARRIERS and slot == 0
            chosen = node.op_type == "Concat" or (node.op_type == "Where" and slot > 0)
            if carried or chosen or shift or node.op_type in through:
                stack += [(output, offset + shift) for output in node.output if output not in seen]
                seen.update(node.output)


def is_screened(name: str, index: Index) -> bool:
    """Whether the graph may clamp, replace or leave out some of this input's values."""
    return any(
        (node.op_type in _SCREENS and slot == 0) or (node.op_type == "Where" and slot > 0)
        for node, slot, _ in of(name, index)
    )


def _scalar(name: str, index: Index) -> float | None:
    """The one value of a constant, also if it has been spread over a shape."""
    node = index.producer.get(name)
    if node and node.op_type == "ConstantOfShape" and (fill := attribute(node, "value")) is not None:
        return float(np.asarray(to_array(fill)).item())
    if node and node.op_type in ("Expand", "Cast", "CastLike", "Unsqueeze"):
        return _scalar(node.input[0], index)
    value = index.value(name)
    return float(value.item()) if value is not None and value.size == 1 else None


def _propagated(name: str, values: np.ndarray, index: Index) -> Iterator[tuple[NodeProto, int, np.ndarray]]:
    """Every node and slot that these values reach by arithmetic with constants, and what they have become there."""
    stack, seen = [(name, values)], {name}
    while stack:
        tensor, own = stack.pop()
        for node, slot in index.consumers.get(tensor, ()):
            yield node, slot, own
            others = [own if n == slot else _scalar(each, index) for n, each in enumerate(node.input[:3])]
            result = None
            if node.op_type in _ELEMENTWISE and all(each is not None for each in others):
                with np.errstate(all="ignore"):
                    result = np.asarray(_ELEMENTWISE[node.op_type](*others), float)
            elif node.op_type == "Cast" and attribute(node, "to") == TensorProto.BOOL:
                result = (own != 0).astype(float)
            elif (node.op_type in _KEEPERS and slot == 0) or node.op_type in ("And", "Or", "Resize"):
                result = own
            if result is not None and node.output[0] not in seen:
                stack += [(output, result) for output in node.output]
                seen.update(node.output)


def hidden_by(name: str, index: Index) -> int | None:
    """The value of this input, 0 or 1, that masks a score. None if neither does."""
    for node, slot, pair in _propagated(name, np.array([0.0, 1.0]), index):
        if node.op_type == "Where" and slot == 0 and bool(pair[0]) != bool(pair[1]):
            for branch in (1, 2):
                if (_scalar(node.input[branch], index) or 0) <= _MASKED:
                    return int(bool(pair[1]) == (branch == 1))
        if node.op_type == "Add" and pair.min() <= _MASKED < pair.max():
            return int(pair.argmin())
    return None


def least(name: str, index: Index) -> float | None:
    """A lower bound for an input that becomes a divisor, or the argument of a logarithm or a root."""
    bounds = []
    for node, slot, (at_0, at_1, at_2) in _propagated(name, np.arange(3.0), index):
        exponent = _scalar(node.input[1], index) if node.op_type == "Pow" and slot == 0 else None
        rooted = exponent is not None and (exponent < 0 or not exponent.is_integer())
        if (
            (rooted or _DOMAINS.get(node.op_type) == slot)
            and at_1 > at_0
            and math.isclose(at_2 - at_1, at_1 - at_0)
        ):
            bounds.append(-at_0 / (at_1 - at_0) + _MARGIN)
    return max(bounds, default=None)


def comparisons(name: str, index: Index) -> Iterator[tuple[NodeProto, float]]:
    """Each comparison of it with a constant, and the value of the input at which that turns."""
    for node, slot, (at_0, at_1, at_2) in _propagated(name, np.arange(3.0), index):
        if node.op_type in COMPARISONS and at_0 != at_1 and math.isclose(at_2 - at_1, at_1 - at_0):
            scalar, table = _scalar(node.input[1 - slot], index), index.value(node.input[1 - slot])
            constants = [] if table is None else table.ravel().tolist()
            for other in filter(math.isfinite, constants if scalar is None else [scalar]):
                yield node, float((other - at_0) / (at_1 - at_0))


def table_sizes(name: str, index: Index) -> Iterator[tuple[NodeProto, tuple[int, ...], int]]:
    """Each look-up that it indexes, the table's fixed shape if it has one, and the constant added on the way."""
    for node, slot, offset in of(name, index):
        if node.op_type in (*GATHERS, "GatherND", "ScatterND") and slot == 1:
            yield node, _fixed_shape(node.input[0], index), offset


def _fixed_shape(name: str, index: Index) -> tuple[int, ...]:
    if (table := index.constant(name)) is not None:
        return tuple(table.dims)
    maker = index.producer.get(name)
    shape = index.value(maker.input[0]) if maker and maker.op_type == "ConstantOfShape" else None
    return () if shape is None else tuple(shape.tolist())


def _span(name: str, index: Index, depth: int = 0) -> int | None:
    """How many values it may take as an index, alone or as a digit of one such as `row * 128 + column`."""
    spans = [dims[attribute(n, "axis", 0)] - offset for n, dims, offset in table_sizes(name, index) if dims]
    for node, slot, _ in of(name, index) if depth < 4 else ():
        other = index.producer.get(node.input[1 - slot]) if node.op_type == "Add" else None
        if node.op_type == "Mul" and (factor := _scalar(node.input[1 - slot], index) or 0) >= 1:
            spans.append((_span(node.output[0], index, depth + 1) or 0) // int(factor))
        elif other:
            base = max(_scalar(each, index) or 0 for each in other.input) if other.op_type == "Mul" else 0
            spans.append(int(base) if base > 1 else _span(node.output[0], index, depth + 1) or 0)
    return min(filter(None, spans), default=None)


def columns(name: str, rank: int, count: int, index: Index) -> tuple[int, ...]:
    """For each place along its last axis, the size of the table that it indexes, or 1. Nothing if none does."""
    found: dict[int, int] = {}
    casts = [
        node.output[0] for node, _ in index.consumers.get(name, ()) if node.op_type in ("Cast", "Identity")
    ]
    for node, slot in (each for own in (name, *casts) for each in index.consumers.get(own, ())):
        picked: dict[int, str] = {}
        axis = attribute(node, "axis", 0)
        if node.op_type.endswith("ND") and slot == 1:
            table = next((dims for each, dims, _ in table_sizes(name, index) if each is node), ())
            found.update(enumerate(table[:count]))
        elif node.op_type == "Split" and axis in (-1, rank - 1) and len(node.output) == count:
            picked = dict(enumerate(node.output))
        elif node.op_type in ("Gather", "Slice") and slot == 0:
            values = [index.value(each) for each in node.input[1:]]
            if values and all(each is not None and each.size == 1 for each in values):
                first, *rest = (int(np.asarray(each).item()) for each in values)
                if rest[1:]:  # A Slice has its axis after its start and end.
                    axis = rest[1]
                if axis in (-1, rank - 1):
                    picked = {first % count: node.output[0]}
        for place, output in picked.items():
            if span := _span(output, index):
                found[place] = min(span, found.get(place, span))
    return tuple(found.get(place, 1) for place in range(count)) if found else ()
