"""Frozen dataclasses to JSON values and back, led by their annotations.

Fields at their default are left out and unknown keys are ignored, so a field can be added to a record
without a new format number. A default must therefore never change.
"""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")


def encode(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if dataclasses.is_dataclass(value):
        tag = {"kind": value.kind} if hasattr(type(value), "kind") else {}  # type: ignore[union-attr]
        held = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return tag | {field.name: encode(item) for field, item in held if item != field.default}
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    return [encode(item) for item in (sorted(value) if isinstance(value, frozenset) else value)]


def decode(cls: type[T], data: Any) -> T:
    """Raises KeyError, TypeError or AttributeError if `data` is not of that form."""
    return _decoder(cls)(data)  # type: ignore[arg-type]


@cache
def _decoder(hint: Any) -> Callable[[Any], Any]:
    origin, args = get_origin(hint), get_args(hint)
    if dataclasses.is_dataclass(hint):
        hints = get_type_hints(hint)
        fields = {field.name: _decoder(hints[field.name]) for field in dataclasses.fields(hint)}
        make: Any = hint
        return lambda data: make(**{key: fields[key](item) for key, item in data.items() if key in fields})
    if hasattr(hint, "_fields"):
        parts = [_decoder(part) for part in get_type_hints(hint).values()]
        return lambda data: hint(*(part(item) for part, item in zip(parts, data, strict=True)))
    if origin in (Union, types.UnionType):
        choices = [arg for arg in args if arg is not type(None)]
        if len(choices) == 1:
            return lambda data: None if data is None else _decoder(choices[0])(data)
        tagged = {arg.kind: arg for arg in choices if hasattr(arg, "kind")}
        return lambda data: _decoder(tagged[data["kind"]])(data) if tagged else data
    if origin in (tuple, frozenset):
        element = _decoder(args[0])
        return lambda data: origin(map(element, data))
    if origin in (dict, Mapping):
        element = _decoder(args[1])
        return lambda data: {key: element(item) for key, item in data.items()}
    return lambda data: data
