from pathlib import Path
from typing import Annotated, Any

import typer

import shapesweep
from shapesweep.cli import output
from shapesweep.cli.flags import with_options

_DATA = (
    "inputs",
    "mean",
    "std",
    "range",
    "value",
    "seed",
    "tolerance",
    "atol",
    "ignore_output",
    "reference_model",
)
_RUNNING = (
    "backend",
    "plugin",
    "specialization",
    "probes",
    "probe_budget",
    "timeout",
    "jobs",
    "devices",
    "junit",
)


@with_options(*_DATA, *_RUNNING)
def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The ONNX file that it was built from.")],
    engine: Annotated[Path, typer.Argument(metavar="ENGINE", help="A TensorRT engine.")],
    precision: Annotated[
        str | None, typer.Option(help="The engine's precision, which sets the gate. Default: fp32.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder. Default: results/<engine name>-verify.")
    ] = None,
    allow_host_code: Annotated[
        bool, typer.Option("--allow-host-code", help="Load a version-compatible engine, and so run its code.")
    ] = False,
    json: output.Json = False,
    **options: Any,
) -> None:
    """Probe an engine that was built elsewhere, over each of its profiles."""
    from shapesweep.cli.results import report

    options.update(precision=precision, out=out, allow_host_code=allow_host_code)
    report(shapesweep.verify(model, engine, **options), json)
