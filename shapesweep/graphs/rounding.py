"""A copy of a model that makes the rounding errors of a coarser format, while it computes in fp32.

`x * (k + 1) - x * k` is `x` with a relative error of about `k / 2**24`, and another `k` draws other errors.
Each `k` is an input, so one session serves every format. Small whole numbers stay exact, and nothing overflows.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from shapesweep.graphs import recurrence
from shapesweep.graphs.names import Names
from shapesweep.graphs.precisions import tidying
from shapesweep.graphs.precisions.sizes import MOVERS, size_arithmetic
from shapesweep.graphs.walking import Index, all_graphs, all_nodes, attribute, node_label, opset, sort_nodes

# What is rounded, each with a `k` of its own: the weights, the other operands and the results of matrix
# products; all other results; and whatever keeps 11 bits in any case, as a tensor that is already fp16 does.
PARTS = ("weights", "operands", "sums", "results", "halves")
_PREFIX = "shapesweep.rounding."
_PRODUCTS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")
_SUMS = ("Conv", "ConvTranspose", "MatMul", "Gemm")  # Their error grows with the number of terms.
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_RECURRENT = ("LSTM", "GRU", "RNN", "Attention")
# These only pick or move values, so they round nothing.
_EXACT = {
    *("Abs", "Cast", "CastLike", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape", "DepthToSpace"),
    *("Dropout", "Floor", "GlobalMaxPool", "If", "Loop", "Max", "MaxPool", "Min", "Neg", "OneHot", "Pad"),
    *("ReduceMax", "ReduceMin", "Relu", "Round", "Scan", "ScatterElements", "ScatterND", "Sign"),
    *("SpaceToDepth", "TopK", "Trilu", "Where"),
    *MOVERS,
}
# Runtimes approximate these to within a fixed distance, which is all of a sigmoid's value in its tail.
_BOUNDED = ("Sigmoid", "Tanh", "Erf")
_LARGEST = 1e30  # Masks are cut to this, or multiplying them would overflow.


def settings(
    bits: Sequence[int], drift: float, draw: int, growth: float = 0.0, cut: float = 0.0
) -> dict[str, np.ndarray]:
    """The inputs to add, for these significant bits of each of PARTS.

    `drift` is the error of a sigmoid, and `growth` the variance that each term adds to a sum, in roundings.
    Each operand of a product loses the share `cut`.
    """
    values = {"growth": growth, "one": 1, "drift": drift * (-1) ** draw, "steps": 2**16.5 * (1 + draw / 16)}
    values["left"] = 1 - cut
    for part, count in zip(PARTS, bits, strict=True):
        # A whole number would multiply a value that is already fp16 without any error.
        k = (int(0.7 * 2 ** (24 - count)) | 1) + 2 * draw + (0.37 if part == "halves" else 0)
        values |= {part: k, f"{part}+1": np.float32(k) + 1}
    return {_PREFIX + name: np.array(value, np.float32) for name, value in values.items()}


def has_halves(model: ModelProto) -> bool:
    """Whether a rounded model has tensors in fp16."""
    casts = (
        node for node in all_nodes(model.graph) if node.op_type == "Cast" and node.name.startswith(_PREFIX)
    )
    return any(attribute(each, "to") == TensorProto.FLOAT16 for each in casts)


def rounded(
    model: ModelProto, steps: bool = False, convolutions: bool = True, kept: Collection[str] = ()
) -> ModelProto:
    """With `steps`, operands are rounded to 255 even steps, as in int8. Without `convolutions`, theirs keep 11 bits.

    What passes between nodes with the labels in `kept` stays in fp32.
    """
    model, wide = tidying.tidy(model, set(kept).intersection(map(node_label, all_nodes(model.graph))))
    rounder = _Rounder(model, steps, convolutions, wide)
    for graph in list(all_graphs(model.graph)):
        rounder.rewrite(graph)
    names = settings([24] * len(PARTS), 0, 0)
    model.graph.input.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, []) for name in names)
    sort_nodes(model.graph)
    return model


class _Rounder:
    def __init__(self, model: ModelProto, steps: bool, convolutions: bool, wide: set[str]) -> None:
        self._wide = wide
        self._steps, self._convolutions, self._opset = steps, convolutions, opset(model)
        self._names, self._index = Names(model.graph), Index(model.graph)
        self._types = types = tidying.element_types(model)
        self._sizes = size_arithmetic(model.graph, types)
        self._inputs = {value.name for value in model.graph.input}
        for node in all_nodes(model.graph):  # ONNX cannot infer past an operator of ONNX Runtime's own.
            if node.op_type not in ("Cast", "Shape", "Size") and node.input and node.input[0] in types:
                types.setdefault(node.output[0], types[node.input[0]])
        self._bounds = [self._names.fresh(_PREFIX + end) for end in ("least", "most")]
        for name, value in zip(self._bounds, (-_LARGEST, _LARGEST), strict=True):
            model.graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))

    def rewrite(self, graph: GraphProto) -> None:
        made: dict[tuple[str, str, str], str] = {}
        for node in [each for each in graph.node if each.name not in self._sizes]:
            product = any(word in node.op_type for word in _PRODUCTS)
            kind, gain = self._types.get("".join(node.input[:1])), self._gain(graph, node)
            for slot, name in enumerate(node.input):
                if part := self._operand_part(node, slot, product):
                    # A sum is rounded at the size of its terms, however much of them cancels.
                    key = name, part, gain if part == "operands" and not slot else ""
                    if key not in made:
                        made[key] = self._round(graph, name, part, self._names.fresh(name), gain=key[2])
                    node.input[slot] = made[key]
            if self._rounds(node) and self._is_float(result := node.output[0]):
                node.output[0] = exact = self._names.fresh(result)
                self._types[exact] = self._types[result]
                part = "sums" if product else "results"
                self._round(graph, exact, part, result, node.op_type in _BOUNDED, gain)
            if kind in _FLOATS and node.name not in self._wide and recurrence.can_step(node, self._opset):
                recurrence.step(graph, node, kind, self._names, partial(self._round_state, kind))

    def _round_state(self, kind: int, body: GraphProto, state: str) -> str:
        self._types[state] = kind
        return self._round(body, state, "results", self._names.fresh(state))

    def _op(self, graph: GraphProto, kind: str, *inputs: str, **attributes: object) -> str:
        return self._names.add_node(graph, f"{_PREFIX}{len(graph.node)}", kind, *inputs, **attributes)

    def _gain(self, graph: GraphProto, node: NodeProto) -> str:
        """How many more roundings' worth of error a product has, for the number of terms in its sums."""
        if node.op_type not in _SUMS or node.name in self._wide or not self._is_float(node.input[0]):
            return ""
        op = partial(self._op, graph)

        def size(slot: int, axis: int) -> str:
            index = op("Constant", value=numpy_helper.from_array(np.array(axis, np.int64)))
            return op("Gather", op("Shape", node.input[slot]), index)

        if node.op_type.startswith("Conv"):
            terms = op("Div", op("Size", node.input[1]), size(1, 0 if node.op_type == "Conv" else 1))
        else:
            terms = size(0, 0 if attribute(node, "transA") else -1)
        added = op("Mul", op("Cast", terms, to=TensorProto.FLOAT), _PREFIX + "growth")
        return op("Sub", op("Sqrt", op("Add", added, _PREFIX + "one")), _PREFIX + "one")

    def _rounds(self, node: NodeProto) -> bool:
        if node.name in self._wide:
            return any(
                each.name not in self._wide for each, _ in self._index.consumers.get(node.output[0], ())
            )
        return node.op_type not in _EXACT

    def _operand_part(self, node: NodeProto, slot: int, product: bool) -> str:
        name = node.input[slot]
        if not self._is_float(name) or node.op_type in ("Shape", "Size"):
            return ""
        if product and slot < (3 if node.op_type.endswith(_RECURRENT) else 2):
            if "Conv" in node.op_type and not self._convolutions:
                return "halves"
            return "operands" if self._index.constant(name) is None else "weights"
        return "results" if name in self._inputs and node.name not in self._wide else ""

    def _is_float(self, name: str) -> bool:
        return self._types.get(name) in _FLOATS

    def _round(
        self, graph: GraphProto, source: str, part: str, target: str, drifts: bool = False, gain: str = ""
    ) -> str:
        op = partial(self._op, graph)
        half = self._types[source] == TensorProto.FLOAT16
        x = op("Cast", source, to=TensorProto.FLOAT) if half else source
        x = op("Clip", x, *self._bounds) if self._opset > 10 else op("Clip", x, min=-_LARGEST, max=_LARGEST)
        if self._steps and part == "operands":
            large = op("Mul", op("ReduceMax", op("Abs", x), keepdims=0), _PREFIX + "steps")
            x = op("Sub", op("Add", x, large), large)
        else:
            k = _PREFIX + ("halves" if half else part)
            more = f"{k}+1"
            if gain:
                k = op("Add", k, op("Floor", op("Mul", k, gain)))
                more = op("Add", k, _PREFIX + "one")
            exact, x = x, op("Sub", op("Mul", x, more), op("Mul", x, k))
            if part in ("weights", "operands") and self._opset > 8:  # What is not rounded is not cut either.
                inexact = op("Cast", op("Sub", x, exact), to=TensorProto.BOOL)
                x = op("Where", inexact, op("Mul", x, _PREFIX + "left"), x)
        if drifts:
            op("Add", x, _PREFIX + "drift")
        if half:
            op("Cast", graph.node[-1].output[0], to=TensorProto.FLOAT16)
        graph.node[-1].output[0] = target
        return target
