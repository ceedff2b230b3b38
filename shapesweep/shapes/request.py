"""From --min, --opt, --max and --dim to the envelope that the user asks about."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from shapesweep.errors import UsageError
from shapesweep.shapes import expressions, text
from shapesweep.shapes.axes import Misfit, Signature, Tie
from shapesweep.shapes.profiles import Box
from shapesweep.shapes.rules import Condition, Envelope, Listed, Period, Sum

MAX_SIZES_ON_AN_AXIS = 2_000_000
_REEXPORT = (
    " If it should vary, export the model again with that axis dynamic: `dynamic_shapes` or `dynamic_axes` in "
    "torch.onnx.export, or `dynamic=True` in Ultralytics."
)

Sizes = dict[str, int]


@dataclass(frozen=True)
class Request:
    """Sizes by axis name. A repeated option gives alternatives, and any of them may leave axes out."""

    signature: Signature
    mins: tuple[Sizes, ...] = ()
    opts: tuple[Sizes, ...] = ()
    maxes: tuple[Sizes, ...] = ()
    dims: Mapping[str, Sequence[int]] = field(default_factory=dict)
    whole: bool = False  # The nth of `mins`, `opts` and `maxes` are one profile, and do not combine.

    def low(self, axis: str) -> int | None:
        """The smallest size asked for, if one was."""
        if axis in self.dims:
            return self.dims[axis][0]
        return min((each[axis] for each in self.mins if axis in each), default=None)

    def high(self, axis: str) -> int | None:
        if axis in self.dims:
            return self.dims[axis][-1]
        return max((each[axis] for each in self.maxes if axis in each), default=None)

    @property
    def assumed(self) -> list[str]:
        """The axes whose minimum is ours to choose."""
        return [axis for axis in self.signature.axes if self.low(axis) is None]

    def envelope(self) -> Envelope:
        """Raises UsageError if sizes are missing or contradict each other. We assume minimums of 1, or 0."""
        signature = self.signature
        known = {axis: size for axis in signature.all_axes if (size := self.high(axis)) is not None}
        if missing := [axis for axis in signature.axes if axis not in known]:
            names = [signature.labels[axis] for axis in missing]
            raise UsageError(
                f"No maximum was given for {text.joined([repr(name) for name in names])}. "
                f"Give {text.template(signature, known)}, or --dim '{names[0]}=LOW..HIGH'."
            )
        lows, conditions = [], self._tied_limits()
        for axis in signature.axes:
            opts = [each[axis] for each in self.opts if axis in each]
            name, low, high = signature.labels[axis], self.low(axis), known[axis]
            low = min(int(axis not in signature.caches), high, *opts) if low is None else low
            if low > high:
                raise UsageError(f"The minimum of '{name}' ({low}) is above its maximum ({high}).")
            if outside := [size for size in opts if not low <= size <= high]:
                raise UsageError(f"--opt gives '{name}' {outside[0]}, outside its range {low}..{high}.")
            sizes = self.dims.get(axis, range(low, high + 1))
            if len(sizes) > MAX_SIZES_ON_AN_AXIS:
                raise UsageError(
                    f"Axis '{name}' spans {len(sizes):,} sizes, and {MAX_SIZES_ON_AN_AXIS:,} is the most. "
                    f"Give it a step, as in --dim '{name}=1024..{high}:1024'."
                )
            conditions += _thinning(axis, sizes)
            lows.append(low)
        envelope = Envelope(Box(tuple(lows), signature.point(known)), tuple(conditions))
        for axis, size in signature.sizes(envelope.box.max).items():
            if size > text.MAX_SIZE:
                raise UsageError(f"Axis '{axis}' would reach {size}, and {text.MAX_SIZE} is the most.")
        return envelope

    def _tied_limits(self) -> list[Condition]:
        limits: list[Condition] = []
        for tie in self.signature.ties:
            limits.append(Sum((tie.axis,), ">=", self.low(tie.axis) or 0))
            if (high := self.high(tie.axis)) is not None:
                limits.append(Sum((tie.axis,), "<=", high))
            limits += _thinning(tie.axis, self.dims.get(tie.axis, range(0)))
        return limits


def _thinning(axis: str, sizes: Sequence[int]) -> list[Condition]:
    if not isinstance(sizes, range):
        return [Listed(axis, frozenset(sizes), True)]
    return [Period(axis, sizes.step, frozenset({sizes.start % sizes.step}))] if sizes.step > 1 else []


def separated(signature: Signature, typed: Sequence[text.ShapeLike]) -> tuple[Signature, dict[str, str]]:
    """With a new axis wherever a shape gives one name a second size. Also gives the old name of each."""
    seen: dict[tuple[str, int], list[int | None]] = {}
    for number, given in enumerate(typed):
        with contextlib.suppress(Misfit):
            for name, shape in (
                {} if text.by_axis(given, signature) else text.resolve(given, signature)
            ).items():
                for place, size in enumerate(shape):
                    seen.setdefault((name, place), [None] * len(typed))[number] = size
    groups: dict[str, dict[str, list[int | None]]] = {}
    inputs = []
    for tensor in signature.inputs:
        dims = list(tensor.dims)
        for place, dim in enumerate(dims):
            if isinstance(dim, str) and (own := seen.get((tensor.name, place))):
                named = groups.setdefault(dim, {dim: own})
                alike = (
                    n
                    for n in named
                    if all(None in pair or pair[0] == pair[1] for pair in zip(named[n], own, strict=True))
                )
                dims[place] = next(alike, f"{tensor.name}[{place}]")
                named.setdefault(str(dims[place]), own)
        inputs.append(replace(tensor, dims=tuple(dims)))
    renamed = {new: old for old, named in groups.items() for new in named if new != old}
    return replace(signature, inputs=tuple(inputs)), renamed


def read(
    signature: Signature,
    mins: Sequence[text.ShapeLike] = (),
    opts: Sequence[text.ShapeLike] = (),
    maxes: Sequence[text.ShapeLike] = (),
    dims: Sequence[str] = (),
    profiles: Sequence[Mapping[str, text.ShapeLike]] = (),
) -> Request:
    """--dim wins over the other three, and a later --dim over an earlier one."""
    spans: dict[str, Sequence[int]] = {}
    ties = {tie.axis: tie for tie in _ties_in_names(signature)}
    for each in dims:
        axis, sizes = _dim(each, signature)
        spans.pop(axis, None), ties.pop(axis, None)
        if isinstance(sizes, str):
            ties[axis] = Tie(axis, sizes)
        else:
            spans[axis] = sizes
    if profiles:
        ends = {
            end: tuple(_of_profile(each, end, signature) for each in profiles)
            for end in ("min", "opt", "max")
        }
        return Request(
            signature.tied(ties.values()), ends["min"], ends["opt"], ends["max"], spans, whole=True
        )
    return Request(
        signature.tied(ties.values()),
        _alternatives("--min", mins, signature),
        _alternatives("--opt", opts, signature),
        _alternatives("--max", maxes, signature),
        spans,
    )


def _of_profile(profile: Mapping[str, text.ShapeLike], end: str, signature: Signature) -> Sizes:
    """As for trtexec, an opt that is left out is the maximum, and a minimum that is left out is the opt."""
    wider = {"min": "opt", "opt": "max"}.get(end)
    outer = _of_profile(profile, wider, signature) if wider else {}
    (own,) = _alternatives(f"--{end}", [profile[end]], signature) if end in profile else ({},)
    if above := [axis for axis in own if own[axis] > outer.get(axis, own[axis])]:
        raise UsageError(f"A profile's {end} is above its {wider} on '{above[0]}': {dict(profile)}.")
    return outer | own


def _alternatives(option: str, given: Sequence[text.ShapeLike], signature: Signature) -> tuple[Sizes, ...]:
    """Repeats that name other inputs complete each other; those that name the same ones are alternatives."""
    groups: list[dict[str, tuple[int, ...]]] = []
    named: list[dict[str, int]] = []
    try:
        for each in given:
            sizes = text.by_axis(each, signature)
            own, values = (named, sizes) if sizes else (groups, text.resolve(each, signature))
            if own and not own[-1].keys() & values.keys():
                own[-1].update(values)  # type: ignore[arg-type]
            else:
                own.append(values)  # type: ignore[arg-type]
        return (*map(signature.read, groups), *named)
    except Misfit as problem:
        raise UsageError(
            f"{option}: {problem}.{_REEXPORT if 'is fixed at' in str(problem) else ''}"
        ) from None


def _dim(given: str, signature: Signature) -> tuple[str, Sequence[int] | str]:
    name, equals, value = (part.strip() for part in given.rpartition("="))
    if not (name and equals and value):
        raise UsageError(
            f"Cannot read --dim '{given}'. Write batch=1..8, height=512..704:32, batch=1,2,4 or total=past+seq."
        )
    stored = {label: axis for axis, label in signature.labels.items()}
    axis, value = signature.axis(name), text.renamed(value, stored)
    sizes: Sequence[int]
    if span := re.fullmatch(r"([0-9]{1,10})\s*\.\.\s*([0-9]{1,10})(?:\s*:\s*([0-9]{1,10}))?", value):
        low, high, step = int(span[1]), int(span[2]), int(span[3] or 1)
        if low > high:
            raise UsageError(f"--dim '{given}': the minimum ({low}) is above the maximum ({high}).")
        if step == 0:
            raise UsageError(f"--dim '{given}': the step must be at least 1.")
        sizes = range(low, high + 1, step)
    elif re.fullmatch(r"[\[(]?\s*[0-9]{1,10}(\s*,\s*[0-9]{1,10})*\s*,?\s*[\])]?", value):
        listed = sorted(set(map(int, re.findall("[0-9]+", value))))
        sizes = listed if len(listed) > 1 else range(listed[0], listed[0] + 1)
    elif expressions.compiled(value, signature.all_axes).names:
        return axis, value
    else:
        raise UsageError(f"--dim '{given}' names no other axis. For a range, write {name}=LOW..HIGH.")
    return axis, sizes


def _ties_in_names(signature: Signature) -> list[Tie]:
    """Exporters name some axes by formula. `past + 1` is left out: they write it for `past + seq` too."""
    plain = tuple(axis for axis in signature.all_axes if axis.isidentifier())
    ties = []
    for axis in signature.all_axes:
        try:
            names = [] if axis in plain else expressions.compiled(axis, plain).names
        except UsageError:
            continue
        if len(names) > 1 or (names and "*" in axis):
            ties.append(Tie(axis, axis))
    return ties
