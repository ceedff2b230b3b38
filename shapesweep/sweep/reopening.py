"""The options that bring back a finished sweep's model and data, for the commands that follow it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from shapesweep.errors import UsageError
from shapesweep.inputs import info
from shapesweep.options import repeating
from shapesweep.store.sweeps import Plan


def _unchanged(path: str, digest: str) -> Path:
    file = Path(path).absolute()
    if not file.is_file():
        raise UsageError(f"The model of this run, {file}, is gone. Put it back, or sweep it where it is now.")
    if digest and info.read(file).digest() != digest:
        raise UsageError(f"{file} has changed since this run. Sweep it again first.")
    return file


def keywords(plan: Plan) -> dict[str, Any]:
    """The keywords of `run` for the file that a sweep built. Refuses if that file has changed."""
    source = _unchanged(plan.source or plan.model, plan.digest)
    found = repeating(plan, "shapes", "data", "build", "probing")
    # After --rewrite, the file that was built is not the one that it was judged by.
    rewritten = found.pop("rewrite", None) or plan.original_digest not in ("", plan.digest)
    found.setdefault(
        "reference_model",
        _unchanged(plan.original or plan.model, plan.original_digest) if rewritten else source,
    )
    # The run may have been loaded with another gate than it was swept with.
    gates = plan.tolerances
    if limits := {**({} if gates.default is None else {"": gates.default}), **(gates.outputs or {})}:
        found["tolerance"] = limits
    if gates.atol:
        found["atol"] = gates.atol
    if gates.ignored:
        found["ignore_output"] = list(gates.ignored)
    return {**found, "model": source}
