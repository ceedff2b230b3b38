"""Operators that make, cut, join and rearrange tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from shapesweep.graphs.symbolic import sizes
from shapesweep.graphs.symbolic.sizes import Dim
from shapesweep.graphs.symbolic.tensors import (
    AT_LEAST,
    MOST_VALUES,
    MULTIPLE,
    Node,
    Ratio,
    Tensor,
    Unknown,
    rule,
)
from shapesweep.graphs.walking import to_array


def _moved(source: Tensor, shape: Sequence[Dim], move: Callable[[np.ndarray], Any] | None = None) -> Tensor:
    """With the values of `source`, if the result is small and static. By default they keep their order."""
    static: list[Any] = list(shape)
    if (
        source.values is not None
        and all(isinstance(n, int) for n in static)
        and math.prod(static) <= MOST_VALUES
    ):
        return Tensor.holding(move(source.values) if move else source.values.reshape(static))
    return Tensor(tuple(shape), top=source.largest)


def _with(shape: Sequence[Dim], axis: int, *dims: Dim) -> tuple[Dim, ...]:
    return (*shape[:axis], *dims, *shape[axis + 1 :])


@rule("Identity")
def _identity(node: Node) -> Tensor:
    return node[0]


@rule("Shape")
def _shape(node: Node) -> Tensor:
    return Tensor.holding(node[0].shape[node.attribute("start", 0) : node.attribute("end")])


@rule("Size")
def _size(node: Node) -> Tensor:
    return Tensor.holding(sizes.product(node[0].shape))


@rule("ConstantOfShape")
def _filled(node: Node) -> Tensor:
    shape: list[Any] = [node.at_least(each, 0) for each in node.numbers(0)]
    value = node.attribute("value")
    fill = 0.0 if value is None else np.asarray(to_array(value)).item()
    source = Tensor.holding(int(fill) if isinstance(fill, bool) else fill)
    return _moved(source, shape, lambda one: np.broadcast_to(one, shape))


@rule("RandomNormal RandomUniform")
def _random(node: Node) -> Tensor:
    return Tensor(tuple(node.attribute("shape")))


@rule("Range")
def _range(node: Node) -> Tensor:
    first, last, step = (node.numbers(slot)[0] for slot in range(3))
    a, b, by = map(Ratio.of, (first, last, step))
    sign = -1 if sizes.high(by.above) < 0 else 1
    span = sign * (b.above * a.below - a.above * b.below) * by.below
    count = sizes.maximum(sizes.ceil_divide(span, sign * by.above * a.below * b.below), 0)
    if any(isinstance(each, Ratio | float) for each in (first, step)):
        return Tensor((count,))
    if isinstance(count, int) and count <= MOST_VALUES:
        return Tensor.holding([first + n * step for n in range(count)])
    return Tensor((count,), top=first + (count - 1) * step if sign > 0 else first)


@rule("Reshape")
def _reshape(node: Node) -> Tensor:
    wanted = node.numbers(1)
    if not node.attribute("allowzero"):
        wanted = [node[0].shape[n] if size == 0 else size for n, size in enumerate(wanted)]
    had, rest = list(node[0].dims if node[0].dims is not None else [node.unknown()]), []
    for size in (each for each in wanted if each != -1):
        if size in had:
            had.remove(size)
        else:
            rest.append(size)
    volume, taken = sizes.product(had), sizes.product(rest)
    if -1 in wanted:
        node.demand(MULTIPLE, *sizes.cancelled(volume, taken))
        wanted[wanted.index(-1)] = sizes.divide(volume, taken)
    else:
        node.same(*sizes.cancelled(volume, taken))
    return _moved(node[0], wanted)


@rule("Flatten")
def _flatten(node: Node) -> Tensor:
    shape, axis = node[0].shape, node.attribute("axis", 1)
    return _moved(node[0], [sizes.product(shape[:axis]), sizes.product(shape[axis:])])


@rule("Squeeze")
def _squeeze(node: Node) -> Tensor:
    shape = node[0].shape
    axes = [each % len(shape) for each in node.constants(1, "axes")]
    if not axes and not all(isinstance(size, int) for size in shape):
        raise Unknown  # Its rank changes wherever a size is 1.
    for axis in axes:
        node.same(shape[axis], 1)
    return _moved(node[0], [size for n, size in enumerate(shape) if (n not in axes if axes else size != 1)])


@rule("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    shape, axes = list(node[0].shape), node.constants(1, "axes")
    for axis in sorted([each % (len(shape) + len(axes)) for each in axes]):
        shape.insert(axis, 1)
    return _moved(node[0], shape)


@rule("Transpose")
def _transpose(node: Node) -> Tensor:
    order = node.attribute("perm", range(len(node[0].shape))[::-1])
    return _moved(node[0], [node[0].shape[n] for n in order], lambda values: values.transpose(order))


@rule("Expand")
def _expand(node: Node) -> Tensor:
    shape: Any = node.broadcast([node.numbers(1), node[0].shape])
    return _moved(node[0], shape, lambda values: np.broadcast_to(values, shape))


@rule("Tile")
def _tile(node: Node) -> Tensor:
    times = node.numbers(1)
    return _moved(
        node[0], [a * b for a, b in zip(node[0].shape, times, strict=True)], lambda v: np.tile(v, times)
    )


@rule("Concat")
def _concat(node: Node) -> Tensor:
    axis, parts = node.axis(), node.given
    columns = enumerate(zip(*(each.shape for each in parts), strict=True))
    shape = tuple(sum(column) if n == axis else reduce(node.same, column) for n, column in columns)
    if any(each.values is not None for each in parts) and all(isinstance(size, int) for size in shape):
        if all(each.values is not None for each in parts):
            return Tensor.holding(np.concatenate([np.asarray(each.values) for each in parts], axis))
        if len(shape) == 1 and sizes.high(shape[0]) <= MOST_VALUES:
            return Tensor.holding([value for slot in range(len(parts)) for value in node.numbers(slot)])
    return Tensor(shape)


@rule("Split")
def _split(node: Node) -> list[Tensor]:
    axis, count, shape = node.axis(), len(node.proto.output), node[0].shape
    if parts := node.numbers(1, "split"):
        node.same(shape[axis], sum(parts))
    elif node.attribute("num_outputs"):
        each = sizes.ceil_divide(shape[axis], count)
        parts = [*[each] * (count - 1), node.at_least(shape[axis] - each * (count - 1), 1)]
    else:
        node.demand(MULTIPLE, shape[axis], count)
        parts = [shape[axis] // count] * count
    if (values := node[0].values) is not None and all(isinstance(each, int) for each in parts):
        return list(map(Tensor.holding, np.split(values, np.cumsum(parts)[:-1], axis)))
    return [Tensor(_with(shape, axis, each), top=node[0].top) for each in parts]


def _place(index: Dim, size: Dim, first: int, last: Dim) -> Dim:
    """Where a slice begins or ends, between `first` and `last`."""
    if sizes.low(index) >= sizes.LARGEST or sizes.high(index) <= -sizes.LARGEST:
        return last if sizes.low(index) > 0 else first
    from_start, from_end = sizes.minimum(sizes.assuming(index, 0), last), sizes.maximum(size + index, first)
    # Exporters write the last n as -n, and never mean a size to be negative.
    if sizes.high(index) <= 0 and index != 0:
        return from_end
    return sizes.choose(sizes.at_least(index, 0), from_start, from_end)


@rule("Slice")
def _slice(node: Node) -> Tensor:
    shape, starts, ends = list(node[0].shape), node.numbers(1, "starts"), node.numbers(2, "ends")
    axes, steps = node.constants(3, "axes") or range(len(starts)), node.constants(4) or [1] * len(starts)
    cuts = [slice(None)] * len(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size, back = shape[axis], int(step < 0)
        first, last = (_place(each, size, -back, size - back) for each in (start, end))
        shape[axis] = sizes.maximum(sizes.ceil_divide(first - last if back else last - first, abs(step)), 0)
        cuts[axis] = slice(start, end, step)
    if all(isinstance(each, int) for each in (*starts, *ends)) and node[0].values is not None:
        return Tensor.holding(node[0].values[tuple(cuts)])
    return Tensor(tuple(shape))


def _look_up(node: Node, size: Dim) -> None:
    """Demands a table large enough for constant or counted indices. Synthetic data stays inside it anyway."""
    indices = node[1].values
    if indices is not None and indices.size and all(isinstance(each, int) for each in indices.ravel()):
        node.demand(AT_LEAST, size, max(indices.max() + 1, -indices.min()))
    elif (top := node[1].largest) is not None:
        node.demand(AT_LEAST, size, top + 1)


@rule("Gather")
def _gather(node: Node) -> Tensor:
    axis, indices = node.axis(), node[1].values
    _look_up(node, node[0].shape[axis])
    shape = _with(node[0].shape, axis, *node[1].shape)
    if indices is None or not all(isinstance(each, int) for each in indices.ravel()):
        return Tensor(shape)
    return _moved(
        Tensor(None, node[0].values), shape, lambda values: np.take(values, indices.astype(int), axis)
    )


@rule("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    for axis, (size, taken) in enumerate(zip(node[0].shape, node[1].shape, strict=True)):
        if axis == node.axis():
            _look_up(node, size)
        else:
            node.demand(AT_LEAST, size, taken)
    return Tensor(node[1].shape)


def _picked(node: Node) -> tuple[Dim, ...]:
    *rows, depth = node[1].shape
    return (*rows, *node[0].shape[node.attribute("batch_dims", 0) + depth :])


@rule("GatherND")
def _gather_nd(node: Node) -> Tensor:
    return Tensor(_picked(node))


@rule("ScatterND")
def _scatter_nd(node: Node) -> Tensor:
    for wanted, given in zip(_picked(node), node[2].shape, strict=True):
        node.same(wanted, given)
    return Tensor(node[0].shape)


@rule("Pad")
def _pad(node: Node) -> Tensor:
    shape, pads, mode = list(node[0].shape), node.numbers(1, "pads"), node.attribute("mode", "constant")
    axes = node.constants(3) or range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        for pad in (each for each in (before, after) if mode == "reflect" and each != 0):
            node.demand(AT_LEAST, shape[axis], pad + 1)
        shape[axis] = node.at_least(shape[axis] + before + after, 0)
    return Tensor(tuple(shape))


@rule("TopK")
def _top_k(node: Node) -> Tensor:
    axis, (count,) = node.axis(-1), node.numbers(1, "k")
    node.demand(AT_LEAST, node[0].shape[axis], count)
    return Tensor(_with(node[0].shape, axis, count))


@rule("OneHot")
def _one_hot(node: Node) -> Tensor:
    shape = list(node[0].shape)
    shape.insert(node.attribute("axis", -1) % (len(shape) + 1), Ratio.of(node.numbers(1)[0]).floor())
    return Tensor(tuple(shape))


@rule("NonZero")
def _non_zero(node: Node) -> Tensor:
    return Tensor((len(node[0].shape), node.unknown()))


@rule("NonMaxSuppression")
def _suppression(node: Node) -> Tensor:
    node.same(node[0].shape[0], node[1].shape[0])
    node.same(node[0].shape[1], node[1].shape[2])
    return Tensor((node.unknown(), 3))


@rule("DepthToSpace SpaceToDepth")
def _blocks(node: Node) -> Tensor:
    (batch, channels, *sides), block = node[0].shape, node.attribute("blocksize")
    if node.op == "DepthToSpace":
        node.demand(MULTIPLE, channels, block**2)
        return Tensor((batch, channels // block**2, *(side * block for side in sides)))
    for side in sides:
        node.demand(MULTIPLE, side, block)
    return Tensor((batch, channels * block**2, *(side // block for side in sides)))
