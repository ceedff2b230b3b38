"""Operators that work element by element. Where they compute on sizes, their values are followed."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from shapesweep.graphs.symbolic import sizes
from shapesweep.graphs.symbolic.sizes import Dim
from shapesweep.graphs.symbolic.tensors import Node, Ratio, Tensor, Unknown, rule


def truncated(above: Dim, below: Dim) -> Dim:
    """Division as C does it, towards zero."""
    if isinstance(below, int) and below < 0:
        return truncated(-above, -below)
    if sizes.low(above) >= 0:
        return sizes.divide(above, below)
    return sizes.maximum(sizes.divide(above, below), sizes.minimum(sizes.ceil_divide(above, below), 0))


def _quotient(a: Ratio, b: Ratio) -> Ratio:
    sign = -1 if sizes.high(b.above) < 0 else 1
    return Ratio(*sizes.cancelled(sign * a.above * b.below, sign * a.below * b.above))


def _root(value: Ratio) -> Ratio:
    roots = [math.isqrt(each) for each in (value.above, value.below) if isinstance(each, int)]
    if [each * each for each in roots] != [value.above, value.below]:
        raise Unknown
    return Ratio(*roots)


def _power(base: Dim, exponent: Dim) -> Dim:
    if not isinstance(exponent, int) or not 0 <= exponent <= 8:
        raise Unknown
    return sizes.product([base] * exponent)


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": truncated,
    "Mod": operator.mod,
    "Pow": _power,
    "Neg": operator.neg,
    "Abs": lambda a: sizes.maximum(a, -a),
    "Relu": lambda a: sizes.maximum(a, 0),
    "Min": lambda *all: reduce(sizes.minimum, all),
    "Max": lambda *all: reduce(sizes.maximum, all),
    "Equal": sizes.equal,
    "GreaterOrEqual": sizes.at_least,
    "LessOrEqual": lambda a, b: sizes.at_least(b, a),
    "Greater": lambda a, b: sizes.at_least(a, b + 1),
    "Less": lambda a, b: sizes.at_least(b, a + 1),
    "Not": lambda a: 1 - a,
    "And": sizes.minimum,
    "Or": sizes.maximum,
    "Xor": lambda a, b: 1 - sizes.equal(a, b),
    "Where": sizes.choose,
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "Mul": lambda a, b: Ratio(*sizes.cancelled(a.above * b.above, a.below * b.below)),
    "Div": _quotient,
    "Reciprocal": lambda a: _quotient(Ratio(1), a),
    "Sqrt": _root,
    "Floor": lambda a: Ratio(a.floor()),
    "Ceil": lambda a: Ratio(a.ceil()),
}
_TRUTHS = ("Equal", "GreaterOrEqual", "LessOrEqual", "Greater", "Less", "Not", "And", "Or", "Xor")


def _apply(op: str, *operands: Any) -> Any:
    if op == "Where" and isinstance(operands[0], int):
        return operands[1 if operands[0] else 2]
    if not any(isinstance(each, Ratio | float) for each in operands):
        return _ON_INTEGERS[op](*operands)
    ratios = list(map(Ratio.of, operands))
    if op in _ON_FLOATS:
        return _ON_FLOATS[op](*ratios)
    if op == "Pow" and ratios[1] == Ratio(1, 2):
        return _root(ratios[0])
    if op in ("Pow", "Where"):
        raise Unknown
    below = sizes.product(dict.fromkeys(each.below for each in ratios))
    above = _ON_INTEGERS[op](*(each.above * sizes.divide(below, each.below) for each in ratios))
    return above if op in _TRUTHS else Ratio(above, below)


def _mapped(function: Callable[..., Any], tensors: list[Tensor]) -> np.ndarray | None:
    if all(each.values is not None for each in tensors):
        with contextlib.suppress(Unknown, KeyError, ArithmeticError, ValueError):
            return Tensor.holding(
                np.frompyfunc(function, len(tensors), 1)(*(t.values for t in tensors))
            ).values
    return None


def _top(node: Node) -> Dim | None:
    """The largest value of the result, if that follows from the operands. Indices are taken to be at least 0."""
    tops = [each.largest for each in node.given]
    if node.op in _TRUTHS:
        return 1
    if None in tops or (node.op in ("Sub", "Div") and node[1].values is None):
        return None
    return _ON_INTEGERS[node.op](*tops) if node.op in ("Add", "Sub", "Mul", "Div", "Min", "Max") else None


@rule(f"{' '.join({*_ON_INTEGERS, *_ON_FLOATS})} Sum Mean PRelu BitShift BitwiseAnd BitwiseOr BitwiseXor")
def _elementwise(node: Node) -> Tensor:
    shape = node.broadcast([each.shape for each in node.given])
    values = _mapped(partial(_apply, node.op), node.given)
    return Tensor(shape, values, _top(node) if values is None else None)


@rule("Cast")
def _cast(node: Node) -> Tensor:
    def cast(value: Any) -> Any:
        ratio = Ratio.of(value)
        if node.attribute("to") == TensorProto.BOOL:
            return 1 - sizes.equal(ratio.above, 0)
        if helper.tensor_dtype_to_np_dtype(node.attribute("to")).kind in "iu":
            return truncated(ratio.above, ratio.below)
        return value if isinstance(value, float) else ratio

    return Tensor(node[0].dims, _mapped(cast, [node[0]]), node[0].top)


@rule("Clip")
def _clip(node: Node) -> Tensor:
    values = node[0].values if node.opset >= 11 else None
    for op, slot in (("Max", 1), ("Min", 2)):
        if node.has(slot):
            values = _mapped(partial(_apply, op), [Tensor((), values), node[slot]])
    return Tensor(node[0].dims, values)


@rule("CumSum")
def _running_sum(node: Node) -> Tensor:
    top = node[0].largest
    return Tensor(node[0].shape, top=None if top is None else top * node[0].shape[node.constants(1)[0]])


@rule(
    "Acos Acosh Asin Asinh Atan Atanh Bernoulli BitwiseNot CastLike Celu Cos Cosh DequantizeLinear Dropout Elu Erf "
    "Exp EyeLike Gelu HardSigmoid HardSwish Hardmax IsInf IsNaN LRN LeakyRelu Log LogSoftmax LpNormalization "
    "MeanVarianceNormalization Mish QuantizeLinear RandomNormalLike RandomUniformLike ReverseSequence Round Scatter "
    "ScatterElements Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Swish "
    "Tan Tanh ThresholdedRelu Trilu"
)
def _same_shape(node: Node) -> Tensor:
    return Tensor(node[0].dims)


@rule("DynamicQuantizeLinear")
def _quantised(node: Node) -> list[Tensor]:
    return [Tensor(node[0].dims), Tensor(()), Tensor(())]


@rule("BatchNormalization InstanceNormalization GroupNormalization")
def _by_channel(node: Node) -> list[Tensor]:
    batch, channels, *rest = node[0].shape
    return [Tensor((batch, channels if "Group" in node.op else node.same(channels, node[1].shape[0]), *rest))]


@rule("LayerNormalization RMSNormalization")
def _by_row(node: Node) -> list[Tensor]:
    node.same(sizes.product(node[0].shape[node.axis(-1) :]), sizes.product(node[1].shape))
    return [Tensor(node[0].shape)]


_FOLDS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMin": "Min", "ReduceMax": "Max"}


@rule(
    f"{' '.join(_FOLDS)} ReduceMean ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare ArgMax ArgMin"
)
def _reduce(node: Node) -> Tensor:
    shape, values = node[0].shape, node[0].values
    named = [node.axis()] if node.op.startswith("Arg") else node.constants(1, "axes")
    axes = [each % len(shape) for each in named]
    if not axes and not node.attribute("noop_with_empty_axes"):
        axes = list(range(len(shape)))
    kept = node.attribute("keepdims", 1)
    result = tuple(1 if n in axes else size for n, size in enumerate(shape) if kept or n not in axes)
    if values is not None and values.size and node.op in _FOLDS and len(axes) == len(shape):
        folded = reduce(partial(_apply, _FOLDS[node.op]), values.ravel())
        return Tensor.holding(np.full([1] * len(result), folded, object))
    return Tensor(result)
