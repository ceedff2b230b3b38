"""The rewrites by name, and their use on files."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

from onnx import ModelProto

from shapesweep.errors import UsageError, unknown
from shapesweep.graphs import files
from shapesweep.graphs.rewrites.ceil_pool import pad_before_pooling
from shapesweep.graphs.rewrites.early_cast import cast_uint8_early
from shapesweep.graphs.rewrites.grid_sample import gather_grid_samples
from shapesweep.graphs.rewrites.output_padding import remove_output_padding
from shapesweep.graphs.rewrites.patch_conv import multiply_patches
from shapesweep.graphs.rewrites.separate_axes import rename_axes, separate_axes
from shapesweep.graphs.rewrites.squeeze_axes import name_squeezed_axes


class Rewrite(Protocol):
    """Edits a model in place, subgraphs included, and returns a sentence for each change.

    `nodes` limits it to nodes with those labels. A form that it cannot keep exactly is left alone.
    """

    def __call__(self, model: ModelProto, nodes: Collection[str] | None = None) -> list[str]: ...


REWRITES: dict[str, Rewrite] = {
    "grid-sample": gather_grid_samples,
    "patch-conv": multiply_patches,
    "output-padding": remove_output_padding,
    "ceil-pool": pad_before_pooling,
    "separate-axes": separate_axes,
    "squeeze-axes": name_squeezed_axes,
    "early-cast": cast_uint8_early,
}

# The type of node that each rewrite replaces.
OPERATORS = {
    "grid-sample": "GridSample",
    "patch-conv": "Conv",
    "output-padding": "ConvTranspose",
    "ceil-pool": "AveragePool",
}


def rewrite_file(
    source: Path,
    target: Path,
    names: Sequence[str],
    nodes: Collection[str] | None = None,
    axes: Collection[str] = (),
    least: Mapping[str, int] | None = None,
) -> list[str]:
    """Applies the rewrites in order, and returns their sentences. `target` is written even if there are none.

    The dimensions at `axes`, such as `input[2]`, get those names. `least` are the smallest sizes of the axes.
    External weights are copied to `files.weights_path(target)`.
    """
    for name in names:
        if name not in REWRITES:
            raise unknown("rewrite", name, REWRITES)
    if target.resolve() == source.resolve():
        raise UsageError(f"The rewritten model would overwrite {source}. Choose another path.")
    model = files.load(source)
    rename_axes(model, axes)
    known = {**REWRITES, "squeeze-axes": partial(name_squeezed_axes, least=least)}
    changes = [change for name in names for change in known[name](model, nodes)]
    files.save(model, target, source.parent)
    return changes
