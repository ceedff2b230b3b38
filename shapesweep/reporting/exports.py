"""The files that are derived from a journal."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from shapesweep.analysis.findings import Findings
from shapesweep.errors import UsageError
from shapesweep.records.files import atomic, write_text
from shapesweep.reporting import report, tables
from shapesweep.shapes.safe import SafeRanges


def write(findings: Findings, folder: Path) -> None:
    """Each file appears whole or not at all."""
    try:
        write_text(folder / "safe.json", findings.safe.to_json() + "\n")
        for name, frame in (("trials", tables.trials(findings)), ("probes", tables.probes(findings))):
            with atomic(folder / f"{name}.parquet") as partial:
                frame.to_parquet(partial, index=False)
            with atomic(folder / f"{name}.csv") as partial:
                tables.for_spreadsheets(frame).to_csv(partial, index=False)
        write_text(folder / report.NAME, report.render(findings, folder))
    except OSError as error:
        raise UsageError(
            f"Cannot write the exports in {folder}: {error.strerror}. The journal is whole."
        ) from None


def refresh(findings: Findings, folder: Path) -> None:
    """Rewrites them unless they give another answer, as they may after `show` with another gate."""
    with suppress(UsageError):  # There are none yet, or they are damaged.
        if SafeRanges.load(folder).to_json() != findings.safe.to_json():
            return
    write(findings, folder)
