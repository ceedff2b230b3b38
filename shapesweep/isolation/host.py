"""This machine as the workers share it: its cores, memory and GPUs, and a scratch folder."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from shapesweep.errors import UsageError
from shapesweep.isolation import memory
from shapesweep.isolation.semaphore import Semaphore
from shapesweep.isolation.workers import Launcher, Worker
from shapesweep.store.files import Watch
from shapesweep.store.statuses import Stage

P = ParamSpec("P")
S = TypeVar("S")

_LEAST_FREE = 2**30
NO_GPU = ""  # The device of a worker that must not start the driver.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def visible_devices(wanted: Sequence[int]) -> list[str | None]:
    """What CUDA_VISIBLE_DEVICES must be for each GPU. The numbers count within what is visible already."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not wanted:
        return [None]
    if visible is None:
        return [str(index) for index in wanted]
    names = [name.strip() for name in visible.split(",") if name.strip()]
    if max(wanted) >= len(names):
        raise UsageError(
            f"--devices {max(wanted)} is not there: CUDA_VISIBLE_DEVICES shows {len(names)} GPUs."
        )
    return [names[index] for index in wanted]


@dataclass(frozen=True)
class Service:
    """Stands for a class that only workers may import, as `module:Class`. Type checkers see the class itself.

    Workers that `preload` the same modules come from one fork server.
    """

    name: str
    stage: Stage
    preload: tuple[str, ...] = ()

    @property
    def modules(self) -> tuple[str, ...]:
        return self.preload or (self.name.partition(":")[0],)


class Host:
    """`timeout` is the seconds that any one call on a worker may take."""

    def __init__(
        self,
        scratch: Path,
        timeout: float,
        jobs: int | None = None,
        devices: Sequence[int] = (),
        cpus: int | None = None,
        launcher: Launcher | None = None,
    ) -> None:
        self.scratch, self.timeout, self.cpus = scratch, timeout, cpus or cores()
        self.devices = visible_devices(devices)
        self.launcher = launcher or Launcher()
        self.trials = Semaphore(self.launcher.stopped, jobs or self.cpus)
        # For each GPU: the calls that run on it, the engines that are loaded on it, and the builders at work.
        self.gpus = {device: Semaphore(self.launcher.stopped) for device in self.devices}
        self.residents = {device: Semaphore(self.launcher.stopped) for device in self.devices}
        self.builders = {device: Semaphore(self.launcher.stopped) for device in self.devices}
        self.peak_device_memory = 0
        self.watch = Watch()
        self._load: Counter[str | None] = Counter()
        self._lock = threading.Lock()
        scratch.mkdir(parents=True, exist_ok=True)

    @property
    def jobs(self) -> int:
        return self.trials.most

    @contextmanager
    def slot(
        self, alone: bool = False, give_up: Callable[[], bool] = lambda: False, priority: int = 0
    ) -> Iterator[str | None]:
        """Waits for a free job and for memory enough for the largest worker so far. Yields the idlest GPU."""

        def has_room() -> bool:
            return memory.available() > self.launcher.peak_memory + _LEAST_FREE

        with self.trials.take(alone, has_room, give_up, priority):
            with self._lock:
                device = min(self.devices, key=self._load.__getitem__)
                self._load[device] += 1
            try:
                yield device
            finally:
                with self._lock:
                    self._load[device] -= 1

    def builder(self, device: str | None = None) -> AbstractContextManager[None]:
        """Held while a builder works. One that times kernels on a GPU has it to itself."""
        return self.builders[device if device in self.builders else self.devices[0]].take()

    def call(self, function: Callable[Concatenate[Host, P], S], *arguments: P.args, **named: P.kwargs) -> S:
        """Runs it here, as `Cluster.call` does on a node."""
        return function(self, *arguments, **named)

    def worker(
        self,
        service: Callable[P, S],
        log: Path | None = None,
        device: str | None = None,
        more: Sequence[str] = (),
    ) -> Callable[P, Worker[S]]:
        """What starts a process, and makes the service in it. `more` are further modules to preload."""
        named, device = cast(Service, service), self.devices[0] if device is None else device
        environment = {} if device is None else {"CUDA_VISIBLE_DEVICES": device}

        def start(*arguments: Any) -> Worker[S]:
            worker = self.launcher.start(
                (*named.modules, *more), log or self.scratch / "workers.log", environment
            )
            worker.patience, worker.stage = max(self.timeout, worker.patience), named.stage
            try:
                worker.call(named.name, *arguments, timeout=worker.patience, stage="start")
            except BaseException:
                worker.close()
                raise
            return worker

        return cast(Callable[P, Worker[S]], start)

    def close(self) -> None:
        self.launcher.close()


def warm(launcher: Launcher, service: object, more: Sequence[str] = ()) -> None:
    """Starts importing what a service needs."""
    launcher.warm((*cast(Service, service).modules, *more))
