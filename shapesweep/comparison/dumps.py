"""Tensors as an application dumps them: .npy, .npz, raw bytes or printed numbers. Nothing here unpickles."""

from __future__ import annotations

import codecs
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np

from shapesweep.comparison import printed
from shapesweep.errors import UsageError, unknown
from shapesweep.inputs import samples
from shapesweep.shapes.axes import Tensor
from shapesweep.shapes.text import joined, shape_text

_TEXT = (".txt", ".csv", ".tsv", ".log", ".json")

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Dump:
    """`values` have the output's shape, or are flat if `partial`.

    Printed ones were rounded to the nearest `step`, and to this many significant `digits`. 0 means neither.
    """

    values: np.ndarray
    step: float = 0.0
    digits: int = 0
    partial: bool = False
    note: str = ""

    def nearest_to(self, want: np.ndarray) -> np.ndarray:
        """The values, each moved towards `want` by as much as printing may have rounded away."""
        if not (self.step or self.digits) or self.values.shape != want.shape or want.dtype.kind != "f":
            return self.values
        with np.errstate(all="ignore"):
            last_digit = 10 ** (np.floor(np.log10(np.abs(self.values))) + 1 - self.digits)
            steps = np.maximum(self.step, last_digit if self.digits else 0)
            return self.values + np.nan_to_num(np.clip(want - self.values, -steps / 2, steps / 2))


def _parsed(numbers: Sequence[str]) -> Dump:
    values = np.array(list(map(float, numbers)))
    return Dump(values, printed.finest_step(numbers), printed.significant_digits(numbers))


def named(argument: str, names: Sequence[str], what: str) -> tuple[str, Path]:
    """Reads `FILE` or `NAME=FILE`. The name is '' if none is given, and the file's is none of these."""
    path = Path(argument)
    if not path.exists() and "=" in argument:
        name = next((each for each in names if argument.startswith(f"{each}=")), argument.partition("=")[0])
        if name not in names:
            raise unknown(what, name, names)
        path = Path(argument[len(name) + 1 :])
    else:
        name = path.stem if path.stem in names else ""
    if not path.exists():
        raise UsageError(f"The {what} file {path} does not exist.")
    return name, path


def read_outputs(
    arguments: Sequence[str], expected: Arrays, ragged: set[str], partial: bool
) -> dict[str, Dump]:
    """By output name. The `ragged` outputs may have another number of rows than expected."""
    dumps: dict[str, Dump] = {}
    for argument in arguments:
        name, given = named(argument, list(expected), "output")
        for path in sorted(given.glob("[!.]*")) if given.is_dir() else [given]:
            own = named(str(path), list(expected), "output")[0] if given.is_dir() else name
            try:
                found = _read(path, {own: expected[own]} if own else expected, ragged, partial)
            except UsageError as problem:
                raise UsageError(f"Cannot use the outputs in {path}: {problem}") from None
            if twice := found.keys() & dumps.keys():
                raise UsageError(
                    f"Output '{min(twice)}' is given twice. Say which file is which, as NAME=FILE."
                )
            dumps |= found
    if not dumps:
        raise UsageError("--outputs holds no files.")
    return dumps


def read_input(path: Path, tensor: Tensor, sizes: Mapping[str, int]) -> np.ndarray:
    """Raw bytes in the input's own type, or printed numbers. One axis at most may be left out of `sizes`."""
    data = _bytes(path)
    if (text := _text(path, data)) is not None:
        ways = [
            _parsed(each).values for own in printed.readings(text, [tensor.name]).values() for each in own
        ]
    else:
        ways = [] if len(data) % np.dtype(tensor.dtype).itemsize else [np.frombuffer(data, tensor.dtype)]
    shape = [sizes.get(dim, -1) if isinstance(dim, str) else dim for dim in tensor.dims]
    if shape.count(-1) > 1:
        raise UsageError(
            f"{path} does not say what shape input '{tensor.name}' ({tensor}) has. Give --shape."
        )
    known = abs(math.prod(shape))
    for values in ways:
        if values.size == known or (-1 in shape and known and not values.size % known):
            return values.reshape(shape)
    wanted = shape_text(dim if size < 0 else size for dim, size in zip(tensor.dims, shape, strict=True))
    raise UsageError(f"{path} does not hold the {wanted} {tensor.dtype} values of input '{tensor.name}'.")


def _bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if not data:
        raise UsageError(f"{path.name} is empty.")
    return data


def _text(path: Path, data: bytes) -> str | None:
    text = printed.decoded(data)
    raw = path.suffix.lower() in (".bin", ".raw")
    # PowerShell redirects output as UTF-16, under any name.
    if text is None and not raw and (path.suffix.lower() in _TEXT or data.startswith(codecs.BOM_UTF16_LE)):
        raise UsageError(
            f"{path.name} is not UTF-8 text. Save it as UTF-8, or name it .bin if it is raw bytes."
        )
    # A few raw bytes can pass for text by chance.
    return None if raw and len(data) <= 32 else text


def _read(path: Path, expected: Arrays, ragged: set[str], partial: bool) -> dict[str, Dump]:
    data = _bytes(path)
    if path.suffix.lower() in (".pt", ".pth", ".pkl", ".pickle"):
        raise UsageError("pickles are never loaded. Save a .npy instead.")
    if path.suffix.lower() in (".npy", ".npz") or data.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        return _arrays(samples.load_arrays(path), expected, ragged, partial)
    if (text := _text(path, data)) is None:
        return _raw(data, expected, partial)
    sections = printed.readings(text, list(expected))
    if not sections:
        raise UsageError("it holds no numbers.")
    dumps: dict[str, Dump] = {}
    for name, ways in sections.items():
        takers = {name: expected[name]} if name else {n: a for n, a in expected.items() if n not in sections}
        if takers:  # Numbers before the first label are a log's own.
            dumps |= _flat(list(map(_parsed, ways)), takers, partial)
    return dumps


def _arrays(arrays: Arrays, expected: Arrays, ragged: set[str], partial: bool) -> dict[str, Dump]:
    dumps: dict[str, Dump] = {}
    for key, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise UsageError(f"'{key}' is not an array of numbers.")
        if key not in expected and len(arrays) > 1 and not key.startswith("arr_"):
            raise unknown("output", key, expected)
        array = array.astype(array.dtype.newbyteorder("="))
        free = {n: a for n, a in expected.items() if n not in dumps and n not in arrays}
        takers = {key: expected[key]} if key in expected else free
        alike = [n for n, a in takers.items() if a.shape == array.shape]
        alike = alike or [n for n, a in takers.items() if n in ragged and a.shape[1:] == array.shape[1:]]
        # If all the outputs are given, they are taken to come in the model's order.
        if len(alike) == 1 or (alike and len(arrays) == len(expected)):
            dumps[alike[0]] = Dump(array)
        else:
            dumps |= _flat([Dump(array.ravel())], takers, partial)
    return dumps


def _flat(ways: Sequence[Dump], takers: Arrays, partial: bool) -> dict[str, Dump]:
    """The first reading that has as many values as one output, or as all of them end to end."""
    for way in ways:
        fitting = [name for name, array in takers.items() if array.size == way.values.size]
        if len(fitting) > 1:
            raise UsageError(f"it could be {joined(fitting, 'or')}. Say which, as {fitting[0]}=FILE.")
        names = fitting or list(takers)
        ends = np.cumsum([takers[name].size for name in names])
        if names and ends[-1] == way.values.size:
            parts = zip(names, np.split(way.values, ends[:-1]), strict=True)
            return {n: replace(way, values=part.reshape(takers[n].shape)) for n, part in parts}
    count = ways[0].values.size
    longer = [name for name, array in takers.items() if array.size > count]
    if partial and len(longer) == 1:
        return {longer[0]: replace(ways[0], partial=True)}
    raise _misfit(f"{count:,} values", takers, bool(longer))


def _misfit(held: str, takers: Arrays, shorter: bool) -> UsageError:
    wanted = [f"'{name}' has {a.size:,} {a.dtype} ({shape_text(a.shape)})" for name, a in takers.items()]
    hint = " If these are an output's first values, give it as NAME=FILE with --partial." if shorter else ""
    return UsageError(
        f"it holds {held}, but at this input {joined(wanted[:8]) or 'no output is left'}.{hint}"
    )


def _is_bf16(data: bytes, want: np.ndarray) -> bool:
    """The reference returns a bf16 output as fp32, so only its values tell."""
    with np.errstate(all="ignore"):
        narrow, half = (
            np.nan_to_num(np.abs(np.frombuffer(data, each).astype(np.float64) - want.ravel())).sum()
            for each in (ml_dtypes.bfloat16, np.float16)
        )
        exact = np.array_equal(want.astype(ml_dtypes.bfloat16).astype(want.dtype), want, equal_nan=True)
    return exact and narrow < half


def _raw(data: bytes, expected: Arrays, partial: bool) -> dict[str, Dump]:
    """In the outputs' own types if the size allows, or else in another width. Always little-endian."""
    fitting = {name: a.dtype for name, a in expected.items() if a.nbytes == len(data)}
    if not fitting and sum(array.nbytes for array in expected.values()) == len(data):
        starts = np.cumsum([0, *(array.nbytes for array in expected.values())])
        return {
            name: Dump(np.frombuffer(data, a.dtype, a.size, start).reshape(a.shape))
            for (name, a), start in zip(expected.items(), starts, strict=False)
        }
    longer = [name for name, array in expected.items() if array.nbytes > len(data)]
    if not fitting and partial and len(longer) == 1 and not len(data) % expected[longer[0]].itemsize:
        return {longer[0]: Dump(np.frombuffer(data, expected[longer[0]].dtype), partial=True)}
    fitting = fitting or {
        name: np.dtype(f"{'f' if a.dtype.kind == 'f' else 'i'}{width}")
        for name, a in expected.items()
        for width in (2, 4, 8)
        if a.size * width == len(data)
    }
    if not fitting:
        raise _misfit(f"{len(data):,} bytes that are not UTF-8 text", expected, bool(longer))
    if len(fitting) > 1:
        raise UsageError(f"it could be {joined(list(fitting), 'or')}. Say which, as {min(fitting)}=FILE.")
    ((name, dtype),) = fitting.items()
    if dtype == np.float16 != expected[name].dtype and _is_bf16(data, expected[name]):
        values = np.frombuffer(data, ml_dtypes.bfloat16).astype(np.float32).reshape(expected[name].shape)
        return {name: Dump(values, note=f"By its size, the file for '{name}' was read as bfloat16.")}
    note = "" if dtype == expected[name].dtype else f"By its size, the file for '{name}' was read as {dtype}."
    return {name: Dump(np.frombuffer(data, dtype).reshape(expected[name].shape), note=note)}
