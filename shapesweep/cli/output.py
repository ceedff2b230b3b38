"""What every command shares: results on stdout, all else on stderr, and the exit code."""

from __future__ import annotations

import json
import math
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else on stdout.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, such as results/model.")]
Precision = Annotated[str | None, typer.Option(metavar="NAME", help="Only this precision.")]
Backend = Annotated[str | None, typer.Option(metavar="NAME", help="Only this backend.")]
Trial = Annotated[
    str | None, typer.Argument(metavar="[TRIAL]", help="A trial's id, or its start. Default: the worst.")
]
AcceptBuilt = Annotated[
    bool, typer.Option("--accept-built", help="Accept an engine that built and never ran.")
]


class Interrupted(BaseException):
    """Not KeyboardInterrupt, which typer would swallow without a word."""


def interrupt(number: int, frame: object) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)  # A second one does not wait for the exports.
    raise Interrupted


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(result: Any) -> None:
    """Prints text as it is, and anything else as JSON."""
    from shapesweep.shapes.text import printable

    shown = (
        printable(result) if isinstance(result, str) else json.dumps(_finite(result), indent=2, default=str)
    )
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "backslashreplace").decode(encoding))


def finish(result: Any, ok: bool = True) -> NoReturn:
    """Prints the result, then exits with 0 or 1."""
    if result != "":
        show(result)
    raise typer.Exit(0 if ok else 1)


def remark(words: str) -> None:
    from shapesweep.shapes.text import printable

    print(printable(words), file=sys.stderr)


def error_document(message: str, code: int) -> None:
    print(json.dumps({"error": message, "exit_code": code}))


def fail(message: str, code: int, as_json: bool) -> NoReturn:
    remark(message if code == 130 else f"Error: {message}")
    if as_json:
        error_document(message, code)
    sys.exit(code)
