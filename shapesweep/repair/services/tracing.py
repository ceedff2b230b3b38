"""The reference's values for inner tensors of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, ValueInfoProto, helper

from shapesweep.backends import ort
from shapesweep.backends.protocol import Refusal
from shapesweep.graphs import files
from shapesweep.inputs.data import Recipe
from shapesweep.repair.services.cutting import Cuttable
from shapesweep.shapes.profiles import Point, Shape
from shapesweep.sweep.services.sessions import reference_session

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Form:
    """A tensor's ONNX element type, and its shape at one point."""

    element: int
    shape: Shape


class Tracer:
    """Runs only what a tensor depends on, so a node that the reference refuses spoils nothing before it."""

    def __init__(self, graph: Cuttable, recipe: Recipe, weights: Path, scratch: Path, threads: int) -> None:
        self.graph = graph
        self.inputs = {value.name: value for value in graph.model.graph.input}
        self._recipe, self._weights, self._scratch, self._threads = recipe, weights, scratch, threads
        self._forms: dict[tuple[str, Point, str], Form | None] = {}
        self._latest: tuple[tuple[Any, ...], ort.Session] | None = None

    def values(
        self, names: Sequence[str], point: Point, case: str, given: Arrays | None = None
    ) -> dict[str, Any]:
        """`given` replaces the values of some tensors. Raises Refusal if the reference cannot get there."""
        feeds = {**self._recipe.feeds(self._recipe.signature.sizes(point), case), **(given or {})}
        wanted = [name for name in dict.fromkeys(names) if name not in feeds]
        if wanted:
            request = (tuple(wanted), tuple(given or ()))
            if self._latest is None or self._latest[0] != request:
                self._latest = None
                files.save(self._above(wanted, given or {}), self._scratch / "traced.onnx", self._weights)
                self._latest = (
                    request,
                    reference_session(self._scratch / "traced.onnx", threads=self._threads),
                )
            feeds.update(self._latest[1].run(feeds))
        return {name: feeds[name] for name in names}

    def _above(self, names: Sequence[str], given: Arrays) -> ModelProto:
        graph = self.graph
        nodes, fed = graph.closure((graph.maker[name] for name in names), graph.maker.keys() - given.keys())
        inputs = [
            helper.make_tensor_value_info(name, _element(given[name]), None)
            if name in given
            else self.inputs[name]
            for name in fed
        ]
        return graph.extract(nodes, inputs, (ValueInfoProto(name=name) for name in names))

    def forms(self, names: Sequence[str], point: Point, case: str) -> dict[str, Form | None]:
        """None for what is no tensor, and for what neither the reference nor ONNX's inference can tell."""
        if any((name, point, case) not in self._forms for name in names):
            try:
                found = {
                    name: Form(_element(value), value.shape)
                    for name, value in self.values(names, point, case).items()
                    if isinstance(value, np.ndarray)
                }
            except (Refusal, MemoryError):
                found = self._inferred(names, point)
            for name in names:
                self._forms[name, point, case] = found.get(name) or self._forms.get((name, point, case))
        return {name: self._forms[name, point, case] for name in names}

    def _inferred(self, names: Sequence[str], point: Point) -> dict[str, Form]:
        signature = self._recipe.signature
        model = self._above([name for name in names if name in self.graph.maker], {})
        for value in model.graph.input:
            shape = signature.input(value.name).shape(signature.sizes(point))
            for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=True):
                dim.dim_value = size
        return {
            name: Form(kind.elem_type, tuple(dim.dim_value for dim in kind.shape.dim))
            for name, kind in inferred_types(model).items()
            if kind.HasField("shape") and all(dim.HasField("dim_value") for dim in kind.shape.dim)
        }


def inferred_types(model: ModelProto) -> dict[str, Any]:
    """The tensor types of the main graph, as far as ONNX can infer them."""
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        graph = model.graph
    typed = (value for value in (*graph.value_info, *graph.output) if value.type.tensor_type.elem_type)
    return {value.name: value.type.tensor_type for value in typed}


def _element(array: np.ndarray) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)
