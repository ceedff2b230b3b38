"""One process that holds a built engine, and measures call after call on a context of it."""

from __future__ import annotations

import itertools
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from shapesweep.inputs.data import Pool, Recipe
from shapesweep.isolation.host import Host
from shapesweep.isolation.workers import Failed, Worker
from shapesweep.judge.evidence import Evidence, Seen
from shapesweep.measure.arithmetic import ARITHMETICS
from shapesweep.shapes.profiles import Box
from shapesweep.store.sweeps import Lane, Plan, Yardstick
from shapesweep.store.trials import Call, Calls, Failure, Measurement, Probe, Timing
from shapesweep.sweep.references import References
from shapesweep.sweep.services import Compiler

_SMALL_ENGINE = 2**30

Source = tuple[Mapping[str, int], str, Pool | None]


@dataclass
class BuiltEngine:
    """An engine file, and all that was run on it by any process. `start` takes a cache folder, or None.

    Contexts that share no cache start from `first_load`, which holds what was compiled before any call was made.
    """

    host: Host
    references: References
    plan: Plan
    recipe: Recipe
    lane: Lane
    file: Path
    device: str | None
    start: Callable[[Path | None], Worker[Compiler]]
    scratch: Path
    evidence: Evidence
    cached: bool = False  # Its contexts share kernels with other trials.
    shares_first_load: bool = False
    profiles: Iterator[int] = field(default_factory=lambda: itertools.repeat(0))  # The next context's index.
    device_bytes: int | None = None
    log: list[Probe] = field(default_factory=list)
    # By the field of Attempt that gets their median.
    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    numbers: itertools.count[int] = field(default_factory=itertools.count)
    lock: threading.RLock = field(default_factory=threading.RLock)  # For `evidence`.

    @property
    def first_load(self) -> Path | None:
        return self.scratch / "first-load" if self.shares_first_load else None

    @property
    def timed_kernels(self) -> Path | None:
        """The cache of the context that was timed, which has the shapes that most rows of the grid run."""
        return self.scratch / "timed-kernels" if self.shares_first_load else None

    def source(self, call: Call) -> Source:
        """The sizes and the case of the reference run that it is judged by. An arranged call takes rows of that."""
        sizes = self.plan.signature.sizes(call.point)
        pool = self.recipe.pool(sizes, call.case) if self.plan.rows_independent else None
        return (pool.sizes, pool.case, pool) if pool else (sizes, call.case, None)

    def private_cache(self) -> Path | None:
        return Path(tempfile.mkdtemp(dir=self.scratch)) if self.first_load else None

    @property
    def probes(self) -> tuple[Probe, ...]:
        """Sequence by sequence, each in the order of its calls."""
        return tuple(sorted(self.log, key=lambda probe: probe.sequence))


class Context:
    """Goes on in a new process, and so in a new sequence, whenever one is lost. Close it when done."""

    def __init__(
        self, engine: BuiltEngine, cache: Path | None, worker: Worker[Compiler] | None = None
    ) -> None:
        self.engine, self.worker, self._cache = engine, worker, cache
        self.calls: Calls = ()  # Those made on this context so far.
        self.load_seconds = self.loaded_at = 0.0
        self._host, self._gpu = engine.host, engine.host.gpus[engine.device]
        self._sequence: int | None = None
        self._loaded = False
        self._resident: ExitStack | None = None

    def renew(self) -> None:
        """The next call will be the first of a fresh context."""
        if self.calls:
            self.calls, self._sequence = (), None
            self._loaded = self._loaded and self.engine.lane.stateless

    def reside(self, give_up: bool = False) -> Worker[Compiler]:
        """Waits for room on the GPU. With `give_up`, it raises GaveUp instead of waiting."""
        engine = self.engine
        worker = self.worker = self.worker or engine.start(self._cache or engine.private_cache())
        if self._resident is None:
            turn = self._host.residents[engine.device].take(
                has_room=lambda: self._has_room(worker), give_up=lambda: give_up
            )
            resident = ExitStack()
            resident.enter_context(turn)
            self._resident = resident
        return worker

    def load(self) -> Worker[Compiler]:
        """Raises Failed if the engine cannot be loaded."""
        engine, host, worker = self.engine, self._host, self.reside()
        if not self._loaded:
            begun = time.monotonic()
            with self._gpu.take():
                engine.device_bytes = worker.within(host.timeout).load(
                    engine.file, None if self._cache else engine.first_load
                )
                if index := next(engine.profiles):
                    worker.within(host.timeout).use(index, 0)
            host.peak_device_memory = max(host.peak_device_memory, engine.device_bytes or 0)
            self._loaded, self.loaded_at = True, time.monotonic()
            self.load_seconds = self.loaded_at - begun
            engine.seconds["load_s"].append(self.load_seconds)
            self.warm_up(worker, engine.evidence.profile.box)
        return worker

    def warm_up(self, worker: Worker[Compiler], profile: Box) -> None:
        """Makes the first call that the sweep asks of every context whose `profile` holds it. It is not judged."""
        engine = self.engine
        if (point := engine.plan.warm_up) is not None and profile.holds(point):
            with engine.references.use(engine.plan.signature.sizes(point), engine.recipe.cases[0]) as answer:
                if answer.value:
                    worker.within(self._host.timeout).probe(answer.value)

    def _has_room(self, worker: Worker[Compiler]) -> bool:
        """For an engine as large as the largest so far, with its two contexts and its buffers."""
        needed = 3 * self._host.peak_device_memory
        return needed < _SMALL_ENGINE or worker.service.free_memory() > needed

    @contextmanager
    def sharing(self, cache: Path) -> Iterator[Context]:
        """For a while, in a process whose contexts share kernels through this cache."""
        self.drop()
        own, self._cache = self._cache, cache
        try:
            yield self
        finally:
            self.drop()
            self._cache = own

    def run(self, call: Call, timed: bool = False, uniform: bool = False) -> Seen:
        """A call that the reference cannot make never reaches the engine."""
        engine = self.engine
        probe = Probe(*call, sequence=self._sequence_number(), uniform=uniform)
        begun, source = time.monotonic(), engine.source(call)
        sizes, case, pool = source
        with engine.references.use(sizes, case) as answer:
            engine.seconds["reference_s"].append(time.monotonic() - begun)
            probe = replace(probe, invalid=answer.invalid, skipped=answer.skipped)
            if answer.value is not None:
                self.calls += (call,)
                probe = self._measured(probe, answer.value, source, timed and not pool)
        return self._record(probe)

    def _sequence_number(self) -> int:
        if self._sequence is None:
            self._sequence = next(self.engine.numbers)
        return self._sequence

    def _record(self, probe: Probe) -> Seen:
        with self.engine.lock:
            self.engine.log.append(probe)
            return self.engine.evidence.add(probe, self.engine.cached)

    def _measured(self, probe: Probe, reference: Path, source: Source, timed: bool) -> Probe:
        worker, timeout = self.load(), self._host.timeout
        try:
            with self._gpu.take():
                worker.within(timeout).probe(reference, source[2])
            if probe.point not in self.engine.evidence.shapes:
                self.engine.seconds["shape_s"].append(worker.seconds["probe"])
            probe = self._compared(probe, worker, reference, source)
            if timed:
                with self._gpu.take(alone=True):
                    median, p95 = worker.within(timeout).time(reference)
                probe = replace(probe, latency_ms=median, latency_p95_ms=p95)
        except Failed as failed:
            probe = replace(probe, failure=failed.failure) if _is_the_engines(failed.failure) else probe
        if worker.spent:
            self.drop()
        return probe

    def timings(self, calls: Calls, patience: float) -> list[Timing]:
        """With the GPU quiet. Outputs are not judged, so the next call is on a fresh context."""
        engine, timeout, found = self.engine, self._host.timeout, list[Timing]()
        with ExitStack() as stack:
            stored = {}
            for call in calls:
                sizes = engine.plan.signature.sizes(call.point)
                if reference := stack.enter_context(engine.references.use(sizes, call.case)).value:
                    stored[call] = reference
            if not stored:
                return []
            worker = self.load()
            self.calls += tuple(stored)
            try:
                for call in stored:  # Kernels are compiled while the others still work.
                    with self._gpu.take():
                        worker.within(timeout).probe(stored[call])
                with self._gpu.take(alone=True, patience=patience):
                    for call in stored:
                        found.append(Timing(call.point, *worker.within(timeout).time(stored[call])))
            except Failed as failed:
                if _is_the_engines(failed.failure):
                    self._record(Probe(*call, failure=failed.failure, sequence=self._sequence_number()))
        if worker.spent:
            self.drop()
        elif engine.timed_kernels:
            self._loaded = False
            worker.within(timeout).release_context(engine.timed_kernels)
        self.renew()
        return found

    def _compared(self, probe: Probe, worker: Worker[Compiler], reference: Path, source: Source) -> Probe:
        """Passes on noise that was measured elsewhere, or on pooled rows. It fails only against this very call's."""
        plan, yardstick = self.engine.plan, self.engine.lane.yardstick
        gate, references = self.engine.evidence.gate, self.engine.references
        sizes, case, pool = source

        def measure(against: Yardstick | None) -> tuple[Measurement, ...]:
            floor = ARITHMETICS[yardstick.arithmetic].absolute
            return worker.service.measure(
                reference, against, plan.tolerances.atol, floor, pool.rows if pool else ()
            )

        found = measure(None)
        if any(map(gate.needs_noise, found)) and references.add_noise(sizes, case, yardstick).value:
            found = measure(yardstick)
        if pool and any(gate.rule(each).status == "inaccurate" for each in found):
            own = plan.signature.sizes(probe.point), probe.case
            with references.use(*own) as answer:
                if answer.value:
                    return self._compared(probe, worker, answer.value, (*own, None))
        closer = replace(yardstick, tails=True)
        if any(map(gate.needs_tails, found)) and references.add_noise(sizes, case, closer).value:
            found = measure(closer)
        if any(map(gate.needs_margin, found)):
            jumps = references.jumps(reference, yardstick)
            found = tuple(replace(each, jump=jumps.get(each.output)) for each in found)
        return replace(probe, measurements=found)

    def drop(self) -> None:
        """Ends the process, but keeps its room on the GPU for the next one."""
        if self.worker:
            self.worker.close()
        self.worker = self._sequence = None
        self.calls, self._loaded = (), False

    def close(self) -> None:
        self.drop()
        if self._resident:
            self._resident.close()
        self._resident = None


def _is_the_engines(failure: Failure) -> bool:
    """Timing repeats a call so often that a right engine may run out of time. Only a crash there is a fault."""
    return failure.stage != "time" or failure.how == "crashed"
