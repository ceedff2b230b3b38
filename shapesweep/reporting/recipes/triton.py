"""A `config.pbtxt` for Triton Inference Server."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from shapesweep.backends.protocol import Contents
from shapesweep.errors import UsageError
from shapesweep.reporting.recipes.build import Build
from shapesweep.shapes.axes import Tensor
from shapesweep.shapes.text import printable, sizes_of

_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}
_NO_GUARD = "Triton runs no guard: it gives the engine any shape that lies within a profile."


def comment(*sentences: str) -> str:
    return "\n".join(f"# {line}" for each in sentences for line in textwrap.wrap(printable(each), 108))


def _name(tensor: Tensor) -> str:
    return json.dumps(tensor.name, ensure_ascii=False)


def _typed(tensor: Tensor, dims: Sequence[int | str]) -> str:
    return f"data_type: TYPE_{_TYPES.get(tensor.dtype, tensor.dtype.upper())} dims: {list(dims) or [1]}"


def _declared(side: str, tensor: Tensor, batched: bool) -> str:
    if not tensor.dims:
        raise UsageError(
            f"Triton cannot serve the {side} '{tensor.name}', as it is a scalar. Export it with the shape [1]."
        )
    if batched and (tensor.values or tensor.dims[0] not in (-1, 1)):
        raise UsageError(f"Triton cannot batch the {side} '{tensor.name}', whose first axis is no batch.")
    dims = tensor.dims[batched:]
    more = (" is_shape_tensor: true" if tensor.values else "") + (
        " reshape { shape: [] }" if not dims else ""
    )
    return f"{side} {{ name: {_name(tensor)} {_typed(tensor, dims)}{more} }}"


def _foreseen(build: Build, engine: int) -> Contents:
    """The parser narrows some types, and the builder may fix an axis that no profile varies.

    Only the engine knows its outputs, and Triton completes a list of them only if it is empty.
    """
    signature = build.safe.signature
    narrowed = {"float64": "float32", **({"int64": "int32"} if build.before(9) else {})}
    ends = [sizes for profile in build.engines[engine] for sizes in signature.extremes(profile)]
    shapes = {
        each.name: tuple(
            min(sizes) if len(set(sizes)) == 1 else -1 for sizes in zip(*map(each.shape, ends), strict=True)
        )
        for each in signature.inputs
    }
    return Contents(shapes, {}, (), {t.name: narrowed.get(t.dtype, t.dtype) for t in signature.inputs})


def config(
    build: Build,
    engine: int = 0,
    contents: Contents | None = None,
    max_batch: int = 0,
    keep_out: Sequence[str] = (),
) -> str:
    """Types and shapes are those of the engine's `contents`, if it was built.

    `max_batch` turns the batcher on. It merges requests along the first axis, so their rows must be independent,
    and every batch up to that size safe. `keep_out` are sentences on the shapes that must not reach the server.
    """
    signature, profiles, batched = build.safe.signature, build.engines[engine], max_batch > 0
    own = contents or _foreseen(build, engine)
    inputs = [replace(t, dtype=own.types[t.name], dims=own.inputs[t.name]) for t in signature.inputs]
    lines = [
        comment(_NO_GUARD, *(["Keep these shapes from it:"] if keep_out else []), *keep_out),
        'platform: "tensorrt_plan"',
        f'default_model_filename: "{build.engine_file(engine)}"',
        f"max_batch_size: {max_batch}",
        *(["dynamic_batching { }"] if batched else []),
        *(_declared("input", each, batched) for each in inputs),
        *(_declared("output", Tensor(n, own.types[n], dims), batched) for n, dims in own.outputs.items()),
        f"instance_group {{ kind: KIND_GPU profile: {json.dumps(list(map(str, range(len(profiles)))))} }}",
    ]
    if "warm_up" in build.options and any(each.values for each in inputs):
        raise UsageError("These engines need a warm-up call, which Triton cannot make with a shape tensor.")
    # Zeros are no value for a shape tensor.
    for index, profile in enumerate(() if any(each.values for each in inputs) else profiles):
        sizes = signature.sizes(profile.opt)
        if "warm_up" in build.options and profile.box.holds(
            signature.point(cure := sizes_of(build.options["warm_up"], signature))
        ):
            sizes = cure
        shapes = [each.shape(sizes) for each in signature.inputs]
        rows = shapes[0][0] if batched else 1
        if batched and rows > max_batch:
            continue
        lines += ["model_warmup {", f'  name: "profile {index}"', f"  batch_size: {rows}"]
        lines += [
            f"  inputs {{ key: {_name(each)} value {{ {_typed(each, shape[batched:])} zero_data: true }} }}"
            for each, shape in zip(inputs, shapes, strict=True)
        ]
        lines.append("}")
    return "\n".join(lines)
