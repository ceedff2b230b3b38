"""One model file in, another out: the steps and the checks that every precision shares."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto

from shapesweep.errors import unknown
from shapesweep.graphs import files
from shapesweep.graphs.precisions import tidying
from shapesweep.graphs.precisions.bf16 import to_bf16
from shapesweep.graphs.precisions.errors import ConversionError
from shapesweep.graphs.walking import STANDARD, all_graphs, sort_nodes

PRECISIONS = ("fp16", "bf16", "int8", "fp8")

Calibration = Callable[[], Iterable[Mapping[str, np.ndarray]]]


def convert(
    source: Path,
    target: Path,
    precision: str,
    calibration: Calibration | None = None,
    keep_fp32: Collection[str] = (),
    convolutions: bool = True,
) -> None:
    """Writes `source` to `target` in another precision, with the same inputs and outputs.

    `calibration` gives the feeds, of any shapes, that set the scales of int8 and fp8. `keep_fp32`
    names nodes, by `node_label`, that stay in fp32 along with the constants that they read. External
    weights go to `files.weights_path(target)`.

    Without `convolutions`, int8 and fp8 are only for matrix products.

    The result passes `onnx.checker` if the source does. Otherwise, or if nothing would run in the
    precision, this raises `ConversionError` and writes nothing.
    """
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    try:
        if target.resolve() == source.resolve():
            raise ConversionError("the result would overwrite it")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".convert-", dir=target.parent) as scratch:
            draft = Path(scratch, target.name)
            _write(source, draft, precision, calibration, keep_fp32, convolutions)
            if (failure := files.check_failure(draft)) and not files.check_failure(source):
                raise ConversionError(f"the result is not valid ONNX: {failure}")
            if files.weights_path(draft).exists():
                files.weights_path(draft).replace(files.weights_path(target))
            draft.replace(target)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        # The converters raise anything from AssertionError to their own C++ exceptions.
        reason = str(error) if isinstance(error, ConversionError) else f"{type(error).__name__}: {error}"
        raise ConversionError(f"Could not convert {source.name} to {precision}: {reason}") from error


def _write(
    source: Path,
    draft: Path,
    precision: str,
    calibration: Calibration | None,
    keep_fp32: Collection[str],
    convolutions: bool,
) -> None:
    model = files.load(source)
    external = files.has_external_weights(model)
    model, kept = tidying.tidy(model, keep_fp32)
    interface = GraphProto(input=model.graph.input, output=model.graph.output)
    _hide_repeated_outputs(model.graph)

    if precision == "bf16":
        model = to_bf16(model, source.parent, kept)
    elif precision == "fp16":
        from shapesweep.graphs.precisions.fp16 import to_fp16

        model = to_fp16(model, source.parent, kept)
    elif calibration is None:
        raise ConversionError("it needs calibration data")
    else:
        from shapesweep.graphs.precisions.quantised import quantise

        operators = ["Conv", "ConvTranspose", "Gemm", "MatMul"] if convolutions else ["Gemm", "MatMul"]
        model = quantise(model, source.parent, kept, operators, precision, calibration(), draft.parent)

    _restore(model, interface)
    sort_nodes(model.graph)
    tidying.prune(model.graph)
    files.save(model, draft, source.parent, external=external)


def _hide_repeated_outputs(graph: GraphProto) -> None:
    """ONNX Runtime's tools rename an output's producer, which breaks one that repeats an input or output."""
    names = [value.name for value in (*graph.input, *graph.output)]
    first = [names.index(name) == position for position, name in enumerate(names)]
    tidying.retain(graph.output, first[len(graph.input) :])


def _restore(model: ModelProto, interface: GraphProto) -> None:
    """Puts back the declared inputs and outputs, and drops what shape inference added on the way."""
    model.graph.ClearField("input")
    model.graph.ClearField("output")
    model.graph.MergeFrom(interface)
    for graph in all_graphs(model.graph):
        # Nothing can infer the outputs of a plugin, so their declarations stay.
        opaque = {name for node in graph.node if node.domain not in STANDARD for name in node.output}
        tidying.retain(graph.value_info, [value.name in opaque for value in graph.value_info])
