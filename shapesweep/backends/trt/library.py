"""A loaded TensorRT: which release it is, and what it has logged."""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shapesweep.backends.protocol import Refusal
from shapesweep.errors import ShapesweepError, UsageError

_MEMORY = re.compile(r"Total (Activation|Weights) Memory: ([\d,]+)")


class Library:
    """Make one per process: TensorRT keeps the first logger that it is given."""

    def __init__(self, trt: Any, plugins: Sequence[str] = ()) -> None:
        self.trt = trt
        self.version: str = trt.__version__
        # RTX numbers its releases from 1, so ask this before comparing versions.
        self.rtx: bool = "rtx" in trt.__name__
        self.release = tuple(int(part) for part in self.version.split(".")[:2])
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.memory: dict[str, int] = {}  # The bytes of `Activation` and `Weights` in the last build.
        self.quiet = False
        self.logger = self._logger()
        for plugin in plugins:
            self._load(plugin)
        trt.init_libnvinfer_plugins(self.logger, "")

    def _load(self, plugin: str) -> None:
        """Some libraries register their plugins as they are opened. Others wait for the registry to ask."""
        try:
            opened = ctypes.CDLL(plugin, mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise UsageError(f"Cannot load the plugin library {plugin}: {error}") from None
        if hasattr(opened, "getCreators") or hasattr(opened, "getPluginCreators"):
            # This also fails for a library that does both, so the parser is left to say what is missing.
            self.trt.get_plugin_registry().load_library(plugin)

    def before(self, *release: int) -> bool:
        """Whether this is a mainline release older than the one given."""
        return not self.rtx and self.release < release

    def _logger(self) -> Any:
        trt, library = self.trt, self
        warning = int(trt.ILogger.WARNING)

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if told := _MEMORY.match(message):
                    kind, size = told[1], int(told[2].replace(",", ""))
                    library.memory[kind] = max(size, library.memory.get(kind, 0))
                if int(severity) <= warning:
                    (library.warnings if int(severity) == warning else library.errors).append(message)
                    if not library.quiet:
                        print(f"[{'W' if int(severity) == warning else 'E'}] {message}", file=sys.stderr)

        return Logger()

    def refusal(self, fallback: str, poisoned: bool = False) -> Refusal:
        """Return values decide that something failed; the log only says why."""
        return Refusal(*(self.errors or [fallback]), poisoned=poisoned)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Starts with an empty log, and turns the bindings' exceptions into refusals."""
        self.errors.clear()
        self.warnings.clear()
        self.memory.clear()
        try:
            yield
        except ShapesweepError:
            raise
        except (RuntimeError, ValueError, TypeError) as error:
            raise Refusal(*self.errors, f"{type(error).__name__}: {error}") from error
