"""A Squeeze with no axes, which TensorRT refuses on a dynamic shape, told which ones it drops."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from onnx import ModelProto, NodeProto, ValueInfoProto

from shapesweep.graphs import walking
from shapesweep.graphs.rewrites.editing import Draft, replace_nodes
from shapesweep.graphs.symbolic import inference, sizes
from shapesweep.graphs.symbolic.tensors import Tensor


def name_squeezed_axes(
    model: ModelProto, nodes: Collection[str] | None = None, least: Mapping[str, int] | None = None
) -> list[str]:
    """Names the static dimensions of 1 as the axes of each Squeeze that has none.

    That is exact if no dynamic size can be 1, given the `least` size of each axis, or if only Reshapes read the result.
    """
    graph, index = model.graph, walking.Index(model.graph)
    inputs = {value.name: _symbolic(value, least or {}) for value in graph.input}
    known, changes = inference.infer(model, inputs).tensors, list[str]()

    def hides_rank(name: str) -> bool:
        shapes = [
            known.get(node.input[1], Tensor()).values if node.op_type == "Reshape" and not slot else None
            for node, slot in index.consumers.get(name, ())
        ]
        if not shapes or any(each.name == name for each in graph.output):
            return False
        return all(each is not None and 0 not in each.tolist() for each in shapes)

    def lower(node: NodeProto, draft: Draft) -> str | None:
        dims = known.get(node.input[0], Tensor()).dims
        if any(node.input[1:]) or walking.attribute(node, "axes") or dims is None:
            return None
        lows = [sizes.low(dim) for dim in dims if not isinstance(dim, int)]
        if not lows or (min(lows) <= 1 and not hides_rank(node.output[0])):
            return None
        if not (axes := [n for n, dim in enumerate(dims) if dim == 1]):
            draft.add("Identity", node.input[0])
        elif walking.opset(model) < 13:
            draft.add("Squeeze", node.input[0], axes=axes)
        else:
            draft.add("Squeeze", node.input[0], draft.constant(axes))
        return f"Told Squeeze '{walking.node_label(node)}' to drop axes {axes}."

    while more := replace_nodes(model, "Squeeze", nodes, lower):  # Each one makes the sizes after it known.
        changes += more
        known = inference.infer(model, inputs).tensors
    return changes


def _symbolic(value: ValueInfoProto, least: Mapping[str, int]) -> Tensor:
    """An input, with an axis of its own for each dynamic dimension."""
    dims = []
    for position, dim in enumerate(value.type.tensor_type.shape.dim):
        name = f"{value.name}[{position}]"
        low = least.get(name, least.get(dim.dim_param, 1))
        dims.append(dim.dim_value if dim.dim_value > 0 else sizes.axis(name, low))
    return Tensor(tuple(dims))
