"""A sweep from start to end."""

from __future__ import annotations

import importlib
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shapesweep.analysis.findings import Findings
from shapesweep.errors import DISK_FULL, UsageError, cannot_write
from shapesweep.isolation.workers import Launcher
from shapesweep.options import Options
from shapesweep.planning import grid
from shapesweep.reporting.progress import Progress
from shapesweep.shapes.axes import Signature
from shapesweep.shapes.profiles import Profile
from shapesweep.shapes.space import Space
from shapesweep.store import folders
from shapesweep.store.journal import Journal
from shapesweep.store.sweeps import History
from shapesweep.sweep import lanes, preparation, schedule
from shapesweep.sweep.plans import PlanMaker
from shapesweep.sweep.resources import Resources, opened
from shapesweep.sweep.rule_finder import RuleFinder


def run(
    options: Options,
    like: History | None = None,
    launcher: Launcher | None = None,
    progress: Progress | None = None,
) -> Findings:
    """Adds to the folder's journal until the sweep is done or its budget is spent.

    An interrupt saves the results first, and carries the folder and the findings as its `results`.
    """
    model, folder = preparation.check(options), options.folder
    if options.junit:
        folders.check_junit(options.junit)
    folders.check_ours(folder)
    with folders.locked(folder):
        journal = Journal(folder)
        # pandas takes half a second to import, which can pass while the workers start.
        threading.Thread(target=importlib.import_module, args=("shapesweep.reporting.exports",)).start()
        try:
            with opened(model, options, folder, launcher, journal, progress) as resources:
                _sweep(resources, journal, like)
        except BaseException as stop:
            if isinstance(stop, OSError) and stop.errno in DISK_FULL:
                raise cannot_write(stop.strerror) from None
            if journal.begun:
                with suppress(UsageError):  # What stopped the sweep is the error to tell.
                    vars(stop)["results"] = folder, _published(journal, options)
            raise
        return _published(journal, options)


def _sweep(resources: Resources, journal: Journal, like: History | None) -> None:
    backends, rules = resources.backends(), RuleFinder(resources, journal)
    rules.join_names(backends)
    maker = PlanMaker(resources, journal, rules)
    resumed = journal.latest and journal.latest.digest == resources.prepared.digest
    if resumed and (hidden := {lane.backend for lane in journal.plan.lanes} - {b.name for b in backends}):
        both = ",".join([*sorted(hidden), *(each.name for each in backends)])
        resources.progress.tell(
            f"{resources.folder} held a sweep on another backend. --backend {both} shows both."
        )
    if not (
        resumed
        or like
        or resources.cluster
        or resources.options.engine
        or backends[0].capabilities.ignores_profiles
    ):
        maker.first_build(backends)
    maker.begin(backends)
    if journal.history().undone != ():
        folders.withdraw_answer(resources.folder)
    folders.drop_old_models(resources.folder, journal.plan)
    journal.end(schedule.Queue(resources, journal, rules.request, like, maker.prebuild).run())


def _published(journal: Journal, options: Options) -> Findings:
    from shapesweep.reporting import exports, junit

    findings = Findings(journal.history())
    exports.drop_wrong_files(findings, options.folder)
    try:
        exports.write(findings, options.folder)
    except UsageError as problem:
        print(f"Warning: {problem}", file=sys.stderr)
    try:
        if options.junit:
            junit.write(findings, options.junit, options.strict)
    except UsageError as problem:
        print(f"Warning: {problem}", file=sys.stderr)
    return findings


@dataclass(frozen=True)
class DryRun:
    signature: Signature
    profiles: dict[str, list[Profile]]  # By precision.
    notes: tuple[str, ...]


def dry_run(options: Options, like: History | None = None, launcher: Launcher | None = None) -> DryRun:
    """Asks the model but no builder, and leaves nothing behind."""
    model = preparation.check(options)
    with (
        tempfile.TemporaryDirectory() as folder,
        opened(model, options, Path(folder), launcher) as resources,
    ):
        rules = RuleFinder(resources, None)
        rule = rules.model_rules().rule
        space = Space(rules.request.signature, rules.envelope([rule]), [rule])

    def profiles(precision: str) -> list[Profile]:
        if like:
            return list(schedule.repeated(like, space.signature, precision, options.backend[0]))
        return grid.plan(options.grid, rules.request, space, options.levels)

    precisions = lanes.precisions(options.precision, model.model.native)
    planned = {each: profiles(each)[: options.max_builds] for each in precisions}
    return DryRun(space.signature, planned, tuple(resources.notes))
