"""Builds profiles as one engine, and probes that very file."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from shapesweep.backends.protocol import Contents, Task
from shapesweep.errors import MachineError
from shapesweep.isolation.workers import Failed
from shapesweep.judge import causes
from shapesweep.judge.culprits import call_text
from shapesweep.judge.standing import Standing
from shapesweep.judge.trials import Trial, judge
from shapesweep.planning.jobs import Job, Purpose
from shapesweep.shapes import text
from shapesweep.shapes.profiles import Profile
from shapesweep.store import ids
from shapesweep.store.sweeps import Lane, Plan
from shapesweep.store.trials import Attempt, Call
from shapesweep.sweep import compilers
from shapesweep.sweep.contexts import Context
from shapesweep.sweep.resources import Resources
from shapesweep.sweep.trial_runner import TrialRunner, starved

_SWITCHING_ROUNDS = 3


@dataclass(frozen=True)
class Joint:
    """An engine of the profiles at these `places`, with a trial for each; or the `objection` to it.

    `switches` counts the calls that were right across profiles, on so many `contexts`. `cache` is the builder's folder.
    """

    places: tuple[int, ...]
    file: Path
    cache: Path
    objection: str = ""
    trials: tuple[Trial, ...] = ()
    switches: int = 0
    standalone: bool = True
    contexts: int = 0
    contents: Contents | None = None

    @property
    def status(self) -> str:
        return "verified" if all(trial.status == "verified" for trial in self.trials) else "built"


@dataclass(frozen=True)
class Joiner:
    """`swept` are the recommended trials. Whatever failed in those `known` or `made` is tried on each new engine."""

    resources: Resources
    runner: TrialRunner
    plan: Plan
    lane: Lane
    model: Path
    swept: Sequence[Trial]
    known: Sequence[Trial]
    joins: bool
    made: list[Trial] = field(default_factory=list)

    @property
    def profiles(self) -> list[Profile]:
        return [each.profile for each in self.swept]

    def _id(self, joint: Joint, place: int) -> str:
        """An engine of one profile is that trial's, built again."""
        return ids.of(self.swept[place].id, joint.places) if joint.places[1:] else self.swept[place].id

    def _judged(self, joint: Joint, attempt: Attempt) -> Trial:
        self.made.append(judge([replace(attempt, shipped=True, joint=len(joint.places) > 1)], self.plan))
        return self.made[-1]

    def fewest(self) -> tuple[list[Joint], str]:
        """The engines, and why there is more than one. If the last has an objection, its profile fails even alone."""
        places = tuple(range(len(self.profiles)))
        whole = self.attempt(places) if self.joins or len(places) == 1 else None
        if whole and (not whole.objection or len(places) == 1):
            return [whole], ""
        engines: list[Joint] = []
        for place in places:
            larger = ((n, (*each.places, place)) for n, each in enumerate(engines if self.joins else ()))
            tried = ((n, self.attempt(group)) for n, group in larger if group != places)
            if found := next(((n, joint) for n, joint in tried if not joint.objection), None):
                engines[found[0]] = found[1]
                continue
            engines.append(self.attempt((place,)))
            if engines[-1].objection:
                break
        return engines, whole.objection if whole else f"an engine of {self.lane.backend} holds one profile"

    def attempt(self, places: tuple[int, ...]) -> Joint:
        host, name = self.resources.host, "-".join(map(str, places))
        joint = Joint(places, host.scratch / f"{name}.engine", host.scratch / f"{name}.cache")
        joint.cache.mkdir()
        shapes = [self.plan.signature.ranges(self.profiles[place]) for place in places]
        task = Task(
            self.lane.precision, self.resources.options.build, host.cpus, joint.cache if self.joins else None
        )
        self.resources.progress.say(f"building {text.counted(len(places), 'profile')} as one engine")
        try:
            with compilers.start(host, self.lane.backend, task) as worker:
                patient = self.resources.options.timeout is None
                compiler = worker.within(
                    host.timeout, joint.file.with_suffix(".progress") if patient else None
                )
                compiler.parse(self.model)
                built = (
                    compiler.build_joint(shapes, joint.file)
                    if self.joins
                    else compiler.build(shapes[0], joint.file)
                )
        except Failed as failed:
            found, lane = causes.diagnose(failed.failure, self.plan.nodes), self.lane
            if len(places) == 1 and found.cause not in ("timeout", "out_of_memory"):
                trial = self.swept[places[0]]
                self._judged(
                    joint, Attempt(trial.id, lane.backend, lane.precision, trial.profile, failed.failure)
                )
            return replace(joint, objection=f"it does not build: {found.message}")
        if warned := [each for each in built.warnings if "not self-consistent" in each]:
            return replace(joint, objection=f"the builder warns: {causes.tidy(warned[0])}")
        return self._probed(replace(joint, standalone=built.standalone))

    def _probed(self, joint: Joint) -> Joint:
        failed = (each for each in self.made if each.attempt.joint)
        standing = Standing(self.plan, replace(self.lane, gpu=""), self.swept, [*self.known, *failed])
        jobs = [
            Job(
                self._id(joint, place), self.lane, self.profiles[place], Purpose.CONFIRMATION, thorough=True,
                place=self.swept[place].attempt.place, engine=joint.file, index=index,
            ).with_debts(standing)
            for index, place in enumerate(joint.places)
        ]  # fmt: skip
        with ThreadPoolExecutor(len(jobs)) as threads, self.resources.host.launcher.stopping_on_error():
            trials = tuple(self._judged(joint, each) for each in threads.map(self.runner.attempt, jobs))
        if bad := next((trial for trial in trials if trial.failed), None):
            span = text.span_text(self.plan.signature, *bad.profile.box)
            return replace(joint, objection=f"it is {bad.status} ({bad.cause}) for {span}: {bad.message}")
        ran = () if self.lane.cannot_run else trials
        if left := [each for trial in ran for each in standing.outcomes(trial, "owed", "masked", "skipped")]:
            words = f"it could not be cleared of the failure of trial {left[0].trial.id}"
            return replace(joint, objection=f"{words} at {call_text(self.plan.signature, left[0].call)}")
        joint = replace(joint, trials=trials)
        return self._switched(joint, jobs[0]) if self.joins and not self.lane.cannot_run else joint

    def _switched(self, joint: Joint, job: Job, contexts: int = 2) -> Joint:
        """Two contexts take turns, and each changes profile at every call. All calls were right on their own.

        Each context takes the memory of the largest profile, so where two do not fit, one does it alone.
        """
        calls = [
            [Call(p.point, p.case) for p, status in t.probes if status == "verified"] for t in joint.trials
        ]
        places = [index for index, own in enumerate(calls) if own]
        turns = itertools.product(range(_SWITCHING_ROUNDS), range(len(places)), range(contexts))
        log = self.resources.folder / "logs" / "switching.log"
        failure = None
        self.resources.progress.say("switching between profiles and contexts")
        with (
            self.runner.engine_for(job, log, None) as engine,
            closing(Context(engine, None)) as context,
        ):
            try:
                with suppress(MachineError):  # 8.6 cannot describe an engine with a shape tensor.
                    joint = replace(joint, contents=context.reside().service.contents(joint.file))
                for turn, step, which in turns:
                    place = places[(step + which) % len(places)]
                    (worker := context.load()).within(self.resources.host.timeout).use(place, which)
                    if not turn:
                        context.warm_up(worker, joint.trials[place].profile.box)
                    context.run(calls[place][(turn + which) % len(calls[place])])
            except Failed as failed:
                failure = failed.failure
        name = ids.of(job.trial, "switching") if joint.places[1:] else job.trial
        made = replace(joint.trials[0].attempt, trial=name, probes=engine.probes, ended="")
        if contexts > 1 and starved(replace(made, failure=failure)):
            return self._switched(joint, job, contexts=1)
        if failure:
            said = causes.diagnose(failure).message
            return replace(joint, objection=f"it fails to switch profiles: {said}")
        if (trial := self._judged(joint, made)).failed:
            return replace(
                joint, objection=f"it is {trial.status} when contexts switch profiles: {trial.message}"
            )
        return replace(joint, switches=len(engine.log), contexts=contexts)
