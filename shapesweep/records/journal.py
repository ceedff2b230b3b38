"""The append-only journal of a run folder: one JSON record a line."""

from __future__ import annotations

import json
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any

from shapesweep.errors import MachineError, UsageError
from shapesweep.records.sweeps import History, Plan
from shapesweep.records.trials import Attempt
from shapesweep.shapes import codec

FORMAT = 1
NAME = "journal.jsonl"


class Journal:
    """Reads the file on opening. Only the holder of the folder's lock may write."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / NAME
        self.attempts: dict[str, list[Attempt]] = defaultdict(list)
        self.facts: dict[str, Any] = {}
        self.damaged = 0
        self.begun = False  # Whether this process has begun or resumed a sweep in it.
        self._plan: Plan | None = None
        self._members: dict[str, dict[str, None]] = defaultdict(dict)
        self._undone: tuple[str, ...] | None = None
        self._lock = threading.RLock()
        self._torn = False
        self._started = False
        if self.path.exists():
            self._read()

    def _read(self) -> None:
        with self.path.open("rb") as file:
            for line in file:
                self._torn = not line.endswith(b"\n")
                try:
                    record = json.loads(line)
                    if record["type"] == "header" and record["format"] > FORMAT:
                        raise UsageError(f"{self.path} has format {record['format']}. Upgrade shapesweep.")
                    self._apply(record)
                except UsageError:
                    raise
                except (ValueError, KeyError, TypeError, AttributeError):
                    # Torn by a kill. What it held is measured again.
                    self.damaged += 1
        if self.damaged > 1 and not self._started:
            raise UsageError(f"{self.path} is not a shapesweep journal. Choose another folder.")

    def _apply(self, record: dict[str, Any]) -> None:
        match record["type"]:
            case "header":
                self._started = True
            case "fact":
                self.facts[record["key"]] = record["value"]
            case "plan":
                self._plan, self._undone = codec.decode(Plan, record), None
            case "attempt":
                attempt = codec.decode(Attempt, record)
                self.attempts[attempt.trial].append(attempt)
                self._members[record["sweep"]][attempt.trial] = None
            case "reuse":
                self._members[record["sweep"]][record["trial"]] = None
            case "end":
                self._undone = tuple(record["undone"])

    def _append(self, kind: str, **fields: Any) -> None:
        with self._lock:
            records = [{"type": kind, **fields}]
            if not self._started:
                records.insert(0, {"type": "header", "format": FORMAT})
            lines = "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in records)
            try:
                with self.path.open("ab") as file:
                    file.write(b"\n" * self._torn + lines.encode())
            except OSError as error:
                self._torn = True
                raise MachineError(f"Cannot write {self.path}: {error.strerror}.") from None
            self._torn = False
            for record in records:
                self._apply(record)

    def remember(self, key: str, value: Any) -> None:
        """Keeps something costly to find out, under a key that covers all it depends on."""
        self._append("fact", key=key, value=value)

    def begin(self, plan: Plan) -> None:
        record = json.loads(json.dumps(codec.encode(plan)))
        if codec.decode(Plan, record) != self._plan:
            self._append("plan", **record)
        self.begun = True

    def add(self, attempt: Attempt) -> None:
        self._append("attempt", sweep=self.plan.id, **codec.encode(attempt))
        self._undone = None

    def reuse(self, trial: str) -> None:
        """Counts an earlier sweep's trial as one of this sweep's."""
        if trial not in self._members[self.plan.id]:
            self._append("reuse", sweep=self.plan.id, trial=trial)

    def end(self, undone: tuple[str, ...]) -> None:
        if undone != self._undone:
            self._append("end", undone=undone)

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            raise UsageError(f"{self.path.parent} holds no sweep yet. Start one with `shapesweep run`.")
        return self._plan

    @property
    def model(self) -> str | None:
        """The model of the latest sweep, if there is one."""
        return self._plan.model if self._plan else None

    def history(self) -> History:
        with self._lock:
            members = [trial for trial in self._members[self.plan.id] if self.attempts.get(trial)]
            return History(self.plan, {trial: list(self.attempts[trial]) for trial in members}, self._undone)
