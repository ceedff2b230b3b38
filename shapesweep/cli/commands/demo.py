import textwrap
from pathlib import Path
from typing import Annotated

import typer

from shapesweep.cli import output
from shapesweep.errors import UsageError


def command(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="A gallery entry. Default: a quick one that needs no GPU."),
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the gallery.")] = False,
    planted: Annotated[
        bool, typer.Option("--planted", help="Sweep a copy with the fault planted, against the original.")
    ] = False,
    backend: Annotated[list[str] | None, typer.Option(metavar="NAME", help="As for `run`.")] = None,
    target: Annotated[str | None, typer.Option(metavar="NAME", help="As for `run`.")] = None,
    precision: Annotated[list[str] | None, typer.Option(metavar="NAME", help="As for `run`.")] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: results/demo-<name>.")] = None,
    write: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Only write the models and their specs, for run --spec."),
    ] = None,
    json: output.Json = False,
) -> None:
    """Sweep a built-in model that shows a failure from the field."""
    from shapesweep.api import demo

    if listing and write:
        raise UsageError("Give either --list or --write.")
    if listing:
        rows = demo.demos()
        lines = [
            textwrap.fill(
                row["symptom"] + (" [--planted]" if row["plantable"] else ""),
                110,
                initial_indent=f"{row['name']:20}",
                subsequent_indent=" " * 20,
                break_on_hyphens=False,
            )
            for row in rows
        ]
        output.finish({"demos": rows} if json else "\n".join(lines))
    if write:
        files = [str(path) for path in demo.write_demos(write, name)]
        output.finish({"files": files} if json else "\n".join(files))
    done = demo.demo(
        name, planted=planted, backend=backend or None, target=target, precision=precision or None, out=out
    )
    output.finish(done.as_data() if json else str(done), done.sweep.ok)
