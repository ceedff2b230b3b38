"""Reading and writing ONNX files whose weights may live beside them.

Protobuf cannot serialise more than 2 GB, and shape inference, the version converter and the inliner
all serialise. So graphs are edited with their large weights left on disk.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import onnx
from onnx import ModelProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo, set_external_data

from shapesweep.errors import UsageError
from shapesweep.graphs import skeleton
from shapesweep.graphs.walking import all_graphs, sort_nodes, subgraphs

# Tensors up to this many elements stay in the graph: shape inference has to read them.
SMALL = 256
_ALIGNMENT = 64


def load(source: Path) -> ModelProto:
    """The model, with its nodes sorted and its large external weights left on disk."""
    model = onnx.load(source, format="protobuf", load_external_data=False)
    sort_nodes(model.graph)
    for tensor in tensors(model):
        if math.prod(tensor.dims) <= SMALL:
            _load_tensor(tensor, source.parent)
    return model


def has_external_weights(model: ModelProto) -> bool:
    return any(tensor.data_location == TensorProto.EXTERNAL for tensor in tensors(model))


def loaded_copy(tensor: TensorProto, folder: Path) -> TensorProto:
    """The tensor with its data. A message keeps its memory until it is dropped whole, which a copy can be."""
    copy = TensorProto()
    copy.CopyFrom(tensor)
    _load_tensor(copy, folder)
    return copy


def _load_tensor(tensor: TensorProto, folder: Path) -> None:
    """Brings a tensor's data in from `folder`, if it is still there."""
    if tensor.data_location == TensorProto.EXTERNAL:
        stored = ExternalDataInfo(tensor)
        with _real_file(folder, stored.location).open("rb") as file:
            file.seek(stored.offset or 0)
            tensor.raw_data = file.read(stored.length or -1)
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]


def _real_file(folder: Path, location: str) -> Path:
    """onnx refuses every link. Like ONNX Runtime, this follows those that stay beside the model or its real file."""
    real = (folder / location).resolve()
    if not real.is_relative_to(folder.resolve()) and not any(
        real.is_relative_to(model.resolve().parent) for model in folder.glob("*.onnx")
    ):
        raise UsageError(
            f"The external weights {real} lie outside the model's folder. Copy them to {folder}."
        )
    return real


def load_weights(model: ModelProto, folder: Path) -> None:
    for tensor in tensors(model):
        _load_tensor(tensor, folder)


def weights_path(target: Path) -> Path:
    return target.with_name(target.name + ".data")


def save(model: ModelProto, target: Path, folder: Path, *, external: bool = False) -> None:
    """Writes a model that needs nothing from `folder`, where its unloaded weights are.

    Large weights go to `weights_path(target)` if any is unloaded or `external` is set, and `model`
    then refers to that file.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    if external or has_external_weights(model):
        _write_weights(model, weights_path(target), folder)
    target.write_bytes(model.SerializeToString())


def check_failure(path: Path) -> str | None:
    """What `onnx.checker` has against a file, with full type checking; None if nothing."""
    try:
        onnx.checker.check_model(_checkable(path), full_check=True)
    except (
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        ValueError,
        UsageError,
    ) as error:
        return str(error).strip()
    return None


def _checkable(path: Path) -> Path | ModelProto:
    """The checker refuses weights behind a link, but does not look for those whose location starts with `#`."""
    if not has_external_weights(skeleton.load(path)):
        return path
    model = load(path)
    for tensor in tensors(model):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = "#weights"
    return model


def _write_weights(model: ModelProto, path: Path, folder: Path) -> None:
    # onnx.save appends to a file left by an earlier save, and needs every weight in memory at once.
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            for tensor in tensors(model):
                if math.prod(tensor.dims) <= SMALL:
                    continue
                loaded = loaded_copy(tensor, folder)
                if not loaded.HasField("raw_data"):
                    continue
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offset, length = file.tell(), file.write(loaded.raw_data)
                tensor.raw_data = b""
                set_external_data(tensor, path.name, offset, length)
                tensor.ClearField("raw_data")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every initializer and tensor attribute, those of subgraphs and local functions included."""
    nodes = [node for function in model.functions for node in function.node]
    roots = [model.graph, *(body for node in nodes for body in subgraphs(node))]
    for graph in chain.from_iterable(map(all_graphs, roots)):
        yield from graph.initializer
        nodes += graph.node
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
