from typing import Annotated

import typer

from shapesweep.cli import output


def command(
    run: output.RunFolder,
    tolerance: Annotated[
        list[str] | None, typer.Option(help="Judge by this gate: 0.02, or OUTPUT=0.02.")
    ] = None,
    ignore_output: Annotated[list[str] | None, typer.Option(help="An output not to judge.")] = None,
    json: output.Json = False,
) -> None:
    """Print a run's summary and rewrite its exports. Builds nothing."""
    import shapesweep
    from shapesweep.cli.results import report

    sweep = shapesweep.load(run, tolerance=tolerance or None, ignore_output=ignore_output or None)
    try:
        sweep.export()
    except shapesweep.UsageError as problem:  # A run that is read-only can still be shown.
        output.remark(str(problem))
    report(sweep, json)
