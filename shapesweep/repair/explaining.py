"""Naming the nodes behind a failed trial, with a reproducer."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from shapesweep.analysis.findings import Findings
from shapesweep.errors import MachineError, UsageError
from shapesweep.isolation.workers import Failed
from shapesweep.measure.metrics import needed
from shapesweep.repair import blame, evidence, reproducer, symptoms
from shapesweep.repair.blame import Blame, Culprit
from shapesweep.repair.session import RepairSession, opened
from shapesweep.reporting import exports
from shapesweep.reporting.progress import Progress
from shapesweep.reporting.terminal import wrapped
from shapesweep.shapes import text
from shapesweep.store.files import write_text

_LISTED = 8


@dataclass(frozen=True)
class Explanation:
    """`reproducer` is the small ONNX file, and `command` runs the script that was `confirmed` to fail on it.

    `minimal` says that no single node could be dropped. `builds` counts those made by this call, and
    `overflow` gives the `node`, `tensor` and `peak` of a value that is too large for fp16.
    """

    trial: str | None
    summary: str
    nodes: tuple[Culprit, ...] = ()
    reproducer: str | None = None
    command: str | None = None
    commands: dict[str, str] = field(default_factory=dict)
    confirmed: bool = False
    minimal: bool = False
    builds: int = 0
    message: str = ""
    overflow: dict[str, Any] | None = None

    @property
    def ok(self) -> bool:
        return self.confirmed or self.trial is None

    def as_data(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [wrapped(self.summary, hanging="")]
        if self.nodes:
            lines.append("")
        for each in self.nodes[:_LISTED]:
            inside = f", inside {each.inside}" if each.inside else ""
            lines.append(f"  {each.role:<9}  {each.name} ({each.op}{inside})")
        if len(self.nodes) > _LISTED:
            lines.append(f"  and {len(self.nodes) - _LISTED} more, which explain.json lists")
        if self.reproducer:
            lines += ["", f"For a bug report: {Path(self.reproducer).parent}", f"  {self.command}"]
        return "\n".join(lines)


def explain(findings: Findings, run: Path, trial: str | None, most: int, progress: bool) -> Explanation:
    chosen = symptoms.choose(findings, trial)
    if chosen is None:
        return Explanation(None, f"{nothing_failed(findings, run)} There is nothing to explain.")
    if why := symptoms.obstacle(chosen):
        raise UsageError(why)
    folder = run.absolute() / "explain" / chosen.id
    with opened(findings, chosen, run, most, Progress(progress)) as session:
        try:
            result = _explained(session, blame.locate(session), folder)
        except Failed as failed:
            raise MachineError(f"The model could not be cut. {failed}") from None
        except BaseException as stop:
            if found := vars(stop).get("blame"):
                words = f"Stopped early. So far the fault is among {named(found.culprits)}. Run it again to go on."
                vars(stop)["results"] = Explanation(chosen.id, words, found.culprits, builds=session.builds)
            raise
        write_text(folder / "explain.json", json.dumps(result.as_data(), indent=2) + "\n")
    exports.refresh(findings, run)
    return result


def nothing_failed(findings: Findings, run: Path) -> str:
    unrun = next((lane.cannot_run for lane in findings.plan.lanes if lane.cannot_run), "")
    return f"No trial of {run} failed." + (f" Its engines were only built, as {unrun}." if unrun else "")


def named(culprits: Sequence[Culprit]) -> str:
    names = [f"{each.op} '{each.name}'" for each in culprits]
    return text.joined(names if len(names) <= 4 else [*names[:3], f"{len(names) - 3} more nodes"])


def _explained(session: RepairSession, found: Blame, folder: Path) -> Explanation:
    trial, lane = session.trial, session.lane
    (folder / "explain.json").unlink(missing_ok=True)
    evidence.clear(folder)
    opening = f"Trial {trial.id} is {trial.status} in {lane.precision} on {lane.backend}: {trial.message.rstrip('.')}."
    result = Explanation(trial.id, opening, builds=session.builds, message=trial.message)
    if found.piece is None:
        return replace(result, summary=f"{opening} {_not_repeated(session, found)}")
    proof = evidence.gather(session, found.piece, folder)
    model = folder / reproducer.MODEL
    sentences = [opening, _finding(session, found)]
    if not found.finished:
        sentences.append(
            f"The search stopped short of minimal after {text.counted(session.most, 'build')}. "
            "Run it again, or raise --max-builds, to go on."
        )
    small, whole = map(evidence.count_nodes, (model, session.scene.model))
    sizes = f"{text.counted(small, 'node')}, from a model of {whole}"
    sentences.append(
        f"The reproducer has {sizes}, and failed in the same way when run on its own."
        if proof.confirmed
        else f"The reproducer has {sizes}, but is not confirmed: its script did not fail in the same way on its own."
    )
    summary = " ".join(sentences)
    reproducer.describe(proof.case, folder, summary, proof.said, evidence.versions(session))
    overflow = found.overflow and {
        "node": session.labels[found.overflow.node][0],
        "tensor": found.overflow.tensor,
        "peak": found.overflow.peak if math.isfinite(found.overflow.peak) else None,
    }
    return replace(
        result,
        summary=summary,
        nodes=found.culprits,
        reproducer=str(model),
        command=shlex.join(reproducer.script_command(folder)),
        commands=reproducer.commands(proof.case),
        confirmed=proof.confirmed,
        minimal=found.finished,
        overflow=overflow or None,
    )


def _not_repeated(session: RepairSession, found: Blame) -> str:
    if not found.finished:
        return "The budget ran out before the failure was seen again. Run it again, or raise --max-builds."
    if session.symptom.failure is None and session.options.reference_model != session.options.model:
        return (
            "The engine agrees with ONNX Runtime on the model that it was built from. The difference is therefore "
            f"between that model and {session.options.reference_model}, and no node is blamed."
        )
    session.forget()
    return (
        f"It did not fail so again on {session.lane.backend} {session.machine.version}, so no node is blamed."
    )


def _finding(session: RepairSession, found: Blame) -> str:
    assert found.piece is not None
    if overflow := found.overflow:
        peak = f"peaks at {overflow.peak:.3g}" if math.isfinite(overflow.peak) else "is infinite"
        words = f"{named(found.culprits[:1])} overflows: its output '{overflow.tensor}' {peak}, and fp16 ends at 65504."
        if others := len(session.overflows) - 1:
            words += f" So {'does' if others == 1 else 'do'} {text.counted(others, 'other node')}."
        return words
    where = "in" if found.finished else "among"
    if session.symptom.failure:
        together = ", which fail only together" if len(found.culprits) > 1 and found.finished else ""
        return f"The fault is {where} {named(found.culprits)}{together}."
    worst = max(session.symptom.wrong(session.outcome(found.piece).measurements), key=needed)
    amount = worst.wrong_shape or (
        f"wrong in {worst.nonfinite:,} values that are not finite"
        if worst.nonfinite
        else f"off by {needed(worst):.2g}"
    )
    point = text.sizes_text(session.plan.signature, session.scene.point)
    if before := [text.sizes_text(session.plan.signature, call.point) for call in session.scene.before]:
        point += f", on a context that first ran {text.joined(before)}"
    measured = f"given the reference's inputs at {point}, '{worst.output}' is {amount}"
    makers, amplifiers = (
        [each for each in found.culprits if each.role == role] for role in ("makes", "amplifies")
    )
    if not makers:
        return f"The error comes of rounding the inputs of {named(amplifiers)} to {session.lane.precision}: {measured}."
    amplified = f", and only amplified by {named(amplifiers)}" if amplifiers else ""
    return f"The error is made {where} {named(makers)}{amplified}: {measured}."
