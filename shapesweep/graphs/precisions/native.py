"""The precision that a model already holds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from onnx import ModelProto, NodeProto, TensorProto

from shapesweep.graphs.walking import Index, all_nodes, attribute

# A mixed model of ours says what it is, since most of its weights may have had to stay in fp32.
MARK = "shapesweep.precision"
_MARKED = ("fp16", "bf16", "int8", "fp8")

_FLOATS: dict[int, str | None] = {
    TensorProto.FLOAT: None,
    TensorProto.DOUBLE: None,
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
}
_FP8 = {
    TensorProto.FLOAT8E4M3FN,
    TensorProto.FLOAT8E4M3FNUZ,
    TensorProto.FLOAT8E5M2,
    TensorProto.FLOAT8E5M2FNUZ,
}
_QUANTISED = ("Quantize", "Dequantize", "QLinear", "Integer", "QGemm", "QAttention", "MatMulNBits")


def native_precision(model: ModelProto) -> str | None:
    """One of "int8", "fp8", "fp16" and "bf16" for a quantised or converted model; None for fp32.

    Integer quantisation of any width counts as "int8". No tensor's data is read.
    """
    if marked := [each.value for each in model.metadata_props if each.key == MARK and each.value in _MARKED]:
        return marked[0]
    index = Index(model.graph)
    nodes = list(all_nodes(model.graph))
    quantised = [node for node in nodes if any(part in node.op_type for part in _QUANTISED)]
    if quantised:
        return "fp8" if any(_is_fp8(node, index) for node in quantised) else "int8"

    weights = [tensor for tensor in index.constants.values() if tensor.data_type in _FLOATS]
    # An embedding table left in fp32 can outweigh every matrix that is multiplied in half.
    multiplied = {name for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul") for name in node.input}
    matrices = [tensor for name, tensor in index.constants.items() if name in multiplied]
    for tensors in (weights, matrices):
        if held := _majority((tensor.data_type, math.prod(tensor.dims)) for tensor in tensors):
            return held
    if any(len(tensor.dims) > 1 for tensor in weights):
        return None
    return _majority((value.type.tensor_type.elem_type, 1) for value in model.graph.input)


def has_fp32(model: ModelProto) -> bool:
    """Whether any tensor is fp32, so that another precision would change something."""
    index, nodes = Index(model.graph), list(all_nodes(model.graph))
    types = {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}
    types |= {tensor.data_type for tensor in index.constants.values()}
    types |= {attribute(node, "to") for node in nodes if node.op_type == "Cast"}
    return TensorProto.FLOAT in types


def _is_fp8(node: NodeProto, index: Index) -> bool:
    types = {tensor.data_type for name in node.input if (tensor := index.constant(name)) is not None}
    return "FP8" in node.op_type or bool(_FP8 & {*types, attribute(node, "output_dtype")})


def _majority(counts: Iterable[tuple[int, int]]) -> str | None:
    votes: Counter[str | None] = Counter()
    for dtype, count in counts:
        if dtype in _FLOATS:
            votes[_FLOATS[dtype]] += count
    return next((name for name, count in votes.items() if 2 * count > votes.total()), None)
