"""The model, data and backend of a failed trial, and the builds made with them, whose results are kept."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from shapesweep.analysis.findings import Findings
from shapesweep.backends.protocol import Task
from shapesweep.errors import MachineError
from shapesweep.isolation.host import Host, warm
from shapesweep.isolation.workers import Failed, Worker
from shapesweep.judge.policy import LIMITS
from shapesweep.judge.trials import Trial
from shapesweep.options import Options
from shapesweep.repair.services import Cutter
from shapesweep.repair.symptoms import Outcome, Symptom, calls_before, comes_back_unreliably, failing_probes
from shapesweep.repair.terms import Cut, Overflow, Piece, Scene
from shapesweep.reporting.progress import Progress
from shapesweep.shapes import codec
from shapesweep.store import folders, ids
from shapesweep.store.journal import Journal
from shapesweep.store.statuses import Stage
from shapesweep.store.sweeps import Plan
from shapesweep.store.trials import Measurement
from shapesweep.sweep import compilers, lanes, past_data, preparation
from shapesweep.sweep.references import References
from shapesweep.sweep.reopening import keywords
from shapesweep.sweep.services import Compiler, stored

T = TypeVar("T")

# Raise it when a change to how pieces are cut makes remembered answers stale.
_METHOD = 3
_WIDEST = 8
_TRIES = 3  # Of a failure that comes and goes.


class Spent(Exception):
    """The budget of builds is used up."""


@contextmanager
def opened(
    findings: Findings, trial: Trial, run: Path, most: int, progress: Progress
) -> Iterator[RepairSession]:
    """Each search makes at most `most` new builds. `explain` and `fix` share its answers, which it keeps in the run."""
    options, folder = Options.of(keywords(findings.plan)), run.absolute() / "explain" / trial.id / ".search"
    with folders.locked(folder), folders.scratch(folder) as scratch:
        (folder / "logs").mkdir(exist_ok=True)
        with (
            closing(Host(scratch, options.stage_seconds)) as host,
            closing(RepairSession(findings, trial, options, host, folder, progress, most)) as session,
        ):
            yield session


class RepairSession:
    def __init__(
        self,
        findings: Findings,
        trial: Trial,
        options: Options,
        host: Host,
        folder: Path,
        progress: Progress,
        most: int,
    ) -> None:
        self.plan, self.trial, self.options, self.host = findings.plan, trial, options, host
        self.progress, self.most, self.builds = progress, most, 0
        self._last_build: float = math.inf
        self.lane = lane = trial.lane
        self._journal, self._log = Journal(folder), folder / "logs" / "pieces.log"
        self._worker: Worker[Cutter] | None = None
        compilers.warm(host.launcher, lane.backend)
        warm(host.launcher, Cutter)
        self.symptom = Symptom(
            trial, self.plan, [each for attempt in trial.attempts for each in attempt.failures]
        )
        self.prepared = preparation.prepare(
            preparation.read(options.model, options), options, host, host.scratch, []
        )
        recipe = replace(self.prepared.recipe, signature=self.plan.signature).within(self.plan.ranges)
        earlier = (plan for plan, _ in findings.history.earlier)
        recipe = replace(recipe, others=past_data.recipes(recipe, self.plan, earlier, folder.parents[2]))
        probe = self.symptom.probe
        point, case = (probe.point, probe.case) if probe else (trial.profile.opt, recipe.cases[0])
        self.scene = Scene(
            options.model,
            recipe,
            trial.profile,
            point,
            case,
            bool(probe),
            lane.precision,
            bool(lane.converted),
            lane.yardstick,
            calls_before(trial, probe),
        )
        self.machine = can = lanes.describe(host, lane.backend, options.build)
        if can.cannot_run and trial.failed and self.symptom.stage not in ("parse", "build"):
            raise MachineError(f"Trial {trial.id} failed while its engine ran, and here {can.cannot_run}.")
        self.width = min(max(host.jobs // 2, 1), _WIDEST)  # Builds side by side.
        if can.builds_on_gpu:
            self.width = 1
            for each in host.builders.values():
                each.most = 1
        self._salt = ids.of(_METHOD, trial.id, self.prepared.data_key, can.version, can.gpu, can.driver)

    def move_to_largest(self) -> bool:
        """Moves from the smallest failing probe to the largest. False if there is no other."""
        probes = failing_probes(self.trial)[-1:]
        if not self.scene.runs or not probes or (probes[0].point, probes[0].case) == self._place:
            return False
        self.close()
        self.scene = replace(
            self.scene, point=probes[0].point, case=probes[0].case, before=calls_before(self.trial, probes[0])
        )
        vars(self).pop("overflows", None)
        return True

    @cached_property
    def screening_plan(self) -> Plan:
        """The plan by which to judge a changed model. What rounding did to the original no longer holds."""
        gates = self.plan.tolerances
        if self.trial.cause == "precision" and gates.default is None:
            gates = replace(gates, default=LIMITS[self.lane.judged_as])
        return replace(self.plan, roundings=None, tolerances=gates)

    @property
    def _place(self) -> tuple[tuple[int, ...], str]:
        return self.scene.point, self.scene.case

    @property
    def cutter(self) -> Cutter:
        """In a new process if the reference took the last one down."""
        host = self.host
        if self._worker is None or self._worker.spent:
            if self._worker:
                self._worker.close()
            self._worker = host.worker(Cutter, host.scratch / "cutter.log")(
                self.scene, host.scratch, host.cpus
            )
        return self._worker.service

    def _key(self, question: object) -> str:
        return ids.of(self._salt, self._place, repr(question))

    def forget(self) -> None:
        """Lets the next search ask again, for a failure that comes and goes."""
        self._journal.path.unlink(missing_ok=True)

    @contextmanager
    def budget(self) -> Iterator[None]:
        """Bounds one search. Inside it, a build beyond `most` new ones raises Spent."""
        self._last_build = self.builds + self.most
        try:
            yield
        finally:
            self._last_build = math.inf

    def spend(self, activity: str) -> None:
        """Counts one build, or one round of builds side by side."""
        if self.builds >= self._last_build:
            raise Spent
        self.builds += 1
        self.progress.say(activity)

    def side_by_side(
        self,
        questions: Sequence[Any],
        cls: type[T],
        prepare: Callable[[Any, Path], Callable[[], T]],
        activity: str,
    ) -> list[T]:
        """`prepare` writes what a question needs into a folder, and returns what answers it. Answers are remembered."""
        keys = [self._key(each) for each in questions]
        new = {key: each for key, each in zip(keys, questions, strict=True) if key not in self._journal.facts}
        for batch in (list(new)[n : n + self.width] for n in range(0, len(new), self.width)):
            self.spend(activity)
            with ThreadPoolExecutor(self.width) as threads, self.host.launcher.stopping_on_error():
                futures = [
                    threads.submit(prepare(new[key], self.host.scratch / f"side-{n}"))
                    for n, key in enumerate(batch)
                ]
                for key, future in zip(batch, futures, strict=True):
                    self._journal.keep(key, future.result())
        return [codec.decode(cls, self._journal.facts[key]) for key in keys]

    @cached_property
    def references(self) -> References:
        return References(self.host, self.prepared.reference, self.scene.recipe)

    @cached_property
    def labels(self) -> dict[str, tuple[str, str]]:
        """By node name: the label in the user's model, and the operator."""
        return self.cutter.labels()

    @cached_property
    def overflows(self) -> list[Overflow]:
        """At the failing probe."""
        if not self.symptom.output or not self.lane.precision.startswith("fp16"):
            return []
        return self.overflows_at(*self._place)

    def overflows_at(self, point: tuple[int, ...], case: str) -> list[Overflow]:
        try:
            return self.cutter.overflows(point, case, self.trial.gate)
        except Failed:
            return []

    def cut(self, piece: Piece, folder: Path | None = None) -> Cut:
        """Valid until the next one. Raises Failed for a piece that cannot stand alone."""
        return self.cutter.cut(
            piece, folder or self.host.scratch / "piece", [each.tensor for each in self.overflows]
        )

    def outcome(self, piece: Piece) -> Outcome:
        return self.outcomes([piece])[0]

    def outcomes(self, pieces: Sequence[Piece]) -> list[Outcome]:
        def prepare(question: tuple[Piece, bool], folder: Path) -> Callable[[], Outcome]:
            try:
                return partial(self._outcome, self.cut(question[0], folder))
            except Failed as failed:
                return partial(Outcome, failed.failure)

        return self.side_by_side(
            [(each, bool(self.overflows)) for each in pieces], Outcome, prepare, "shrinking the model"
        )

    def _outcome(self, cut: Cut) -> Outcome:
        """A failure that comes and goes gets several processes in which to show."""
        for _ in range(_TRIES if comes_back_unreliably(self.trial) else 1):
            try:
                with self._engine(cut) as worker:
                    outcome = Outcome(None, self._measured(worker, cut) if self.scene.runs else ())
                    if self.symptom.stage == "time" and cut.reference:
                        worker.within(self.host.timeout).time(cut.reference)
                    if self.symptom.stage == "release":
                        worker.within(self.host.timeout).release()
            except Failed as failed:
                outcome = Outcome(failed.failure)
            if self.symptom.shows_in(outcome):
                break
        return outcome

    def _measured(self, worker: Worker[Compiler], cut: Cut) -> tuple[Measurement, ...]:
        assert cut.reference is not None
        worker.within(self.host.timeout).probe(cut.reference)
        found = worker.service.measure(cut.reference, self.lane.yardstick, self.plan.tolerances.atol)
        return tuple(each for each, _ in self.trial.gate.worst(found).values())

    def carried(self, piece: Piece, head: Piece) -> Outcome:
        """How far off `piece` is when the engine computes only its `head`, and the reference the rest."""

        def find() -> Outcome:
            try:
                given = None
                if head.nodes:
                    cut = self.cut(head)
                    assert cut.reference is not None
                    self.spend("telling cause from effect")
                    with self._engine(cut) as worker:
                        given = worker.within(self.host.timeout).infer(stored.read(cut.reference)[0])
                return Outcome(None, tuple(self.cutter.carried(piece, given)))
            except Failed as failed:
                return Outcome(failed.failure)

        return self._journal.remembered(Outcome, self._key(("carried", piece, head)), find)

    @contextmanager
    def _engine(self, cut: Cut) -> Iterator[Worker[Compiler]]:
        """A worker that has taken the piece as far as the trial got."""
        host, stage = self.host, self.symptom.stage
        engine = cut.model.with_suffix(".engine")
        task = Task(self.lane.precision, self.options.build, host.cpus)
        last: Stage = "build" if stage == "build" or self.lane.cannot_run else "load"
        if stage == "parse":
            last = "parse"
        with compilers.start(host, self.lane.backend, task, self._log) as worker:
            compilers.take_to(last, worker.within(host.timeout), cut.model, cut.ranges, engine)
            for earlier in cut.before if last == "load" else ():
                worker.within(host.timeout).probe(earlier)
            yield worker

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None
        if references := vars(self).pop("references", None):
            references.close()
