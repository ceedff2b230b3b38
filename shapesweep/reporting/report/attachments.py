"""What a run folder holds besides its journal: logs, and the findings of `explain` and `fix`.

All of it is optional, so a file that is missing or damaged is left out.
"""

from __future__ import annotations

import json
import os
from collections.abc import Container
from pathlib import Path
from typing import Any

_LOG_BYTES = 16_384
_LOG_LINES = 20
_LINE_LENGTH = 400


def log_excerpt(folder: Path, trial: str) -> str:
    """The end of a trial's log, where the failure is."""
    try:
        with (folder / "logs" / f"{trial}.log").open("rb") as file:
            start = file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
            lines = file.read(_LOG_BYTES).decode(errors="replace").strip().splitlines()
    except OSError:
        return ""
    kept = [
        line[:_LINE_LENGTH] + (" ..." if len(line) > _LINE_LENGTH else "") for line in lines[-_LOG_LINES:]
    ]
    return "\n".join((["..."] if start > 0 or len(lines) > _LOG_LINES else []) + kept)


def left_by(command: str, folder: Path, trials: Container[str]) -> dict[str, dict[str, Any]]:
    """The records of `explain` or `fix`, by trial, for these trials only: a folder outlives its sweeps."""
    found = {}
    for path in sorted((folder / command).glob(f"*/{command}.json")):
        try:
            record = json.loads(path.read_bytes())
            if record["trial"] in trials:
                found[record["trial"]] = record
        except (OSError, ValueError, KeyError, TypeError):
            continue
    return found
