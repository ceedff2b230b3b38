from pathlib import Path
from typing import Annotated

import typer

from shapesweep.cli import output


def command(
    run_a: Annotated[Path, typer.Argument(metavar="RUN_A", help="The baseline's run folder.")],
    run_b: Annotated[Path, typer.Argument(metavar="RUN_B", help="The run to judge against it.")],
    precision: output.Precision = None,
    backend: Annotated[str | None, typer.Option(help="Only this backend; or A's and B's, as a,b.")] = None,
    tolerance: Annotated[
        list[str] | None, typer.Option(metavar="ERROR", help="Judge both at this gate, not at A's.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 if anything could not be compared.")
    ] = False,
    json: output.Json = False,
) -> None:
    """Say what broke and what was mended between two runs. Exits 1 on a regression."""
    from shapesweep.api.diff import diff

    found = diff(
        run_a, run_b, precision=precision, backend=backend, tolerance=tolerance or None, strict=strict
    )
    output.finish(found.document() if json else str(found), found.ok)
