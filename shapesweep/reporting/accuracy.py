"""What a sweep found out about the numbers, as sentences."""

from __future__ import annotations

from collections import Counter, defaultdict

from shapesweep.analysis.findings import Findings
from shapesweep.judge.gates import CHAOTIC, FAINT
from shapesweep.measure.metrics import RANDOM, needed
from shapesweep.shapes import text
from shapesweep.shapes.text import counted, joined, percent

_LISTED = 6
_OUTPUTS = 3


def notes(findings: Findings) -> list[str]:
    return [
        *_method(findings),
        *_costs(findings),
        *_conversions(findings),
        *_blindness(findings),
        *_excused(findings),
        *_skipped(findings),
        *_replayed(findings),
    ]


def _method(findings: Findings) -> list[str]:
    plan = findings.plan
    if not plan.current:
        return [
            "An earlier release made this run. Its failures stand, and its profiles are provisional until you "
            "run it again."
        ]
    lines = [
        f"Input '{name}' was drawn from {low:g}..{high:g}, where the outputs respond best. Set it with --range."
        for name, (low, high) in (plan.ranges or {}).items()
    ]
    rulings = (each for trial in findings.trials for seen, _ in trial.calls for each in seen.rulings)
    if any(each.noise is None and not each.blind and each.status != "ignored" for each in rulings):
        lines.append("The noise could not be measured at every probe, so some were held to fixed gates.")
    coarse = not any(lane.judged_as.startswith("fp32") for lane in plan.lanes)
    if coarse and "reference_model" in plan.options and any(t.status == "verified" for t in findings.trials):
        advice = " Add fp32 to --precision to see it." if any(lane.converted for lane in plan.lanes) else ""
        lines.append(f"Rounding can hide a small difference from the reference model.{advice}")
    return lines


def _costs(findings: Findings) -> list[str]:
    """What rounding costs in each precision, and how far off the recommended engines were."""
    plan, parts = findings.plan, []
    several = len({lane.backend for lane in plan.lanes}) > 1
    for lane in plan.lanes:
        rounding = plan.rounding(lane)
        costs = [each.most for each in (rounding.costs if rounding else ()) if each.most is not None]
        words = [f"rounding alone costs a relative error of {max(costs):.1e}"] if costs else []
        targets = findings.safe.select(lane.precision, lane.backend)
        trials = [
            findings.by_id[each.trial] for target in targets for each in target.profiles if each.verified
        ]
        passed = [
            each
            for trial in trials
            for probe, status in trial.probes
            for each in probe.measurements
            if status == "verified" == trial.gate.output_status(each)
        ]
        if passed:
            worst = max(map(needed, passed))
            words.append(f"the recommended engines are off by up to {worst:.1e} at their worst spot")
        if top1 := [each.top1 for each in passed if each.top1 is not None and "logit" in each.output.lower()]:
            words.append(f"top-1 agrees {percent(sum(top1) / len(top1))}")
        if words:
            parts.append(f"In {lane.name if several else lane.precision}, {joined(words)}.")
    return [" ".join(parts)] if parts else []


def _conversions(findings: Findings) -> list[str]:
    plan, lines = findings.plan, []
    for kept in {lane.kept_in_fp32: None for lane in plan.lanes if lane.converted and lane.kept_in_fp32}:
        more = f" and {len(kept) - _LISTED} more, which safe.json lists" if len(kept) > _LISTED else ""
        lines.append(
            f"Our fp16 model keeps {counted(len(kept), 'node')} in fp32, whose values fp16 can barely hold. "
            f"Converted by other means, it may overflow or underflow at {', '.join(kept[:_LISTED])}{more}."
        )
    for lane in plan.lanes:
        if (rounding := plan.rounding(lane)) and rounding.unchecked:
            lines.append(
                f"The reference could not run our {lane.precision} model, so only engines can show that it is "
                f"right. It says: {rounding.unchecked}"
            )
    warned = (t for t in findings.trials if any("may cause overflow" in each for each in t.attempt.warnings))
    if overflowing := list(dict.fromkeys(t.attempt.precision for t in warned if t.status == "built")):
        lines.append(f"The builder warns that {joined(overflowing)} may overflow; only a GPU can tell.")
    return list(dict.fromkeys(lines))


_WHY_BLIND = {FAINT: "it barely responds to the data", CHAOTIC: "the least rounding changes it"}


def _blindness(findings: Findings) -> list[str]:
    """How many probes proved nothing, for each output."""
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    for trial in (each for each in findings.trials if each.cause != "precision"):
        for found, ruling in (pair for seen, _ in trial.calls for pair in seen.outputs):
            if ruling.status != "ignored":
                reasons[found.output][ruling.blind] += 1
    lines = []
    for output, counts in reasons.items():
        total, telling = counts.total(), counts.pop("", 0)
        if counts:
            why = counts.most_common(1)[0][0]
            unsteady = why in (RANDOM, CHAOTIC)
            advice = " Give real data with --inputs" + (
                ", or leave it out with --ignore-output." if unsteady else "."
            )
            lines.append(
                f"{total - telling} of {counted(total, 'probe')} proved nothing about output '{output}', as "
                f"{_WHY_BLIND.get(why, f'it is {why}')} there.{advice if 2 * telling < total else ''}"
            )
    if len(lines) > _OUTPUTS:
        lines[_OUTPUTS - 1 :] = [
            f"So did some about {len(lines) - _OUTPUTS + 1} more outputs, in probes.csv."
        ]
    return lines


def _excused(findings: Findings) -> list[str]:
    trials = map(findings.by_id.__getitem__, findings.recommended)
    count = sum(status == "inconclusive" != seen.status for t in trials for seen, status in t.calls)
    words = f"{counted(count, 'probe')} of the recommended engines went wrong in a way that rounding can, as at a tie."
    return [f"{words} Fresh data was right at those shapes."] if count else []


def _skipped(findings: Findings) -> list[str]:
    skipped = {(p.point, p.skipped) for trial in findings.trials for p, _ in trial.probes if p.skipped}
    if not skipped:
        return []
    point, why = min(skipped)
    return [
        f"{counted(len(skipped), 'shape')} skipped, from {text.sizes_text(findings.plan.signature, point)}: {why}."
    ]


def _replayed(findings: Findings) -> list[str]:
    earlier = {
        each.call for own in findings.standings for each in own.regressions if each.trial in findings.earlier
    }
    words = f"{counted(len(earlier), 'call')} failed in this folder's earlier sweeps or shipments"
    if earlier:
        return [f"{words}, and no engine is safe there until it passes. Another --out starts afresh."]
    return []
