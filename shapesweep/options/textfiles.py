"""The text files that users hand us, and sweep specs among them."""

from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from shapesweep.errors import UsageError, unknown
from shapesweep.options import ABOUT, read

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data))).replace("\u00a0", " ")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not Unicode text. Save it as UTF-8.") from None


def read_spec(path: Path) -> dict[str, Any]:
    """The options in a TOML file, with its paths made relative to it."""
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        escape = re.search(r"\\|hex|scape", str(error))
        hint = " Write Windows paths in 'single quotes', or with /." if escape else ""
        raise UsageError(f"{path} is not valid TOML: {error}.{hint}") from None
    options = {}
    for given, value in table.items():
        name = given.lower().replace("-", "_")
        if name not in ABOUT:
            raise unknown(f"key in {path}:", given, ABOUT)
        if ABOUT[name].path:
            value = _beside(path, value)
        options[name] = _flat(value) if isinstance(value, dict) else value
    return options


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads the name `past.0.key` as nested tables."""
    flat = {}
    for name, value in table.items():
        flat.update(_flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value})
    return flat


def _beside(spec: Path, value: Any) -> Any:
    """A path or a list of them, taken as relative to the spec."""
    if isinstance(value, list):
        return [_beside(spec, each) for each in value]
    if not isinstance(value, str):
        return value
    if re.search(r"[\x00-\x1f]", value):
        raise UsageError(
            f"The path {value!r} in {spec} holds an escape. Write Windows paths in 'single quotes'."
        )
    return spec.parent / read.path(value.replace("\\", os.sep))
