"""The one decision: what the calls on an engine show, and which calls it still takes to tell."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shapesweep.judge import policy
from shapesweep.judge.evidence import Evidence, Seen
from shapesweep.judge.gates import FAILING
from shapesweep.shapes import cases
from shapesweep.shapes.profiles import Point
from shapesweep.store.statuses import Status
from shapesweep.store.trials import Call, Calls

Rule = Literal["right", "no_power", "failed", "rate", "data", "call_order", "intermittent"]
_SHAPE_STATUSES = (*FAILING, "skipped", "verified", "inconclusive", "ignored")


class Need(NamedTuple):
    """Calls to make next: on the context at hand, or as a `replay` on a fresh one, which only finds the cause."""

    calls: Calls
    replay: bool = False


@dataclass(frozen=True)
class Decision:
    """`witnesses` are the calls that fail. `plain` says that one of them was wrong whatever came before it."""

    status: Status
    rule: Rule
    witnesses: tuple[Seen, ...] = ()
    needs: tuple[Need, ...] = ()
    plain: bool = False


def decide(evidence: Evidence) -> tuple[Decision, dict[Point, Decision]]:
    """For the engine, and for each of its shapes."""
    shapes = {point: at_shape(evidence, point) for point in evidence.shapes}
    often = _too_often(evidence) if any(each.status == "inaccurate" for each in evidence.calls) else []
    for seen in often:
        if (own := shapes[seen.call.point]).status not in FAILING:
            shapes[seen.call.point] = Decision("inaccurate", "data", (seen,), own.needs)
    failed = [each for each in shapes.values() if each.status in FAILING]
    needs = tuple(need for each in shapes.values() for need in each.needs)
    if not failed:
        right = any(each.status == "verified" for each in shapes.values())
        return Decision("verified" if right else "built", "right" if right else "no_power", (), needs), shapes
    rules = [each.rule for each in failed]
    by_data = rules.count("data")
    rule: Rule = "failed" if "failed" in rules or "data" in rules else "rate"
    if by_data > max(len(rules) - by_data, 1):  # At one shape alone, it may be that shape's fault.
        rule = "data"
    rule = "intermittent" if "intermittent" in rules else "call_order" if "call_order" in rules else rule
    witnesses = tuple(seen for each in failed for seen in each.witnesses)
    plain = any(each.plain for each in failed) and not any(recovered(evidence, each) for each in witnesses)
    status = min((each.status for each in failed), key=FAILING.index)
    return Decision(status, rule, witnesses, needs, plain), shapes


def at_shape(evidence: Evidence, point: Point) -> Decision:
    seen = evidence.shapes[point]
    if len(seen) == 1 and seen[0].status == "verified" and not any(r.blind for r in seen[0].rulings):
        return Decision("verified", "right")
    failing: list[Seen] = []
    needs: list[Need] = []
    mixed = False
    for draws in _by_case(seen):
        wrong, more = _of_draws(draws, evidence)
        failing += wrong
        needs += [Need((_next_draw(draws),))] if more else []
        # A sample cannot be drawn anew, but synthetic data had its shape.
        mixed |= _data_decides(wrong, seen if _is_sample(draws[0]) else draws)
    if not failing:
        status = _status_without_failure(seen)
        return Decision(status, "right" if status == "verified" else "no_power", (), tuple(needs))
    status = min((each.status for each in failing), key=FAILING.index)
    rule: Rule = "data" if mixed else "failed" if any(each.failed_outright for each in failing) else "rate"
    numbers = [each for each in failing if each.status == "inaccurate"]
    if unsteady(seen):
        return Decision(status, "intermittent", tuple(failing))
    if not numbers:
        return Decision(status, rule, tuple(failing))
    first, same = numbers[0], evidence.of(numbers[0].call)
    again = [each for each in same if (each.cached, each.history) == (first.cached, first.history)]
    if len(again) < 2:
        return Decision(status, rule, tuple(failing), (*needs, Need(first.history, replay=True)))
    if any(each.status != "inaccurate" for each in again) or (first.cached and not evidence.stateless):
        return Decision(status, rule, tuple(failing), tuple(needs))
    if recovered(evidence, first):
        return Decision(status, "call_order", tuple(failing))
    others = [Need(each, replay=True) for each in _other_sequences(first.call, same, evidence)]
    return Decision(status, rule, tuple(failing), (*needs, *others), plain=not others)


def _by_case(seen: Iterable[Seen]) -> Iterable[list[Seen]]:
    """The calls that differ only in the draw of their data."""
    groups: dict[str, list[Seen]] = defaultdict(list)
    for each in seen:
        groups[cases.split(each.call.case)[0]].append(each)
    return groups.values()


def _of_draws(draws: Sequence[Seen], evidence: Evidence) -> tuple[list[Seen], bool]:
    """The calls that fail, and whether another draw is needed."""
    outright = [each for each in draws if each.failed_outright]
    if _is_sample(draws[0]):
        return outright, False
    made = len({each.call for each in draws})
    if outright:  # One more draw tells a fault of the shape from one of the data.
        return outright, made < 2 and outright[0].status == "inaccurate"
    if doubtful := [each for each in draws if each.doubtful]:
        again = len({each.call for each in doubtful}) - 1
        fresh = len({each.call for each in draws if each.status in ("verified", "inaccurate")}) - 1
        fails = not fresh or again > policy.RATE * fresh
        return doubtful if fails else [], made <= policy.DRAWS and again <= policy.RATE * policy.DRAWS
    # Fresh data will not wake an output that responded to none before the sweep.
    costs = evidence.gate.costs
    quiet = any(name in costs and not costs[name].blind for name in _unjudged(draws))
    return [], quiet and made < policy.BLIND_DRAWS


def _next_draw(draws: Sequence[Seen]) -> Call:
    point, case = draws[0].call
    return Call(point, cases.redrawn(case, max(cases.split(each.call.case)[1] for each in draws) + 1))


def _is_sample(seen: Seen) -> bool:
    return seen.call.case.startswith(cases.SAMPLE)


def _unjudged(seen: Iterable[Seen]) -> set[str]:
    """The outputs that none of these calls says anything about."""
    statuses = [(found.output, ruling.status) for each in seen for found, ruling in each.outputs]
    return {name for name, _ in statuses} - {name for name, status in statuses if status != "inconclusive"}


def _status_without_failure(seen: Sequence[Seen]) -> Status:
    # A shape is the model's own if any setting of the flags takes it. A rejected sample says nothing about it.
    made = [each.status for each in seen if each.status != "invalid"]
    if not made:
        return "ignored" if all(map(_is_sample, seen)) else "invalid"
    status = min(("inconclusive" if each in FAILING else each for each in made), key=_SHAPE_STATUSES.index)
    return "inconclusive" if status == "verified" and _unjudged(seen) else status


def _is_better(seen: Seen, wrong: Seen) -> bool:
    """It is right where the other went wrong. Where numbers cannot be judged, finite ones beat a NaN."""
    nonfinite = any(each.nonfinite for each in wrong.probe.measurements)
    return seen.status == "verified" or (seen.status == "inconclusive" and nonfinite)


def _data_decides(wrong: Sequence[Seen], draws: Sequence[Seen]) -> bool:
    """Other data is right, and the data that failed never is."""
    numbers = [each for each in wrong if each.status == "inaccurate"]
    right = {each.call for each in draws if numbers and _is_better(each, numbers[0])}
    return bool(right) and right.isdisjoint(each.call for each in numbers)


def recovered(evidence: Evidence, wrong: Seen) -> bool:
    """Whether the same call was right another time."""
    return any(_is_better(each, wrong) for each in evidence.of(wrong.call))


def unsteady(seen: Sequence[Seen]) -> list[Seen]:
    """Those that are far off, though the same sequence on the same data was right another time."""
    return [
        wrong
        for wrong in seen
        if wrong.status == "inaccurate"
        and not wrong.doubtful
        and wrong.worst[1].cause != "precision"
        and any(
            (each.call, each.cached, each.index) == (wrong.call, wrong.cached, wrong.index)
            and _is_better(each, wrong)
            and each.history == wrong.history
            and not _alike(each, wrong)
            for each in seen
        )
    ]


def _alike(right: Seen, wrong: Seen) -> bool:
    """Two errors on either side of a tolerance, or of the band of doubt, are not a right and a wrong result."""
    found, ruling = wrong.worst
    other = next((each for mine, each in right.outputs if mine.output == found.output), None)
    return ruling.rule == "beyond" and other is not None and ruling.excess <= policy.NEAR * other.excess


def _other_sequences(call: Call, same: Sequence[Seen], evidence: Evidence) -> Iterator[Calls]:
    """What it takes to see a call both as the first of a context, and after a first call at another shape."""
    if all(each.index for each in same):
        yield (call,)
    other = next((point for point in evidence.profile.box[::-1] if point != call.point), None)
    if other and not evidence.stateless and all(each.context[0].call.point == call.point for each in same):
        yield Call(other, cases.flags(call.case)), call


def _too_often(evidence: Evidence) -> list[Seen]:
    """The doubtful calls, if the cap is passed among the user's samples or among the first draws at each shape."""
    firsts: dict[tuple[Point, str], Seen] = {}
    samples: dict[Call, Seen] = {}
    for each in (each for each in evidence.calls if each.status in ("verified", "inaccurate")):
        if _is_sample(each):
            samples.setdefault(each.call, each)
        else:
            firsts.setdefault((each.call.point, cases.flags(each.call.case)), each)
    found: list[Seen] = []
    for group, least in ((firsts.values(), policy.DRAWS), (samples.values(), 0)):
        doubtful = [each for each in group if each.doubtful]
        found += doubtful if len(doubtful) > policy.RATE * max(len(group), least) else []
    return found
