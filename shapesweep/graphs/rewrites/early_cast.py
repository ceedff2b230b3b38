"""Work on uint8, which TensorRT can only cast, done in int32 instead."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from shapesweep.graphs import walking
from shapesweep.graphs.precisions.tidying import prune
from shapesweep.graphs.rewrites.editing import Draft, replace_nodes

_MOVES = (
    "Transpose",
    "Reshape",
    "Slice",
    "Gather",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Expand",
    "Tile",
    "Identity",
)
_WRAPPING = ("Add", "Sub", "Mul")
_EXACT = ("Div", "Min", "Max", "Concat")


def cast_uint8_early(model: ModelProto, nodes: Collection[str] | None = None) -> list[str]:
    """Sums and products still wrap at 256, so every value stays what it was."""
    index = walking.Index(model.graph)

    def is_movable(name: str) -> bool:
        return name in index.producer and index.producer[name].op_type in (*_MOVES, *_WRAPPING, *_EXACT)

    def lower(cast: NodeProto, draft: Draft) -> str | None:
        @cache
        def widened(name: str) -> str:
            if (value := index.value(name)) is not None and name in index.constants:
                return draft.constant(value, np.int32)
            if not is_movable(name):
                return draft.add("Cast", draft.add("Cast", name, to=TensorProto.FLOAT), to=TensorProto.INT32)
            node = index.producer[name]
            count = 1 if node.op_type in _MOVES else len(node.input)
            attributes = {each.name: walking.attribute(node, each.name) for each in node.attribute}
            result = draft.add(
                node.op_type, *map(widened, node.input[:count]), *node.input[count:], **attributes
            )
            if node.op_type in _WRAPPING:
                modulus = draft.constant(256, np.int32)
                result = draft.add("Mod", draft.add("Add", result, modulus), modulus)
            return result

        if draft.element_type(cast.input[0]) != TensorProto.UINT8 or not is_movable(cast.input[0]):
            return None
        draft.add("Cast", widened(cast.input[0]), to=walking.attribute(cast, "to"))
        return f"Moved the work on uint8 that comes before Cast '{walking.node_label(cast)}' to int32."

    if changes := replace_nodes(model, "Cast", nodes, lower):
        prune(model.graph)
    return changes
