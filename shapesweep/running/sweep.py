"""A sweep from start to end."""

from __future__ import annotations

import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from shapesweep.analysis.findings import Findings
from shapesweep.errors import MachineError, UsageError
from shapesweep.models.info import digest_files
from shapesweep.options import Options
from shapesweep.planning import grid
from shapesweep.records.journal import Journal
from shapesweep.records.sweeps import History, Lane, Plan
from shapesweep.running import lanes, subject
from shapesweep.running.bench import Bench, Setup
from shapesweep.running.evaluator import Evaluator, Spent, key
from shapesweep.running.host import Host
from shapesweep.running.planner import Planner
from shapesweep.running.probing import Case, Probing
from shapesweep.running.progress import Progress
from shapesweep.running.references import References
from shapesweep.running.subject import Subject
from shapesweep.running.workers import Stopped
from shapesweep.shapes.axes import Signature
from shapesweep.shapes.profiles import Profile
from shapesweep.shapes.space import Space
from shapesweep.shapes.text import counted

AUTO_BUILDS = 64
_THOROUGH_WHEN_EXACT = 16


@dataclass(frozen=True)
class DryRun:
    signature: Signature
    precisions: tuple[str, ...]
    profiles: tuple[Profile, ...]
    notes: tuple[str, ...]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the run folder if need be, and keeps other sweeps out of it."""
    lock = FileLock(folder / ".lock")
    try:
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another sweep is using {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise UsageError(
            f"Cannot write to the output folder {folder}: {error.strerror}. Choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()


def check(options: Options) -> Subject:
    """Refuses whatever can be refused without a worker."""
    checked = subject.read(options.model, options)
    if not options.inputs:
        _check_size(checked, options)
    return checked


def _check_size(checked: Subject, options: Options) -> None:
    count = len(options.backend) * (1 if checked.model.held else len(options.precision) or 2)
    space = Space(checked.request.signature, checked.request.envelope())
    grid.check_size(options.grid, checked.request, space, options.levels, count)


@contextmanager
def _surveying(
    checked: Subject, options: Options, folder: Path, notes: list[str]
) -> Iterator[tuple[Subject, Host, References]]:
    scratch = folder / ".scratch"
    shutil.rmtree(scratch, ignore_errors=True)  # A killed sweep could not clear it.
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        host = stack.enter_context(closing(Host(scratch, options.timeout, options.jobs, options.devices)))
        for backend in [] if options.dry_run else lanes.likely(options.backend):
            host.warm(backend)
        ready = subject.prepare(checked, options, host, folder, notes)
        _check_size(ready, options)
        references = References(host, ready.reference, ready.recipe, options.reference == "cuda")
        stack.enter_context(closing(references))
        stack.callback(host.launcher.stop)
        if options.reference == "cuda":
            references.obstacle()
        yield ready, host, references


def dry_run(checked: Subject, options: Options) -> DryRun:
    """Asks the model but no builder, and leaves nothing behind."""
    notes: list[str] = []
    with tempfile.TemporaryDirectory() as folder, _surveying(checked, options, Path(folder), notes) as parts:
        planner = Planner(parts[0], options, parts[1], parts[2], None, notes)
        rule = planner.survey_model().rule
        space = Space(planner.request.signature, planner.envelope([rule]), [rule])
    profiles = grid.plan(options.grid, planner.request, space, options.levels)[: options.max_builds]
    precisions = (checked.model.held,) if checked.model.held else options.precision or ("fp32", "fp16")
    return DryRun(space.signature, precisions, tuple(profiles), tuple(notes))


def run(
    checked: Subject, options: Options, folder: Path, journal: Journal, like: History | None = None
) -> None:
    """Adds to the journal until the sweep is done or its budget is spent. The folder must be locked."""
    notes: list[str] = []
    with (
        _surveying(checked, options, folder, notes) as (ready, host, references),
        closing(Progress(options.progress)) as progress,
    ):
        if options.time_budget:
            alarm = threading.Timer(options.time_budget, host.launcher.stop)
            alarm.daemon = True
            alarm.start()
        try:
            backends = lanes.find(host, options.backend, options.build, notes)
            if any(each.capabilities.builds_on_gpu for each in backends) and not options.jobs:
                host.trials.most = len(host.devices)
            progress.say("learning which shapes work")
            planner = Planner(ready, options, host, references, journal, notes)
            plan = planner.plan(backends)
        except Stopped:
            raise MachineError(
                f"--time-budget {options.time_budget:g} ran out before anything was built."
            ) from None
        journal.begin(plan)
        if journal.history().undone != ():
            (folder / "safe.json").unlink(
                missing_ok=True
            )  # If we are killed, it must not speak for this sweep.
        _drop_old_models(folder, plan)
        probing = Probing(options.probes, options.probe_budget, options.latency)
        recipe = replace(ready.recipe, signature=plan.signature)
        setup = Setup(
            plan,
            ready.model.path,
            ready.reference,
            recipe,
            options.build,
            probing,
            options.reference == "cuda",
            options.keep_engines,
        )
        bench = Bench(host, references, setup, folder)
        salt = key(
            (ready.digest, planner.data_key, plan.signature, plan.envelope.conditions),
            (options.build, digest_files(options.plugin), options.timeout),
            (probing, plan.traffic, options.keep_engines),
        )
        caching = {each.name: each.capabilities.caches and options.cache for each in backends}
        most = options.max_builds or (AUTO_BUILDS if options.grid == "auto" and not like else grid.MAX_TRIALS)
        progress.say("trials")
        with ThreadPoolExecutor(host.jobs + 1) as threads:

            def sweep_lane(lane: Lane) -> str:
                space = bench.spaces[lane.backend]
                exactly = _repeated(like, lane, plan) if like else None
                profiles = (
                    list(exactly)
                    if exactly is not None
                    else grid.plan(options.grid, planner.request, space, options.levels)
                )
                cached = caching[lane.backend] and not lane.cannot_run
                evaluator = Evaluator(
                    lane,
                    space,
                    key(salt, lane),
                    journal,
                    bench,
                    threads,
                    most,
                    cached,
                    progress.count,
                    exactly,
                )
                return (
                    _sweep_lane(evaluator, profiles, "like" if like else options.grid, options)
                    if profiles
                    else ""
                )

            undone = _each(sweep_lane, plan.lanes, host)
        journal.end(tuple(filter(None, undone)))


def _each(work: Callable[[Lane], str], planned: Sequence[Lane], host: Host) -> list[str]:
    """All lanes at once. An error or an interrupt ends every worker before it goes on up."""
    with ThreadPoolExecutor(len(planned)) as threads:
        futures = [threads.submit(work, lane) for lane in planned]
        try:
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException:
            host.launcher.stop()
            raise
    return [future.result() for future in futures]


def _sweep_lane(evaluator: Evaluator, profiles: Sequence[Profile], mode: str, options: Options) -> str:
    """Returns what was left undone."""
    name = f"{evaluator.lane.precision} on {evaluator.lane.backend}"
    # These two modes may not build a profile again, so it gets its dense probes the first time.
    rebuilds = mode not in ("exact", "like")
    thorough = (
        1 if rebuilds else len(profiles) * (len(profiles) <= _THOROUGH_WHEN_EXACT or options.keep_engines)
    )
    undone = ""
    try:
        try:
            if not evaluator.begin(profiles, thorough):
                return ""
        except Spent:
            undone = f"{name}: --max-builds left {counted(evaluator.left_out, 'planned profile')} unbuilt."
        if rebuilds:
            evaluator.conclude(searching=mode == "auto" and not undone)
    except Spent:
        return f"{name}: the search stopped at {len(evaluator.trials)} builds. Raise --max-builds to go on."
    except Stopped:
        left = len(set(profiles) - evaluator.trials.keys())
        what = (
            f"{counted(left, 'planned profile')} unbuilt"
            if left
            else "the search and the last checks unfinished"
        )
        return f"{name}: --time-budget left {what}. Run again to go on."
    return undone


def _repeated(like: History, lane: Lane, plan: Plan) -> Mapping[Profile, tuple[Case, ...]]:
    """The other run's trials at this precision, each with its probes. One that never ran gets the usual ones."""
    if like.plan.signature.axes != plan.signature.axes:
        theirs, ours = (", ".join(each.signature.axes) for each in (like.plan, plan))
        raise UsageError(f"--like: that run's axes ({theirs}) are not this model's ({ours}).")
    attempts = [
        each for group in like.attempts.values() for each in group if each.precision == lane.precision
    ]
    attempts = [each for each in attempts if each.backend == lane.backend] or attempts
    cases: dict[Profile, dict[Case, None]] = {}
    for attempt in attempts:
        cases.setdefault(attempt.profile, {}).update(dict.fromkeys((p.point, p.case) for p in attempt.probes))
    return {profile: tuple(own) for profile, own in cases.items()}


def drop_engines(folder: Path, findings: Findings) -> None:
    """An engine that turned out wrong must not lie where it could be deployed."""
    for trial in findings.trials:
        if trial.failed:
            (folder / "engines" / f"{trial.id}.engine").unlink(missing_ok=True)


def _drop_old_models(folder: Path, plan: Plan) -> None:
    """Conversions of an earlier revision can be large, and one could be deployed by mistake."""
    current = {lane.precision: Path(lane.converted).parent.name for lane in plan.lanes if lane.converted}
    for precision, name in current.items():
        for each in folder.glob(f"models/{precision}-{'[0-9a-f]' * 12}"):
            if each.name != name:
                shutil.rmtree(each, ignore_errors=True)
