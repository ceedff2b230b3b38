"""An average pool whose last window may hang over the edge, in a form that leaves no doubt about its divisor."""

from __future__ import annotations

from collections.abc import Collection

from onnx import ModelProto, NodeProto

from shapesweep.graphs.rewrites.editing import Draft, replace_nodes
from shapesweep.graphs.walking import attribute, node_label


def overhangs(node: NodeProto) -> bool:
    """ONNX counts the padding of such a pool, but not what `ceil_mode` adds. TensorRT-RTX counts both."""
    return (
        node.op_type == "AveragePool"
        and all(attribute(node, name, 0) for name in ("ceil_mode", "count_include_pad"))
        and max(attribute(node, "strides", [1])) > 1
    )


def pad_before_pooling(model: ModelProto, nodes: Collection[str] | None = None) -> list[str]:
    """Makes the padding part of the input, so that the pool need count nothing beyond that.

    Nodes with automatic padding are left alone, as are those where a window could start in the padding.
    """
    return replace_nodes(model, "AveragePool", nodes, _lower)


def _lower(node: NodeProto, draft: Draft) -> str | None:
    if not overhangs(node) or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return None
    kernel = attribute(node, "kernel_shape", [])
    rank = len(kernel)
    pads, strides = attribute(node, "pads", [0] * 2 * rank), attribute(node, "strides", [])
    if any(
        pad and pad + stride > size for pad, stride, size in zip(pads[rank:], strides, kernel, strict=True)
    ):
        return None
    draft.add("AveragePool", draft.pad(node.input[0], pads[:rank], pads[rank:]))
    draft.nodes[-1].attribute.extend(a for a in node.attribute if a.name not in ("count_include_pad", "pads"))
    return f"Made AveragePool '{node_label(node)}' count only its input, with any padding added beforehand."
