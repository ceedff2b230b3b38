from typing import Annotated

import typer

from shapesweep.cli import output


def command(
    run: output.RunFolder,
    trial: output.Trial = None,
    max_builds: Annotated[int, typer.Option(help="New builds to make, at most.")] = 100,
    json: output.Json = False,
) -> None:
    """Name the nodes behind a failed trial, and write a minimal reproducer. Run again, it resumes."""
    from shapesweep.api.features import explain

    try:
        result = explain(run, trial, max_builds=max_builds)
    except output.Interrupted as stop:
        if not json and (known := getattr(stop, "results", None)):
            output.show(str(known))
        raise
    output.finish(result.as_data() if json else str(result), result.ok)
