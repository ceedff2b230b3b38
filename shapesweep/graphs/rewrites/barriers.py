"""Inner tensors marked as outputs, so that a compiler cannot fuse across them."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import ModelProto, TensorProto, helper

from shapesweep.graphs.precisions.tidying import retain

BARRIER = "shapesweep barrier"  # The doc string of such an output.
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_MOVES = (
    "Identity",
    "Cast",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "QuantizeLinear",
    "DequantizeLinear",
)


def candidates(model: ModelProto, ranks: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    """The float tensors that depend on an input's data, in the graph's order, each with its type and rank."""
    graph = model.graph
    types = {
        each.name: each.type.tensor_type.elem_type
        for each in onnx.shape_inference.infer_shapes(model).graph.value_info
    }
    live = {each.name for each in graph.input} - {each.name for each in graph.initializer}
    outputs, found = {each.name for each in graph.output}, {}
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and live.intersection(node.input):
            live.update(node.output)
            name = node.output[0]
            if (
                types.get(name) in _FLOATS
                and ranks.get(name)
                and name not in outputs
                and node.op_type not in _MOVES
            ):
                found[name] = types[name], ranks[name]
    return found


def mark(model: ModelProto, tensors: Mapping[str, tuple[int, int]]) -> None:
    """Makes outputs of these tensors, which are given with their types and ranks."""
    graph = model.graph
    graph.output.extend(
        helper.make_tensor_value_info(name, kind, [None] * rank, BARRIER)
        for name, (kind, rank) in tensors.items()
    )
    retain(graph.value_info, [each.name not in tensors for each in graph.value_info])
