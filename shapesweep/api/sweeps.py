"""Running a sweep, and opening one."""

from __future__ import annotations

import os
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shapesweep.analysis.findings import Findings
from shapesweep.errors import UsageError
from shapesweep.isolation import host
from shapesweep.isolation.workers import Launcher
from shapesweep.options import Options, check_outputs, precedence, read, repeating, textfiles
from shapesweep.options.read import PathLike
from shapesweep.reporting import summary
from shapesweep.shapes import codec, text
from shapesweep.shapes.safe import SafeRanges
from shapesweep.store import journal
from shapesweep.store.sweeps import History, Tolerances
from shapesweep.sweep import compilers
from shapesweep.sweep.services import Reference

if TYPE_CHECKING:
    import pandas as pd


class Sweep:
    """The results in a run folder. Printing it gives the summary."""

    def __init__(self, folder: Path, history: History | Findings, strict: bool = False) -> None:
        self.folder = folder
        self.findings = history if isinstance(history, Findings) else Findings(history)
        self._strict = strict

    @cached_property
    def trials(self) -> pd.DataFrame:
        from shapesweep.reporting import tables

        return tables.trials(self.findings).frame()

    @cached_property
    def probes(self) -> pd.DataFrame:
        from shapesweep.reporting import tables

        return tables.probes(self.findings).frame()

    @cached_property
    def safe(self) -> SafeRanges:
        """Raises UsageError if the model has changed since the sweep."""
        return self.findings.safe.unchanged()

    @property
    def ok(self) -> bool:
        """Some profile is usable; or, for a strict run, the whole envelope is verified."""
        return self.findings.wholly_verified if self._strict else self.findings.usable

    def export(self) -> None:
        """Rewrites the tables, `safe.json` and the report from the journal."""
        from shapesweep.reporting import exports

        exports.rewrite(self.findings, self.folder)

    def __str__(self) -> str:
        self.findings.safe.unchanged()
        return summary.render(self.findings, self.folder)

    __repr__ = __str__

    def details(self) -> str:
        """All that the summary leaves out, as `show --verbose` prints it."""
        self.findings.safe.unchanged()
        return summary.verbose(self.findings, self.folder)

    def _repr_html_(self) -> str:
        from shapesweep.reporting import report

        self.findings.safe.unchanged()
        return report.notebook(self.findings, self.folder)


@dataclass(frozen=True)
class Planned:
    """What a dry run gives: each trial's `precision`, `min`, `opt` and `max`, and what was assumed."""

    rows: list[dict[str, str]]
    notes: tuple[str, ...]

    @property
    def trials(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.rows, columns=["precision", "min", "opt", "max"])


def run(model: PathLike | None = None, *, spec: PathLike | None = None, **options: Any) -> Any:
    """Sweeps a model and returns a Sweep; with `dry_run=True`, a Planned. Run again, it resumes.

    The keywords are the options of `shapesweep run`, with underscores for hyphens. Raises UsageError
    for bad input and MachineError for what this machine cannot do. An interrupt saves results first.
    """
    from_spec = textfiles.read_spec(read.option("spec", read.path, spec)) if spec else {}
    given = {"model": model, **options}
    chosen = Options.of(from_spec, given)
    like = journal.history(chosen.like) if chosen.like else None
    if like:  # The backend and its options are what is being compared.
        usual = any(lane.unasked for lane in like.plan.lanes)
        swept = {} if usual else {"precision": [lane.precision for lane in like.plan.lanes]}
        chosen = Options.of(swept, repeating(like.plan, "shapes", "data"), from_spec, given)
    with closing(_warmed(chosen)) as launcher:
        from shapesweep.inputs import info
        from shapesweep.sweep import running

        flags = Options.of({**options, "model": chosen.model})
        if (flags.min or flags.max) and chosen.dim != flags.dim:
            moved = precedence.moved_ends(info.read(chosen.model).signature, chosen, flags)
            chosen = replace(chosen, dim=chosen.dim + moved)
        if not chosen.dry_run:
            return Sweep(chosen.folder, running.run(chosen, like, launcher), chosen.strict)
        dry = running.dry_run(chosen, like, launcher)
    rows = [
        {"precision": precision, **text.profile_texts(dry.signature, each)}
        for precision, profiles in dry.profiles.items()
        for each in profiles
    ]
    return Planned(rows, dry.notes)


def _warmed(options: Options) -> Launcher:
    """The fork servers start first, so that their imports pass beside the parent's own."""
    launcher = Launcher()
    resumes = os.path.exists(options.folder / journal.NAME)
    if options.dry_run or not resumes:  # One that resumes may need no reference.
        host.warm(launcher, Reference)
    if not (options.dry_run or options.ray):
        for backend in compilers.likely(options.backend):
            compilers.warm(launcher, backend)
    return launcher


def load(folder: PathLike, *, tolerance: Any = None, ignore_output: Any = None, atol: Any = None) -> Sweep:
    """Opens a run folder. A tolerance judges its measurements anew, and builds nothing."""
    folder = read.path(folder)
    history = journal.history(folder)
    if any(each is not None for each in (tolerance, ignore_output, atol)):
        had, least = history.plan.options, history.plan.tolerances.atol
        given = Options.of(
            {"model": "", "tolerance": tolerance, "ignore_output": ignore_output, "atol": atol}
        )
        if atol is not None and given.atol < least:
            raise UsageError(
                f"This run kept no difference under {least:g}. Run it again with the smaller --atol."
            )
        tolerances = Options(
            tolerance={**had.get("tolerance", {}), **given.tolerance},
            ignore_output=(*had.get("ignore_output", ()), *given.ignore_output),
            atol=max(given.atol, least),
        ).tolerances
        check_outputs(tolerances, history.plan.outputs)
        history.plan = replace(history.plan, tolerances=tolerances)
    return Sweep(folder, history)


def safe_ranges(path: PathLike) -> SafeRanges:
    """From `safe.json`, or from the journal if the sweep was killed before it could write one."""
    if not Path(path).is_dir() or Path(path, "safe.json").exists():
        return SafeRanges.load(path)
    return load(path).safe


def findings_behind(path: Path, safe: SafeRanges) -> Findings | None:
    """At the gates that `safe` was judged by. None for a `safe.json` with no journal beside it."""
    folder = path if path.is_dir() else path.parent
    if not (folder / journal.NAME).exists():
        return None
    history = journal.history(folder)
    if safe.tolerances:
        history.plan = replace(history.plan, tolerances=codec.decode(Tolerances, safe.tolerances))
    return Findings(history)
