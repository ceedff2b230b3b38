from typing import Annotated, Any

import typer

from shapesweep.cli import output


def command(
    run: output.RunFolder,
    shape: Annotated[
        list[str],
        typer.Option(
            "--shape", metavar="SHAPE", help="A shape to ask about, such as 2x3x600x600. Takes several."
        ),
    ],
    precision: output.Precision = None,
    backend: output.Backend = None,
    why: Annotated[
        bool, typer.Option("--why", help="Print the rule that decided, and the calls behind it.")
    ] = False,
    accept_built: output.AcceptBuilt = False,
    json: output.Json = False,
) -> None:
    """Say whether shapes are safe, and what to pad them to if not. Builds nothing."""
    from shapesweep.api.sweeps import findings_behind, safe_ranges
    from shapesweep.reporting import coverage, reasons

    safe = safe_ranges(run)
    verdicts = [safe.check(each, precision, backend, accept_built) for each in shape]
    rows: list[dict[str, Any]] = [dict(vars(each)) for each in verdicts]
    if why:
        findings = findings_behind(run, safe)
        for row, asked in zip(rows, shape, strict=True):
            row["why"] = reasons.of(safe, findings, asked, precision, backend)
    if remark := coverage.absence(safe):
        output.remark(remark)
    if any(each.verdict == "builds" and not each for each in verdicts):
        output.remark("`builds` is not a pass, as no engine was checked. --accept-built accepts it.")
    if json:
        output.finish({"shapes": rows, "digest": safe.digest}, all(verdicts))
    lines = []
    for each, row in zip(verdicts, rows, strict=True):
        pad = f" Pad to {each.nearest}." if each.nearest else ""
        lines.append(f"{each.shape}: {each.verdict} ({each.reason}).{pad}")
        lines += reasons.lines(row.get("why", ()))
    if any(each.nearest for each in verdicts):
        output.remark("Padding changes the outputs, unless the model masks what is added.")
    output.finish("\n".join(lines), all(verdicts))
