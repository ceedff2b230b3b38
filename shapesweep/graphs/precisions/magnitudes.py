"""Which nodes touch numbers that fp16 cannot hold, and so must stay in fp32."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from shapesweep.graphs.precisions.sizes import HALF_MAX, MOVERS
from shapesweep.graphs.walking import Index, all_graphs, all_nodes, attribute, subgraphs

NEAR_LIMIT = HALF_MAX / 4  # Other data may well reach four times the largest value that was measured.
_LOST = 0.02  # Rounding takes more than this share only of a number that is about to underflow.
_VANISHING = 2.0**-25
_WEIGHING = {"Conv", "ConvTranspose", "MatMul", "Gemm", "LayerNormalization", "InstanceNormalization"}
_POLES = {"Div", "Sqrt", "Pow", "Log", "Reciprocal"}
_SPREADERS = {*MOVERS, "Add", "Sub", "Mul", "Where", "Cast", "Concat", "Trilu", "Min", "Max", "Pad", "Neg"}
_SOFTMAXES = ("Softmax", "LogSoftmax", "Attention", "MultiHeadAttention")
_SOFT_MASK = 1000.0


def _constants(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """The loaded fp32 constants of a model in plain form, by the name of the tensor that holds their values."""
    for each in all_graphs(graph):
        fills = [(n.output[0], attribute(n, "value")) for n in each.node if n.op_type == "ConstantOfShape"]
        for name, tensor in (*((t.name, t) for t in each.initializer), *fills):
            if (
                tensor
                and tensor.data_type == TensorProto.FLOAT
                and tensor.data_location != TensorProto.EXTERNAL
            ):
                yield name, tensor


def _is_mask(name: str, values: np.ndarray, index: Index) -> bool:
    """Whether its large values only push scores out of a softmax. Any number that large would do as well."""
    if np.ptp(np.abs(values[np.abs(values) >= NEAR_LIMIT]).clip(max=1e38)):
        return False
    pending, seen, reached = [name], {name}, False
    while pending:
        tensor = pending.pop()
        for node, _ in index.consumers.get(tensor, ()):
            if node.op_type in _SOFTMAXES:
                reached = True
            elif node.op_type == "Mul" and not all(_is_switch(n, index) for n in node.input if n not in seen):
                return False
            elif node.op_type in _SPREADERS:
                pending += set(node.output) - seen
                seen.update(node.output)
            elif node.op_type not in ("Shape", "Equal", "Less", "Greater"):
                return False
    return reached


def _is_switch(name: str, index: Index) -> bool:
    """Whether a factor is made of flags, fills or a mask input, and is no score that is being scaled."""
    node = index.producer.get(name)
    if node is None:
        return name in index.constants or "mask" in name.lower()
    if node.op_type in ("Cast", "Constant", "ConstantOfShape"):
        return True
    values = node.input[:1] if node.op_type in MOVERS else node.input[:]
    if node.op_type == "Where":
        values = values[1:]
    return node.op_type in _SPREADERS and all(_is_switch(each, index) for each in values if each)


def with_unfit_constants(graph: GraphProto) -> set[str]:
    """The names of the nodes that read a constant which fp16 would clamp or lose. The weights must be loaded."""
    index, found = Index(graph), set[str]()
    for name, tensor in _constants(graph):
        values = numpy_helper.to_array(tensor)
        values = values[np.isfinite(values)]
        if np.abs(values).max(initial=0) > HALF_MAX:
            if not _is_mask(name, values, index):
                found.update(node.name for node in _carriers(name, index))
            continue
        readers = index.consumers.get(name, ())
        for node, slot in readers:
            if _underflows(values, node, slot):
                found.add(node.name)
                if node.op_type in ("Add", "Max", "Clip"):  # An epsilon, for the sake of what comes next.
                    found.update(each.name for each, _ in index.consumers.get(node.output[0], ()))
    return found


def _carriers(name: str, index: Index) -> Iterator[NodeProto]:
    """The nodes that make a constant, move it about, and first compute with it."""
    if name in index.producer:
        yield index.producer[name]
    for node, slot in index.consumers.get(name, ()):
        yield node
        if node.op_type in MOVERS and slot == 0:
            yield from _carriers(node.output[0], index)


def _underflows(values: np.ndarray, node: NodeProto, slot: int) -> bool:
    """A divisor must survive in every element. Of any other constant, the largest elements are what counts."""
    if (node.op_type, slot) == ("BatchNormalization", 4):
        size = values + attribute(node, "epsilon", 1e-5)
    elif (node.op_type, slot) == ("Div", 1):
        size = np.abs(values)
    else:
        size = np.abs(values).max(initial=0)
        if size > 1e-5:
            return False
    return bool((np.abs(values.astype(np.float16) - values) > _LOST * size).any())


def flush_vanishing(graph: GraphProto, blocked: Collection[str]) -> None:
    """Zeroes what fp16 rounds to zero, in the weights and biases that no `blocked` node reads.

    The converter would raise it to fp16's least number, and the weights of a pruned filter would then add up.
    """
    index = Index(graph)

    def weighs(node: NodeProto) -> bool:
        """A scale or an offset may be there to keep a divisor from zero."""
        if node.op_type in ("Mul", "Add"):
            return not any(each.op_type in _POLES for each, _ in index.consumers.get(node.output[0], ()))
        return node.op_type in _WEIGHING or node.op_type in MOVERS

    for name, tensor in _constants(graph):
        values = numpy_helper.to_array(tensor)
        vanishing = (np.abs(values) <= _VANISHING) & (values != 0)
        if vanishing.any() and all(weighs(n) and n.name not in blocked for n in _carriers(name, index)):
            tensor.CopyFrom(numpy_helper.from_array(np.where(vanishing, np.float32(0), values), tensor.name))


def soften_masks(graph: GraphProto) -> None:
    """Shrinks the constants that mask a softmax, so that they still mask but do not look like an overflow."""
    index = Index(graph)
    for name, tensor in _constants(graph):
        values = numpy_helper.to_array(tensor)
        if np.abs(values).max(initial=0) >= NEAR_LIMIT and _is_mask(name, values, index):
            tensor.CopyFrom(numpy_helper.from_array(values.clip(-_SOFT_MASK, _SOFT_MASK), tensor.name))


def touching(graph: GraphProto, tensors: Collection[str]) -> list[str]:
    """The names of the nodes that make or read these tensors, in graph order."""
    return [
        node.name
        for node in all_nodes(graph)
        if node.op_type not in ("Shape", "Size") and not any(subgraphs(node))
        if any(name and name in tensors for name in (*node.input, *node.output))
    ]
