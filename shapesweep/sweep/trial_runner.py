"""Carries out one attempt at a trial: convert, parse, build, load, probe, release."""

from __future__ import annotations

import itertools
import shutil
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from shapesweep.backends.protocol import Built, Task
from shapesweep.isolation.host import Host
from shapesweep.isolation.workers import Failed, Stopped, Worker
from shapesweep.judge import causes
from shapesweep.judge.evidence import Evidence
from shapesweep.judge.gates import Gate
from shapesweep.judge.trials import judge
from shapesweep.planning.experiments import OWN_MODEL
from shapesweep.planning.jobs import Job, Purpose
from shapesweep.reporting.live_status import LiveStatus
from shapesweep.reporting.progress import Progress
from shapesweep.shapes import text
from shapesweep.shapes.profiles import Point
from shapesweep.shapes.space import Space
from shapesweep.store.files import atomic
from shapesweep.store.sweeps import Lane
from shapesweep.store.trials import Attempt
from shapesweep.sweep import compilers
from shapesweep.sweep.agenda import Setup
from shapesweep.sweep.contexts import BuiltEngine
from shapesweep.sweep.converter import Converter
from shapesweep.sweep.prebuild import Prebuild, Prebuilt, recorded
from shapesweep.sweep.probing import Prober
from shapesweep.sweep.references import References
from shapesweep.sweep.services import Compiler


def starved(attempt: Attempt) -> bool:
    return any(causes.diagnose(each).cause == "out_of_memory" for each in attempt.failures)


class TrialRunner:
    """Writes logs, converted models and kept engines under `folder`. Safe to use from many threads.

    `save` gets an attempt that has only begun, as soon as its engine is built.
    """

    def __init__(
        self,
        host: Host,
        references: References,
        setup: Setup,
        folder: Path,
        progress: Progress | None = None,
        prebuild: Prebuild | None = None,
        save: Callable[[Attempt], None] = lambda attempt: None,
    ) -> None:
        self._host, self._references, self._setup, self._folder = host, references, setup, folder
        self._progress, self._prebuild, self._save = progress or Progress(False), prebuild, save
        self.live_status = LiveStatus(setup.plan, self._progress)
        plan = setup.plan
        self.spaces: Mapping[str, Space] = {
            lane.backend: Space(plan.signature, plan.envelope, plan.rules(lane.backend))
            for lane in plan.lanes
        }
        space = Space(plan.signature, plan.envelope, [plan.model_rule])
        self.converter = Converter(host, setup.model.path, setup.recipe, space, folder)
        self.suspect_starts: dict[str, set[Point]] = {}  # By trial, as soon as its probes show any.
        self._engines: dict[str, Path] = {}  # Those that were probed thoroughly, by trial.
        (folder / "logs").mkdir(parents=True, exist_ok=True)

    def attempt(self, job: Job) -> Attempt:
        """A lack of memory may be the neighbours' doing, so it is recorded only if it repeats alone."""
        attempt = self._attempt(job, alone=False)
        return self._attempt(job, alone=True) if starved(attempt) and self._host.jobs > 1 else attempt

    def _attempt(self, job: Job, alone: bool) -> Attempt:
        lane, signature = job.lane, self._setup.plan.signature
        log = self._folder / "logs" / f"{job.trial}{'-experiments' if job.experiment else ''}.log"
        attempt = Attempt(
            job.trial, lane.backend, lane.precision, job.profile, gpu=lane.gpu, host=socket.gethostname(),
            thorough=job.thorough, cached=job.cached, place=job.place, experiment=job.experiment,
        )  # fmt: skip
        shapes = " ".join(map(" ".join, text.profile_texts(signature, job.profile).items()))
        _append(log, f"# {lane.backend} {lane.version} {lane.precision} {shapes} {job.experiment}\n")
        prebuilt = self._prebuild.claim(lane, signature.ranges(job.profile)) if self._prebuild else None
        try:
            model = self.converter.model(lane, log)
            with (
                self._host.slot(alone, priority=job.purpose) as device,
                self.engine_for(job, log, device) as engine,
            ):
                begun = time.perf_counter() - (prebuilt.seconds if prebuilt else 0)
                attempt = self._stages(attempt, job, model, engine, log, prebuilt)
                return replace(attempt, total_s=time.perf_counter() - begun)
        except Failed as failed:
            return replace(attempt, failure=failed.failure)

    @contextmanager
    def engine_for(self, job: Job, log: Path, device: str | None) -> Iterator[BuiltEngine]:
        """With a scratch folder of its own, for its file and its kernels."""
        lane, setup, given = job.lane, self._setup, job.engine or self._setup.engine
        with ExitStack() as stack:
            scratch = Path(
                stack.enter_context(
                    tempfile.TemporaryDirectory(dir=self._host.scratch, ignore_cleanup_errors=True)
                )
            )
            references = self._references
            if job.experiment == OWN_MODEL:
                references = stack.enter_context(closing(References(self._host, setup.model, setup.recipe)))
            engine = BuiltEngine(
                self._host,
                references,
                setup.plan,
                setup.recipe,
                lane,
                given or (job.reuses and self._engines.get(job.trial)) or scratch / f"{job.trial}.engine",
                device,
                partial(self._start, job, log, device),
                scratch,
                Evidence(Gate.of(setup.plan, lane), job.profile, lane.stateless),
                job.cached,
            )
            engine.shares_first_load = lane.caches and setup.caches and not job.cached
            engine.profiles = itertools.cycle(setup.indices(job))
            yield engine

    def _stages(
        self,
        attempt: Attempt,
        job: Job,
        model: Path,
        engine: BuiltEngine,
        log: Path,
        prebuilt: Prebuilt | None,
    ) -> Attempt:
        def tell() -> None:
            if job.thorough:
                self.live_status.so_far(replace(attempt, probes=engine.probes))
                if starts := prober.suspect_starts():
                    self.suspect_starts[job.trial] = starts

        setup, host, plan = self._setup, self._host, self._setup.plan
        shared = self._cache(job.lane) if job.cached else None
        cache = shared or engine.private_cache()
        prober = Prober(engine, setup, self.spaces[job.lane.backend], job, shared, tell, self._progress)
        worker = None
        try:
            with closing(prober), engine.start(cache) as worker:
                prober.prefetch()
                built, builds = Built(), not engine.file.exists()
                if prebuilt:
                    _append(log, prebuilt.log)
                    worker.seconds["build"], cache = prebuilt.seconds, prebuilt.cache
                    if isinstance(prebuilt.built, Failed):
                        raise prebuilt.built
                    built = prebuilt.built
                    prebuilt.engine.rename(engine.file)
                elif builds:
                    ranges = plan.signature.ranges(job.profile)
                    built = compilers.build(
                        host, worker, model, ranges, engine.file, engine.device, setup.patient
                    )
                attempt = recorded(attempt, built, engine.file, worker.seconds.get("build"))
                if builds and job.thorough and not job.lane.cannot_run:
                    self._seed(job.lane, cache)
                    self._save(replace(attempt, ended="begun"))
                    tell()
                # An engine that is too large to serve may well be too large to load.
                fits = not plan.memory_limit or (judge([attempt], plan).memory or 0) <= plan.memory_limit
                prober.run(worker, runs=fits and job.purpose != Purpose.SIZING)
            if setup.keep_engines and built.standalone and job.thorough:
                attempt = replace(attempt, engine=self._keep(engine.file))
            if builds and job.thorough and not job.lane.cannot_run:
                self._seed(job.lane, engine.first_load)
                self._seed(job.lane, None if prober.saw_fault() else engine.timed_kernels, anew=True)
                self._engines[job.trial] = engine.file.replace(
                    host.scratch / f"{job.trial}-{id(engine)}.engine"
                )
        except Failed as failed:
            seconds = worker.seconds.get("build") if worker else None
            attempt = replace(attempt, failure=failed.failure, build_s=seconds)
        except Stopped:
            if not (engine.log and (job.thorough or prober.saw_fault())):
                raise
            prober.ended = "interrupted"
        return replace(
            attempt,
            probes=engine.probes,
            device_bytes=engine.device_bytes or attempt.device_bytes,
            ended=prober.ended,
            call_order=prober.call_order,
            timings=tuple(prober.timings),
            **{name: statistics.median(own) for name, own in engine.seconds.items()},  # type: ignore[arg-type]
        )

    def _keep(self, engine: Path) -> str:
        (self._folder / "engines").mkdir(exist_ok=True)
        shutil.copyfile(engine, self._folder / "engines" / engine.name)
        return f"engines/{engine.name}"

    def _cache(self, lane: Lane) -> Path:
        cache = self._host.scratch / f"cache-{lane.backend}-{lane.precision}"
        cache.mkdir(exist_ok=True)
        return cache

    def _seed(self, lane: Lane, private: Path | None, anew: bool = False) -> None:
        """Fills the grid's cache. Nothing goes the other way, as a cache must not decide a verdict."""
        for file in private.iterdir() if private and private.is_dir() else ():
            target = self._cache(lane) / file.name
            if file.is_file() and (anew or not target.exists()):
                with atomic(target) as copy:
                    shutil.copyfile(file, copy)

    def _start(self, job: Job, log: Path | None, device: str | None, cache: Path | None) -> Worker[Compiler]:
        options = replace(
            self._setup.options, specialization=job.specialization or self._setup.options.specialization
        )
        task = Task(job.lane.precision, options, max(self._host.cpus // self._host.jobs, 1), cache)
        return compilers.start(self._host, job.lane.backend, task, log, device)


def _append(log: Path, words: str) -> None:
    with log.open("a", encoding="utf-8") as file:
        file.write(words)
