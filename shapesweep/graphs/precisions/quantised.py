"""int8 and fp8 as Q/DQ pairs, placed and calibrated by ONNX Runtime in the form that TensorRT takes."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper
from onnxruntime import quantization

from shapesweep.graphs import files
from shapesweep.graphs.precisions import tidying
from shapesweep.graphs.precisions.errors import ConversionError
from shapesweep.graphs.walking import STANDARD, Index, all_nodes, attribute

_OPSETS = {"int8": 13, "fp8": 19}
_INT8_MAX, _FP8_MAX = 127, 448


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterator[Mapping[str, np.ndarray]], inputs: Collection[str]) -> None:
        self._feeds = ({name: feed[name] for name in inputs if name in feed} for feed in feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantise(
    model: ModelProto,
    folder: Path,
    kept: Collection[str],
    operators: list[str],
    precision: str,
    feeds: Iterable[Mapping[str, np.ndarray]],
    scratch: Path,
) -> ModelProto:
    """Quantises the inputs of these operators, outside subgraphs.

    The model is in plain form, with its external weights in `folder`. Those of the result are loaded.
    """
    types = tidying.element_types(model)
    chosen = {
        node.name
        for node in model.graph.node
        if node.op_type in operators and node.domain in STANDARD and node.name not in kept
        if all(types.get(name) == TensorProto.FLOAT for name in node.input[:2])
    }
    if not chosen:
        raise ConversionError(
            f"it has no fp32 {', '.join(operators)} outside If and Loop, so nothing would run in {precision}"
        )
    feeds = iter(feeds)
    if (first := next(feeds, None)) is None:
        raise ConversionError("the calibration data is empty")
    model = tidying.raise_opset(model, _OPSETS[precision])
    graph = model.graph
    unquantised = {node.name: list(node.input) for node in all_nodes(graph) if node.name not in chosen}
    axes = _channel_axes(graph, chosen) if precision == "int8" else {}
    external = files.has_external_weights(model)
    # Without this mark the quantiser logs advice, and sets up the root logger to do so.
    quantization.quant_utils.add_pre_process_metadata(model)

    # It writes beside the file that it is given.
    work = Path(tempfile.mkdtemp(dir=scratch))
    files.save(model, work / "plain.onnx", folder)
    quantization.quantize_static(
        work / "plain.onnx",
        work / "quantised.onnx",
        _Reader(itertools.chain([first], feeds), [value.name for value in graph.input]),
        quant_format=quantization.QuantFormat.QDQ,
        op_types_to_quantize=operators,
        nodes_to_quantize=sorted(chosen),
        activation_type=quantization.QuantType.QInt8,
        weight_type=quantization.QuantType.QInt8,
        use_external_data_format=external,
        extra_options={
            # TensorRT takes only a zero point of 0, and no int32 bias.
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "AddQDQPairToWeight": True,
            "OpTypesToExcludeOutputQuantization": operators,
            "TensorQuantOverrides": {name: [{"axis": axis}] for name, axis in axes.items()},
        },
    )
    model = files.load(work / "quantised.onnx")
    files.load_weights(model, work)

    # It hands the rounded tensor to every reader, residual branches and kept nodes included.
    for node in all_nodes(model.graph):
        if node.name in unquantised:
            node.input[:] = unquantised[node.name]
    added = [n for n in model.graph.node if n.op_type == "QuantizeLinear" and n.name not in unquantised]
    if not added:
        raise ConversionError(f"ONNX Runtime quantised no node, so nothing would run in {precision}")
    _finish_scales(model.graph, added, precision)
    return model


def _channel_axes(graph: GraphProto, chosen: Collection[str]) -> dict[str, int]:
    """The axis of output channels, for each weight whose readers agree on one."""
    index = Index(graph)
    result = {}
    for tensor in graph.initializer:
        readers = [(node, slot) for node, slot in index.consumers[tensor.name] if node.name in chosen]
        axes = {_channel_axis(node, len(tensor.dims)) if slot == 1 else None for node, slot in readers}
        if len(axes) == 1 and (axis := axes.pop()) is not None:
            result[tensor.name] = axis
    return result


def _channel_axis(node: NodeProto, rank: int) -> int | None:
    if node.op_type == "Conv":
        return 0
    if node.op_type == "ConvTranspose":
        return 1 if attribute(node, "group", 1) == 1 else None
    if rank != 2:
        return None
    return 0 if attribute(node, "transB") else 1


def _finish_scales(graph: GraphProto, quantisers: list[NodeProto], precision: str) -> None:
    """Checks the scales, and for fp8 stretches them from the range of int8 to that of E4M3.

    The quantiser's own fp8 mode scales by the standard deviation, which clips every outlier, and its
    histograms need all feeds to have one shape.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for scale_name, node in {node.input[1]: node for node in quantisers}.items():
        scale, zero = constants[scale_name], constants[node.input[2]]
        values = numpy_helper.to_array(scale)
        if not np.isfinite(values).all():
            raise ConversionError(f"tensor '{node.input[0]}' is not finite on the calibration data")
        if precision == "fp8":
            stretched = np.asarray(values * (_INT8_MAX / _FP8_MAX), np.float32)
            scale.CopyFrom(numpy_helper.from_array(stretched, scale.name))
            zero.data_type, zero.raw_data = TensorProto.FLOAT8E4M3FN, bytes(values.size)
            zero.ClearField("int32_data")
