"""Why a shape has its verdict: the rule that decided, and the calls behind it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from shapesweep.analysis.findings import Findings
from shapesweep.judge import causes, culprits, policy
from shapesweep.judge.evidence import Seen
from shapesweep.judge.gates import PROBE_STATUSES
from shapesweep.judge.trials import Trial
from shapesweep.shapes import text
from shapesweep.shapes.safe import SafeRanges, Verdict
from shapesweep.shapes.serving import distance

_LISTED = 8
RULES = {
    "model": "the model itself does not take this shape",
    "builder": "the builder refuses this shape",
    "matched": "a recommended engine ran this shape, and every output was within its gate",
    "inferred": "a recommended engine holds this shape, and was right wherever it was run",
    "built": "an engine was built for this shape, and nothing was learned from running it",
    "failed": "a call at this shape failed, and no recommended engine has passed it",
    "hazard": "a failure rules out the whole region around this shape",
    "unchecked": "a check with no power proves nothing",
    "provisional": "a profile vouches for nothing until it is confirmed, and cleared of the folder's failures",
    "outside": "only shapes that were swept have a verdict",
    "no_profile": "only a recommended profile makes a shape safe",
    "no_rule": "a shape that was not run is safe only if the model and the builder are known to take it",
}
_OUTPUT_RULES = {
    "ignored": "ignored",
    "broken": "NaN, infinite or of another shape",
    "lost_mask": "as if the mask were ignored",
    "no_power": "proves nothing",
    "within": "within the gate",
    "near": f"within {policy.NEAR:g} gates, so fresh draws decide",
    "tie": "at a tie, so fresh draws decide",
    "beyond": "beyond the gate",
}


def of(
    safe: SafeRanges, findings: Findings | None, shape: str, precision: str | None, backend: str | None
) -> list[dict[str, Any]]:
    """An entry for each precision that counts. Without `findings` there are no calls."""
    found = []
    for target in (each for each in safe.select(precision, backend) if precision or not each.unasked):
        verdict = replace(safe, targets=(target,)).check(shape, target.precision)
        calls = list(_calls(findings, verdict, shape)) if findings and verdict.trial else []
        where = {"backend": target.backend, "precision": target.precision, "trial": verdict.trial or None}
        ruled = {"verdict": verdict.verdict, "rule": verdict.rule, "meaning": RULES[verdict.rule]}
        found.append({**where, **ruled, "calls": calls})
    return found


def _calls(findings: Findings, verdict: Verdict, shape: str) -> Iterator[dict[str, Any]]:
    """Those of the deciding trial: at the shape; or else its failures; or else at the nearest shapes."""
    signature = findings.plan.signature
    point = signature.point(text.sizes_of(shape, signature))
    for trial in (each for each in (*findings.trials, *findings.earlier) if each.id == verdict.trial):
        made = trial.evidence.shapes
        nearest = sorted(made, key=lambda each: distance(each, point))[:_LISTED]
        own = [] if verdict.rule == "hazard" else made.get(point)
        calls = own or trial.decision.witnesses or [made[each][0] for each in nearest]
        times = Counter((seen.call, seen.status) for seen in calls)
        for seen in sorted(calls, key=lambda each: PROBE_STATUSES.index(each.status)):
            if count := times.pop((seen.call, seen.status), 0):
                yield {**_call(trial, seen), "call": culprits.call_text(signature, seen.call), "times": count}


def _call(trial: Trial, seen: Seen) -> dict[str, Any]:
    probe = seen.probe
    said = causes.diagnose(probe.failure).message if probe.failure else probe.invalid or probe.skipped
    outputs = [
        {
            "output": found.output,
            "error": found.error,
            "gate": ruling.gate,
            "excess": ruling.excess,
            "rule": ruling.rule,
        }
        for found, ruling in seen.outputs
    ]
    return {
        "status": seen.status,
        "decision": trial.by_shape[probe.point].rule,
        "message": said,
        "outputs": outputs,
    }


def lines(entries: Iterable[dict[str, Any]]) -> Iterator[str]:
    for entry in entries:
        yield "  {precision} on {backend}: {verdict}, by the rule '{rule}': {meaning}.".format(**entry)
        for call in entry["calls"][:_LISTED]:
            worst = max(
                call["outputs"], key=lambda each: (each["rule"] == "broken", each["excess"]), default=None
            )
            said = call["message"]
            if worst:
                gate = "" if worst["gate"] is None else f", gate {worst['gate']:.2g}"
                said = f"'{worst['output']}' has error {worst['error']:.2g}{gate}: {_OUTPUT_RULES[worst['rule']]}"
            times = f" {call['times']} times" if call["times"] > 1 else ""
            yield f"    trial {entry['trial']}, {call['call']}: {call['status']}{times}. {said}"
        if (more := len(entry["calls"]) - _LISTED) > 0:
            yield f"    and {text.counted(more, 'more call')}, which --json lists"
