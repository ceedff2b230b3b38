"""Comparing two runs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from shapesweep.analysis import diffs, pairing
from shapesweep.analysis.diffs import Change, Differences
from shapesweep.analysis.findings import Findings
from shapesweep.api.sweeps import PathLike, Sweep, load
from shapesweep.errors import UsageError, unknown
from shapesweep.options import read
from shapesweep.reporting import differences


@dataclass(frozen=True, repr=False)
class Diff:
    """What differs between two runs. Printing it gives the summary."""

    a: str
    b: str
    found: Differences
    strict: bool = False

    @property
    def regressions(self) -> list[Change]:
        return [each for each in self.found.changes if each.kind in diffs.REGRESSIONS]

    @property
    def fixes(self) -> list[Change]:
        return [each for each in self.found.changes if each.kind not in diffs.REGRESSIONS]

    @property
    def ok(self) -> bool:
        """No regression; and, for a strict diff, nothing that could not be compared."""
        return not self.regressions and not (self.strict and self.found.not_compared)

    def document(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "a": self.a,
            "b": self.b,
            "ok": self.ok,
            "regressions": list(map(vars, self.regressions)),
            "fixes": list(map(vars, self.fixes)),
            "not_compared": self.found.not_compared,
            "compared": self.found.compared,
            "environment": {name: {"a": a, "b": b} for name, (a, b) in self.found.environment.items()},
            "notes": self.found.notes,
            "shapes": list(map(vars, self.found.shapes)),
        }

    def __str__(self) -> str:
        return differences.render(self.a, self.b, self.found)

    __repr__ = __str__


def diff(
    run_a: PathLike | Sweep,
    run_b: PathLike | Sweep,
    *,
    precision: Any = None,
    backend: Any = None,
    tolerance: Any = None,
    strict: bool = False,
) -> Diff:
    """Judges run B against the baseline A, both at A's tolerance. Builds nothing.

    `backend` is one name for both runs, or A's and then B's. Raises UsageError if they share nothing.
    """
    first, second = (each if isinstance(each, Sweep) else load(each) for each in (run_a, run_b))
    a = first.findings if tolerance is None else load(first.folder, tolerance=tolerance).findings
    b = Findings(
        replace(second.findings.history, plan=replace(second.findings.plan, tolerances=a.plan.tolerances))
    )
    apart = f"{first.folder} and {second.folder} have nothing in common"
    backends = read.words(backend) if backend else ()
    if len(backends) > 2:
        raise UsageError("--backend takes one name, or two: that in the first run and that in the second.")
    inputs = _inputs(a, b, apart)
    ours, theirs = _chosen(a, inputs[0], backends[:1]), _chosen(b, inputs[1], backends[-1:])
    if precision:
        wanted, swept = read.words(precision), dict.fromkeys(side.lane.precision for side in ours)
        if missing := [name for name in wanted if name not in swept]:
            raise unknown(f"precision for {first.folder}:", missing[0], swept)
        ours, theirs = ([side for side in each if side.lane.precision in wanted] for each in (ours, theirs))
    pairs = pairing.pair(ours, theirs)
    found = diffs.between(pairs)
    _add_unpaired(found, ours, theirs, pairs, b)
    if not any(found.compared.values()) and not any(each.kind == "precision_lost" for each in found.changes):
        why = "no profile or shape was tried by both" if pairs else "no precision was swept by both"
        raise UsageError(
            f"{apart}: {why}. Make the second with `shapesweep run MODEL --like {first.folder}`."
        )
    _add_caveats(found, a, b)
    if tolerance is None and second.findings.plan.tolerances != a.plan.tolerances:
        found.notes.append("The runs have other tolerances, so B was judged anew at A's.")
    if inputs[0] != inputs[1]:
        found.notes.append("The inputs have other names, and were matched by position.")
    return Diff(str(first.folder), str(second.folder), found, strict)


def _inputs(a: Findings, b: Findings, apart: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    ours, theirs = (tuple(each.name for each in run.plan.signature.inputs) for run in (a, b))
    if len(ours) != len(theirs):
        raise UsageError(f"{apart}: one model takes {', '.join(ours)}, and the other {', '.join(theirs)}.")
    renamed = iter(name for name in theirs if name not in ours)
    return ours, tuple(name if name in theirs else next(renamed) for name in ours)


def _chosen(run: Findings, inputs: tuple[str, ...], backends: tuple[str, ...]) -> list[pairing.LaneResults]:
    known = dict.fromkeys(lane.backend for lane in run.plan.lanes)
    if backends and backends[0] not in known:
        raise unknown("backend for this run:", backends[0], known)
    return [side for side in pairing.sides(run, inputs) if side.lane.backend in (backends or known)]


def _add_unpaired(
    found: Differences,
    ours: list[pairing.LaneResults],
    theirs: list[pairing.LaneResults],
    pairs: list[tuple[pairing.LaneResults, pairing.LaneResults]],
    b: Findings,
) -> None:
    paired = {side for each in pairs for side in each}
    for side in (each for each in ours if each not in paired):
        if lost := diffs.lost_precision(side, b):
            found.changes.append(lost)
        else:
            found.not_compared.append(f"{diffs.label(side, side)}: only A swept it.")
    found.notes += [f"{diffs.label(side, side)}: only B swept it." for side in theirs if side not in paired]


def _add_caveats(found: Differences, a: Findings, b: Findings) -> None:
    for name, run in (("A", a), ("B", b)):
        undone = run.history.undone
        if undone is None:
            undone = ("It was interrupted. Run it again to go on.",)
        found.not_compared += [f"{name} is unfinished. {words}" for words in undone]
    if (dropped := b.plan.options.get("atol", 0)) > a.plan.tolerances.atol:
        found.not_compared.append(f"B kept no difference under {dropped:g}. Run it again with A's --atol.")
    found.not_compared += [
        f"B's model has no output '{name}'." for name in a.plan.outputs if name not in b.plan.outputs
    ]
    anchored = any(name in run.plan.options for run in (a, b) for name in ("reference_model", "rewrite"))
    if a.plan.digest != b.plan.digest and not anchored:
        found.notes.append(
            "The models differ, and each was checked against itself. To see whether the revision changed "
            "the numbers, sweep it with --reference-model."
        )
