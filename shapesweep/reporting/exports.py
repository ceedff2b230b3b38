"""The files that are derived from a journal."""

from __future__ import annotations

import csv
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shapesweep.analysis.findings import Findings
from shapesweep.errors import UsageError
from shapesweep.judge import culprits
from shapesweep.reporting import report, tables
from shapesweep.shapes.safe import SafeRanges
from shapesweep.store import folders, journal
from shapesweep.store.files import atomic, stamp


def write(findings: Findings, folder: Path) -> None:
    """Each file appears whole or not at all, and any that fail are named once the rest are written.

    The folder must be locked.
    """
    writers: dict[str, Callable[[Path], object]] = {
        "safe.json": lambda path: path.write_bytes(f"{findings.safe.to_json()}\n".encode()),
        "trials.csv": lambda path: _csv(tables.trials(findings), path),
        "probes.csv": lambda path: _csv(tables.probes(findings), path),
        "trials.parquet": lambda path: _parquet(tables.trials(findings), path),
        "probes.parquet": lambda path: _parquet(tables.probes(findings), path),
        report.NAME: lambda path: path.write_bytes(report.render(findings, folder).encode()),
    }
    failed: dict[str, list[str]] = {}
    for name, writer in writers.items():
        try:
            with atomic(folder / name) as partial:
                writer(partial)
        except Exception as error:
            why = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            failed.setdefault(why, []).append(name)
    if failed:
        what = "; ".join(f"{', '.join(names)} ({why})" for why, names in failed.items())
        raise UsageError(f"In {folder}, cannot write {what}. The journal is whole, and `show` tries again.")


def _parquet(table: tables.Table, path: Path) -> None:
    from pyarrow import parquet

    with parquet.ParquetWriter(path, table.schema) as file:
        for rows in table.batches():
            file.write_batch(table.arrow(rows))


def _csv(table: tables.Table, path: Path) -> None:
    texts = [index for index, kind in enumerate(table.columns.values()) if kind == "string"]
    with path.open("w", encoding="utf-8", newline="") as file:
        sheet = csv.writer(file, lineterminator="\n")
        sheet.writerow(map(_as_text, table.columns))
        for rows in table.batches():
            risky = any(cell != _as_text(cell) for index in texts for cell in {row[index] for row in rows})
            sheet.writerows((map(_as_text, row) for row in rows) if risky else rows)


def _as_text(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def rewrite(findings: Findings, folder: Path) -> None:
    """Takes the lock, and refuses if a sweep has added to the journal since it was read."""
    with folders.locked(folder):
        if stamp(folder / journal.NAME) not in (None, findings.history.stamp):
            raise UsageError(f"{folder} has been swept since it was opened, so its exports were left alone.")
        write(findings, folder)


def refresh(findings: Findings, folder: Path) -> None:
    """Rewrites them unless they give another answer, as they may after `show` with another gate."""
    with suppress(UsageError):
        if not (folder / "safe.json").exists() or SafeRanges.load(folder).targets == findings.safe.targets:
            rewrite(findings, folder)


def drop_wrong_files(findings: Findings, folder: Path) -> None:
    """An engine or a converted model that turned out wrong must not lie where it could be deployed."""
    for trial in findings.trials:
        if trial.failed:
            (folder / "engines" / f"{trial.id}.engine").unlink(missing_ok=True)
    for lane in findings.plan.lanes:
        fault = culprits.of_lane(findings.plan, lane)
        if lane.converted and fault and fault.cause == "conversion":
            folders.drop_model((folder / lane.converted).parent)
