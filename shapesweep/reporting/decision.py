"""The one decision: a row for each precision, and the few sentences that go with it."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from pathlib import Path

from shapesweep.analysis import goals, speed
from shapesweep.analysis.findings import Findings, Group
from shapesweep.judge import policy
from shapesweep.measure.metrics import needed
from shapesweep.reporting import wording
from shapesweep.shapes import text
from shapesweep.shapes.axes import Signature
from shapesweep.shapes.profiles import Box, Point, moved, volume
from shapesweep.shapes.safe import SafeProfile, Target

HEADER = ("precision", "verdict", "profile", "error", "latency", "memory", "")
_PROFILES = 3


def shape(signature: Signature, point: Point) -> str:
    """Without the inputs' names, where they all have one shape."""
    shapes = set(signature.shapes(point).values())
    return text.shape_text(shapes.pop()) if len(shapes) == 1 else text.sizes_text(signature, point)


def span(signature: Signature, box: Box) -> str:
    if any(len(set(signature.shapes(end).values())) > 1 for end in box):
        return text.span_text(signature, *box)
    return " .. ".join(dict.fromkeys(shape(signature, each) for each in box))


def error(share: float) -> str:
    if share < 1e-4:
        return "<0.01%"
    return f"{100 * share:.2g}%" if share < 0.995 else "100%" if share < 1.005 else ">100%"


def _figures(each: SafeProfile) -> tuple[str, str, str]:
    return (
        "-" if each.error is None else error(each.error),
        text.ms_text(each.timings[-1][-2]) if each.timings else "-",
        text.size_text(each.memory) if each.memory else "-",
    )


def _verdict(findings: Findings, target: Target) -> str:
    """Of a precision with no profile."""
    own, standing = findings.trials_of(target), findings.standing(target)
    if standing.condemnation and not any(each.failed for each in own):
        return "too coarse" if standing.condemnation.cause == "precision" else "not cleared"
    if standing.condemnation or any(each.status == "inaccurate" for each in own):
        return "too coarse" if any(each.cause == "precision" for each in own) else "wrong"
    if target.provisional or any(each.attempt.ended == "begun" for each in own):
        return "unconfirmed"
    if not all(map(standing.fits, own)):
        return "too large"
    return "fails" if any(each.failed for each in own) else "not safe" if own else "not tried"


def table(findings: Findings) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    chosen, signature = findings.choice()[0], findings.plan.signature
    marked = chosen if chosen and chosen.profiles[0].verified else None
    for target in sorted(findings.safe.targets, key=lambda each: each is not marked):
        label, mark = wording.label(findings, [target]), "<- deploy" if target is marked else ""
        for each in target.profiles[:_PROFILES]:
            verdict = "verified" if each.verified else "builds"
            rows.append((label, verdict, span(signature, each.profile.box), *_figures(each), mark))
            label = mark = ""
        if more := target.profiles[_PROFILES:]:
            rows.append(("", "", f"and {len(more)} more", "", "", "", ""))
        if not target.profiles:
            first = next(iter(findings.trials_of(target)), None)
            # Another trial may have condemned it, and then its own small error would mislead.
            telling = first and (first.failed or not findings.standing(target).condemnation) and first.worst
            wrong = error(needed(telling[1])) if telling and not telling[1].nonfinite else "-"
            where = span(signature, first.profile.box) if first else "-"
            verdict = _verdict(findings, target)
            size = text.size_text(first.memory) if verdict == "too large" and first and first.memory else "-"
            rows.append((label, verdict, where, wrong, "-", size, ""))
    return rows


def merged(findings: Findings) -> list[Group]:
    """Wrong numbers with one cause and pattern are told once, however many precisions have them.

    So is a fault of call order, with the first shapes that do harm in any of them.
    """
    found: dict[object, Group] = {}
    for index, group in enumerate(findings.groups):
        trial, boxes = group.example, frozenset(each.profile.box for each in group.trials)
        alike = trial.status == "inaccurate" and group.pattern
        where = None if trial.call_order else (group.pattern, boxes)
        key = (trial.attempt.backend, trial.cause, where) if alike else index
        trials = (*(found[key].trials if key in found else ()), *group.trials)
        found[key] = Group(trials, findings.pattern(list(trials)) if trial.call_order else group.pattern)
    return list(found.values())


def strength(findings: Findings) -> list[str]:
    """Of the recommended engine that was probed least."""
    own = [each for target in findings.safe.targets for each in target.profiles if each.verified]
    if not own:
        return []
    least = min(own, key=lambda each: len(each.passed))
    sequences = len(findings.by_id[least.trial].sequences)
    run, rounds = least.rounds
    where = f"{len(least.passed):,} shape{'s' if len(least.passed) > 1 else ''}" + (
        f", in {sequences} orders of calls" if sequences > 1 else ""
    )
    rules = (findings.safe.model_rule, *(each.builder_rule for each in findings.safe.targets))
    if not all(each.confirmed for each in rules if each):
        more = ""
    elif len(least.passed) >= least.held > 1:
        more = " Its profile holds no other shape."
    elif run == rounds > 1:
        more = f" That includes all {rounds:,} round shapes"
        more += "." if least.sizes_left else " and every size of each axis."
    else:
        more = f" That leaves out {rounds - run:,} of its {rounds:,} round shapes." if rounds > run else ""
    return [f"{'Each' if own[1:] else 'The'} engine was right at {where}.{more}"]


def reason(findings: Findings) -> list[str]:
    """Why the precision to deploy is not the one with the least latency in the table."""
    target, why = findings.choice()
    timed = (each.profiles[0].timings for each in findings.safe.targets if each.profiles)
    least = min((own[-1][-2] for own in timed if own), default=math.inf)
    slower = target and any(row[-2] > least for row in target.profiles[0].timings[-1:])
    return [f"Deploy {target.precision}, {why}."] if target and slower else []


def large_error(findings: Findings) -> list[str]:
    """fp32 passes within its noise however large that is, as there is no finer precision to turn to."""
    target = findings.choice()[0]
    gates = findings.plan.tolerances
    if not target or target.precision != "fp32" or gates.default is not None or gates.outputs:
        return []
    if (worst := max((each.error or 0 for each in target.profiles), default=0)) <= policy.LIMITS["fp16"]:
        return []
    data = "this data" if findings.plan.options.get("inputs") else "synthetic data. Try yours with --inputs"
    return [f"An error of {error(worst)} passes, as rounding alone explains it on {data}."]


def not_cleared(findings: Findings) -> list[str]:
    """Why a precision is ruled out though none of its engines failed."""
    hazards = (
        (target, findings.standing(target).condemnation)
        for target in findings.safe.targets
        if not any(each.failed for each in findings.trials_of(target))
    )
    return [f"Not {target.precision}: {hazard.reason}." for target, hazard in hazards if hazard]


def prices(findings: Findings) -> list[str]:
    """What the range costs the precision to deploy. A difference within the timing's noise is none."""
    target, signature = findings.choice()[0], findings.plan.signature
    if not (target and target.profiles[0].timings):
        return []
    wide, parts = findings.by_id[target.profiles[0].trial], []
    at = shape(signature, list(speed.timings(target))[-1])
    for other, theirs, ours in (
        () if wide.lane.ignores_profiles else speed.prices(wide, findings.trials_of(target))
    ):
        faster = theirs.median < ours.median and speed.differ(ours, theirs)
        where = shape(signature, ours.point)
        if not other.profile.box.varying:
            gain = f"{text.percent(1 - theirs.median / ours.median)} faster" if faster else "no faster"
            parts.append(f" A static engine is {gain} {'there' if where == at else f'at {where}'}.")
        elif faster:
            parts.append(f" {where} is {ours.median / theirs.median:.2g} times slower than with opt there.")
    return [f"Latency is at {at}.{''.join(parts)}"] if signature.axes else []


def memory(findings: Findings) -> Iterator[str]:
    """The trade that --memory forces, and whose figure it is."""
    plan, (target, _) = findings.plan, findings.choice()
    signature, limit = plan.signature, plan.memory_limit
    if (
        limit
        and target
        and target.coverage < 1
        and not all(map((standing := findings.standing(target)).fits, standing.trials))
    ):
        boxes = [each.profile.box for each in standing.trials if standing.fits(each) and not each.failed]
        chosen, batch = goals.roomiest(boxes, plan), signature.batch
        by_batch = max(boxes, key=lambda box: (box.max[batch or 0], volume(box.max)))
        by_size = max(boxes, key=lambda box: (volume(moved(box.max, batch or 0, 1)), volume(box.max)))
        trades = ", or up to ".join(
            dict.fromkeys(shape(signature, box.max) for box in (chosen, by_size, by_batch))
        )
        yield f"In {text.size_text(limit)}, {target.precision} fits up to {trades}."
    elif limit and not target and (sized := [each for each in findings.trials if each.memory]):
        least = min(sized, key=lambda each: each.memory or 0)
        if (least.memory or 0) > limit:
            room, taken = text.size_text(limit), text.size_text(least.memory or 0)
            taken = "a little more" if taken == room else taken
            yield (
                f"No engine that was built fits in {room}. The least takes {taken}, "
                f"in {least.attempt.precision} up to {shape(signature, least.profile.max)}."
            )
    elif limit and target and not target.profiles[0].memory:
        yield f"--memory counts only inputs and outputs, as {target.backend} does not tell what an engine takes."
    if target and target.profiles[0].memory and findings.standing(target).lane.cannot_run:
        more = findings.by_id[target.profiles[0].trial].attempt.overhead_bytes
        words = "Memory is the builder's figure for weights and one context, with the inputs and outputs."
        if more:
            words += f" Loading adds about {text.size_text(more)}."
        if limit and more < limit < target.profiles[0].memory + more:
            words += f" If only {text.size_text(limit)} is free, give --memory {(limit - more) // 2**20}M."
        yield words


def retrained(findings: Findings) -> list[str]:
    """With --reference-model: how much of a difference is the model's own."""
    if not findings.plan.moved or findings.plan.moved < 1e-6:
        return []
    said = {each.factors["own model"] for each in findings.trials if "own model" in each.factors}
    engine = (
        ""
        if not said
        else " The engine matches its own model, so that is the difference."
        if all(said)
        else " The engine differs from its own model too."
    )
    moved = f"the model is {error(findings.plan.moved)} away from --reference-model"
    return [f"Over whole outputs, with no engine involved, {moved}.{engine}"]


def next_step(findings: Findings, folder: Path) -> str:
    run, (target, _) = shlex.quote(str(folder)), findings.choice()
    if findings.history.undone is None or any("time-budget" in each for each in findings.history.undone):
        return "the same command, to go on"
    lacking = [
        t
        for each in findings.safe.targets
        if not each.profiles and not each.unasked
        for t in findings.trials_of(each)
    ]
    curable = any(t.failed and not t.blameless and not t.factors.get("own model") for t in lacking)
    steps = [f"shapesweep fix {run}"] if curable else []
    if not target and not all(findings.standing_of(t).fits(t) for t in lacking):
        steps.append("a larger --memory, or a smaller --min")
    if target and "engine" not in findings.plan.options:
        built = not all(each.verified for each in target.profiles)
        wider = max(findings.safe.targets, key=lambda each: each.coverage)
        flags = " --accept-built" if built else ""
        if built and wider.coverage > target.coverage:
            flags += f"  # takes {target.precision}; --precision {wider.precision} covers more"
        elif built and findings.safe.targets[1:]:
            flags += f"  # takes {target.precision}"
        steps.insert(0, f"shapesweep ship {run} --out deploy{flags}")
    if any("Raise --max-builds" in each for each in findings.history.undone):
        steps.insert(0, "a larger --max-builds, to cover more")
    return "; or ".join(steps) or f"shapesweep show {run} --verbose"
