"""Outputs that hang on a discrete choice, where rounding alone can change which rows come out."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, TensorProto

from shapesweep.graphs.walking import Index, attribute, reads, subgraphs

_CHOOSERS = ("TopK", "ArgMax", "ArgMin", "NonMaxSuppression")
_ROUNDERS = (
    "Greater",
    "Less",
    "GreaterOrEqual",
    "LessOrEqual",
    "Round",
    "Floor",
    "Ceil",
    "Sign",
    "QuantizeLinear",
)
_NARROW = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)
_WHOLE = (
    *_NARROW,
    TensorProto.BOOL,
    TensorProto.INT32,
    TensorProto.UINT32,
    TensorProto.INT64,
    TensorProto.UINT64,
)
_CASTS = ("Cast", "CastLike", "DequantizeLinear")
_RELABELS = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten")


@dataclass(frozen=True)
class Selection:
    """One choice in the graph.

    `scores` is the tensor that it chooses by, along `axis`, and `chosen` the indices that it gives.
    `indices` are the outputs that are those indices, and `followers` the others that depend on them.
    An `op` of `threshold` stands for every comparison and rounding at once.
    """

    op: str
    indices: tuple[str, ...] = ()
    followers: tuple[str, ...] = ()
    scores: str = ""
    chosen: str = ""
    axis: int = -1
    largest: bool = True


def find(graph: GraphProto, index: Index) -> tuple[Selection, ...]:
    """The choices that some output depends on, in graph order. The nodes must be sorted."""
    outputs = [value.name for value in graph.output]
    found = []
    for node in graph.node:
        if node.op_type not in _CHOOSERS:
            continue
        chosen = node.output[-1]
        reached = _downstream(graph, {chosen})
        plain = node.op_type != "NonMaxSuppression"
        indices = tuple(name for name in outputs if plain and _source(name, index) == chosen)
        followers = tuple(name for name in outputs if name in reached and name not in indices)
        if indices or followers:
            found.append(_selection(node, indices, followers))
    floats = _from_floats(graph, index)
    exact = {value.name for value in graph.input} | {each.chosen for each in found}
    rounders = {
        node.output[0]
        for node in graph.node
        if not floats.isdisjoint(node.input)
        and (node.op_type in _ROUNDERS or (_truncates(node) and _source(node.input[0], index) not in exact))
    }
    rounded = _downstream(graph, rounders)
    if followers := tuple(name for name in outputs if name in rounded):
        found.append(Selection("threshold", followers=followers))
    return tuple(found)


def _truncates(node: NodeProto) -> bool:
    return node.op_type == "Cast" and attribute(node, "to", 1) in _WHOLE


def _widened(graph: GraphProto, narrow: set[str]) -> set[str]:
    """The tensors that follow from these after a cast to floats."""
    narrow, floats = _downstream(graph, narrow), set[str]()
    for node in graph.node:
        if node.op_type in _CASTS and node.input[0] in narrow and not _truncates(node):
            floats.update(node.output)
        for inner in subgraphs(node):
            carried = () if narrow.isdisjoint(node.input) else inner.input
            own = _widened(inner, narrow | {value.name for value in carried})
            outputs = zip(node.output, inner.output[-len(node.output) :], strict=False)
            floats.update(name for name, value in outputs if value.name in own)
    return _downstream(graph, floats)


def _from_floats(graph: GraphProto, index: Index) -> set[str]:
    """The tensors that rounding can reach. Sizes and masks are compared and rounded too, but exactly."""
    types = {v.name: v.type.tensor_type.elem_type for v in graph.input if v.name not in index.constants}
    types |= {name: each.data_type for name, each in index.constants.items() if len(each.dims) > 1}
    # Pixels and quantised weights are exact until they become floats.
    widened = _widened(graph, {name for name, kind in types.items() if kind in _NARROW})
    return _downstream(graph, {name for name, kind in types.items() if kind not in _WHOLE}) | widened


def fixed_outputs(graph: GraphProto, inputs: Collection[str]) -> tuple[str, ...]:
    """The outputs that the values of these inputs do not reach."""
    reached = _downstream(graph, set(inputs))
    return tuple(value.name for value in graph.output if value.name not in reached)


def sigmoid_outputs(graph: GraphProto, index: Index) -> tuple[str, ...]:
    makers = {value.name: index.producer.get(_source(value.name, index)) for value in graph.output}
    return tuple(name for name, node in makers.items() if node is not None and node.op_type == "Sigmoid")


def _selection(node: NodeProto, indices: tuple[str, ...], followers: tuple[str, ...]) -> Selection:
    if node.op_type == "NonMaxSuppression":
        return Selection(node.op_type, followers=followers, chosen=node.output[0])
    axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
    largest = node.op_type != "ArgMin" and bool(attribute(node, "largest", 1))
    return Selection(node.op_type, indices, followers, node.input[0], node.output[-1], axis, largest)


def _downstream(graph: GraphProto, start: set[str]) -> set[str]:
    reached = set(start)
    for node in graph.node:
        if node.op_type != "Shape" and not reached.isdisjoint(reads(node)):
            reached.update(node.output)
    return reached


def _source(name: str, index: Index) -> str:
    while (node := index.producer.get(name)) is not None and node.op_type in _RELABELS:
        name = node.input[0]
    return name
