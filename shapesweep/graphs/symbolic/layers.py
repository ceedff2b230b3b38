"""Windows, resizing, matrix products and recurrent layers, sized as ONNX Runtime sizes them."""

from __future__ import annotations

import string
from collections.abc import Iterator

import numpy as np

from shapesweep.graphs.symbolic import sizes
from shapesweep.graphs.symbolic.arithmetic import truncated
from shapesweep.graphs.symbolic.sizes import Dim
from shapesweep.graphs.symbolic.tensors import Node, Ratio, Tensor, Unknown, rule

_TRIED = np.arange(8192)


def _windows(node: Node, kernel: tuple[Dim, ...]) -> Iterator[tuple[Dim, Dim, int, int, int]]:
    """For each spatial axis: its size, the window's extent, the stride, and the padding before and after."""
    count = len(kernel)
    pads = node.attribute("pads", [0] * 2 * count)
    strides, dilations = (node.attribute(name, [1] * count) for name in ("strides", "dilations"))
    for n, size in enumerate(node[0].shape[2:]):
        yield size, (kernel[n] - 1) * dilations[n] + 1, strides[n], pads[n], pads[n + count]


def _is_padded_to_fit(node: Node) -> bool:
    return str(node.attribute("auto_pad", "")).startswith("SAME")


@rule("Conv ConvInteger QLinearConv")
def _convolution(node: Node) -> Tensor:
    weights = node[3 if node.op == "QLinearConv" else 1].shape
    node.same(node[0].shape[1], weights[1] * node.attribute("group", 1))
    sides = []
    for size, extent, stride, before, after in _windows(node, weights[2:]):
        room = size - 1 if _is_padded_to_fit(node) else size + before + after - extent
        node.found.strides[room, stride] = None
        sides.append(node.at_least(room // stride + 1, 1))
    return Tensor((node[0].shape[0], weights[0], *sides))


@rule("MaxPool AveragePool LpPool")
def _pool(node: Node) -> Tensor:
    sides = []
    for size, extent, stride, before, after in _windows(node, node.attribute("kernel_shape")):
        size = node.at_least(size, 1)
        room = size - 1 if _is_padded_to_fit(node) else size + before + after - extent
        node.found.strides[room, stride] = None
        if node.attribute("ceil_mode") and not _is_padded_to_fit(node):
            steps = sizes.minimum(sizes.ceil_divide(room, stride), (size + before - 1) // stride)
        else:
            steps = truncated(room, stride)
        sides.append(node.at_least(steps + 1, 0))
    return Tensor((*node[0].shape[:2], *sides))


@rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def _global_pool(node: Node) -> Tensor:
    for size in node[0].shape[2:]:
        node.at_least(size, 1)
    return Tensor((*node[0].shape[:2], *[1] * (len(node[0].shape) - 2)))


@rule("ConvTranspose")
def _transposed(node: Node) -> Tensor:
    weights, sides = node[1].shape, []
    if node.attribute("output_shape"):
        raise Unknown
    node.same(node[0].shape[1], weights[0])
    extra = node.attribute("output_padding", [0] * len(weights))
    for more, (size, extent, stride, before, after) in zip(extra, _windows(node, weights[2:]), strict=False):
        whole = (node.at_least(size, 1) - 1) * stride + more + extent
        padding = sizes.maximum(whole - size * stride, 0) if _is_padded_to_fit(node) else before + after
        sides.append(node.at_least(whole - padding, 1))
    return Tensor((node[0].shape[0], weights[1] * node.attribute("group", 1), *sides))


def _scaled(node: Node, size: Dim, scale: object) -> Dim:
    """ONNX Runtime multiplies in fp32, which for some scales rounds unlike any fraction."""
    ratio = Ratio.of(scale)
    if isinstance(scale, float):
        if isinstance(size, int):
            return int(np.float32(size) * np.float32(scale))
        fraction = _TRIED * sizes.low(ratio.above) // sizes.low(ratio.below)
        if (np.floor(_TRIED.astype(np.float32) * np.float32(scale)) != fraction).any():
            return node.unknown()
        node.found.strides[size, sizes.low(ratio.below)] = None
    elif not isinstance(ratio.below, int):
        return node.unknown()
    return sizes.divide(size * ratio.above, ratio.below)


@rule("Resize Upsample")
def _resize(node: Node) -> Tensor:
    shape = list(node[0].shape)
    if node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unknown
    axes = node.attribute("axes", range(len(shape)))
    if wanted := node.numbers(3):
        for axis, size in zip(axes, wanted, strict=True):
            if sizes.known(size):  # Only an empty axis can be resized to an empty one.
                node.same(sizes.minimum(shape[axis], 1), sizes.minimum(size, 1))
            shape[axis] = size
    else:
        for axis, scale in zip(axes, node.numbers(2 if node.opset > 10 else 1, "scales"), strict=True):
            shape[axis] = _scaled(node, shape[axis], scale)
    return Tensor(tuple(shape))


@rule("GridSample")
def _grid_sample(node: Node) -> Tensor:
    return Tensor((node.same(node[0].shape[0], node[1].shape[0]), node[0].shape[1], *node[1].shape[1:-1]))


@rule("RoiAlign")
def _regions(node: Node) -> Tensor:
    sides = (node.attribute(f"output_{each}", 1) for each in ("height", "width"))
    return Tensor((node.same(node[1].shape[0], node[2].shape[0]), node[0].shape[1], *sides))


@rule("MatMul MatMulInteger QLinearMatMul")
def _matrix_product(node: Node) -> Tensor:
    left, right = node[0].shape, node[3 if node.op == "QLinearMatMul" else 1].shape
    node.same(left[-1], right[-2 if len(right) > 1 else 0])
    return Tensor((*node.broadcast([left[:-2], right[:-2]]), *left[-2:-1], *right[1:][-1:]))


@rule("Gemm")
def _gemm(node: Node) -> Tensor:
    (rows, inner), (other, columns) = (
        node[slot].shape[:: -1 if node.attribute(name) else 1]
        for slot, name in enumerate(("transA", "transB"))
    )
    node.same(inner, other)
    for size, added in zip((columns, rows), node[2].shape[::-1] if node.has(2) else (), strict=False):
        if added != 1:
            node.same(size, added)
    return Tensor((rows, columns))


@rule("Einsum")
def _einsum(node: Node) -> Tensor:
    operands, arrow, result = node.attribute("equation").replace(" ", "").partition("->")
    if not arrow:
        raise Unknown
    letters: dict[str, Dim] = {}
    for word, tensor in zip(operands.split(","), node.given, strict=True):
        dots = string.digits[: len(tensor.shape) - len(word) + 3][::-1]
        for letter, size in zip(word.replace("...", dots), tensor.shape, strict=True):
            (letters[letter],) = node.broadcast([[letters.get(letter, 1)], [size]])
    dots = "".join(sorted(filter(str.isdigit, letters), reverse=True))
    return Tensor(tuple(letters[each] for each in result.replace("...", dots)))


@rule("LSTM GRU RNN")
def _recurrent(node: Node) -> list[Tensor]:
    if node.attribute("layout"):
        raise Unknown
    (steps, batch, width), (directions, _, hidden) = node[0].shape, node[2].shape
    node.same(width, node[1].shape[2])
    node.at_least(batch, 1)
    if node.has(4):
        batch = node.same(batch, node[4].shape[0])
    for state in (node[slot].shape for slot in (5, 6) if node.has(slot)):
        _, batch, _ = (node.same(a, b) for a, b in zip((directions, batch, hidden), state, strict=True))
    return [Tensor((steps, directions, batch, hidden)), *[Tensor((directions, batch, hidden))] * 2]


@rule("STFT")
def _spectrogram(node: Node) -> Tensor:
    (batch, length, *_), (step,) = node[0].shape, node.constants(1)
    window = node[2].shape[0] if node.has(2) else node.numbers(3)[0]
    frames = node.at_least(length - window, 0) // step + 1
    return Tensor((batch, frames, window // 2 + 1 if node.attribute("onesided", 1) else window, 2))
