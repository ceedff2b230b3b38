"""The one queue: it does what the planner asks for, until that asks for nothing."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shapesweep.errors import UsageError
from shapesweep.isolation.workers import Failed, Stopped
from shapesweep.judge.standing import Standing
from shapesweep.judge.trials import Trial, judge, judge_all
from shapesweep.options import Options
from shapesweep.planning import grid, traffic
from shapesweep.planning.jobs import Costs, Job, Limits, Purpose, Track
from shapesweep.planning.planner import Schedule, next_jobs
from shapesweep.shapes import cases
from shapesweep.shapes.axes import Signature
from shapesweep.shapes.profiles import Point, Profile
from shapesweep.shapes.request import Request
from shapesweep.shapes.space import Space
from shapesweep.shapes.text import counted
from shapesweep.store import ids
from shapesweep.store.journal import Journal
from shapesweep.store.sweeps import History, Lane, Plan
from shapesweep.store.trials import Attempt, Call, Calls, Probe
from shapesweep.sweep import past_data
from shapesweep.sweep.agenda import Probing, Setup
from shapesweep.sweep.prebuild import Prebuild
from shapesweep.sweep.remote import ClusterRunner
from shapesweep.sweep.resources import Resources
from shapesweep.sweep.trial_runner import TrialRunner

AUTO_BUILDS = 64


def setup_of(resources: Resources, plan: Plan, history: History | None = None, run: Path = Path()) -> Setup:
    """With the `history` of the folder `run`, it also has the data of earlier sweeps."""
    options, prepared = resources.options, resources.prepared
    recipe = replace(prepared.recipe, signature=plan.signature).within(plan.ranges)
    earlier = (plan for plan, _ in history.earlier) if history else ()
    recipe = replace(recipe, others=past_data.recipes(recipe, plan, earlier, run))
    probing = Probing(options.probes, options.probe_budget, options.latency)
    return Setup(
        plan, prepared.model, prepared.reference, recipe, options.build, probing, options.reference == "cuda",
        options.keep_engines, options.cache, options.engine, patient=options.timeout is None,
    )  # fmt: skip


def _limits(options: Options, mode: str, workers: int) -> Limits:
    lifted = mode != "auto" or options.max_builds or options.time_budget
    return Limits(
        mode,
        options.max_builds or (AUTO_BUILDS if mode == "auto" else grid.MAX_TRIALS),
        None if lifted and options.grid_seconds else options.grid_seconds,
        options.max_profiles,
        options.cache,
        options.keep_engines,
        own_timeout=options.timeout is not None,
        own_opt=bool(options.opt),
        workers=workers,
    )


def first_profiles(options: Options, request: Request, space: Space, lane: Lane, plan: Plan) -> list[Profile]:
    given = grid.plan(options.grid, request, space, options.levels, whole=False)
    if options.grid == "auto" and not (lane.ignores_profiles or request.opts):
        given[0] = traffic.tuned(given[0], traffic.load(plan.requests, space))
    return given


def _places(options: Options, request: Request, plan: Plan) -> Mapping[Profile, list[int]]:
    found = grid.places(request, plan.envelope.box, options.grid == "exact") if request.whole else {}
    for first, *others in found.values() if plan.settings_of_profiles else ():
        for other in others:
            if plan.settings_of_profiles[other] != plan.settings_of_profiles[first]:
                raise UsageError(
                    f"--profile={first} and --profile={other} differ only in their --value, so they are one "
                    "profile. Give it once, with no --value, and each setting of a flag is probed."
                )
    return found


class Queue:
    def __init__(
        self,
        resources: Resources,
        journal: Journal,
        request: Request,
        like: History | None,
        prebuild: Prebuild | None,
    ) -> None:
        self._resources, self._journal, self._plan = resources, journal, journal.plan
        options, history = resources.options, journal.history()
        places = _places(options, request, self._plan)
        self._setup = setup = replace(
            setup_of(resources, journal.plan, history, resources.folder), places=places
        )
        if others := setup.recipe.others.values():
            resources.references.feed(setup.recipe)
        self._local = TrialRunner(
            resources.host,
            resources.references,
            setup,
            resources.folder,
            resources.progress,
            prebuild,
            journal.add,
        )
        self._attempt: Callable[[Job], Attempt] = self._local.attempt
        if resources.cluster:
            resources.cluster.share(
                [file for each in others for own in each.samples for file in own.files.values()]
            )
            self._attempt = ClusterRunner(resources.cluster, self._local, setup, resources.folder).attempt
        self._limits = _limits(options, "like" if like else options.grid, resources.at_once)
        self._known = {trial.id: trial for own in judge_all(history) for trial in own}
        self._own: dict[Lane, dict[str, Trial]] = {lane: {} for lane in self._plan.lanes}
        self._made: Counter[tuple[tuple[str, str], Purpose]] = Counter()
        self._running: dict[Future[None], Job] = {}
        self._begun: dict[tuple[str, str], float] = {}
        self._starts: Mapping[str, set[Point]] = {}  # As the planner last saw them.
        self._tracks = []
        for lane in self._plan.lanes:
            space = self._local.spaces[lane.backend]
            exactly = repeated(like, space.signature, lane.precision, lane.backend) if like else {}
            given = list(exactly) if like else first_profiles(options, request, space, lane, self._plan)
            standing, salt = Standing(self._plan, lane, []), self._salt(lane, space)
            self._tracks.append(Track(standing, space, given, salt, exactly, self._made, places=places))

    def _salt(self, lane: Lane, space: Space) -> str:
        """All but the profile that could change a trial's outcome."""
        options, prepared, plan = self._resources.options, self._resources.prepared, self._plan
        data = (prepared.digest, prepared.data_key, plan.ranges, options.atol, prepared.recipe.settings)
        probing = (options.probes, options.probe_budget, options.latency, plan.traffic, options.timeout)
        rules = [each.conditions if each.confirmed else each.accepted for each in space.rules]
        return ids.of(data, plan.signature, plan.envelope.conditions, options.build_id, probing, lane, rules)

    def _current(self) -> list[Track]:
        def lost(trial: Trial) -> bool:
            kept = any(map(self._journal.has_engine, trial.attempts))
            return self._limits.keeps_engines and bool(trial.attempt.engine_bytes) and not kept

        tracks, self._starts = [], dict(self._local.suspect_starts)
        for track in self._tracks:
            own = list(self._own[track.lane].values())
            standing = Standing(self._plan, track.lane, own, self._known.values())
            gone = {each.id for each in own if lost(each)}
            tracks.append(replace(track, standing=standing, lost=gone, suspect_starts=self._starts))
        return tracks

    def run(self) -> tuple[str, ...]:
        """Returns what was left undone."""
        resources = self._resources
        with (
            ThreadPoolExecutor(resources.at_once) as threads,
            resources.host.launcher.stopping_on_error(),
            resources.progress.bar("trials") as bar,
        ):
            settled_at, done, schedule = None, 0, None
            try:
                while True:
                    tracks, costs = (
                        self._current(),
                        Costs.of(t for own in self._own.values() for t in own.values()),
                    )
                    spare = time.monotonic() - settled_at if settled_at else 0
                    schedule = next_jobs(tracks, costs, self._limits, list(self._running.values()), spare)
                    settled_at = settled_at or (time.monotonic() if schedule.settled else None)
                    if self._adopt(schedule):
                        continue
                    had = [(job, time.monotonic() - self._begun[job.key]) for job in self._running.values()]
                    seconds = costs.left(schedule.seconds, had, resources.at_once) if done else None
                    bar.show(done, done + len(self._running) + schedule.left, seconds)
                    for job in schedule.jobs[: resources.at_once - len(self._running)]:
                        self._made[job.key, job.purpose] += 1
                        self._begun[job.key] = time.monotonic()
                        self._running[threads.submit(self._do, job)] = job
                    if not self._running:
                        break
                    done += self._collect()
            except Stopped:
                left = counted(schedule.left + 1 if schedule else 1, "job")
                return (f"--time-budget left {left} undone. Run again to go on.",)
        self._finish(tracks)
        return schedule.undone

    def _adopt(self, schedule: Schedule) -> bool:
        """Counts the trials that an earlier sweep made as this one's. False if there are none."""
        found = False
        for job in (each for each in schedule.jobs if not each.experiment):
            if self._journal.attempts.get(job.trial) and job.trial not in self._own[job.lane]:
                self._journal.reuse(job.trial)
                self._enter(job)
                found = True
        return found

    def _do(self, job: Job) -> None:
        self._journal.add(attempt := self._attempt(job))
        if attempt.ended == "interrupted":
            raise Stopped

    def _collect(self) -> int:
        """Waits for news, and returns how many jobs have ended. On Windows, Ctrl-C cannot break into a wait."""
        finished: set[Future[None]] = set()
        while not finished and self._starts == self._local.suspect_starts:
            finished = wait(self._running, 0.2, FIRST_COMPLETED).done
        for future in finished:
            job = self._running.pop(future)
            future.result()
            trial = self._enter(job)
            if (job.thorough or (job.purpose == Purpose.CLEARING and trial.failed)) and not job.experiment:
                standing = Standing(self._plan, trial.lane, [trial], self._known.values())
                self._local.live_status.settled(trial, standing.confirmed(trial), standing.fits(trial))
        return len(finished)

    def _enter(self, job: Job) -> Trial:
        trial = judge(list(self._journal.attempts[job.trial]), self._plan)
        self._known[trial.id] = self._own[trial.lane][trial.id] = trial
        if trial.decision.witnesses:
            past_data.keep(self._setup.recipe.samples, self._plan.data, self._resources.folder)
        return trial

    def _finish(self, tracks: list[Track]) -> None:
        for track in tracks:
            if hazard := track.standing.condemnation:
                self._local.live_status.withdrawn(track.lane, hazard.reason)
            elif track.standing.candidates:
                with suppress(
                    Failed, Stopped
                ):  # The file that is recommended may have been moved or dropped.
                    self._local.converter.model(track.lane)


def repeated(like: History, signature: Signature, precision: str, backend: str) -> Mapping[Profile, Calls]:
    """The other run's trials, at this precision if it has it. One that gave no output gets the usual probes."""
    if like.plan.signature.axes != signature.axes:
        theirs, ours = (", ".join(each.axes) for each in (like.plan.signature, signature))
        raise UsageError(f"--like: that run's axes ({theirs}) are not this model's ({ours}).")
    attempts = [each for group in like.attempts.values() for each in group if not each.experiment]
    attempts = [each for each in attempts if each.precision == precision] or attempts
    attempts = [each for each in attempts if each.backend == backend] or attempts
    probes: dict[Profile, list[Probe]] = {}
    for attempt in attempts:
        probes.setdefault(attempt.profile, []).extend(
            each for each in attempt.probes if not cases.source(each.case)[1]
        )
    return {
        profile: tuple(dict.fromkeys(Call(p.point, p.case) for p in own))
        if any(p.measurements for p in own)
        else ()
        for profile, own in probes.items()
    }
