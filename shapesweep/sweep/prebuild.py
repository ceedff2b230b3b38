"""Builds the asked profile while the reference and the builder are still being asked, and saves it at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from shapesweep.backends.protocol import Built, Task
from shapesweep.errors import ShapesweepError
from shapesweep.isolation.host import Host
from shapesweep.isolation.workers import Failed, Stopped, Worker
from shapesweep.planning.jobs import Purpose
from shapesweep.shapes.profiles import InputRange
from shapesweep.store.sweeps import Lane
from shapesweep.store.trials import Attempt
from shapesweep.sweep import compilers
from shapesweep.sweep.services import Compiler

Ranges = Mapping[str, InputRange]


@dataclass(frozen=True)
class Prebuilt:
    engine: Path
    cache: Path | None
    built: Built | Failed
    seconds: float
    log: str


def recorded(attempt: Attempt, built: Built, engine: Path, seconds: float | None) -> Attempt:
    return replace(
        attempt,
        warnings=built.warnings[:20],
        mode=built.mode,
        engine_bytes=engine.stat().st_size if built.standalone else None,
        weights_bytes=built.weights_bytes,
        overhead_bytes=built.overhead_bytes,
        device_bytes=built.context_bytes,
        build_s=seconds,
    )


class Prebuild:
    """For a precision that needs no conversion. `save` gets the `attempt` once it is built."""

    def __init__(
        self,
        host: Host,
        task: Task,
        model: Path,
        ranges: Ranges,
        patient: bool,
        attempt: Attempt,
        save: Callable[[Attempt], None],
    ) -> None:
        self._host, self._task, self._model, self._patient = host, task, model, patient
        self._wanted, self._save = (attempt.backend, attempt.precision, ranges), save
        self._worker: Worker[Compiler] | None = None
        self._claimed = self._dropped = False
        self._lock = threading.Lock()
        self.result: Future[Prebuilt | None] = Future()
        threading.Thread(target=self._run, args=(attempt,), daemon=True).start()

    def _run(self, attempt: Attempt) -> None:
        found = None
        try:
            with suppress(Failed, Stopped, ShapesweepError):
                found = self._build()
                if found and isinstance(found.built, Built):
                    self._save(recorded(attempt, found.built, found.engine, found.seconds))
        finally:
            self.result.set_result(found)

    def _build(self) -> Prebuilt | None:
        host, task, (backend, _, ranges) = self._host, self._task, self._wanted
        engine, log = host.scratch / "first.engine", host.scratch / "first.log"
        if task.cache:
            task.cache.mkdir()
        with (
            host.slot(priority=Purpose.ASKED) as device,
            compilers.start(host, backend, task, log, device) as worker,
        ):
            self._worker = worker
            if self._dropped:
                return None
            try:
                built: Built | Failed = compilers.build(
                    host, worker, self._model, ranges, engine, device, self._patient
                )
            except Failed as failed:
                built = failed
        return Prebuilt(
            engine, task.cache, built, worker.seconds.get("build", 0), log.read_text(errors="replace")
        )

    def claim(self, lane: Lane, ranges: Ranges) -> Prebuilt | None:
        """For the first job of its lane, which waits for it. A build of anything else than that needs is ended."""
        with self._lock:
            if self._claimed or self._wanted[:2] != (lane.backend, lane.precision):
                return None
            self._claimed, self._dropped = True, self._wanted[2] != ranges
        if self._dropped and (worker := self._worker) and not worker.spent:
            worker.kill()
        return None if self._dropped else self.result.result()
