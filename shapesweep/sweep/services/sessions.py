"""ONNX Runtime as a reference, which must compute what ONNX defines in every release that we support."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnx import ModelProto

from shapesweep.backends import ort
from shapesweep.graphs import files, skeleton
from shapesweep.graphs.rewrites.ceil_pool import overhangs, pad_before_pooling
from shapesweep.graphs.walking import all_nodes

# Below opset 19, earlier releases miscount a pool's last window just as TensorRT-RTX does, and so would vouch for it.
_MISCOUNTS = tuple(map(int, ort.VERSION.split(".")[:2])) < (1, 30)


def reference_session(model: Path | bytes, **settings: Any) -> ort.Session:
    """`settings` are those of `ort.Session`."""
    if not _MISCOUNTS:
        return ort.Session(model, **settings)
    proto = skeleton.load(model) if isinstance(model, Path) else ModelProto.FromString(model)
    if not any(map(overhangs, all_nodes(proto.graph))):
        return ort.Session(model, **settings)
    if isinstance(model, Path):
        proto, settings["weights"] = files.load(model), model.parent
    pad_before_pooling(proto)
    return ort.Session(proto.SerializeToString(), **settings)
