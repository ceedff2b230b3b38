from pathlib import Path
from typing import Annotated, Any

import typer

import shapesweep
from shapesweep.cli import output
from shapesweep.cli.flags import with_options


@with_options()
def command(
    model: Annotated[Path | None, typer.Argument(help="An ONNX file.", metavar="MODEL")] = None,
    spec: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file of these options. Flags win.")
    ] = None,
    json: output.Json = False,
    **options: Any,
) -> None:
    """Sweep a model's profiles and precisions. Run again, it resumes."""
    from shapesweep.cli.results import report

    try:
        result = shapesweep.run(model, spec=spec, **options)
    except output.Interrupted as stop:
        if not json and (known := getattr(stop, "results", None)):
            output.show(str(shapesweep.Sweep(*known)))
        raise
    report(result, json)
