"""The files that are derived from a journal."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shapesweep.analysis.findings import Findings
from shapesweep.errors import UsageError
from shapesweep.records.files import atomic, write_text
from shapesweep.reporting import report, tables


def write(findings: Findings, folder: Path) -> None:
    """Each file appears whole or not at all."""
    with _writing(folder):
        write_text(folder / "safe.json", findings.safe.to_json() + "\n")
        for name, frame in (("trials", tables.trials(findings)), ("probes", tables.probes(findings))):
            with atomic(folder / f"{name}.parquet") as partial:
                frame.to_parquet(partial, index=False)
            with atomic(folder / f"{name}.csv") as partial:
                tables.for_spreadsheets(frame).to_csv(partial, index=False)
    write_report(findings, folder)


def write_report(findings: Findings, folder: Path) -> None:
    """Leaves `safe.json` and the tables, which `show` may have judged by another gate."""
    with _writing(folder):
        write_text(folder / report.NAME, report.render(findings, folder))


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write the exports in {folder}: {error.strerror}. The journal is whole."
        ) from None
