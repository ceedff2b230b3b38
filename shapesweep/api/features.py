"""The commands that follow a sweep."""

from __future__ import annotations

from typing import Any

from shapesweep.api.sweeps import Sweep, findings_behind, load
from shapesweep.comparison.comparing import compare as compare
from shapesweep.options import read
from shapesweep.options.read import PathLike
from shapesweep.repair import explaining, fixing
from shapesweep.reporting.progress import Progress
from shapesweep.shapes.safe import SafeRanges
from shapesweep.shipping import ship as shipping
from shapesweep.shipping import verifying
from shapesweep.sweep import running

BUILDS = 100


def _opened(run: Sweep | PathLike) -> Sweep:
    """A folder is judged as `check` judges it: by the gates of its `safe.json`, which `show` may have changed."""
    if isinstance(run, Sweep):
        return run
    folder = read.path(run)
    findings = findings_behind(folder, SafeRanges.load(folder)) if (folder / "safe.json").exists() else None
    return Sweep(folder, findings) if findings else load(folder)


def explain(
    run: Sweep | PathLike, trial: str | None = None, *, max_builds: int = BUILDS, progress: bool = True
) -> explaining.Explanation:
    """Shrinks the model of a failed trial, the worst by default. Called again, it resumes.

    `trial` is an id or the start of one. The results are in `explain/<trial>` in the run folder.
    """
    sweep, most = _opened(run), read.option("max_builds", read.number(int, 1), max_builds)
    return explaining.explain(sweep.findings, sweep.folder, trial, most, progress)


def fix(
    run: Sweep | PathLike, trial: str | None = None, *, max_builds: int = BUILDS, progress: bool = True
) -> fixing.Fix:
    """Finds a cure for a failed trial, the worst by default. Called again, it resumes.

    `max_builds` bounds each search for nodes, but not the sweeps that check a remedy. The results are in
    `fix/<trial>` in the run folder, and hold a `model.onnx` only if it passed.
    """
    sweep, most = _opened(run), read.option("max_builds", read.number(int, 1), max_builds)
    return fixing.fix(sweep.findings, sweep.folder, trial, most, Progress(progress))


def ship(
    run: Sweep | PathLike,
    out: PathLike,
    *,
    precision: str | None = None,
    accept_built: bool = False,
    **options: Any,
) -> shipping.Shipment:
    """Builds the recommended profiles as the fewest engines that work, probes those files, and writes `out`.

    An engine that never ran is shipped only with `accept_built`.
    The other keywords are those of `run`: backend, probes, probe_budget, timeout, jobs, devices and progress.
    """
    sweep = _opened(run)
    folder = read.option("out", read.path, out)
    return shipping.ship(sweep.findings, sweep.folder, folder, precision, accept_built, options)


class Verification(Sweep):
    @property
    def ok(self) -> bool:
        """Every profile of the engine is verified."""
        findings = self.findings
        right = (each.status == "verified" and each.id in findings.recommended for each in findings.trials)
        return findings.history.undone == () and all(right)


def verify(model: PathLike, engine: PathLike, **options: Any) -> Verification:
    """Probes an engine that was built elsewhere over each of its profiles, and writes a run folder.

    The keywords are those of `run`, less the shapes. `precision` is the engine's, and is fp32 by default.
    """
    chosen = verifying.options_for({**options, "model": model, "engine": engine})
    return Verification(chosen.folder, running.run(chosen))
