"""Starts a sweep's fork servers. It imports little, so that their imports can pass beside the parent's own."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence

from shapesweep.options import Options
from shapesweep.records.journal import NAME
from shapesweep.running.host import preloaded
from shapesweep.running.workers import Launcher


def likely(names: Sequence[str]) -> list[str]:
    """What `auto` will probably come to, without importing anything."""
    auto = "tensorrt" if importlib.util.find_spec("tensorrt") else "tensorrt-rtx"
    return list(dict.fromkeys(auto if name == "auto" else name for name in names))


def launcher(options: Options) -> Launcher:
    """Close it when done."""
    started = Launcher()
    # A sweep that resumes may need no reference. A folder that cannot be read is refused later.
    if options.dry_run or not os.path.exists(options.folder / NAME):
        started.warm(preloaded(None))
    for backend in [] if options.dry_run or options.ray else likely(options.backend):
        started.warm(preloaded(backend))
    return started
