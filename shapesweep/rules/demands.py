"""What a model's graph demands of its axes, and the ties that follow from that."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import ModelProto

from shapesweep.errors import UsageError
from shapesweep.graphs.symbolic import inference, printing, sizes
from shapesweep.graphs.symbolic.sizes import Dim
from shapesweep.graphs.symbolic.tensors import (
    AT_LEAST,
    BROADCAST,
    EQUAL,
    MOST_VALUES,
    Demand,
    Findings,
    Tensor,
)
from shapesweep.inputs.data import Recipe
from shapesweep.shapes import axes, cases, rules
from shapesweep.shapes.axes import Signature, Tie
from shapesweep.shapes.request import Request


@dataclass(frozen=True)
class Reading:
    """The graph, for each setting of its flags."""

    settings: Mapping[str, Findings]

    @property
    def blind(self) -> list[str]:
        return list(dict.fromkeys(node for each in self.settings.values() for node in each.blind))

    @property
    def demands(self) -> list[Demand]:
        return list(dict.fromkeys(demand for each in self.settings.values() for demand in each.demands))

    @property
    def strides(self) -> list[tuple[Dim, int]]:
        found = (pair for each in self.settings.values() for pair in each.strides)
        return [(size, stride) for size, stride in dict.fromkeys(found) if stride > 1 and sizes.known(size)]

    def is_sized(self, output: str) -> bool:
        """Whether its shape follows from the axes, whatever the data."""
        found = (each.outputs.get(output) for each in self.settings.values())
        return all(each is not None and each.dims is not None and sizes.known(*each.dims) for each in found)

    def rows(self, output: str, setting: str) -> Dim | None:
        """The size of an output's first dimension, if it can be told."""
        dims = self.settings[setting].outputs[output].dims
        return dims[0] if dims and sizes.known(dims[0]) else None


def read(model: ModelProto, recipe: Recipe, empty: Collection[str] = ()) -> Reading:
    """Only the axes in `empty` may be 0."""
    inputs = recipe.signature.inputs
    return Reading(
        {
            case: inference.infer(model, {t.name: _input(t, recipe, case, empty) for t in inputs})
            for case in recipe.cases
        }
    )


def _symbols(dims: Sequence[int | str], empty: Collection[str] = ()) -> tuple[Dim, ...]:
    return tuple(sizes.axis(dim, int(dim not in empty)) if isinstance(dim, str) else dim for dim in dims)


def _input(tensor: axes.Tensor, recipe: Recipe, case: str, empty: Collection[str]) -> Tensor:
    shape, role = _symbols(tensor.dims, empty), recipe.roles[tensor.name]
    fixed = [dim for dim in tensor.dims if isinstance(dim, int)]
    given = cases.values(case, tensor.name) or recipe.values.get(tensor.name)
    if tensor.values:
        return Tensor.holding(np.reshape(np.array(_symbols(tensor.values, empty), object), fixed))
    if given and len(fixed) == len(shape) and math.prod(fixed) <= MOST_VALUES:
        return Tensor.holding(
            np.resize(given, fixed).astype(float if "float" in tensor.dtype else int).tolist()
        )
    if role.kind == "position" and not given and tensor.name not in recipe.ranges:
        last = shape[-1]
        for mask in (each for each in recipe.signature.inputs if recipe.roles[each.name].kind == "mask"):
            last = sizes.maximum(last, _symbols(mask.dims, empty)[-1])
        return Tensor(shape, top=last - 1)
    return Tensor(shape, top=1 if role.kind in ("mask", "padding") else None)


def in_free_axes(signature: Signature) -> dict[str, Dim]:
    """Each tied axis, as a size."""
    every = signature.sizes(map(sizes.axis, signature.axes))
    return {tie.axis: every[tie.axis] for tie in signature.ties}


def stored(demand: Demand, strict: bool = False) -> rules.Demand:
    program = printing.Program()
    test, sides = program.add(demand.test(strict)), tuple(map(program.add, demand.sides))
    needs = EQUAL if strict and demand.words == BROADCAST else demand.words
    return rules.Demand(demand.node, needs, program.steps, sides, test, _words(demand))


def meets_empty(broken: rules.Condition, at: Mapping[str, int]) -> bool:
    return isinstance(broken, rules.Demand) and any(broken.values(at)[side] == 0 for side in broken.sides)


def _words(demand: Demand) -> str:
    a, b = map(sizes.substitution({}, strict=True), demand.sides)
    if demand.words in (EQUAL, BROADCAST, AT_LEAST):
        a, b = printing.sides(a - b)
    verb = {EQUAL: "is exactly", BROADCAST: "is exactly", AT_LEAST: "is at least"}.get(
        demand.words, "is a multiple of"
    )
    if isinstance(a, int) and not isinstance(b, int):
        a, b, verb = b, a, verb.replace("least", "most").replace("is a multiple of", "divides")
    words = (
        f"{printing.text(a)} {verb} {printing.text(b)}"
        if demand.when == 1 and len(list(sizes.atoms(a, b))) < 12
        else ""
    )
    return words if len(words) < 200 else ""


def tied(request: Request, reading: Reading, masks: Collection[str]) -> Request:
    """With the ties that the graph demands, and its caches. The axes in `masks` are as short as they may be."""
    signature = request.signature
    waiting = [each for each in reading.demands if each.when == 1 and len(sizes.axes(*each.sides)) > 1]
    apply = sizes.substitution(in_free_axes(signature), strict=True)
    for demand in waiting * 2:  # A tie can make an earlier demand simple enough to solve.
        gap = apply(demand.sides[0]) - apply(demand.sides[1])
        if len(sizes.axes(gap)) < 2 or not sizes.known(gap):
            continue
        # An input that is given as 1 is meant to be broadcast.
        ones = {axis for axis in sizes.axes(gap) if request.high(axis) == 1 and demand.words == BROADCAST}
        if ones and ones != sizes.axes(gap):
            continue
        found, limits = list[tuple[str, Dim]](), [gap] if demand.words == AT_LEAST else []
        if demand.words in (EQUAL, BROADCAST):
            found += _solutions(gap)
            limits += (each.args[0] - each.args[1] for each in sizes.atoms(gap) if each.op in ("min", "max"))
        found += (each for limit in limits for each in _solutions(limit) if each[0] in masks)

        def awkward(
            solution: tuple[str, Dim], order: Sequence[str] = signature.all_axes
        ) -> tuple[object, ...]:
            axis, value = solution
            negative = any(factor < 0 for term, factor in sizes.terms(value).items() if term)
            return request.high(axis) is not None, negative, axis in request.dims, -order.index(axis)

        for axis, value in sorted(found, key=awkward):
            with contextlib.suppress(UsageError):  # It cannot be said in the arithmetic of --dim.
                wider = signature.tied([Tie(axis, _bare(printing.text(value)))])
                signature, apply = wider, sizes.substitution(in_free_axes(wider), strict=True)
                break
    return replace(request, signature=replace(signature, caches=_caches(signature, reading)))


def _bare(text: str) -> str:
    """Without parentheses around all of it."""
    depths = itertools.accumulate((each == "(") - (each == ")") for each in text[:-1])
    return text[1:-1] if text.startswith("(") and all(depths) else text


def _solutions(gap: Dim) -> Iterator[tuple[str, Dim]]:
    """Each axis that the others determine, where the gap is 0."""
    for term, factor in sizes.terms(gap).items():
        if len(term) == 1 and term[0].op == "axis":
            rest = gap - sizes.of(term[0]) * factor
            value = sizes.divide(-rest, factor)
            if term[0].name not in sizes.axes(rest) and value * factor == -rest and sizes.axes(value):
                yield term[0].name, value


def _caches(signature: Signature, reading: Reading) -> tuple[str, ...]:
    """The axes of float inputs that come out again, in the same place, with another axis added."""
    apply, found = sizes.substitution(in_free_axes(signature), strict=True), set[str]()
    floats = [each for each in signature.inputs if "float" in each.dtype]
    for output in (each for findings in reading.settings.values() for each in findings.outputs.values()):
        for place, size in enumerate(output.dims or ()):
            parts = [
                term[0].name for term in sizes.terms(apply(size)) if len(term) == 1 and term[0].op == "axis"
            ]
            if parts and len(sizes.terms(apply(size))) == 2:
                same = (
                    each
                    for each in floats
                    if len(each.dims) == len(output.shape) > 2 and each.dims[place] in parts
                    if all(
                        apply(a) == apply(b)
                        for n, (a, b) in enumerate(zip(_symbols(each.dims), output.shape, strict=True))
                        if n != place
                    )
                )
                names = [str(each.dims[place]) for each in same if len(parts) > 1 or _is_state(each)]
                by_name = [axis for axis in names if any(axis in t.dims and _is_state(t) for t in floats)]
                found.update(by_name or (names if len(set(names)) == 1 else ()))
    return tuple(axis for axis in signature.axes if axis in found)


def _is_state(tensor: axes.Tensor) -> bool:
    """Where two inputs are joined alike, only the name tells which is the past."""
    return any(word in tensor.name.lower() for word in ("past", "cache"))


def tensor_bytes(reading: Reading, signature: Signature, outputs: Sequence[axes.Tensor]) -> rules.Demand:
    """The sizes of all inputs and of all outputs, as its two sides. An output sized by data counts as 0."""
    types = {each.name: np.dtype(each.dtype or "float32").itemsize for each in outputs}
    inputs = sum(
        sizes.product(_symbols(each.dims)) * np.dtype(each.dtype).itemsize for each in signature.inputs
    )
    total: Dim = 0
    for findings in reading.settings.values():
        known = (
            (n, t.dims) for n, t in findings.outputs.items() if t.dims is not None and sizes.known(*t.dims)
        )
        total = sizes.maximum(total, sum(sizes.product(dims) * types.get(name, 4) for name, dims in known))
    return replace(stored(Demand("", AT_LEAST, (inputs, total))), words="")
