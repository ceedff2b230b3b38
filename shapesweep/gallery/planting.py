"""Faults planted in copies of the gallery's models, with the symptoms of ones that we cannot reproduce.

Each function edits the model it is given. They imitate what was reported, not what caused it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx import ModelProto, NodeProto

from shapesweep.gallery.net import Net

_FP16_MAX = 65504


def _nodes(model: ModelProto, op: str) -> list[NodeProto]:
    return [node for node in model.graph.node if node.op_type == op]


def _spoil(model: ModelProto, reader: NodeProto, fault: Callable[[Net, str], str]) -> None:
    """Passes the first input of `reader` through the nodes that `fault` adds."""
    g = Net(prefix="planted_")
    reader.input[0] = fault(g, reader.input[0])
    position = list(model.graph.node).index(reader)
    for node in reversed(g.nodes):
        model.graph.node.insert(position, node)
    model.graph.initializer.extend(g.inits)


def _height_among(g: Net, image: str, sizes: Sequence[int]) -> str:
    """1 if the image has one of these heights, else 0."""
    distance = g.Abs(g.Sub(g.Cast(g.dim(image, 2), to=g.ft), g.const(sizes)))
    return g.ReduceMax(g.Relu(g.Sub(g.const(1), distance)))


def builder_assertion(model: ModelProto) -> None:
    """The outputs stay the same: an If doubles images taller than 512, and a Resize takes that back."""

    def fault(g: Net, image: str) -> str:
        tall, short = Net(prefix="planted_then_"), Net(prefix="planted_else_")
        tall.output(tall.up(image), 4, "planted_then_y")
        short.output(short.Add(image, short.const(0)), 4, "planted_else_y")
        x = g.If(g.Greater(g.dim(image, 2), g.ints(512)), then_branch=tall.graph(), else_branch=short.graph())
        swap = [0, 1, 3, 2]
        x = g.Resize(
            g.Transpose(x, perm=swap), "", "", g.Gather(g.Shape(image), g.ints(*swap)),
            mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor",
        )  # fmt: skip
        return g.Transpose(x, perm=swap)

    _spoil(model, model.graph.node[0], fault)


def wrong_channels(model: ModelProto) -> None:
    """One channel in 64 is off by 2.8 at a height of 1008."""
    offsets = 2.8 * (np.arange(1024) % 64 == 0).reshape(-1, 1, 1)

    def fault(g: Net, y: str) -> str:
        return g.Add(y, g.Mul(_height_among(g, "image", [1008]), g.const(offsets)))

    _spoil(model, model.graph.node[-1], fault)


def misplaced_samples(model: ModelProto) -> None:
    """GridSample takes the other convention for corners, which moves points by up to half a pixel."""
    (node,) = _nodes(model, "GridSample")
    next(each for each in node.attribute if each.name == "align_corners").i = 1


def saturated_scores(model: ModelProto) -> None:
    """The attention scores stop at fp16's largest number."""
    _spoil(model, _nodes(model, "Div")[0], lambda g, x: g.Clip(x, g.const(-_FP16_MAX), g.const(_FP16_MAX)))


def wrong_at_some_sizes(model: ModelProto) -> None:
    """The output is halved at the sizes that the report found wrong."""

    def fault(g: Net, y: str) -> str:
        return g.Div(y, g.Add(g.const(1), _height_among(g, "x", [5, 6, 7, 9])))

    _spoil(model, model.graph.node[-1], fault)


def padded_rows(model: ModelProto) -> None:
    """The image lies in rows of 256 values, and is read as if they were 224 long."""

    def fault(g: Net, image: str) -> str:
        buffer = g.Flatten(g.Pad(image, g.ints(0, 0, 0, 0, 0, 0, 0, 32)))
        return g.Reshape(g.cut(buffer, 1, 0, 3 * 224 * 224), g.ints(0, 3, 224, 224))

    _spoil(model, model.graph.node[0], fault)
