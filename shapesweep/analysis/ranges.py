"""From judged trials to the profiles that can be recommended."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from shapesweep.analysis import call_orders, culprits, edges, traffic
from shapesweep.analysis.gates import FAILING
from shapesweep.analysis.verdicts import Trial
from shapesweep.shapes.axes import Signature
from shapesweep.shapes.profiles import Box, Point
from shapesweep.shapes.rules import Rule
from shapesweep.shapes.safe import Hazard, SafeProfile, SafeRanges, Target, WarmUp
from shapesweep.shapes.space import Space, as_rows, inside, subtract
from shapesweep.store.sweeps import Lane, Plan
from shapesweep.store.trials import Calls

_BUILD_OPTIONS = (
    "workspace",
    "optimization_level",
    "architecture",
    "plugin",
    "builder_script",
    "specialization",
    "engine",
)


def usable(trial: Trial, plan: Plan) -> bool:
    """It did all that can be asked of it here, and neither the model nor the builder rejects an endpoint."""
    lane = plan.lane(trial.attempt.backend, trial.attempt.precision)
    if trial.failed or trial.flaky or trial.inconsistent:
        return False
    if (
        trial.status == "built"
        and not lane.cannot_run
        and not (trial.unproven or trial.points("inconclusive", "ignored", "skipped"))
    ):
        return False
    for point in trial.profile.points:
        rules = (plan.model_rule, plan.builder_rules.get(lane.backend))
        said = (rule.accepts(point, plan.signature.sizes(point)) for rule in rules if rule)
        if False in said or trial.shapes.get(point) == "invalid":
            return False
    return True


def avoided(trials: Sequence[Trial], plan: Plan) -> list[Box]:
    """The shapes that no profile of a lane may hold: those that spoil a context, and those near a fault's edge."""
    edge = edges.find(trials)
    return [*call_orders.harmful(trials), *([edge.avoided(plan.envelope.box)] if edge else [])]


def candidates(trials: Sequence[Trial], plan: Plan) -> list[Trial]:
    """The usable trials of one lane that hold no shape which must be avoided."""
    harmful = avoided(trials, plan)
    return [
        trial for trial in trials if usable(trial, plan) and not any(map(trial.profile.box.meets, harmful))
    ]


def confirmed(trial: Trial, plan: Plan, leads: Iterable[Calls]) -> bool:
    """Whether its probing went far enough to vouch for its profile. Every view of a run goes by this.

    A build is all that can be asked where no engine runs, and a run of release 0.1 keeps the verdicts it had.
    """
    if plan.lane(trial.attempt.backend, trial.attempt.precision).cannot_run or not plan.by_noise:
        return True
    return trial.confirmed and not call_orders.unreplayed(trial, leads)


def condemnation(plan: Plan, lane: Lane, trials: Sequence[Trial]) -> Hazard | None:
    """Why nothing is safe in this lane, whatever the profile."""
    whole = plan.envelope.box
    condemning = (each for each in trials if each.condemns and not (each.erratic and edges.find(trials)))
    if trial := next(condemning, None):
        return Hazard(
            whole,
            f"trial {trial.id} is inaccurate ({trial.cause}), and no profile can cure that",
            trial.cause,
        )
    if len(harmful := call_orders.harmful(trials)) > call_orders.MOST_BOXES:
        return Hazard(
            whole,
            f"it is inaccurate (call_order) after first shapes from {len(harmful)} separate regions",
            "call_order",
        )
    if fault := culprits.of_lane(plan, lane):
        return Hazard(whole, f"{lane.precision} is inaccurate ({fault.cause}): {fault.message}", fault.cause)
    return None


def suspects(trials: Iterable[Trial]) -> list[Point]:
    """The shapes at which some engine failed, unless it was right there after other calls."""
    found: set[Point] = set()
    for trial in trials:
        probes = (each for attempt in trial.attempts for each in attempt.probes) if trial.call_order else ()
        found |= set(trial.points(*FAILING)) - {
            p.point for p in probes if trial.gate.probe_status(p) == "verified"
        }
    return sorted(found)


def unproven(trial: Trial, wrong: Iterable[Point]) -> list[Point]:
    """The shapes that failed on another engine, and that this one holds but was not seen to get right."""
    held = (point for point in wrong if trial.profile.box.holds(point))
    return [point for point in held if trial.shapes.get(point) not in ("verified", "invalid")]


def _outermost(trials: Iterable[Trial], wanted: Callable[[Trial], bool] = lambda trial: True) -> list[Trial]:
    """The wanted trials whose range lies inside no other's. `wanted` is asked only where it matters."""
    kept: list[Trial] = []
    boxes: dict[Box, None] = {}
    for trial in sorted(trials, key=lambda each: sum(each.profile.min) - sum(each.profile.max)):
        box = trial.profile.box
        if (box in boxes or not any(o.covers(box) for o in boxes)) and wanted(trial):
            kept.append(trial)
            boxes[box] = None
    return kept


def recommend(
    good: Sequence[Trial], wanted: Callable[[Trial], bool], space: Space, plan: Plan
) -> list[Trial]:
    """The profiles that the user gave whole; or those that fit the traffic; or the fewest that hold the most."""
    if "profile" in plan.options and plan.options.get("grid") == "exact":
        return sorted(filter(wanted, good), key=lambda trial: trial.attempt.place)
    cover = choose(_outermost(good, wanted), space, plan)
    return traffic.fitted(cover, list(filter(wanted, good)), plan) if plan.traffic else cover


def choose(offered: Sequence[Trial], space: Space, plan: Plan) -> list[Trial]:
    """Greedy set cover: the fewest that hold the most, the widest first."""
    offered = _outermost(offered)
    ends = as_rows((point for trial in offered for point in trial.profile.box), space.width)
    pool = np.concatenate([space.sample(most=4096), ends])
    weights = np.where(np.arange(len(pool)) < len(pool) - len(ends), len(ends) + 1, 1)
    by_box: dict[Box, list[Trial]] = defaultdict(list)
    for trial in sorted(offered, key=lambda each: each.profile):
        by_box[trial.profile.box].append(trial)
    holds = {box: inside(pool, box) for box in by_box}
    chosen: list[Box] = []
    while holds and weights[holds[best := max(holds, key=lambda box: weights[holds[box]].sum())]].any():
        chosen.append(best)
        weights = weights * ~holds[best]
    for box in chosen[::-1]:
        if not uncovered(space, box, [other for other in chosen if other != box]) and len(chosen) > 1:
            chosen.remove(box)
    chosen.sort(key=lambda box: (-space.count(box), box))
    return [_preferred(by_box[box], plan) for box in chosen]


def _preferred(rivals: Sequence[Trial], plan: Plan) -> Trial:
    """Among profiles that differ only in opt: the fastest, the most tested, the one with the largest opt."""
    speeds = mean_latencies(rivals, plan)
    return min(
        rivals,
        key=lambda t: (
            t.status != "verified",
            speeds.get(t.id, 0),
            not (t.confirmed or t.attempt.thorough),
            t.profile.opt != t.profile.max,
        ),
    )


def mean_latencies(trials: Sequence[Trial], plan: Plan) -> dict[str, float]:
    """Over the shapes at which all were timed, weighted by the user's traffic where it names any of them."""
    timed = {t.id: {p.point: p.latency_ms for p, _ in t.probes if p.latency_ms is not None} for t in trials}
    common = set.intersection(*map(set, timed.values())) if timed else set()
    weights = {row[:-1]: row[-1] for row in plan.traffic if row[:-1] in common and row[-1]} or dict.fromkeys(
        common, 1
    )
    if not weights:
        return {}
    return {
        id: sum(times[p] * n for p, n in weights.items()) / sum(weights.values())
        for id, times in timed.items()
    }


def uncovered(space: Space, region: Box, boxes: Iterable[Box]) -> list[Box]:
    left = [region]
    for box in boxes:
        left = [part for each in left for part in subtract(each, box)]
    return [box for box in left if space.count(box)]


def by_target(plan: Plan, trials: Sequence[Trial]) -> list[tuple[Lane, str, list[Trial]]]:
    """The trials of each lane, apart for each GPU model. One that never reached a GPU counts for all."""
    groups = []
    for lane in plan.lanes:
        own = [
            t for t in trials if (t.attempt.backend, t.attempt.precision) == (lane.backend, lane.precision)
        ]
        for gpu in sorted({trial.attempt.gpu for trial in own} - {""}) or [lane.gpu]:
            groups.append((lane, gpu, [trial for trial in own if trial.attempt.gpu in (gpu, "")]))
    return groups


def safe_ranges(plan: Plan, trials: Sequence[Trial]) -> SafeRanges:
    invalid = [point for trial in trials for point in trial.points("invalid")]
    model_rule = revised(plan.model_rule, invalid, plan.signature)
    targets = tuple(_target(plan, model_rule, *group) for group in by_target(plan, trials))
    build = {name: value for name, value in plan.options.items() if name in _BUILD_OPTIONS}
    gates = {**vars(plan.tolerances), "ignored": list(plan.tolerances.ignored)}
    return SafeRanges(
        plan.model,
        plan.signature,
        plan.envelope,
        model_rule,
        targets,
        plan.flag_rules,
        plan.digest,
        gates,
        plan.source,
        build,
        plan.output_tensors,
    )


def revised(rule: Rule | None, rejected: Sequence[Point], signature: Signature) -> Rule | None:
    """A rule that a later rejection contradicts is no rule. Its evidence still stands."""
    if rule is None:
        return None
    refuted = any(rule.accepts(point, signature.sizes(point)) for point in rejected)
    known = {"rejected": rule.rejected | set(rejected), "accepted": rule.accepted - set(rejected)}
    return replace(rule, confirmed=rule.confirmed and not refuted, **known)  # type: ignore[arg-type]


def _target(plan: Plan, model_rule: Rule | None, lane: Lane, gpu: str, trials: Sequence[Trial]) -> Target:
    wrong = suspects(trials)
    doomed = condemnation(plan, lane, trials)
    good, leads = [] if doomed else candidates(trials, plan), call_orders.leads(trials)
    builder_rule = plan.builder_rules.get(lane.backend)
    space = Space(plan.signature, plan.envelope, [model_rule, builder_rule])
    best = recommend(good, lambda trial: not unproven(trial, wrong), space, plan)
    chosen = recommend(good, lambda t: confirmed(t, plan, leads) and not unproven(t, wrong), space, plan)
    boxes = [trial.profile.box for trial in chosen]
    provisional = [trial for trial in best if uncovered(space, trial.profile.box, boxes)]
    if builder_rule is None and lane.has_limits and not all(trial.status == "verified" for trial in chosen):
        # The builder was not asked about its holes, and no engine ran into them.
        builder_rule = Rule(plan.envelope, accepted=frozenset(p for t in good for p in t.profile.points))
    total = space.count() or 1
    left = uncovered(space, space.box, boxes)
    coverage = max(1 - sum(map(space.count, left)) / total, 0) if chosen else 0
    hazards = (*([doomed] if doomed else []), *_hazards(trials, _outermost(good), chosen))
    if edge := edges.find(trials):
        name = plan.signature.labels[plan.signature.axes[edge.axis]]
        hazards += (
            Hazard(
                edge.beyond(space.box),
                f"every engine was inaccurate where {name} is above {edge.last}",
                "mismatch",
            ),
        )
    return Target(
        lane.backend,
        lane.precision,
        gpu,
        tuple(_safe_profile(trial, space, leads) for trial in chosen),
        coverage,
        builder_rule,
        hazards,
        lane.version,
        lane.typing,
        lane.converted if chosen else "",
        lane.kept_in_fp32 if lane.converted else (),
        tuple(_safe_profile(trial, space, leads) for trial in provisional),
        _warm_ups(trials),
        lane.unasked,
    )


def _safe_profile(trial: Trial, space: Space, leads: Mapping[Calls, Trial]) -> SafeProfile:
    box, verified = trial.profile.box, trial.status == "verified"
    passed = frozenset(trial.points("verified") if verified else ())
    drawn = {probe.point for attempt in trial.attempts for probe in attempt.probes if probe.uniform}
    unexplained = [other.id for calls, other in leads.items() if box.holds(calls[-1].point)]
    return SafeProfile(
        trial.profile,
        trial.id,
        verified,
        min(space.count(box) / (space.count() or 1), 1),
        passed,
        capped=bool(trial.points("skipped")) or trial.shapes.get(trial.profile.max) == "inconclusive",
        held=round(space.count(box)),
        drawn=len(drawn & passed),
        unexplained=tuple(dict.fromkeys(unexplained)),
    )


def _warm_ups(trials: Sequence[Trial]) -> tuple[WarmUp, ...]:
    """For each profile that is wrong only in some orders, and was right throughout after one particular call."""
    found = []
    for trial in (each for each in trials if each.cause == "call_order"):
        assert trial.call_order is not None
        calls = trial.call_order.warm_up
        statuses = [trial.gate.probe_status(probe) for probe in trial.probes_of(calls)]
        if statuses and not set(statuses) & set(FAILING):
            found.append(WarmUp(trial.profile, trial.id, calls[0].point, len({call.point for call in calls})))
    return tuple(found)


def _hazards(trials: Sequence[Trial], good: Sequence[Trial], chosen: Sequence[Trial]) -> tuple[Hazard, ...]:
    """Failed shapes, and failed profiles that no working one touches, unless a chosen engine is right there."""
    hazards = {}
    for box, trial in call_orders.harmful(trials).items():
        when = "first" if len(trial.failing_sequences[0]) < 3 else "early"
        hazards[box] = Hazard(
            box,
            f"a context that runs it {when} goes wrong: trial {trial.id} is inaccurate (call_order)",
            trial.cause,
        )
    for trial in (each for each in trials if not each.call_order):
        reason = f"trial {trial.id} is {trial.status} ({trial.cause})"
        boxes = [Box(point, point) for point in trial.points(*FAILING)]
        boxes = [box for box in boxes if not any(t.shapes.get(box.min) == "verified" for t in chosen)]
        refused = trial.failed and not trial.flaky and not trial.points("verified")
        if refused and not any(trial.profile.box.meets(other.profile.box) for other in good):
            boxes.append(trial.profile.box)
        for box in boxes:
            hazards.setdefault(box, Hazard(box, reason, trial.cause if trial.status == "inaccurate" else ""))
    return tuple(hazards.values())
