"""A sweep's findings as plain sentences, for the terminal, Markdown and HTML to lay out."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import permutations

from shapesweep.analysis import goals, ranges
from shapesweep.analysis.findings import Findings, Group
from shapesweep.judge.gates import FAILING
from shapesweep.reporting import accuracy, coverage
from shapesweep.shapes import text
from shapesweep.shapes.rules import Sum
from shapesweep.shapes.safe import SafeProfile, Target
from shapesweep.shapes.space import Space
from shapesweep.shapes.text import counted, joined, percent

_VERBS = {
    "inaccurate": "engines go wrong",
    "run_failed": "engines fail to run",
    "build_failed": "builds fail",
    "crashed": "the process crashes",
    "timeout": "a stage times out",
}
# What to say of a fault that is not the engine's, and its remedy.
_CULPRITS = {
    "precision": ("rounding alone costs too much", "Use a wider precision, or accept it with --tolerance."),
    "conversion": ("our rewritten model is wrong", "Convert the model by other means, and sweep that file."),
}


def title(findings: Findings) -> str:
    machines = {
        " ".join(filter(None, (lane.backend, lane.version, lane.target, lane.gpu and f"({lane.gpu})"))): None
        for lane in findings.plan.lanes
    }
    return f"{findings.plan.model} on {joined(list(machines))}"


def alike_targets(findings: Findings) -> list[list[Target]]:
    """Precisions with the same answer, which are best told together."""
    groups: dict[object, list[Target]] = defaultdict(list)
    for target in findings.safe.targets:
        profiles = tuple((each.profile, each.verified) for each in target.profiles)
        told = (answer(findings, target), *limits(findings, target))
        groups[target.backend, target.gpu, profiles, told].append(target)
    return list(groups.values())


def label(findings: Findings, targets: Sequence[Target]) -> str:
    every = findings.safe.targets
    where = [targets[0].backend] if len({each.backend for each in every}) > 1 else []
    if len({each.gpu for each in every} - {""}) > 1:
        where.append(targets[0].gpu)
    return ", ".join(each.precision for each in targets) + "".join(f" on {each}" for each in where if each)


def answer(findings: Findings, target: Target) -> str:
    count = len(target.profiles)
    if not count:
        own = findings.trials_of(target)
        if cause := next((t.cause for t in own if t.condemns and t.cause in _CULPRITS), None):
            return f"no profile is safe, as {_CULPRITS[cause][0]}."
        if target.provisional:
            return "no profile is confirmed yet."
        return "no profile is safe." if own else "no trial at this precision has finished."
    verified = all(each.verified for each in target.profiles)
    state = "is verified" if verified else "builds"
    if not findings.plan.signature.axes:
        return f"the model is static, and its one profile {state}."
    options = findings.plan.options
    if options.get("grid") == "exact" and (given := set(map(repr, options.get("profile", ())))):
        state = state if count == 1 else "are verified" if verified else "build"
        return f"{count} of the {counted(len(given), 'profile')} given {state}."
    share, profiles = share_of_envelope(findings, target), counted(count, "profile")
    if not all(map(findings.standing(target).fits, findings.trials_of(target))):
        state += " and fits --memory"
    if capped := next((each for each in target.profiles if each.capped and each.verified), None):
        largest = text.sizes_text(findings.plan.signature, max(capped.passed, key=math.prod))
        return f"verified only up to {largest}, in {profiles}. Larger shapes could not be checked."
    if share == 1:
        return f"the whole envelope {state}, in {profiles}."
    rules = [each for each in (findings.safe.model_rule, target.builder_rule) if each]
    if max(share, 0.5) < target.coverage < 1:
        part = f"{percent(target.coverage)} of what works ({percent(share)} of the envelope)"
        return f"{part} {state}, in {profiles}."
    if target.coverage < 1 or _joined(findings, target):
        part = (
            f" That is {percent(target.coverage)} of the shapes that work."
            if share < target.coverage < 1
            else ""
        )
        only = "only " if share >= 0.01 and target.coverage < 0.5 else ""
        return f"{only}{percent(share)} of the envelope {state}, in {profiles}.{part}"
    whose = (
        "the model and the builder accept"
        if target.builder_rule and target.builder_rule.conditions
        else "the model accepts"
    )
    which = whose if all(each.confirmed for each in rules) else "was seen to work"
    return f"the part of the envelope that {which} ({percent(share)}) {state}, in {profiles}."


def share_of_envelope(findings: Findings, target: Target) -> float:
    everything = Space(findings.plan.signature, findings.plan.envelope).count()
    return min(target.coverage * findings.space(target).count() / (everything or 1), 1)


def _joined(findings: Findings, target: Target) -> list[str]:
    """Where the builder holds independent axes equal, for their name's sake."""
    signature = findings.plan.signature
    tied = target.builder_rule is not None and any(
        isinstance(c, Sum) and c.minus for c in (*target.builder_rule.conditions, *target.builder_rule.ties)
    )
    return [
        f"{joined([signature.labels[axis] for axis in axes])} are all named '{name}', so TensorRT forces them to be "
        "equal. --rewrite separate-axes gives each a name of its own."
        for name, axes in (signature.placeholders or {}).items()
        if tied
    ]


def question(findings: Findings) -> str:
    plan = findings.plan
    return f"Envelope: {text.span_text(plan.signature, *plan.envelope.box)}" if plan.signature.axes else ""


def profile_line(findings: Findings, each: SafeProfile) -> str:
    return text.span_text(findings.plan.signature, *each.profile.box)


def limits(findings: Findings, target: Target) -> list[str]:
    cautions = coverage.cautions(findings.plan.signature, target)
    return [*_joined(findings, target), *_gaps(findings, target), *cautions, *_traffic(findings, target)]


def _traffic(findings: Findings, target: Target) -> list[str]:
    lines = []
    for found in (served for each, served in findings.served if each is target):
        served, padded, refused = map(percent, (found.served, found.padded, found.refused))
        words = f"Of your requests, {served} are served as they are, {padded} once padded, and {refused} are refused."
        if rows := list(found.rejected):
            listed = "; ".join(rows[:3] + (["and more"] if len(rows) > 3 else []))
            words += f" The model rejects {counted(len(rows), 'row')}: {listed}."
        lines.append(words)
    boxes = [each.profile.box for each in target.profiles]
    nested = any(wide.covers(box) for wide, box in permutations(boxes, 2))
    if lines and nested and "profile" not in findings.plan.options:
        lines.append("A profile inside another has its opt near busy shapes. --max-profiles limits them.")
    return lines


def _gaps(findings: Findings, target: Target) -> list[str]:
    """What no recommended profile holds, and why."""
    signature, space, own = findings.plan.signature, findings.space(target), findings.trials_of(target)
    if not target.profiles or target.coverage == 1 or "profile" in findings.plan.options:
        return []
    standing = findings.standing(target)
    harmful = list(standing.harmful)
    lines = [
        f"Avoid {text.span_text(signature, *box)}: as a first call, it spoils the context."
        for box in harmful[:3]
    ]
    if edge := standing.edge:
        harmful.append(edge.avoided(space.box))
        name = text.axis_names(signature)[edge.axis]
        lines.append(
            f"Avoid {name} above {harmful[-1].min[edge.axis] - 1}: some data went wrong from {edge.first}, "
            "and rarer data will sooner."
        )
    left = space.uncovered(space.box, [*harmful, *(each.profile.box for each in target.profiles)])
    missing = sum(map(space.count, left))
    left = sorted(
        (tight for box in left[:50] for tight in space.boxes(box, 1)), key=space.count, reverse=True
    )
    if not left or not all(map(standing.fits, own)):
        return lines
    if len(wholes := space.boxes()) == 1 and goals.lacks_only_corner(
        first := target.profiles[0].profile.box, wholes[0], findings.plan
    ):
        start = f"so the profile starts at {text.sizes_text(signature, first.min)}"
        return [f"Only the smallest shapes fail, {start}. Give --min if you serve smaller ones."]
    gap = left[0]
    failed = [t for t in own if t.failed and t.profile.box.meets(gap)]
    within = [t for t in failed if gap.covers(t.profile.box) or any(map(gap.holds, t.points(*FAILING)))]
    hopeless = not space.uncovered(gap, [each.box for each in target.hazards])
    if any(each.profile.box.meets(gap) for each in target.provisional):
        why = "no profile is confirmed there"
    elif findings.plan.traffic and any(standing.usable(t) and t.profile.box.meets(gap) for t in own):
        why = "--max-profiles leaves out those that work there"
    elif hopeless and failed:
        why = f"profiles there fail ({(within or failed)[0].cause})"
    elif failed:
        cause = Counter(t.cause for t in within or failed).most_common(1)[0][0]
        stopped = "the sweep stopped" if findings.history.undone != () else "the builds ran out"
        why = f"{stopped} before a profile was found that works there. Those tried fail ({cause})"
        if findings.history.undone == () and "grid" in findings.plan.options:
            why = f"the profiles that were given for it fail ({cause})"
    else:
        why = "no profile was built there"
    more = f" and {counted(len(left) - 1, 'smaller range')}" if len(left) > 1 else ""
    if sum(map(space.count, left)) < missing:
        more = " and smaller ranges"
    return [*lines, f"Not covered: {text.span_text(signature, *gap)}{more}, as {why}."]


def unchecked(findings: Findings) -> str:
    """Why accuracy was not checked, if for some precision it was not."""
    reasons = {lane.cannot_run: None for lane in findings.plan.lanes if lane.cannot_run}
    blind = [
        t
        for t in findings.trials
        if t.status == "built" and t.points("inconclusive", "ignored", "skipped", "verified")
    ]
    if not any(trial.status == "verified" for trial in findings.trials):
        names = list(dict.fromkeys(f"'{name}'" for trial in blind for name in trial.unproven))
        what = f"output {joined(names[:3])}" if names else "the outputs"
        reasons |= (
            {f"the check of {what} is inconclusive on this data, so give --inputs": None} if blind else {}
        )
    if not reasons:
        return ""
    some = "" if all(lane.cannot_run for lane in findings.plan.lanes) or blind else " on every backend"
    return (
        f"Accuracy was not checked{some}: {'; '.join(reasons).rstrip('.')}. An engine that builds can "
        "still be wrong."
    )


def failure(findings: Findings, group: Group) -> str:
    trial = group.example
    several = len({lane.backend for lane in findings.plan.lanes}) > 1
    where = ", ".join(group.precisions) + (f" on {trial.attempt.backend}" if several else "")
    if not trial.failed:
        return (
            f"{where}: {counted(len(group.trials), 'profile')} built with an endpoint that the builder "
            "finds not self-consistent."
        )
    if trial.status == "inaccurate" and trial.cause in _CULPRITS:
        fault, remedy = _CULPRITS[trial.cause]
        if trial.cause == "precision" and not findings.plan.options.get("inputs"):
            remedy += " The data was synthetic, though, so first try --inputs or --range."
        return f"{where}: {fault}, whatever the profile (inaccurate, {trial.cause}). {remedy}"
    verb = _VERBS[trial.status]
    if trial.stage in ("parse", "convert") and trial.status == "build_failed":
        verb = "the model does not parse" if trial.stage == "parse" else "our own conversion fails"
    details = [
        trial.status,
        *dict.fromkeys(each.cause for each in group.trials),
        trial.signal,
        trial.node and f"at {trial.node}",
    ]
    words = " ".join(filter(None, (verb, group.pattern))) + _only_when_pinned(findings, group)
    return f"{where}: {words} ({counted(len(group.trials), 'trial')}: {', '.join(filter(None, details))})."


def _only_when_pinned(findings: Findings, group: Group) -> str:
    """A pattern in one profile that pins an axis would otherwise read as true of the whole envelope."""
    box, *others = {trial.profile.box for trial in group.trials}
    sides = zip(*box, *findings.plan.envelope.box, strict=True)
    pinned = any(low == high and least < most for low, high, least, most in sides)
    if others or not (pinned and group.pattern and group.example.probes):
        return ""
    return f", in the profile for {text.span_text(findings.plan.signature, *box)}"


def latency(findings: Findings) -> list[str]:
    """What each widest profile costs against the narrowest one inside it, at shapes that both were timed at."""
    plan = findings.plan
    unrun = plan.options.get("latency") and any(lane.cannot_run for lane in plan.lanes)
    lines = ["--latency cannot time an engine that does not run"] if unrun else []
    for target in findings.safe.targets if plan.options.get("latency") else ():
        if not target.profiles:
            continue
        wide, space = findings.by_id[target.profiles[0].trial], findings.space(target)
        if not (own := ranges.mean_latencies([wide], findings.plan)):
            continue
        words = f"{label(findings, [target])} takes {text.ms_text(own[wide.id])} on average over "
        words += "your traffic" if findings.plan.traffic else "its probes"
        rivals = [
            t
            for t in findings.trials
            if t.status == "verified" and t.gate == wide.gate and t.attempt.backend == target.backend
        ]
        for narrow in sorted(rivals, key=lambda t: (space.count(t.profile.box), -math.prod(t.profile.max))):
            if narrow.profile.box != wide.profile.box and (
                both := ranges.mean_latencies([wide, narrow], findings.plan)
            ):
                span = text.span_text(findings.plan.signature, *narrow.profile.box)
                words += (
                    f", and {both[wide.id] / both[narrow.id]:.2f} times as long as an engine for {span} alone"
                )
                break
        lines.append(f"{words}.")
    return lines


def evidence(findings: Findings) -> str:
    statuses = Counter(trial.status for trial in findings.trials)
    parts = []
    for whose, rule in (
        ("the model", findings.plan.model_rule),
        *(("the builder", r) for r in findings.plan.builder_rules.values()),
    ):
        if rule:
            parts.append(f"{len(rule.accepted) + len(rule.rejected):,} on {whose}")
    ran = {point for trial in findings.trials for point in trial.points("verified", "inconclusive", *FAILING)}
    parts.append(f"{len(ran):,} on engines")
    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    inferred = (
        " Claims about other shapes are inferred." if findings.plan.signature.axes and findings.usable else ""
    )
    return (
        f"{counted(len(findings.trials), 'trial')}{counts and f' ({counts})'}. Shapes tested: "
        f"{', '.join(parts)}.{inferred}"
    )


def cautions(findings: Findings) -> list[str]:
    """The notes that change what a user should do."""
    unproven = [each for each in accuracy.notes(findings) if "Give real data" in each or "earlier" in each]
    return [
        *sorted(findings.plan.notes, key=lambda each: each.startswith("Assumed")),
        *coverage.branches(findings),
        *unproven,
        *_unkept(findings),
    ]


def notes(findings: Findings) -> list[str]:
    return [
        *findings.plan.notes,
        *accuracy.notes(findings),
        *coverage.branches(findings),
        *latency(findings),
        *_unkept(findings),
    ]


def _unkept(findings: Findings) -> list[str]:
    """Why --keep-engines saved no file for some recommended profile."""
    if not findings.plan.options.get("keep_engines"):
        return []
    attempts = [findings.by_id[p.trial].attempt for target in findings.safe.targets for p in target.profiles]
    lines = (
        f"--keep-engines kept nothing for {each.backend}, which made no engine file that runs on its own."
        if each.engine_bytes is None
        else "--keep-engines did not keep every recommended engine. Build the others with --grid exact."
        for each in attempts
        if not each.engine
    )
    return list(dict.fromkeys(lines))


def undone(findings: Findings) -> list[str]:
    left = findings.history.undone
    return ["The sweep did not finish. Run the same command to resume it."] if left is None else list(left)


def artefacts(findings: Findings) -> dict[str, str]:
    """The files of the run folder that the recommended profiles were tried on, each with what it is."""
    found = {}
    for target in findings.safe.targets:
        if target.converted and target.profiles:
            found[target.converted] = f"The {target.precision} model that was built"
        for each in target.profiles:
            if engine := findings.by_id[each.trial].attempt.engine:
                found[engine] = f"The {target.precision} engine for {profile_line(findings, each)}"
    return found
