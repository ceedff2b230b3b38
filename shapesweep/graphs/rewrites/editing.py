"""Replacing one node by several, wherever in the model it is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper, numpy_helper

from shapesweep.graphs.names import Names
from shapesweep.graphs.walking import STANDARD, all_nodes, node_label, opset, subgraphs

# From here on, Slice and Pad take their bounds as inputs.
_OLDEST_OPSET = 11


class Draft:
    """The nodes that will stand in for one node, and what is known about the tensors in its scope."""

    def __init__(self, label: str, names: Names, types: Mapping[str, TypeProto]) -> None:
        self.nodes: list[NodeProto] = []
        self._label, self._names, self._types = label, names, types

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Appends a node, and returns its output."""
        name = self._names.fresh(f"{self._label}/{op_type}")
        output = self._names.fresh(f"{name}_output")
        self.nodes.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def pad(self, tensor: str, before: Sequence[int], after: Sequence[int]) -> str:
        """Surrounds the axes that follow batch and channel with zeros."""
        if not any((*before, *after)):
            return tensor
        return self.add("Pad", tensor, self.constant([0, 0, *before, 0, 0, *after]))

    def element_type(self, tensor: str) -> int:
        """0 if it cannot be inferred."""
        return self._types.get(tensor, TypeProto()).tensor_type.elem_type

    def shape(self, tensor: str) -> list[int | None] | None:
        """None for a dimension that varies, and for the whole if the rank is unknown."""
        known = self._types.get(tensor, TypeProto()).tensor_type
        if not known.HasField("shape"):
            return None
        return [dim.dim_value if dim.dim_value > 0 else None for dim in known.shape.dim]


def replace_nodes(
    model: ModelProto,
    op_type: str,
    labels: Collection[str] | None,
    lower: Callable[[NodeProto, Draft], str | None],
) -> list[str]:
    """Offers `lower` each node of a type, or only those with these labels, and returns what it said.

    `lower` either drafts nodes, the last of which makes the result, and returns a sentence about the
    change, or returns None to leave the node alone. Models older than opset 11 are left alone.
    """

    def wanted(node: NodeProto) -> bool:
        standard = node.op_type == op_type and node.domain in STANDARD
        return standard and (labels is None or node_label(node) in labels)

    def visit(graph: GraphProto, inferred: GraphProto, outer: Mapping[str, TypeProto]) -> None:
        types = {**outer, **_declared_types(inferred)}
        growth = 0
        for position, twin in enumerate(inferred.node):
            position += growth
            node = graph.node[position]
            for inner, inner_twin in zip(subgraphs(node), subgraphs(twin), strict=True):
                visit(inner, inner_twin, types)
            draft = Draft(node_label(node), names, types)
            if wanted(node) and (change := lower(node, draft)):
                changes.append(change)
                draft.nodes[-1].output[0] = node.output[0]
                del graph.node[position]
                for new in reversed(draft.nodes):
                    graph.node.insert(position, new)
                growth += len(draft.nodes) - 1

    changes: list[str] = []
    if opset(model) >= _OLDEST_OPSET and any(map(wanted, all_nodes(model.graph))):
        names = Names(model.graph)
        visit(model.graph, onnx.shape_inference.infer_shapes(model).graph, {})
    return changes


def _declared_types(graph: GraphProto) -> dict[str, TypeProto]:
    types = {value.name: value.type for value in (*graph.output, *graph.value_info, *graph.input)}
    for tensor in graph.initializer:
        types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return types
