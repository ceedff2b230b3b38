"""Readers of option values, in the loose forms of a command line, a TOML file or a keyword.

Each raises ValueError with the words that follow the option's name, as in "takes a path".
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shapesweep.errors import UsageError, unknown
from shapesweep.shapes import text

Reader = Callable[[Any], Any]
PathLike = str | os.PathLike[str]

# Digits after a comma, as in `0,02`, or a whole number before one with an exponent, as in `1,5e-2`.
_DECIMAL_COMMA = re.compile(r"(\d,\s*\d+|(^|[,=:\s])\d+,\s*\d+[eE][-+]?\d+)\s*(,|$)")


def option(name: str, reader: Reader, value: Any) -> Any:
    try:
        return reader(value)
    except UsageError:
        raise
    except ValueError as problem:
        raise UsageError(f"--{name.replace('_', '-')} {problem}, but got {value!r}.") from None


def many(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def words(value: Any) -> tuple[str, ...]:
    found = (word for each in many(value) for word in re.split(r"[,\s]+", str(each)))
    return tuple(dict.fromkeys(filter(None, found)))


def texts(value: Any) -> tuple[str, ...]:
    return tuple(map(str, many(value)))


def indices(value: Any) -> tuple[int, ...]:
    return tuple(map(number(int, 0), words(value)))


def one_of(what: str, *known: str) -> Reader:
    def read(value: Any) -> str:
        if (word := str(value).strip().lower()) not in known:
            raise unknown(what, str(value), known)
        return word

    return read


def some_of(what: str, *known: str) -> Reader:
    def read(value: Any) -> tuple[str, ...]:
        if not words(value):
            raise ValueError(f"takes one or more of {', '.join(known)}")
        return tuple(dict.fromkeys(map(one_of(what, *known), words(value))))

    return read


def number(kind: type, least: float, most: float = math.inf, above: bool = False) -> Reader:
    """With `above`, `least` itself is refused."""
    wanted = "a whole number" if kind is int else "a number"
    if most < math.inf:
        wanted += f" from {least} to {most}"
    elif least > -math.inf:
        wanted += f" above {least}" if above else f" of at least {least}"

    def read(value: Any) -> Any:
        try:
            found = kind(value)
            good = found == float(value) and math.isfinite(found) and not isinstance(value, bool)
        except (TypeError, ValueError, OverflowError):
            good = False
        if not good or not least <= found <= most or (above and found == least):
            raise ValueError(f"takes {wanted}")
        return found

    return read


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("takes true or false")
    return value


def path(value: Any) -> Path:
    if not isinstance(value, (str, os.PathLike)):
        raise ValueError("takes a path")
    return Path(os.path.expanduser(value))  # Path.expanduser raises for a file named like `~copy.onnx`.


def paths(value: Any) -> tuple[Path, ...]:
    found = tuple(path(each).absolute() for each in many(value))
    for each in found:
        try:
            each.stat()
        except FileNotFoundError:
            raise UsageError(f"{each} does not exist.") from None
        except OSError as error:
            raise UsageError(f"Cannot read {each}: {error.strerror}.") from None
    return found


def files(value: Any) -> tuple[Path, ...]:
    found = paths(value)
    if not all(each.is_file() for each in found):
        raise ValueError("takes a file")
    return found


def file(value: Any) -> Path:
    return files(path(value))[0]


def existing(value: Any) -> Path:
    return paths(path(value))[0]


def shapes(value: Any) -> tuple[text.ShapeLike, ...]:
    """One shape in any form, or a list of them."""
    single = not isinstance(value, (list, tuple)) or (
        value and all(hasattr(each, "__index__") for each in value)
    )
    return (value,) if single else tuple(value)


def profiles(value: Any) -> tuple[dict[str, text.ShapeLike], ...]:
    """Tables with a `max`, and perhaps a `min`, an `opt` and a `value`. The command line hands each over as JSON."""
    found = [
        json.loads(each) if isinstance(each, str) and each.startswith("{") else each for each in many(value)
    ]
    if not all(
        isinstance(each, Mapping) and "max" in each and each.keys() <= {"min", "opt", "max", "value"}
        for each in found
    ):
        raise ValueError("takes a max for each profile, and perhaps a min, an opt and a value")
    return tuple(map(dict, found))


def assignments(value: Any) -> list[tuple[str, Any]]:
    """`name=value` texts, or a table of them."""
    if isinstance(value, Mapping):
        return list(value.items())
    pairs = [str(each).rpartition("=" if "=" in str(each) else ":") for each in many(value)]
    return [(name.strip().strip("'\""), item.strip()) for name, _, item in pairs]


def dims(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(f"{name}={','.join(map(str, many(item)))}" for name, item in value.items())
    return texts(value)


def floats(value: Any) -> tuple[float, ...]:
    parts = re.split(r"\.\.|[,\sx]+", value.strip("[]() ")) if isinstance(value, str) else many(value)
    truths = {"true": 1.0, "false": 0.0}
    return tuple(number(float, -math.inf)(truths.get(str(each).lower(), each)) for each in parts)


def deviations(value: Any) -> tuple[float, ...]:
    return tuple(map(number(float, 0, above=True), floats(value)))


def values(value: Any) -> dict[str, tuple[float, ...]]:
    if not all(name for name, _ in assignments(value)):
        raise ValueError("takes an input's name, an equals sign and numbers")
    return {name: floats(item) for name, item in assignments(value)}


def ranges(value: Any) -> dict[str, tuple[float, ...]]:
    found = values(value)
    if any(len(span) != 2 or span[0] > span[1] for span in found.values()):
        raise ValueError("takes NAME=LOW..HIGH")
    return found


def tolerances(value: Any) -> dict[str, float]:
    """By output name; the one for all outputs is under ''."""
    if not isinstance(value, Mapping):
        lists = texts(value)
        # Read as two numbers, one of them would pass anything.
        if any(map(_DECIMAL_COMMA.search, lists)):
            raise ValueError("takes a number with a decimal point, such as 0.02")
        value = [part for each in lists for part in re.split(r"(?<=\d),", each)]
    return {name: number(float, 0)(item) for name, item in assignments(value)}


def size(value: Any) -> int:
    found = re.fullmatch(r"([0-9]+\.?[0-9]*)\s*(?:([KMG])i?B?|(B))?", str(value).strip(), re.IGNORECASE)
    if not found:
        raise ValueError("takes a size such as 512M or 4G")
    # A bare number is MiB, as it is for trtexec.
    return int(float(found[1]) * 1024 ** "BKMG".index((found[2] or found[3] or "M").upper()))
