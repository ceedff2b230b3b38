"""Input data: seeded, fit for each input's role, and the same for every trial that probes a shape."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy the name bfloat16)
import numpy as np

from shapesweep.inputs.pictures import picture, resized
from shapesweep.inputs.roles import Role
from shapesweep.shapes import cases
from shapesweep.shapes.axes import Signature, Tensor
from shapesweep.shapes.cases import SAMPLE
from shapesweep.shapes.profiles import Shape

_QUICK_BLOCK = 4099
_MOST_SETTINGS = 8
_COUNTS = 16  # The values that an integer divisor takes.
_MARKED = 0.15  # The share of an input with another use that takes the values it is compared with.


@dataclass(frozen=True)
class Sample:
    """Real inputs, as one .npy file for each."""

    files: Mapping[str, Path]
    shapes: Mapping[str, Shape]


@dataclass(frozen=True)
class Pool:
    """A batch made of these `rows` of the one at `sizes` and `case`. Only the inputs in `batched` have rows."""

    sizes: Mapping[str, int]
    case: str
    rows: tuple[int, ...]
    batched: tuple[str, ...]

    def of(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {
            name: array.take(self.rows, 0) if name in self.batched else array for name, array in feeds.items()
        }


@dataclass(frozen=True)
class Recipe:
    """`ranges` (both ends included) and `values` are the user's, and win over samples and roles.

    `others` are the recipes of earlier sweeps whose failures are replayed, by the id of their data.
    `settings` are the values that each --profile fixes, as cases.
    """

    signature: Signature
    roles: Mapping[str, Role]
    seed: int = 0
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    values: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    samples: tuple[Sample, ...] = ()
    others: Mapping[str, Recipe] = field(default_factory=dict)
    settings: tuple[str, ...] = ()

    def has(self, case: str) -> bool:
        """Whether it can make the case's data, itself or through one of `others`."""
        return cases.source(case)[1] in ("", *self.others)

    @property
    def cases(self) -> list[str]:
        """The settings of the flags that shapes are probed with, as `flag=1`."""
        return list(
            dict.fromkeys(case for place in range(len(self.settings) or 1) for case in self.cases_of(place))
        )

    @property
    def fixed_flags(self) -> str:
        """The flags that have one value in every probe."""
        flags = [name for name in self.values if self.roles[name].kind == "flag"]
        varied = {name for name in flags if any(cases.values(each, name) for each in self.settings)}
        return cases.of_values({name: self.values[name] for name in flags if name not in varied})

    def cases_of(self, place: int) -> list[str]:
        """The settings of the flags for the --profile at this position among those given."""
        own = self.settings[place] if place < len(self.settings) else ""
        open_flags = (n for n, role in self.roles.items() if role.kind == "flag" and n not in self.values)
        flags = {name: self.roles[name].values for name in open_flags if not cases.values(own, name)}
        if math.prod(map(len, flags.values())) <= _MOST_SETTINGS:
            settings = [
                dict(zip(flags, values, strict=True)) for values in itertools.product(*flags.values())
            ]
        else:
            first, last = ({name: values[end] for name, values in flags.items()} for end in (0, -1))
            settings = [first, last, *({**last, name: value} for name in flags for value in flags[name][:-1])]
        words = ([own, *(f"{name}={n}" for name, n in each.items())] for each in settings)
        return list(dict.fromkeys(",".join(filter(None, each)) for each in words))

    def companions(self, sizes: Mapping[str, int], case: str) -> list[str]:
        """The cases that must be run beside this one.

        Patterns follow one another until any two rows have differed. A padded row hides what is wrong at its end,
        and a whole one hides an engine that takes no notice of the lengths.
        """
        if case.startswith(SAMPLE) or cases.padding(case) or cases.source(case)[1]:
            return []
        found = []
        if (pattern := cases.pattern(case)) is not None:
            rows = sizes[self.signature.axes[self.signature.batch or 0]]
            if cases.POOLED_ROWS ** (pattern + 1) < rows:
                found.append(cases.arranged(case, pattern + 1))
        for tensor in self.signature.inputs:
            if tensor.name in self.values or tensor.name in self.ranges:
                continue
            role, shape = self.roles[tensor.name], tensor.shape(sizes)
            if role.kind == "length" and role.axes:
                found.append(cases.with_padding(case, cases.PADDED))
                if math.prod(shape) > 1:
                    found.append(cases.with_padding(case, cases.UNPADDED))
            elif role.kind in ("mask", "padding") and math.prod(shape) > 1 and not pattern:
                hidden = self._kept(shape, case).min() < shape[-1] or (pattern == 0 and shape[-1] > 1)
                if hidden:
                    found.append(cases.with_padding(case, cases.UNPADDED))
        return list(dict.fromkeys(found))

    def within(self, chosen: Mapping[str, Sequence[float]] | None) -> Recipe:
        """With the ranges that a sweep chose for its images."""
        more = {name: (low, high) for name, (low, high) in (chosen or {}).items()}
        return replace(self, ranges={**more, **self.ranges})

    def pool(self, sizes: Mapping[str, int], case: str) -> Pool | None:
        """Where an arranged case takes its rows from. Each pattern tells rows apart by one digit of their index."""
        if (own := cases.pool_of(case)) is None or self.signature.batch is None:
            return None
        batch = self.signature.axes[self.signature.batch]
        index, pattern = np.arange(sizes[batch]), cases.pattern(case) or 0
        digit = index // cases.POOLED_ROWS**pattern if pattern else 0
        rows = (index + digit + pattern + sizes[batch]) % cases.POOLED_ROWS
        batched = tuple(each.name for each in self.signature.inputs if each.dims[:1] == (batch,))
        point = self.signature.point({**sizes, batch: cases.POOLED_ROWS})
        return Pool(self.signature.sizes(point), own, tuple(rows.tolist()), batched)

    def feeds(self, sizes: Mapping[str, int], case: str = "", quick: bool = False) -> dict[str, np.ndarray]:
        """`quick` gives floats that are only good for testing shapes."""
        if pool := self.pool(sizes, case):
            return pool.of(self.feeds(pool.sizes, pool.case, quick))
        case, data = cases.source(case)
        if data:
            return self.others[data].feeds(sizes, case, quick)
        case, draw = cases.split(case)
        own = self.samples[int(case.removeprefix(SAMPLE))] if case.startswith(SAMPLE) else None
        feeds = {}
        for tensor in self.signature.inputs:
            shape = tensor.shape(sizes)
            rng = np.random.default_rng([self.seed, draw, zlib.crc32(tensor.name.encode()), *shape])
            if fixed := cases.values(case, tensor.name) or self.values.get(tensor.name):
                array = np.resize(np.array(fixed), shape)
            elif own and tensor.name in own.files:
                array = np.load(own.files[tensor.name], allow_pickle=False)
            else:
                array = self._make(tensor, sizes, cases.redrawn(case, draw), rng, quick)
            feeds[tensor.name] = np.asarray(array).astype(tensor.dtype, copy=False)
        return feeds

    def _make(
        self, tensor: Tensor, sizes: Mapping[str, int], case: str, rng: np.random.Generator, quick: bool
    ) -> np.ndarray:
        role, shape = self.roles[tensor.name], tensor.shape(sizes)
        span = self.ranges.get(tensor.name)
        if role.kind == "shape":
            return np.reshape(tensor.numbers(sizes), shape)
        if role.kind == "flag":
            return np.full(shape, role.values[0])
        if not math.prod(shape):
            return np.zeros(shape)
        real = [each.files[tensor.name] for each in self.samples if tensor.name in each.files]
        usable = real and span is None and not quick and _adaptable(role)
        if usable and (adapted := _adapted(real, shape, role, rng)) is not None:
            return adapted
        if role.kind in ("normal", "image"):
            array = _spread(_floats(role, shape, rng, quick), span, tensor.dtype)
            if span:
                return array
            return _marked(array if role.least is None else np.abs(array) + role.least, role, rng)
        if span and math.ceil(span[0]) > span[1]:
            return rng.uniform(*span, shape)
        if span:
            return rng.integers(math.ceil(span[0]), math.floor(span[1]), shape, endpoint=True)
        return _marked(self._integers(role, shape, sizes, case, rng), role, rng)

    def _integers(
        self, role: Role, shape: Shape, sizes: Mapping[str, int], case: str, rng: np.random.Generator
    ) -> np.ndarray:
        limit, *described = (
            sizes[each] if isinstance(each, str) else each for each in (role.limit, *role.axes)
        )
        if role.kind in ("mask", "padding"):
            kept = np.arange(shape[-1]) < self._kept(shape, case).reshape((-1,) + (1,) * (len(shape) - 1))
            return np.broadcast_to(kept == (role.kind == "mask"), shape).copy()
        if role.kind == "length" and described:
            lengths = self._lengths(math.prod(shape), described[0] or 0, case)
            return np.minimum(lengths, limit - 1 if limit else lengths).reshape(shape)
        if role.kind == "size":
            return np.broadcast_to(np.array(described), shape).copy()
        if role.kind == "position":
            masks = [t.shape(sizes)[-1] for t in self.signature.inputs if self.roles[t.name].kind == "mask"]
            positions = np.arange(shape[-1]) + max(max(masks, default=0) - shape[-1], 0)
            # Not held inside their table: a sequence that outruns it fails in production too.
            return np.broadcast_to(positions, shape).copy()
        if role.columns:
            return _cells(role, shape, rng)
        least = math.ceil(role.least or 0)
        usual = least + _COUNTS if least else 2
        return rng.integers(least, max(limit or usual, least + 1), shape)

    def _kept(self, mask: Shape, case: str) -> np.ndarray:
        return self._lengths(mask[0] if len(mask) > 1 else 1, mask[-1], case)

    def _lengths(self, rows: int, size: int, case: str) -> np.ndarray:
        """Seeded by the sizes and the draw alone, so that masks and lengths agree."""
        if size < 2 or cases.padding(case) == cases.UNPADDED:
            return np.full(rows, size)
        rng = np.random.default_rng([self.seed, rows, size, cases.split(case)[1]])
        kinds = {role.kind for role in self.roles.values()}
        # A very short text shows best whether padding leaks in. Strided layers need more than that.
        lengths = rng.integers((size + 1) // 2, size, rows)
        if "index" in kinds and not kinds & {"length", "image"}:
            lengths[-1] = 1 if rows > 1 else int(size ** rng.random())
        # Graphs often size a mask by the longest row, so they may well refuse a padded case.
        if (rows > 1 or "length" in kinds) and cases.padding(case) != cases.PADDED:
            lengths[0] = size
        return lengths

    def unmasked(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray] | None:
        """The same inputs with nothing masked out. None if nothing is."""
        masks = {
            name: role.kind == "mask" for name, role in self.roles.items() if role.kind in ("mask", "padding")
        }
        if all((feeds[name] == kept).all() for name, kept in masks.items()):
            return None
        return {**feeds, **{name: np.full_like(feeds[name], kept) for name, kept in masks.items()}}


def _floats(role: Role, shape: Shape, rng: np.random.Generator, quick: bool) -> np.ndarray:
    if math.prod(shape) == 1:
        return rng.uniform(0.5, 1.5, shape)  # Lone numbers are mostly scales and step sizes.
    if quick:
        return np.resize(rng.standard_normal(_QUICK_BLOCK, np.float32), shape)
    if role.kind != "image":
        return rng.standard_normal(shape, np.float32)
    return picture(shape, tuple(map(int, role.axes)), role.sampled, rng)


def _marked(array: np.ndarray, role: Role, rng: np.random.Generator) -> np.ndarray:
    """With each of the role's marks, as far as there is room. An input with no other use holds nothing else."""
    if not role.marks:
        return array
    flat = np.array(array, np.result_type(array, *role.marks)).ravel()
    count = flat.size if role.categorical else rng.binomial(flat.size, _MARKED)
    flat[rng.permutation(flat.size)[:count]] = np.resize(rng.permutation(role.marks), count)
    return flat.reshape(array.shape)


def _cells(role: Role, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Rows of indices, each column within its table. None repeats while there is room, as a scatter needs."""
    limits, rows = [max(each, 1) for each in role.columns], math.prod(shape[:-1])
    room = min(math.prod(limits), 2**62)
    if room < math.prod(limits) or rows > room:
        return rng.integers(0, limits, shape)
    return np.stack(np.unravel_index(rng.choice(room, rows, replace=False), limits), -1).reshape(shape)


def _spread(unit: np.ndarray, span: tuple[float, float] | None, dtype: str) -> np.ndarray:
    """Maps standard normal values into a range, where there is one."""
    span = span or ((0, 255) if dtype == "uint8" else None)
    if span is None:
        return unit
    low, high = span
    return np.clip(low + (high - low) / (1 + np.exp(-1.7 * unit)), low, high)


def _adaptable(role: Role) -> bool:
    """Masks, lengths, positions and indices into another input are only true at their own shape."""
    return role.kind in ("normal", "image", "index", "other") and not isinstance(role.limit, str)


def _adapted(files: list[Path], shape: Shape, role: Role, rng: np.random.Generator) -> np.ndarray | None:
    """Real rows in turn: images are resized, and anything else is cut or repeated."""
    arrays = [array for file in files if (array := np.load(file, mmap_mode="r", allow_pickle=False)).size]
    if not arrays:
        return None
    if len(shape) < 2:
        return np.resize(arrays[0], shape)
    pool = [row for array in arrays for row in array]
    first = int(rng.integers(len(pool)))
    rows = []
    for index in range(shape[0]):
        row = pool[(first + index) % len(pool)]
        if role.kind == "image":
            row = resized(np.asarray(row, np.float32), shape[1:])
        else:
            wrapped = (np.arange(want) % had for want, had in zip(shape[1:], row.shape, strict=True))
            row = row[np.ix_(*wrapped)]
        # When the samples run out they are shifted, so that no two rows are alike.
        along = int(role.axes[-1]) - 1 if role.kind == "image" else 0
        rows.append(np.roll(row, index // len(pool) * max(row.shape[along] // (shape[0] + 1), 1), along))
    return np.stack(rows)
