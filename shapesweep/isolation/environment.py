"""The versions of what runs here."""

from __future__ import annotations

import importlib.metadata
import platform
from contextlib import suppress


def environment() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": f"{platform.system()} {platform.machine()}"}
    for package in ("shapesweep", "numpy", "onnx", "onnxruntime", "onnxruntime-gpu"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
