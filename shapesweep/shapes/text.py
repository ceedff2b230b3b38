"""Shapes as people type them, and as we print them."""

from __future__ import annotations

import fnmatch
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from shapesweep.errors import UsageError
from shapesweep.shapes.axes import Misfit, Signature, Tensor
from shapesweep.shapes.profiles import Point, Profile, Shape

MAX_SIZE = 2**31 - 1

# Text, one shape as numbers, or shapes by input name.
ShapeLike = str | Sequence[int] | Mapping[str, Any]

_N = r"-?[0-9]{1,20}"
_LIST = rf"{_N}(?:\s*[xX\u00d7*]\s*{_N})+|{_N}(?:\s*,\s*{_N})*"
_INSIDE = rf"\s*(?:{_N}(?:\s+{_N})+|(?:{_LIST})\s*,?)?\s*"
_SHAPE = rf"\[{_INSIDE}\]|\({_INSIDE}\)|{_LIST}|scalar"
_SIZED = re.compile(rf"([^=,;\s][^=,;]*?)\s*=\s*({_N})(?:\s*[,;]\s*|\s+|$)")
_BARE = re.compile(rf"({_SHAPE}|{_N}(?: +{_N})+)\s*,?")
_NAMED = re.compile(rf"""('[^']+'|"[^"]+"|[^,]+?)\s*:\s*({_SHAPE})(?:\s*[,;]\s*|\s+|$)(?!:)""")


def parse(text: str) -> list[tuple[str | None, Shape]]:
    """The (name, shape) pairs in a text. The name is None for a bare shape."""
    rest = text.translate({0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"'}).strip()
    if len(rest) > 1 and rest[0] == rest[-1] and rest[0] in "'\"":
        rest = rest[1:-1].strip()
    if bare := _BARE.fullmatch(rest):
        return [(None, _numbers(bare[1]))]
    pairs: list[tuple[str | None, Shape]] = []
    while named := _NAMED.match(rest):
        name = named[1]
        pairs.append((name[1:-1] if name[0] == name[-1] and name[0] in "'\"" else name, _numbers(named[2])))
        rest = rest[named.end() :]
    if rest or not pairs:
        raise UsageError(f"Cannot read the shape '{text}'. Write 8x3x704x704, or name:8x128,other:8x128.")
    return pairs


def _numbers(value: Any) -> Shape:
    items = map(int, re.findall(_N, value)) if isinstance(value, str) else getattr(value, "shape", value)
    try:
        shape = tuple(item.__index__() for item in items)  # type: ignore[union-attr]
    except (AttributeError, TypeError):
        raise UsageError(f"A shape is a list of whole numbers, but got {value!r}.") from None
    if any(not 0 <= size <= MAX_SIZE for size in shape):
        raise UsageError(f"Sizes go from 0 to {MAX_SIZE}, but got {shape_text(shape)}. Give real sizes.")
    return shape


def by_axis(given: ShapeLike, signature: Signature) -> dict[str, int] | None:
    """The sizes in `batch=4,seq=512`, or in a mapping of that kind. None if it gives shapes."""
    if isinstance(given, str) and re.fullmatch(rf"(?:{_SIZED.pattern})+", given.strip("'\" ")):
        pairs = [(name, int(size)) for name, size in _SIZED.findall(given.strip("'\" "))]
    elif isinstance(given, Mapping) and given and not given.keys() & {each.name for each in signature.inputs}:
        if not all(hasattr(size, "__index__") and not getattr(size, "shape", ()) for size in given.values()):
            return None
        pairs = list(given.items())
    else:
        return None
    sizes: dict[str, int] = {}
    for name, size in pairs:
        if sizes.setdefault(signature.axis(name), _numbers([size])[0]) != size:
            raise UsageError(f"Axis '{name}' is given two sizes in '{given}'.")
    return sizes


def sizes_of(given: ShapeLike, signature: Signature) -> dict[str, int]:
    """The axis sizes that it sets, in whichever form. Raises Misfit for shapes that the inputs cannot have."""
    return by_axis(given, signature) or signature.read(resolve(given, signature))


def resolve(given: ShapeLike, signature: Signature) -> dict[str, Shape]:
    """Shapes by real input name. A name given in full wins over a wildcard."""
    pairs: list[tuple[str | None, Shape]]
    if isinstance(given, str):
        pairs = parse(given)
    elif isinstance(given, Mapping):
        by_value = {each.name for each in signature.inputs if each.values}
        own = {
            k: cast(Any, v).reshape(-1).tolist() if k in by_value and hasattr(v, "shape") else v
            for k, v in given.items()
        }
        pairs = [(k, parse(v)[0][1] if isinstance(v, str) else _numbers(v)) for k, v in own.items()]
    else:
        pairs = [(None, _numbers(given))]
    names = [each.name for each in signature.inputs]
    exact: dict[str, Shape] = {}
    matched: dict[str, Shape] = {}
    for name, shape in pairs:
        if name is None:
            exact.update((each.name, shape) for each in _takers(shape, signature))
        elif name not in names and (found := [each for each in names if fnmatch.fnmatchcase(each, name)]):
            matched.update(dict.fromkeys(found, shape))
        elif exact.setdefault(signature.input(name).name, shape) != shape:
            raise UsageError(f"Input '{name}' is given two shapes in '{given}'.")
    return matched | exact


def _takers(shape: Shape, signature: Signature) -> list[Tensor]:
    """The inputs that a bare shape is meant for."""
    fitting = [each for each in signature.profiled if not each.misfit(shape)]
    if not fitting and len({_pattern(each) for each in signature.profiled}) == 1:
        raise Misfit(signature.profiled[0].misfit(shape))
    if len({_pattern(each) for each in fitting}) != 1:
        problem = "could mean several inputs" if fitting else "fits no input"
        raise UsageError(f"The shape {shape_text(shape)} {problem}. Name each one: {template(signature)}")
    return fitting


def _pattern(tensor: Tensor) -> tuple[int | str, ...]:
    """Its dimensions, less the names that nobody chose."""
    made_up = re.compile(rf"{re.escape(tensor.name)}(\[\d+\]|_dynamic_axes_\d+)|unk__\d+")
    return tuple("" if made_up.fullmatch(str(dim)) else dim for dim in tensor.form)


def template(signature: Signature, sizes: Mapping[str, int] | None = None) -> str:
    """A --max to start from, with the axes that have no size yet in angle brackets."""
    known = sizes or {}
    if signature.crowded:
        by_name = (f"{signature.labels[axis]}={known.get(axis, 'SIZE')}" for axis in signature.axes)
        return f"--max {shlex.quote(','.join(by_name))}"
    shapes = {
        each.name: [
            known.get(dim, f"<{signature.labels[dim]}>") if isinstance(dim, str) else dim for dim in each.form
        ]
        for each in signature.profiled
    }
    return f"--max {shlex.quote(shapes_text(shapes))}"


def shape_text(shape: Iterable[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def shapes_text(shapes: Mapping[str, Iterable[object]]) -> str:
    """`name:1x3x8x8,...`, which `parse` reads back."""
    return ",".join(f"{_quoted(name)}:{shape_text(shape)}" for name, shape in shapes.items())


def _quoted(name: str) -> str:
    if not re.search(r"[,\s;]|^:", name):
        return name
    return f'"{name}"' if "'" in name else f"'{name}'"


def point_format(signature: Signature) -> str:
    """`point_text` as a format string, which takes the sizes of all axes in order."""
    places = {axis: f"{{{index}}}" for index, axis in enumerate(signature.all_axes)}
    shapes = {
        t.name.replace("{", "{{").replace("}", "}}"): [
            places.get(str(dim), dim) if isinstance(dim, str) else dim for dim in t.form
        ]
        for t in signature.profiled
    }
    return shapes_text(shapes)


def point_text(signature: Signature, point: Point) -> str:
    return shapes_text(signature.shapes(point))


def brief(signature: Signature, point: Point) -> str:
    """For people: by input, or with many inputs by axis."""
    return (
        ",".join(map("{}={}".format, axis_names(signature), point))
        if signature.crowded
        else point_text(signature, point)
    )


def profile_texts(signature: Signature, profile: Profile) -> dict[str, str]:
    """`min`, `opt` and `max`, each as `name:1x3x8x8,...`."""
    ranges = signature.ranges(profile)
    return {
        end: shapes_text({name: getattr(each, end) for name, each in ranges.items()})
        for end in ("min", "opt", "max")
    }


def renamed(words: str, names: Mapping[str, str]) -> str:
    changed = sorted((name for name in names if names[name] != name), key=len, reverse=True)
    pattern = rf"(?<![\w.])({'|'.join(map(re.escape, changed))})(?!\w|\.\d)"
    return re.sub(pattern, lambda found: names[found[0]], words) if changed else words


def labelled(signature: Signature, about_axes: object) -> str:
    """A condition or a tie, with its axes as prose calls them."""
    return renamed(str(about_axes), signature.labels)


def sizes_text(signature: Signature, point: Point, stored: bool = False) -> str:
    """`batch=2 height=64`: shorter than the shapes, for prose."""
    return (
        " ".join(f"{a}={n}" for a, n in zip(axis_names(signature, stored), point, strict=True))
        or "its one shape"
    )


def axis_names(signature: Signature, stored: bool = False) -> list[str]:
    return [axis if stored else signature.labels[axis] for axis in signature.axes]


def span_text(signature: Signature, low: Point, high: Point, stored: bool = False) -> str:
    spans = zip(axis_names(signature, stored), low, high, strict=True)
    return ", ".join(f"{a} {lo}" if lo == hi else f"{a} {lo}..{hi}" for a, lo, hi in spans) or "its one shape"


def listing(sizes: Iterable[int], most: int = 12, word: str = "or", to: str = "..") -> str:
    """`0 or 25..31`: runs of four or more are folded."""
    runs: list[list[int]] = []
    for size in sorted(set(sizes)):
        if runs and runs[-1][-1] == size - 1:
            runs[-1].append(size)
        else:
            runs.append([size])
    parts = [part for run in runs for part in ([f"{run[0]}{to}{run[-1]}"] if len(run) > 3 else map(str, run))]
    if len(parts) > most:
        parts[most - 1 :] = [f"{len(parts) - most + 1} more"]
    return joined(parts, word)


def joined(parts: Sequence[str], word: str = "and") -> str:
    return f"{', '.join(parts[:-1])} {word} {parts[-1]}" if len(parts) > 1 else "".join(parts)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def percent(share: float) -> str:
    """Never rounds up to all, or down to none."""
    return "under 1%" if 0 < share < 0.01 else f"{math.floor(share * 100 + 1e-9)}%"


def printable(text: str) -> str:
    """A name from a model must not be able to drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def size_text(count: int) -> str:
    """In the binary units that --memory takes."""
    power = min(max(count.bit_length() - 1, 10) // 10, 3)
    return f"{count / 1024**power:.{int(count < 10 * 1024**power)}f} {' KMG'[power]}iB"


def ms_text(milliseconds: float) -> str:
    return f"{milliseconds:.3g} ms" if milliseconds < 999 else f"{milliseconds:,.0f} ms"
