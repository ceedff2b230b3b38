"""Builds a run's answer as it will be served, checks that very file, and writes what a server needs."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from shapesweep.analysis.findings import Findings
from shapesweep.errors import DISK_FULL, MachineError, ShapesweepError, UsageError, cannot_write
from shapesweep.isolation.workers import Failed
from shapesweep.options import Options
from shapesweep.reporting import exports
from shapesweep.reporting.terminal import wrapped
from shapesweep.shapes import text
from shapesweep.shapes.safe import Target
from shapesweep.shapes.space import Space
from shapesweep.shipping import packing
from shapesweep.shipping.joining import Joiner
from shapesweep.store import folders, journal, shipments
from shapesweep.store.files import stamp
from shapesweep.store.sweeps import Lane
from shapesweep.sweep import lanes, past_data, preparation, schedule
from shapesweep.sweep.converter import Converter
from shapesweep.sweep.reopening import keywords
from shapesweep.sweep.resources import Resources, opened
from shapesweep.sweep.trial_runner import TrialRunner


@dataclass(frozen=True)
class Shipment:
    """Each of `engines` has a `path`, a `status` and its `profiles`. There are none if nothing could be shipped."""

    summary: str
    precision: str | None = None
    folder: str | None = None
    engines: tuple[dict[str, Any], ...] = ()

    @property
    def ok(self) -> bool:
        return bool(self.engines)

    def as_data(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [wrapped(self.summary, hanging="")]
        for engine in self.engines:
            lines += ["", f"{engine['path']}: {engine['status']}"]
            lines += [
                f"  profile {n}: {each['span'] or each['max']}" for n, each in enumerate(engine["profiles"])
            ]
        return "\n".join(lines)


def ship(
    findings: Findings, run: Path, out: Path, precision: str | None, accept_built: bool, given: dict[str, Any]
) -> Shipment:
    """`given` are options of `run` for this machine."""
    if "engine" in findings.plan.options:
        raise UsageError(
            f"{run} is of an engine that is built already. Deploy that file, behind the run's safe.json."
        )
    if not findings.plan.current:
        raise UsageError(f"{run} was judged by an earlier release. Run the sweep again before you ship it.")
    swept = keywords(findings.plan)
    if given.get("probe_budget") is not None:
        swept.pop("probes", None)
    findings = _up_to_date(findings, run)
    target, why = findings.choice(precision, given.get("backend"))
    why = f", {why}" if why else f" in {precision}" if precision and not target else ""
    if target is None:
        return Shipment(f"Nothing was shipped, as no profile is safe{why}. `shapesweep show` says why.")
    options = Options.of(swept, {**given, "backend": target.backend, "build_only": False})
    with (
        _staged(out) as (work, staged),
        opened(preparation.read(options.model, options), options, work, None) as resources,
    ):
        if other := packing.other_purpose(out, target.backend, findings.safe):
            raise UsageError(f"{out} holds a shipment {other}. Choose another --out, or delete that one.")
        joiner = _joiner(resources, findings, target, run)
        if joiner.lane.cannot_run and not accept_built:
            return _unchecked(joiner.lane.cannot_run, target)
        try:
            engines, apart = joiner.fewest()
        finally:
            _remember(joiner, findings, run)
        if objection := engines[-1].objection:
            return Shipment(
                f"Nothing was shipped. Built again in {target.precision}, {objection.rstrip('.')}.",
                target.precision,
            )
        if any(each.status != "verified" for each in engines) and not accept_built:
            return _unchecked("the outputs proved nothing", target)
        packing.keep_old_manifest(out, staged)
        safe = packing.answer(findings, target, engines)
        rows = packing.write(staged, findings, safe, joiner, engines)
        resources.host.watch.check()
        replaced = (out / packing.MANIFEST).exists()
        _replace(out, staged)
    shipments.record(run, target, [each.places for each in engines])
    sentences = [f"Shipped {text.counted(len(engines), 'engine')} in {target.precision}{why}, to {out}."]
    if replaced:
        sentences.append("It replaces the shipment that was there.")
    if target.coverage < 1 and len(target.profiles) == 1:
        sentences.append(
            f"It holds only {text.span_text(findings.plan.signature, *target.profiles[0].profile.box)}."
        )
    if apart:
        sentences.append(f"The profiles are not one engine, as {apart.rstrip('.')}.")
    if all(each.status == "verified" for each in engines):
        shapes = sum(len(trial.points("verified")) for each in engines for trial in each.trials)
        switches = sum(each.switches for each in engines)
        more = f", and at {switches} calls that switched between profiles and contexts" if switches else ""
        sentences.append(f"What was shipped matched the reference at {text.counted(shapes, 'shape')}{more}.")
        if any(each.contexts == 1 for each in engines):
            sentences.append("A second context did not fit on this GPU, so only one was checked.")
    else:
        sentences.append(
            f"Accuracy was not checked: {joiner.lane.cannot_run or 'the outputs proved nothing'}."
        )
    if rejected := {point for each in engines for trial in each.trials for point in trial.points("invalid")}:
        where = text.sizes_text(findings.plan.signature, min(rejected))
        sentences.append(
            f"The model rejected {where}, against its rule, so the guard passes only shapes that were tried."
        )
    if any(each.capped or each.unchecked for each in safe.targets[0].profiles):
        sentences.append("Some shapes could not be checked, and the guard calls them unknown.")
    example = ", as example.py does" if (out / "example.py").exists() else ""
    sentences.append(f"Put guard.py or guard.hpp in front of it{example}.")
    return Shipment(
        " ".join(sentences),
        target.precision,
        str(out),
        tuple({**row, "path": str(out / row["path"])} for row in rows),
    )


def _unchecked(why: str, target: Target) -> Shipment:
    return Shipment(
        f"Nothing was shipped, as no engine was checked: {why.rstrip('.')}. "
        f"Ship where it can run, or give --accept-built to ship {target.precision} unchecked."
    )


def _up_to_date(findings: Findings, run: Path) -> Findings:
    """With the failures that were found since the run was opened, at the gates that it was opened with."""
    if stamp(run / journal.NAME) in (None, findings.history.stamp):
        return findings
    history = journal.Journal(run).history(findings.plan.id)
    return Findings(replace(history, plan=findings.plan))


def _remember(joiner: Joiner, findings: Findings, run: Path) -> None:
    """A failure joins the run's regression set, and so does all that was run in the light of it."""
    if not any(each.failed for each in joiner.made):
        return
    try:
        with folders.locked(run):
            book = journal.Journal(run)
            past_data.keep(joiner.resources.prepared.recipe.samples, findings.plan.data, run)
            folders.withdraw_answer(run)
            for trial in joiner.made:
                book.add(trial.attempt, findings.plan.id)
            history = book.history()
            if history.plan.id == findings.plan.id:
                history.plan = findings.plan
            exports.write(Findings(history), run)
    except ShapesweepError as problem:
        failed = next(each for each in joiner.made if each.failed)
        raise MachineError(
            f"Nothing was shipped. An engine is {failed.status} ({failed.message}), and {run} still calls it "
            f"safe, as that could not be recorded. {problem}"
        ) from None


def _joiner(resources: Resources, findings: Findings, target: Target, run: Path) -> Joiner:
    """The engine is judged on this machine, which need not be the one that swept."""
    swept, options = findings.plan, resources.options
    (backend,) = resources.backends()
    can, lane = backend.capabilities, swept.lane(target.backend, target.precision)
    obstacle = lanes.obstacle(resources.host, backend, options.build) if swept.model_rule else lane.cannot_run
    lane = replace(lane, version=can.version, gpu=can.gpu, driver=can.driver, cannot_run=obstacle)
    setup = schedule.setup_of(resources, replace(swept, lanes=(lane,)), findings.history, run)
    resources.references.feed(setup.recipe)
    space = Space(swept.signature, swept.envelope, [swept.model_rule])
    model = _model(Converter(resources.host, setup.model.path, setup.recipe, space, run.absolute()), lane)
    runner = TrialRunner(resources.host, resources.references, setup, resources.folder, resources.progress)
    runner.converter.ready[lane.converted] = model
    trials = [findings.by_id[each.trial] for each in target.profiles]
    known = [*findings.earlier, *findings.trials]
    return Joiner(resources, runner, setup.plan, lane, model, trials, known, can.joins_profiles)


def _model(converter: Converter, lane: Lane) -> Path:
    try:
        return converter.model(lane)
    except Failed as failed:
        raise MachineError(
            f"The {lane.precision} model of this run is gone, and could not be written again. {failed}"
        ) from None


@contextmanager
def _staged(out: Path) -> Iterator[tuple[Path, Path]]:
    """A folder to work in and one to fill, both beside `out`, so that it appears whole or not at all."""
    try:
        _check_replaceable(out, out)
        if Path.cwd().is_relative_to(out.resolve()):
            raise UsageError(
                "--out is replaced as a whole, so it cannot be the working directory. Name a new folder."
            )
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".shipping-", dir=out.resolve().parent) as folder:
            Path(folder, "staged").mkdir()
            yield Path(folder), Path(folder, "staged")
    except OSError as error:
        if error.errno in DISK_FULL:
            raise cannot_write(error.strerror) from None
        raise UsageError(f"Cannot write {out}: {error.strerror}.") from None


def _check_replaceable(folder: Path, name: Path) -> None:
    if folder.exists() and (not folder.is_dir() or (foreign := packing.foreign_files(folder))):
        what = f"holds {foreign[0]}, which is not as `ship` wrote it" if folder.is_dir() else "is a file"
        raise UsageError(f"{name} {what}. Choose another --out.")


def _replace(out: Path, staged: Path) -> None:
    """The old folder is looked at once more, out of the way of whoever may have added to it meanwhile."""
    out, old = out.resolve(), staged.with_name("old")
    if out.exists():
        out.rename(old)
    try:
        _check_replaceable(old, out)
        staged.rename(out)
    except BaseException:
        if old.exists():
            old.rename(out)
        raise
    shutil.rmtree(old, ignore_errors=True)
