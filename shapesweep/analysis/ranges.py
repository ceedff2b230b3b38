"""From judged trials to the profiles that can be recommended."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from shapesweep.analysis import goals, traffic
from shapesweep.judge.gates import FAILING
from shapesweep.judge.standing import Standing
from shapesweep.judge.trials import Trial
from shapesweep.shapes import text
from shapesweep.shapes.axes import Signature
from shapesweep.shapes.profiles import Box, Point, at_most
from shapesweep.shapes.rounds import round_shapes
from shapesweep.shapes.rules import Rule
from shapesweep.shapes.safe import Hazard, SafeProfile, SafeRanges, Target, WarmUp
from shapesweep.shapes.space import Space, as_rows, inside, subtract
from shapesweep.store.sweeps import Plan
from shapesweep.store.trials import Timing

_MOST_TIMINGS = 3
_BUILD_OPTIONS = (
    "workspace",
    "optimization_level",
    "architecture",
    "plugin",
    "builder_script",
    "specialization",
    "engine",
)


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
    if plan.memory_limit and good:
        top = goals.roomiest([trial.profile.box for trial in good], plan).max
        good = [trial for trial in good if at_most(trial.profile.max, top)]
        space = space.within(Box(space.box.min, top))
    offered, wholes = _outermost(good, wanted), space.boxes()
    enough = [
        t for t in offered if len(wholes) == 1 and goals.lacks_only_corner(t.profile.box, wholes[0], plan)
    ]
    cover = choose(enough, space, plan)[:1] if enough else choose(offered, space, plan)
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
        if not space.uncovered(box, [other for other in chosen if other != box]) and len(chosen) > 1:
            chosen.remove(box)
    chosen.sort(key=lambda box: (-space.count(box), box))
    return [_preferred(by_box[box], plan) for box in chosen]


def _preferred(rivals: Sequence[Trial], plan: Plan) -> Trial:
    """Among profiles that differ only in opt: the fastest, the most tested, the one with the largest opt."""
    speeds = mean_latencies(rivals, plan) if plan.options.get("latency") else {}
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
    timed = {t.id: {point: each.median for point, each in t.timings.items()} for t in trials}
    common = set.intersection(*map(set, timed.values())) if timed else set()
    weights = {point: n for point in common if (n := plan.requests.get(point))} or dict.fromkeys(common, 1)
    if not weights:
        return {}
    return {
        id: sum(times[p] * n for p, n in weights.items()) / sum(weights.values())
        for id, times in timed.items()
    }


def standings(plan: Plan, trials: Sequence[Trial], earlier: Sequence[Trial] = ()) -> list[Standing]:
    """Of each lane, apart for each GPU model. A trial that never reached a GPU counts for all."""
    found = []
    for lane in plan.lanes:
        own = [trial for trial in trials if trial.lane.name == lane.name]
        for gpu in sorted({trial.attempt.gpu for trial in own} - {""}) or [lane.gpu]:
            here = [trial for trial in own if trial.attempt.gpu in (gpu, "")]
            found.append(Standing(plan, replace(lane, gpu=gpu), here, [*earlier, *trials]))
    return found


def safe_ranges(plan: Plan, lanes: Sequence[Standing]) -> SafeRanges:
    trials = [trial for each in lanes for trial in each.trials]
    invalid = [point for trial in trials for point in trial.points("invalid")]
    model_rule = revised(plan.model_rule, invalid, plan.signature)
    targets = tuple(_target(each, model_rule) for each in lanes)
    build = {name: value for name, value in plan.options.items() if name in _BUILD_OPTIONS}
    build |= {"barriers": list(plan.barriers)} if plan.barriers else {}
    build |= {"warm_up": text.point_text(plan.signature, plan.warm_up)} if plan.warm_up is not None else {}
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
        plan.files,
        fixed_flags=plan.fixed_flags,
    )


def revised(rule: Rule | None, rejected: Sequence[Point], signature: Signature) -> Rule | None:
    """A rule that a later rejection contradicts is no rule. Its evidence still stands."""
    if rule is None:
        return None
    refuted = any(rule.accepts(point, signature.sizes(point)) for point in rejected)
    known = {"rejected": rule.rejected | set(rejected), "accepted": rule.accepted - set(rejected)}
    return replace(rule, confirmed=rule.confirmed and not refuted, **known)  # type: ignore[arg-type]


def _target(standing: Standing, model_rule: Rule | None) -> Target:
    plan, lane, doomed = standing.plan, standing.lane, standing.condemnation
    good = [] if doomed else standing.candidates
    builder_rule = plan.builder_rules.get(lane.backend)
    space = Space(plan.signature, plan.envelope, [model_rule, builder_rule])
    best, chosen = (recommend(good, wanted, space, plan) for wanted in (bool, standing.confirmed))
    boxes = [trial.profile.box for trial in chosen]
    provisional = [trial for trial in best if space.uncovered(trial.profile.box, boxes)]
    if builder_rule is None and lane.has_limits and not all(trial.status == "verified" for trial in chosen):
        # The builder was not asked about its holes, and no engine ran into them.
        builder_rule = Rule(plan.envelope, accepted=frozenset(p for t in good for p in t.profile.points))
    total = space.count() or 1
    left = space.uncovered(space.box, boxes)
    coverage = max(1 - sum(map(space.count, left)) / total, 0) if chosen else 0
    hazards = (*([doomed] if doomed else []), *_hazards(standing, _outermost(good), chosen))
    if (end := standing.dead_end) and not chosen:
        hazards += (
            Hazard(
                space.box,
                f"trial {end.id} is {end.status} ({end.cause}), and no profile cures that",
                end.cause,
                end.id,
            ),
        )
    hazards += _beyond_memory(standing, space.box, boxes)
    if edge := standing.edge:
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
        lane.gpu,
        tuple(safe_profile(trial, space, plan) for trial in chosen),
        coverage,
        builder_rule,
        hazards,
        lane.version,
        lane.typing,
        lane.converted if chosen else "",
        lane.kept_in_fp32 if lane.converted else (),
        tuple(safe_profile(trial, space, plan) for trial in provisional),
        _warm_ups(standing.trials),
        lane.unasked,
    )


def _beyond_memory(standing: Standing, whole: Box, chosen: Sequence[Box]) -> tuple[Hazard, ...]:
    plan, over = standing.plan, [each for each in standing.trials if not standing.fits(each)]
    if not over:
        return ()
    limit, largest = text.size_text(plan.memory_limit or 0), max(over, key=lambda each: each.memory or 0)
    if not chosen:
        return (Hazard(whole, f"no engine that was built fits in --memory {limit}", trial=largest.id),)
    top = goals.roomiest(chosen, plan).max
    words = f"the profile ends at {text.sizes_text(plan.signature, top)}, so as to fit in --memory {limit}"
    return tuple(Hazard(box, words, trial=largest.id) for box in subtract(whole, Box(whole.min, top)))


def safe_profile(trial: Trial, space: Space, plan: Plan) -> SafeProfile:
    box, verified = trial.profile.box, trial.status == "verified"
    passed = frozenset(trial.points("verified") if verified else ())
    drawn = {probe.point for attempt in trial.attempts for probe in attempt.probes if probe.uniform}
    judged = [seen for seen, status in trial.calls if status == "verified"]
    rounds = set(round_shapes(space, box) if verified else ())
    return SafeProfile(
        trial.profile,
        trial.id,
        verified,
        min(space.count(box) / (space.count() or 1), 1),
        passed,
        capped=bool(trial.points("skipped")),
        held=round(space.count(box)),
        drawn=len(drawn & passed),
        unchecked=tuple(each.box for each in trial.blind_spots),
        calls=sum(bool(each.rulings) for each in trial.evidence.calls),
        error=max(
            (found.error for seen in judged for found, ruling in seen.outputs if ruling.status == "verified"),
            default=None,
        ),
        timings=tuple((*each.point, each.median, each.p95) for each in _timed(trial)),
        memory=trial.memory,
        rounds=(len(rounds & passed), len(rounds)),
        sizes_left=sum(
            len(set(space.values(axis, box).tolist()) - {point[axis] for point in passed})
            for axis in box.varying
        ),
        values=plan.values_of(trial.attempt.place),
    )


def _timed(trial: Trial) -> list[Timing]:
    return [each for attempt in trial.attempts for each in attempt.timings][-_MOST_TIMINGS:]


def _warm_ups(trials: Sequence[Trial]) -> tuple[WarmUp, ...]:
    """For each profile that is wrong only in some orders, and was right throughout after one particular call."""
    found = []
    for trial in (each for each in trials if each.cause == "call_order"):
        assert trial.call_order is not None
        calls = trial.call_order.warm_up
        made = trial.evidence.of(calls[-1]) if calls else ()
        statuses = [
            seen.status for last in made if last.history == calls for seen in last.context[: len(calls)]
        ]
        if statuses and not set(statuses) & set(FAILING):
            found.append(WarmUp(trial.profile, trial.id, calls[0].point, len({call.point for call in calls})))
    return tuple(found)


def _hazards(standing: Standing, good: Sequence[Trial], chosen: Sequence[Trial]) -> tuple[Hazard, ...]:
    """Failed shapes that no chosen engine is cleared of, and failed profiles that no working one touches."""
    hazards: dict[Box, Hazard] = {}

    def add(box: Box, trial: Trial, words: str = "") -> None:
        whose = "" if trial in standing.trials else " of an earlier sweep or shipment"
        reason = f"{words}trial {trial.id}{whose} is {trial.status} ({trial.cause})"
        hazards.setdefault(
            box, Hazard(box, reason, trial.cause if trial.status == "inaccurate" else "", trial.id)
        )

    for box, trial in standing.harmful.items():
        when = "first" if len(trial.failing_sequences[0]) < 3 else "early"
        add(box, trial, f"a context that runs it {when} goes wrong: ")
    cleared = {each for trial in chosen for each in standing.outcomes(trial, "cleared")}
    for each in sorted(standing.regressions, key=lambda each: each.trial not in standing.trials):
        own = each.trial.lane.precision == standing.lane.precision
        if own and each not in cleared and not each.trial.call_order:
            add(Box(each.call.point, each.call.point), each.trial)
    for trial in (each for each in standing.trials if not each.call_order):
        refused = trial.failed and not trial.flaky and not trial.points("verified")
        if refused and not any(trial.profile.box.meets(other.profile.box) for other in good):
            add(trial.profile.box, trial)
    return tuple(hazards.values())
