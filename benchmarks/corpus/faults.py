"""Faults to plant in copies of a model.

A fault is an edit, which keeps a tensor's shape and spoils its values, and a site, which finds the tensor.
The edits need opset 11, and make no empty tensor and no shape that depends on data.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

BIAS = 0.05
END = 2**31 - 1


class Patch:
    """The nodes and constants that an edit adds."""

    def __init__(self, first_input: str) -> None:
        self.first_input = first_input
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"planted/{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = f"planted/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def cut(self, x: str, axis: int, start: int, stop: int = END) -> str:
        return self.node("Slice", x, *(self.constant([n], np.int64) for n in (start, stop, axis)))

    def zeros(self, x: str) -> str:
        return self.node("Mul", x, self.constant(0))


Edit = Callable[[Patch, str], str]
Site = Callable[[GraphProto], str]


def zero_from(patch: Patch, x: str, axis: int, first: int) -> str:
    return patch.node(
        "Concat", patch.cut(x, axis, 0, first), patch.zeros(patch.cut(x, axis, first)), axis=axis
    )


def swap(patch: Patch, x: str, axis: int, size: int, first: int) -> str:
    order = [*range(first), first + 1, first, *range(first + 2, size)]
    return patch.node("Gather", x, patch.constant(order, np.int64), axis=axis)


def add_bias(patch: Patch, x: str) -> str:
    return patch.node("Add", x, patch.constant(BIAS))


def cap(patch: Patch, x: str, limit: float) -> str:
    return patch.node("Clip", x, "", patch.constant(limit))


def push(patch: Patch, x: str, axis: int, head: str) -> str:
    """Moves `x` one place up the axis, behind `head`."""
    return patch.cut(patch.node("Concat", head, x, axis=axis), axis, 0, -1)


def shift(patch: Patch, x: str, axis: int) -> str:
    return push(patch, x, axis, patch.cut(x, axis, 0, 1))


def rotate(patch: Patch, x: str, axis: int) -> str:
    return push(patch, x, axis, patch.cut(x, axis, -1))


def zero_edges(patch: Patch, x: str, axes: Sequence[int], both: bool = False) -> str:
    """Zeroes the last place along each axis, or the first as well."""
    zeros = patch.zeros(x)
    ones = patch.node("Add", zeros, patch.constant(1))
    for axis in axes:
        edge = patch.cut(zeros, axis, 0, 1)
        x = patch.node("Mul", x, patch.cut(patch.node("Concat", ones, edge, axis=axis), axis, 1))
        if both:
            x = patch.node("Mul", x, push(patch, ones, axis, edge))
    return x


def end(graph: GraphProto) -> str:
    return graph.output[0].name


def inner(graph: GraphProto) -> str:
    """The result of the middle convolution that has a window, or else of the middle MatMul by weights."""
    weights = {each.name for each in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "Conv" and has_window(node)]
    nodes = nodes or [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    if not nodes:
        raise ValueError("The model has no convolution with a window and no MatMul by weights.")
    return nodes[len(nodes) // 2].output[0]


def has_window(conv: NodeProto) -> bool:
    """A 1x1 convolution may work on a pooled map, where nothing can shift."""
    return any(each.name == "kernel_shape" and max(each.ints) > 1 for each in conv.attribute)


def ahead_of(graph: GraphProto, op: str) -> str:
    """The input of the last node of a kind."""
    for node in reversed(graph.node):
        if node.op_type == op:
            return node.input[0]
    raise ValueError(f"The model has no {op}.")


@dataclass(frozen=True)
class Fault:
    """A fault that strikes only at some shapes has an `example` of one."""

    name: str
    site: Site
    edit: Edit
    example: str = ""


def plant(model: ModelProto, fault: Fault) -> ModelProto:
    """A copy in which all that read the fault's tensor get the spoiled one."""
    copy = ModelProto()
    copy.CopyFrom(model)
    graph, patch, intact = copy.graph, Patch(copy.graph.input[0].name), "planted/intact"
    tensor = fault.site(graph)
    index, producer = next((i, node) for i, node in enumerate(graph.node) if tensor in node.output)
    producer.output[list(producer.output).index(tensor)] = intact
    spoiled = fault.edit(patch, intact)
    patch.nodes.append(helper.make_node("Identity", [spoiled], [tensor], "planted/result"))
    for offset, node in enumerate(patch.nodes, 1):
        graph.node.insert(index + offset, node)
    graph.initializer.extend(patch.constants)
    return copy


@dataclass(frozen=True)
class Classes:
    """An axis of the output. The places before `first` hold something larger, such as boxes."""

    axis: int
    size: int
    first: int = 0


@dataclass(frozen=True)
class Logits:
    """What enters the last `op`. `cap` must be low enough for ordinary data to pass it."""

    op: str
    cap: float


@dataclass(frozen=True)
class Layout:
    """Which faults make sense in a model. `places` are the output's axes of pixels, anchors or tokens."""

    classes: Classes | None = None
    logits: Logits | None = None
    places: tuple[int, ...] = ()
    inner_places: tuple[int, ...] = (2, 3)


def faults_for(layout: Layout) -> list[Fault]:
    faults = [
        Fault("bias", end, add_bias),
        Fault("inner-bias", inner, add_bias),
        Fault("last-batch-row", end, partial(zero_edges, axes=[0])),
    ]
    # A probability map is 0 at its edges anyway, so there it is the logits that are zeroed.
    late = partial(ahead_of, op=layout.logits.op) if layout.logits else end
    for prefix, site, edges, places in (
        ("", end, late, layout.places),
        ("inner-", inner, inner, layout.inner_places),
    ):
        if places:
            faults.append(Fault(f"{prefix}shift", site, partial(shift, axis=places[-1])))
        if len(places) > 1:
            faults.append(Fault(f"{prefix}border", edges, partial(zero_edges, axes=places, both=True)))
            faults.append(Fault(f"{prefix}last-image-row", edges, partial(zero_edges, axes=places[:1])))
    if classes := layout.classes:
        along = {"axis": classes.axis, "first": classes.first}
        faults.append(Fault("classes-swapped", end, partial(swap, size=classes.size, **along)))
        if classes.first:
            faults.append(Fault("small-channels-zeroed", end, partial(zero_from, **along)))
    if logits := layout.logits:
        faults.append(Fault("logits-capped", late, partial(cap, limit=logits.cap)))
        if axes := (classes.axis,) if classes else layout.places:
            faults.append(Fault("logits-rotated", late, partial(rotate, axis=axes[0])))
    return faults
