"""What in a graph will stop it from building, from being right, or from being judged."""

from __future__ import annotations

from collections import Counter

from onnx import ModelProto, NodeProto

from shapesweep.graphs.functions import inlined
from shapesweep.graphs.precisions import magnitudes
from shapesweep.graphs.rewrites.ceil_pool import overhangs
from shapesweep.graphs.walking import STANDARD, Index, all_nodes, operator_name

RANDOM = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
}
_INTEGER = {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "QLinearConv", "QLinearMatMul"}
_RISKS = {
    "If": "a profile that spans both branches can fail to build, or give wrong rows",
    **dict.fromkeys(
        ("NonZero", "NonMaxSuppression"),
        "its output's shape depends on data, and TensorRT-RTX cannot build it",
    ),
    **dict.fromkeys(RANDOM, "its results are random, so the outputs behind it get no verdict"),
    **dict.fromkeys(
        _INTEGER, "TensorRT takes int8 only as symmetric QuantizeLinear and DequantizeLinear pairs"
    ),
}


def find(model: ModelProto) -> Counter[tuple[str, str]]:
    """The number of nodes, by operator and risk."""
    graph = inlined(model).graph
    index, found = Index(graph), Counter[tuple[str, str]]()
    for node in all_nodes(graph):
        if node.domain not in STANDARD:
            found[operator_name(node), "it is not standard ONNX, so it needs a --plugin"] += 1
        elif risk := _RISKS.get(node.op_type) or _of_constants(node, index):
            found[node.op_type, risk] += 1
    return found


def _of_constants(node: NodeProto, index: Index) -> str:
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        zero = index.value(node.input[2]) if node.input[2:] and node.input[2] else None
        if zero is not None and (zero.dtype.name == "uint8" or zero.any()):
            return "it is unsigned or has a zero point, and TensorRT takes only symmetric int8"
    if overhangs(node):
        return "TensorRT-RTX 1.6 miscounts a window that ceil_mode adds, so try --rewrite ceil-pool"
    return ""


def unfit_for_half(model: ModelProto) -> Counter[tuple[str, str]]:
    """Like `find`, for the nodes that must stay in fp32. The model must be tidied, and its weights loaded."""
    unfit = magnitudes.with_unfit_constants(model.graph)
    words = "it reads a constant that fp16 cannot hold, so it must stay in fp32"
    return Counter((node.op_type, words) for node in all_nodes(model.graph) if node.name in unfit)
