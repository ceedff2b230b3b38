"""Outputs that hang on a discrete choice, where rounding alone can change which rows come out."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import GraphProto, NodeProto

from shapesweep.models.graphs import Index, attribute, reads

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
    """In graph order, leaving out those that no output depends on."""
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
    rounded = _downstream(graph, {node.output[0] for node in graph.node if node.op_type in _ROUNDERS})
    if followers := tuple(name for name in outputs if name in rounded):
        found.append(Selection("threshold", followers=followers))
    return tuple(found)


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
