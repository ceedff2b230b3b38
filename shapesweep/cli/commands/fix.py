from typing import Annotated

import typer

from shapesweep.cli import output


def command(
    run: output.RunFolder,
    trial: output.Trial = None,
    max_builds: Annotated[int, typer.Option(help="New builds for each search for nodes, at most.")] = 100,
    json: output.Json = False,
) -> None:
    """Find a cure for a failed trial, as a run folder that `ship` takes. Run again, it resumes."""
    from shapesweep.api.features import fix

    result = fix(run, trial, max_builds=max_builds)
    output.finish(result.as_data() if json else str(result), result.ok)
