"""ONNX Runtime as a reference, which must compute what ONNX defines in every release that we support."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnx import ModelProto, NodeProto

from shapesweep.backends import ort
from shapesweep.backends.protocol import Refusal
from shapesweep.graphs import files, skeleton
from shapesweep.graphs.functions import inlined
from shapesweep.graphs.rewrites.ceil_pool import overhangs, pad_before_pooling
from shapesweep.graphs.walking import all_nodes, node_label

# Earlier releases miscount a pool's last window just as TensorRT-RTX does, and so would vouch for it.
_MISCOUNTS = tuple(map(int, ort.VERSION.split(".")[:2])) < (1, 30)


def reference_session(model: Path | bytes, **settings: Any) -> ort.Session:
    """`settings` are those of `ort.Session`."""
    if isinstance(model, Path) and settings.get("expose") and skeleton.load(model).functions:
        # A tensor inside a function has a name only once that is inlined.
        model, settings["weights"] = inlined(files.load(model)).SerializeToString(), model.parent
    if not _MISCOUNTS:
        return ort.Session(model, **settings)
    proto = inlined(skeleton.load(model) if isinstance(model, Path) else ModelProto.FromString(model))
    if not _pools(proto):
        return ort.Session(model, **settings)
    if isinstance(model, Path):
        proto, settings["weights"] = inlined(files.load(model)), model.parent
    pad_before_pooling(proto)
    if left := _pools(proto):
        raise Refusal(
            f"ONNX Runtime {ort.VERSION} miscounts the last window of AveragePool '{node_label(left[0])}'. "
            "Install 1.30 or later."
        )
    return ort.Session(proto.SerializeToString(), **settings)


def _pools(model: ModelProto) -> list[NodeProto]:
    return list(filter(overhangs, all_nodes(model.graph)))
