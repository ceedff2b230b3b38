"""The append-only journal of a run folder: one JSON record a line."""

from __future__ import annotations

import json
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from shapesweep.errors import MachineError, UsageError
from shapesweep.shapes import codec
from shapesweep.store import earlier, ids, migrations
from shapesweep.store.files import Watch, stamp
from shapesweep.store.sweeps import History, Plan
from shapesweep.store.trials import Attempt

FORMAT = 2
NAME = "journal.jsonl"

T = TypeVar("T")


class Journal:
    """Reads the file on opening. Only the holder of the folder's lock may write."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / NAME
        self.attempts: dict[str, list[Attempt]] = defaultdict(list)
        self.facts: dict[str, Any] = {}
        self.damaged = 0
        self.watch = Watch()  # Nothing is written once one of these has changed.
        self._stamp = stamp(self.path)
        self.begun = False  # Whether this process has begun or resumed a sweep in it.
        self._plan: Plan | None = None
        self._members: dict[str, dict[str, None]] = defaultdict(dict)
        self._undone: tuple[str, ...] | None = None
        self._lock = threading.RLock()
        self._torn = False
        self._format = 0  # Of the records since the last header.
        self._plans: dict[str, Plan] = {}
        self._sweeps: dict[str, str] = {}  # The sweep that first tried each trial.
        if self.path.exists():
            self._read()

    def _read(self) -> None:
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                self._torn = not line.endswith(b"\n")
                try:
                    record = json.loads(line)
                except ValueError:  # Torn by a kill. What it held is measured again.
                    self.damaged += 1
                    continue
                try:
                    self._apply(record)
                except (ValueError, KeyError, TypeError, AttributeError) as error:
                    raise UsageError(
                        f"Line {number} of {self.path} is no record of a shapesweep journal ({error!r}). "
                        "It may have held a failure, so mend it, or sweep into another folder."
                    ) from None
        if self.damaged > 1 and not self._format:
            raise UsageError(f"{self.path} is not a shapesweep journal. Choose another folder.")

    def _apply(self, record: dict[str, Any]) -> None:
        match record["type"]:
            case "header":
                if record["format"] > FORMAT:
                    raise UsageError(f"{self.path} has format {record['format']}. Upgrade shapesweep.")
                self._format = record["format"]
            case "fact":
                self.facts[record["key"]] = record["value"]
            case "plan":
                self._plan = codec.decode(Plan, record if self._format > 1 else migrations.plan(record))
                self._plans[self._plan.id], self._undone = self._plan, None
            case "attempt":
                attempt = codec.decode(Attempt, record if self._format > 1 else migrations.attempt(record))
                own = self.attempts[attempt.trial]
                own[:] = [*(each for each in own if each.ended != "begun" or attempt.experiment), attempt]
                self._sweeps.setdefault(attempt.trial, record["sweep"])
                if not attempt.shipped:
                    self._members[record["sweep"]][attempt.trial] = None
            case "reuse":
                self._members[record["sweep"]][record["trial"]] = None
            case "end":
                self._undone = codec.decode(tuple[str, ...], record["undone"])
            case other:
                raise ValueError(f"unknown type {other}")

    def _append(self, kind: str, **fields: Any) -> None:
        self.watch.check()
        with self._lock:
            records = [{"type": kind, **fields}]
            if self._format < FORMAT:
                records.insert(0, {"type": "header", "format": FORMAT})
            lines = "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in records)
            try:
                with self.path.open("ab") as file:
                    file.write((f"\n{lines}" if self._torn else lines).encode())
            except OSError as error:
                self._torn = True
                raise MachineError(f"Cannot write {self.path}: {error.strerror}.") from None
            self._torn, self._stamp = False, stamp(self.path)
            for record in records:
                self._apply(record)

    def remembered(
        self, cls: type[T], key: str, find: Callable[[], T], keep: Callable[[T], bool] = lambda found: True
    ) -> T:
        """Something costly to find out, under a key that covers all it depends on."""
        if key in self.facts:
            return codec.decode(cls, self.facts[key])
        if keep(found := find()):
            self.keep(key, found)
        return found

    def recall(self, cls: type[T], key: str) -> T | None:
        return codec.decode(cls, self.facts[key]) if key in self.facts else None

    def keep(self, key: str, value: object) -> None:
        self._append("fact", key=key, value=json.loads(json.dumps(codec.encode(value))))

    def begin(self, plan: Plan) -> None:
        record = json.loads(json.dumps(codec.encode(plan)))
        if codec.decode(Plan, record) != self._plan:
            self._append("plan", **record)
        self.begun = True

    def add(self, attempt: Attempt, sweep: str = "") -> None:
        """To the latest sweep, unless another is named."""
        self._append("attempt", sweep=sweep or self.plan.id, **codec.encode(attempt))
        self._undone = self._undone if attempt.shipped else None

    def inherit(self, plan: Plan, attempts: Iterable[Attempt]) -> None:
        """Takes in another folder's failures, as those of an earlier sweep."""
        if plan.id not in self._plans:
            self._append("plan", **json.loads(json.dumps(codec.encode(plan))))
            for each in attempts:
                self.add(replace(each, trial=ids.of(plan.id, each.trial)))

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
    def latest(self) -> Plan | None:
        return self._plan

    def has_engine(self, attempt: Attempt) -> bool:
        return bool(attempt.engine) and (self.path.parent / attempt.engine).exists()

    def history(self, sweep: str = "") -> History:
        """Of the latest sweep, unless another is named. An engine that was kept and has since gone is not named."""
        plan = self._plans.get(sweep, self.plan)

        def current(attempt: Attempt) -> Attempt:
            return replace(attempt, engine="") if attempt.engine and not self.has_engine(attempt) else attempt

        with self._lock:
            members = [trial for trial in self._members[plan.id] if self.attempts.get(trial)]
            attempts = {trial: list(map(current, self.attempts[trial])) for trial in members}
            others: dict[str, list[list[Attempt]]] = defaultdict(list)
            for trial, first in self._sweeps.items():
                if trial not in attempts and first in self._plans:
                    others[first].append(self.attempts[trial])
            restated = [
                each
                for first, own in others.items()
                for each in earlier.restated(self._plans[first], own, plan)
            ]
            return History(plan, attempts, self._undone, self._stamp, restated)


def history(folder: Path) -> History:
    if not (folder / NAME).is_file():
        why = f"it has no {NAME}" if folder.exists() else "it does not exist"
        raise UsageError(f"{folder} is not a run folder: {why}.")
    return Journal(folder).history()
