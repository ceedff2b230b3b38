from pathlib import Path
from typing import Annotated, Any

import typer

import shapesweep
from shapesweep.cli import output
from shapesweep.cli.flags import with_options


def _option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=False)


@with_options(
    "tolerance",
    "atol",
    "ignore_output",
    "backend",
    "target",
    "plugin",
    "mean",
    "std",
    "time_budget",
    "timeout",
)
def command(
    model: Annotated[Path, typer.Argument(help="An ONNX file.", metavar="MODEL")],
    inputs: Annotated[
        list[str],
        _option("The input that was meant: .npy, .npz, an image, raw bytes or numbers.", "[NAME=]FILE"),
    ],
    outputs: Annotated[
        list[str], _option("What the application got: .npy, .npz, raw bytes or numbers.", "[NAME=]FILE")
    ],
    engine: Annotated[Path | None, _option("The application's engine, to run here.", "FILE")] = None,
    precision: Annotated[
        str | None, _option("The engine's precision, which sets the gate. Default: fp32.")
    ] = None,
    shape: Annotated[str | None, _option("The shape of raw or printed inputs, such as 1x3x224x224.")] = None,
    partial: Annotated[
        bool, typer.Option("--partial", help="The file holds only an output's first values.")
    ] = False,
    json: output.Json = False,
    **options: Any,
) -> None:
    """Say whether an application's wrong numbers come from its engine or from the code around it."""
    found = shapesweep.compare(
        model,
        inputs=inputs,
        outputs=outputs,
        engine=engine,
        shape=shape,
        partial=partial,
        precision=precision,
        **options,
    )
    output.finish(found.document() if json else str(found), found.ok)
