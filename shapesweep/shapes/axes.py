"""A model's inputs, and how the sizes of its axes turn into their shapes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from shapesweep.errors import UsageError, unknown
from shapesweep.shapes import expressions
from shapesweep.shapes.profiles import InputRange, Point, Profile, Shape

# Names that exporters put on every dynamic dimension alike. They do not make two dimensions one axis.
PLACEHOLDERS = frozenset({"?", "-1", "*", "None", "none", "unk", "unknown", "dynamic"})
_MOST_POINTS = 4096
_MOST_NAMED = 4
_UNREADABLE = re.compile(r".*(\[\d+\]|[._]\d+)|[a-z]{1,3}\d+|.*DynamicDimension.*")


def is_placeholder(name: str) -> bool:
    """Some exporters name a dynamic dimension by the size that it had, as in "2"."""
    return name in PLACEHOLDERS or name.isdigit()


@dataclass(frozen=True)
class Tensor:
    """An input or output. A dimension is a size or the name of an axis.

    For a shape tensor, `values` names the axis that each of its elements sets.
    """

    name: str
    dtype: str
    dims: tuple[int | str, ...]
    values: tuple[str, ...] = ()

    @property
    def form(self) -> tuple[int | str, ...]:
        """What a profile gives for it."""
        return self.values or self.dims

    @property
    def dynamic(self) -> bool:
        return any(isinstance(dim, str) for dim in self.form)

    def shape(self, sizes: Mapping[str, int]) -> Shape:
        return _filled(self.dims, sizes)

    def numbers(self, sizes: Mapping[str, int]) -> Shape:
        return _filled(self.form, sizes)

    def misfit(self, shape: Sequence[int]) -> str:
        """Why this input cannot have that shape, or nothing if it can."""
        if len(shape) != len(self.form):
            what = "holds" if self.values else "has rank"
            return f"input '{self.name}' {what} {len(self.form)} ({self}), but got {len(shape)}"
        if not (wrong := self._contradicted(shape)):
            return ""
        if len(shape) > 2:  # Channels first for channels last, or the reverse.
            batch, second, *middle, last = shape
            for other in ((batch, *middle, last, second), (batch, last, second, *middle)):
                if not self._contradicted(other):
                    meant = "x".join(map(str, other))
                    return f"input '{self.name}' ({self}) has its axes in another order, as in {meant}"
        index, dim = wrong[0], self.form[wrong[0]]
        return f"dimension {index} of input '{self.name}' is fixed at {dim} ({self}), but got {shape[index]}"

    def _contradicted(self, shape: Sequence[int]) -> list[int]:
        return [n for n, dim in enumerate(self.form) if isinstance(dim, int) and dim != shape[n]]

    def __str__(self) -> str:
        return " x ".join(map(str, self.form)) or "scalar"


def _filled(dims: Iterable[int | str], sizes: Mapping[str, int]) -> Shape:
    return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in dims)


@dataclass(frozen=True)
class Tie:
    """An axis whose size follows from others. `required` says the model was seen to insist on it."""

    axis: str
    expression: str
    required: bool = False

    def __str__(self) -> str:
        return f"{self.axis} = {self.expression}"


@dataclass(frozen=True)
class Signature:
    """`placeholders` holds, for each placeholder name used more than once, the axes that carry it.

    `caches` are the axes that grow from call to call, as a decoder's past does.
    """

    inputs: tuple[Tensor, ...]
    ties: tuple[Tie, ...] = ()
    placeholders: Mapping[str, tuple[str, ...]] | None = None
    caches: tuple[str, ...] = ()

    @cached_property
    def all_axes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(dim for each in self.inputs for dim in each.form if isinstance(dim, str)))

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """The free axes: those that a Point holds."""
        tied = {tie.axis for tie in self.ties}
        return tuple(axis for axis in self.all_axes if axis not in tied)

    @cached_property
    def profiled(self) -> tuple[Tensor, ...]:
        """The inputs that a profile names: the dynamic ones, or all of a static model's."""
        return tuple(each for each in self.inputs if each.dynamic) or self.inputs

    @property
    def crowded(self) -> bool:
        """It has so many inputs that shapes are better told by axis."""
        return len(self.profiled) > _MOST_NAMED and bool(self.axes)

    @cached_property
    def batch(self) -> int | None:
        """The index of the batch axis, where there seems to be one."""
        named = [axis for axis in self.axes if "batch" in axis.lower()]
        leading = [each.dims[0] for each in self.inputs if len(each.dims) > 1]
        return next((self.axes.index(axis) for axis in [*named, *leading] if axis in self.axes), None)

    @cached_property
    def spatial(self) -> list[int]:
        """The indices of the image axes; without images, of every axis but the batch."""
        others = [index for index in range(len(self.axes)) if index != self.batch]
        of_images = {dim for each in self.inputs if len(each.dims) > 3 for dim in each.dims}
        return [index for index in others if self.axes[index] in of_images] or others

    @cached_property
    def labels(self) -> dict[str, str]:
        """What to call each axis in prose: `height` for `p2o.DynamicDimension.1`. The stored names stay."""
        meanings = {} if self.batch is None else {self.axes[self.batch]: "batch"}
        for dims in (each.dims for each in self.inputs if len(each.dims) == 4):
            first = 2 if dims[1] in (1, 3, 4) else 1 if dims[3] in (1, 3, 4) else None
            for dim, word in zip(dims[first:] if first else (), ("height", "width"), strict=False):
                if isinstance(dim, str) and word not in meanings.values():
                    meanings.setdefault(dim, word)
        free = {axis: word for axis, word in meanings.items() if word not in self.all_axes}
        return {axis: free.get(axis, axis) if _UNREADABLE.fullmatch(axis) else axis for axis in self.all_axes}

    def axis(self, name: str) -> str:
        """By its stored name, its label, or a place such as `input[2]`."""
        stored = {label: axis for axis, label in self.labels.items()}
        places = {
            f"{t.name}[{i}]": d for t in self.inputs for i, d in enumerate(t.form) if isinstance(d, str)
        }
        known = {**places, **stored, **{axis: axis for axis in self.all_axes}}
        if (found := known.get(name) or known.get(name.strip("'\""))) is None:
            raise unknown("axis", name, stored)
        return found

    def input(self, name: str) -> Tensor:
        for each in self.inputs:
            if each.name == name:
                return each
        raise unknown("input", name, (each.name for each in self.inputs))

    def tied(self, ties: Iterable[Tie]) -> Signature:
        """With these ties added, in an order in which they can be worked out."""
        waiting = {tie.axis: tie for tie in (*self.ties, *ties)}
        ordered: list[Tie] = []
        while waiting:
            ready = [tie for tie in waiting.values() if not waiting.keys() & self._formula(tie).names]
            if not ready:
                raise UsageError(f"These axes depend on themselves: {'; '.join(map(str, waiting.values()))}.")
            ordered += [waiting.pop(tie.axis) for tie in ready]
        return replace(self, ties=tuple(ordered))

    def sources(self, tie: Tie) -> list[str]:
        return self._formula(tie).names

    def free(self, axes: Iterable[str]) -> set[str]:
        """The free axes that these follow from."""
        ties = {tie.axis: tie for tie in self.ties}
        return {
            each
            for axis in axes
            for each in (self.free(self.sources(ties[axis])) if axis in ties else [axis])
        }

    def _formula(self, tie: Tie) -> expressions.Expression:
        # A tied axis may be named after its own formula, as in "past + seq".
        known = tuple(a for a in self.all_axes if a != tie.axis or a.isidentifier())
        return expressions.compiled(tie.expression, known)

    def sizes(self, point: Iterable[Any]) -> dict[str, Any]:
        """The size of every axis, tied ones included. Works on columns of points too."""
        sizes = dict(zip(self.axes, point, strict=True))
        for tie in self.ties:
            sizes[tie.axis] = self._formula(tie)(sizes)
        return sizes

    def point(self, sizes: Mapping[str, int]) -> Point:
        return tuple(sizes[axis] for axis in self.axes)

    def shapes(self, point: Point) -> dict[str, Shape]:
        sizes = self.sizes(point)
        return {each.name: each.numbers(sizes) for each in self.profiled}

    def extremes(self, profile: Profile) -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
        """Min, opt and max of every axis. A tied axis may fall as a free one rises."""
        low, opt, high = (self.sizes(point) for point in profile.points)
        if any(set("-%") & set(tie.expression) for tie in self.ties):
            seen = [low, opt, high, *map(self.sizes, self._turning_points(profile))]
            low, high = ({axis: max(pick(s[axis] for s in seen), 0) for axis in opt} for pick in (min, max))
        return low, opt, high

    def _turning_points(self, profile: Profile) -> Iterable[Point]:
        """Where a tied axis may peak: at corners, or for a remainder within one period of them."""
        used = {name for tie in self.ties for name in self._formula(tie).names}
        periodic = any("%" in tie.expression for tie in self.ties)
        reach = int(_MOST_POINTS ** (1 / max(len(used), 1))) // 2 if periodic else 0
        columns = [
            {low, high, *range(low, high + 1)[:reach], *range(high, low - 1, -1)[:reach]}
            if axis in used
            else {low}
            for axis, low, high in zip(self.axes, profile.min, profile.max, strict=True)
        ]
        return itertools.islice(itertools.product(*columns), _MOST_POINTS)

    def ranges(self, profile: Profile) -> dict[str, InputRange]:
        low, opt, high = self.extremes(profile)
        return {
            each.name: InputRange(each.numbers(low), each.numbers(opt), each.numbers(high), bool(each.values))
            for each in self.profiled
        }

    def read(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The axis sizes that these shapes set. Raises Misfit for shapes that the inputs cannot have."""
        sizes: dict[str, int] = {}
        source: dict[str, str] = {}
        for name, shape in shapes.items():
            tensor = self.input(name)
            if problem := tensor.misfit(shape):
                raise Misfit(problem)
            for dim, size in zip(tensor.form, shape, strict=True):
                if isinstance(dim, str) and sizes.setdefault(dim, int(size)) != size:
                    raise Misfit(
                        f"axis '{dim}' is {sizes[dim]} in input '{source.get(dim, name)}' but {size} in "
                        f"'{name}'; dimensions that share a name must be equal"
                    )
                source.setdefault(str(dim), name)
        return sizes


class Misfit(UsageError):
    """A shape has the wrong rank, contradicts a fixed dimension, or gives one axis two sizes."""
