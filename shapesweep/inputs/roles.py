"""What each input is for, judged from what the graph does with it, and failing that from its name."""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import dataclass, replace

import numpy as np

from shapesweep.graphs.walking import Index, attribute
from shapesweep.inputs import uses
from shapesweep.shapes.axes import Signature, Tensor

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Floor", "Ceil", "ReduceMax", "ReduceProd"}
_LOGIC = {"Not", "And", "Or", *uses.COMPARISONS}
# The inputs whose values set the shape of an operator's output.
_SHAPE_SLOTS = {
    "Reshape": (1,),
    "Resize": (3,),
    "Expand": (1,),
    "Tile": (1,),
    "Pad": (1,),
    "TopK": (1,),
    "Split": (1,),
    "OneHot": (1,),
    "AffineGrid": (1,),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 4),
}
_MAX_SHAPE_VALUES = 64
_COMMON = 1.5  # Standard normal values often pass a threshold that is no further out.


@dataclass(frozen=True)
class Role:
    """`kind` is one of: normal, image, index, position, mask, padding, length, size, flag, shape, other.

    Integers stay under `limit`, which is a number or an axis. `axes` are the image's dimensions, or the
    axes that a length or a size describes. `sampled` says that the model interpolates it at chosen points.
    A flag takes each of its `values`. Other inputs stay above `least`, and take the `marks` that comparisons look
    for, or if `categorical` nothing else. `columns` are the limits along the last axis of an index.
    If it is `screened`, the graph keeps some of its values from the table, so real data may exceed `limit`.
    """

    kind: str
    limit: int | str | None = None
    axes: tuple[int | str, ...] = ()
    sampled: bool = False
    values: tuple[int, ...] = (1, 0)
    least: float | None = None
    marks: tuple[float, ...] = ()
    categorical: bool = False
    columns: tuple[int, ...] = ()
    screened: bool = False


def shape_values(tensor: Tensor, index: Index) -> int:
    """How many values it holds if it is a shape tensor, and otherwise 0."""
    fixed = [dim for dim in tensor.dims if isinstance(dim, int)]
    if tensor.dtype not in ("int32", "int64") or len(fixed) < len(tensor.dims) or len(fixed) > 1:
        return 0
    sets_shape = any(
        slot in _SHAPE_SLOTS.get(n.op_type, ()) for n, slot, _ in uses.of(tensor.name, index, _ARITHMETIC)
    )
    return math.prod(fixed) if sets_shape and math.prod(fixed) <= _MAX_SHAPE_VALUES else 0


def infer(signature: Signature, index: Index) -> dict[str, Role]:
    sampled = any(node.op_type == "GridSample" for node in index.producer.values())
    found = {}
    for tensor in signature.inputs:
        role = _bounded(_role(tensor, signature, index, sampled), tensor, index)
        found[tensor.name] = replace(role, screened=uses.is_screened(tensor.name, index))
    return found


def _bounded(role: Role, tensor: Tensor, index: Index) -> Role:
    """Adds the lower bound and the marks that the input's divisions, roots and comparisons call for."""
    if role.kind not in ("normal", "image", "index", "other") or tensor.dtype == "bool":
        return role
    is_float, least = "float" in tensor.dtype, uses.least(tensor.name, index)
    compared = list(uses.comparisons(tensor.name, index))
    equal = [value for node, value in compared if node.op_type == "Equal"]
    marks = [*equal, *(_spare(equal) if role.kind == "other" or is_float else ())]
    for value in (value for node, value in compared if node.op_type != "Equal"):
        if not is_float:
            if value > 0 or not tensor.dims:
                marks.append(math.floor(value) - 1)
            marks += [math.floor(value), math.floor(value) + 1]
        elif abs(value) > _COMMON:
            marks += [value * 0.9, value * 1.1]
    top = role.limit if isinstance(role.limit, int) else math.inf
    lowest = 0 if role.kind == "index" or tensor.dtype.startswith("u") else -math.inf
    bottom = lowest if least is None else least
    marks = [each for each in marks if bottom <= each < top and (is_float or each == int(each))]
    readers = {node.op_type for node, _, _ in uses.of(tensor.name, index)}
    only_compared = readers <= {*uses.COMPARISONS, *uses.CARRIERS, "Shape"}
    categorical = (role.kind == "other" and least is None) or (bool(equal) and only_compared)
    known = role.kind == "other" and (marks or least is not None)
    marked = tuple(dict.fromkeys(marks if is_float else map(int, marks)))
    return replace(
        role, kind="index" if known else role.kind, least=least, marks=marked, categorical=categorical
    )


def _spare(equal: list[float]) -> list[float]:
    """A value that is none of them."""
    return [next(n for n in itertools.count() if n not in equal)] if equal else []


def _role(tensor: Tensor, signature: Signature, index: Index, sampled: bool) -> Role:
    name, rank = tensor.name.lower(), len(tensor.dims)
    is_float = "float" in tensor.dtype
    if tensor.values:
        return Role("shape")
    limit = _limit(tensor, signature, index)
    if all(dim == 1 for dim in tensor.dims) and not is_float:
        branches = any(node.op_type == "If" for node, _, _ in uses.of(tensor.name, index, _LOGIC))
        if tensor.dtype == "bool" or (branches and limit is None):
            return Role("flag", values=_flag_values(tensor, index))
    last = tensor.dims[-1] if rank > 1 and not is_float else ""
    if isinstance(last, int) and (columns := uses.columns(tensor.name, rank, last, index)):
        return Role("index", columns=columns)
    may_mask = rank and limit is None and not (is_float and rank > 3)
    if may_mask and (hidden := uses.hidden_by(tensor.name, index)) is not None:
        return Role("padding" if hidden else "mask")
    if "mask" in name and rank and (not is_float or rank <= 2 or "pixel" in name):
        return Role("padding" if "pad" in name and tensor.dtype == "bool" else "mask")
    if limit is None and (is_float or tensor.dtype == "uint8") and rank in (4, 5):
        if re.search("past|cache|state", name):
            return Role("normal")
        channels_last = tensor.dims[-1] in (1, 3, 4) and tensor.dims[1] not in (1, 3, 4)
        axes = range(1, rank - 1) if channels_last else range(2, rank)
        return Role("image", axes=tuple(axes), sampled=sampled)
    if is_float and limit is None:
        return Role("normal")
    recurrent = any(n.op_type in ("LSTM", "GRU", "RNN") and s == 4 for n, s, _ in uses.of(tensor.name, index))
    if recurrent or (re.search(r"len(gth)?s?($|[^a-z])", name) and tensor.dims[1:] in ((), (1,))):
        return Role("length", limit, _described(tensor, signature)[:1])
    if "size" in name and tensor.dims[-1:] == (2,) and limit is None:
        images = [each.dims[-2:] for each in signature.inputs if len(each.dims) == 4]
        return Role("size", axes=images[0]) if images else Role("other")
    if "position" in name and "type" not in name and rank:
        return Role("position", limit)
    return Role("index", limit) if limit is not None else Role("other")


def _flag_values(tensor: Tensor, index: Index) -> tuple[int, ...]:
    """The constants that it is compared with, a value that is none of them, and both sides of each threshold."""
    if tensor.dtype == "bool":
        return 1, 0
    equal: list[int] = []
    sides: list[int] = []
    for node, slot, offset in uses.of(tensor.name, index):
        if node.op_type not in uses.COMPARISONS or (other := index.value(node.input[1 - slot])) is None:
            continue
        for value in other[np.isfinite(other)].tolist():
            if node.op_type == "Equal":
                equal.append(int(value) - offset)
            else:
                above = (node.op_type in ("Greater", "LessOrEqual")) == (slot == 0)
                last = math.floor(value) if above else math.ceil(value) - 1
                sides += [last + 1 - offset, last - offset]
    # Half of a rate or a size is a likelier value than 0 is.
    spare = (n for n in (*(each // 2 for each in equal), *range(len(equal) + 1)) if n not in equal)
    values = [*equal, *sides, *(itertools.islice(spare, 1) if equal else ())]
    least = 0 if tensor.dtype.startswith("u") else -math.inf
    return tuple(dict.fromkeys(value for value in values if value >= least)) or (1, 0)


def _described(length: Tensor, signature: Signature) -> tuple[int | str, ...]:
    """The axes that a length may describe, those of the input with the most similar name first."""
    stem = re.sub(r"_?len(gth)?s?.*", "", length.name.lower())
    others = [each for each in signature.inputs if each is not length and len(each.dims) > 1]
    others.sort(key=lambda each: not (stem and stem in each.name.lower()))
    batch = length.dims[:1] if length.dims[:1] != (1,) else ()
    dynamic = [d for each in others for d in each.dims[::-1] if isinstance(d, str) and d not in batch]
    return (*dynamic, *(each.dims[1] for each in others))


def _limit(tensor: Tensor, signature: Signature, index: Index) -> int | str | None:
    """The size of the smallest table that this input indexes."""
    sizes: list[int] = []
    axis = None
    for node, slot, offset in uses.of(tensor.name, index):
        if node.op_type == "OneHot" and slot == 0 and (depth := index.value(node.input[1])) is not None:
            sizes.append(int(depth.max()))
        if node.op_type in uses.GATHERS and slot == 1:
            table = index.constant(node.input[0])
            fed = next((each.dims for each in signature.inputs if each.name == node.input[0]), ())
            dims = tuple(table.dims) if table is not None else fed
            size = dims[attribute(node, "axis", 0)] if dims else None
            if isinstance(size, int):
                sizes.append(max(size - offset, 1))
            axis = size if isinstance(size, str) else axis
    return min(sizes, default=axis)
