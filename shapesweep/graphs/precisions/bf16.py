"""bf16 for convolutions and matrix products, with the rest left in fp32."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import ml_dtypes
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from shapesweep.graphs import files
from shapesweep.graphs.names import Names
from shapesweep.graphs.precisions import tidying
from shapesweep.graphs.precisions.errors import ConversionError
from shapesweep.graphs.walking import STANDARD, Index, all_graphs, all_nodes, attribute, sort_nodes

# The first opset at which each operator takes bf16. ConvTranspose does at 22 too, but then fails to
# build on TensorRT-RTX 1.4 to 1.7.
_SINCE = {"Conv": 22, "Gemm": 13, "MatMul": 13}
_WHERE_SINCE = 16


def to_bf16(model: ModelProto, folder: Path, kept: Collection[str]) -> ModelProto:
    """Converts a model in plain form, whose external weights are in `folder`. The result is unsorted."""
    types = tidying.element_types(model)
    chosen = {
        node.name: _SINCE[node.op_type]
        for node in all_nodes(model.graph)
        if node.op_type in _SINCE and node.domain in STANDARD and node.name not in kept
        if any(types.get(name) == TensorProto.FLOAT for name in node.input)
    }
    if not chosen:
        raise ConversionError("it has no fp32 Conv, Gemm or MatMul, so nothing would run in bf16")
    chosen.update(dict.fromkeys(_softmax_tails(model.graph, chosen, kept), _WHERE_SINCE))
    model = tidying.raise_opset(model, max(chosen.values()))
    _convert(model.graph, chosen, Names(model.graph), folder)
    return model


def _softmax_tails(graph: GraphProto, chosen: Collection[str], kept: Collection[str]) -> set[str]:
    """The Softmax, IsNaN and Where with which PyTorch's attention zeroes rows before a chosen product.

    The attention fusion of TensorRT-RTX 1.7 asserts if a cast follows that Where.
    """
    index = Index(graph)
    tails: set[str] = set()
    for node in all_nodes(graph):
        where = index.producer.get(node.input[0]) if node.name in chosen else None
        if where is None or where.op_type != "Where":
            continue
        tail = [where, *(index.producer[name] for name in where.input[::2] if name in index.producer)]
        names = {each.name for each in tail}
        if [each.op_type for each in tail] == ["Where", "IsNaN", "Softmax"] and names.isdisjoint(kept):
            tails |= names
    return tails


def _convert(root: GraphProto, chosen: Collection[str], names: Names, folder: Path) -> None:
    weights = {tensor.name: (graph, tensor) for graph in all_graphs(root) for tensor in graph.initializer}
    shared: dict[str, str] = {}
    for graph in list(all_graphs(root)):
        # A cast made in one branch is not visible from another.
        local: dict[str, str] = {}
        for node in [node for node in graph.node if node.name in chosen]:
            for slot, name in enumerate(node.input):
                if not name or (node.op_type, slot) == ("Where", 0):
                    continue
                twins = shared if name in weights else local
                if name not in twins:
                    twins[name] = names.fresh(f"{name}_bf16")
                    if name in weights:
                        home, tensor = weights[name]
                        home.initializer.append(_rounded(tensor, twins[name], folder))
                    else:
                        graph.node.append(_cast(name, twins[name], TensorProto.BFLOAT16, names))
                node.input[slot] = twins[name]
            if node.op_type != "IsNaN":
                result = node.output[0]
                node.output[0] = local[result] = names.fresh(f"{result}_bf16")
                graph.node.append(_cast(local[result], result, TensorProto.FLOAT, names))


def _cast(source: str, result: str, dtype: int, names: Names) -> NodeProto:
    return helper.make_node("Cast", [source], [result], names.fresh(f"{result}_cast"), to=dtype)


def _rounded(tensor: TensorProto, name: str, folder: Path) -> TensorProto:
    data = numpy_helper.to_array(files.loaded_copy(tensor, folder)).astype(ml_dtypes.bfloat16).tobytes()
    return TensorProto(name=name, data_type=TensorProto.BFLOAT16, dims=tensor.dims, raw_data=data)


def emulated(model: ModelProto) -> ModelProto:
    """Our bf16 model with its rounding kept and its arithmetic in fp32, as the reference has no bf16 kernels."""
    names = Names(model.graph)
    for graph in list(all_graphs(model.graph)):
        narrow = [tensor for tensor in graph.initializer if tensor.data_type == TensorProto.BFLOAT16]
        casts = [n for n in graph.node if n.op_type == "Cast" and attribute(n, "to") == TensorProto.BFLOAT16]
        for tensor in narrow:
            wide, tensor.name = tensor.name, names.fresh(tensor.name)
            graph.node.append(_cast(tensor.name, wide, TensorProto.FLOAT, names))
        for node in casts:
            wide, node.output[0] = node.output[0], names.fresh(node.output[0])
            graph.node.append(_cast(node.output[0], wide, TensorProto.FLOAT, names))
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    sort_nodes(model.graph)
    return model
