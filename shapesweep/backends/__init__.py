"""Compilers behind one protocol. A backend is a module in `adapters/`, and goes by its file's name."""

from __future__ import annotations

import importlib
import pkgutil
from pathlib import Path

from shapesweep.backends.protocol import Backend, Task


def names() -> list[str]:
    """The backends there are adapters for. Imports none of them."""
    modules = pkgutil.iter_modules([str(Path(__file__).with_name("adapters"))])
    return sorted(module.name.replace("_", "-") for module in modules)


def module_name(name: str) -> str:
    return f"{__name__}.adapters.{name.replace('-', '_')}"


def create(name: str, task: Task) -> Backend:
    """Imports a compiler, so only a worker may call this."""
    return importlib.import_module(module_name(name)).backend(task)
