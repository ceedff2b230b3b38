"""Whether a sweep of a changed model, or of other profiles, mends a failed trial. Pure."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from shapesweep.analysis import goals, speed
from shapesweep.analysis.findings import Findings
from shapesweep.judge.gates import FAILING
from shapesweep.judge.trials import Trial
from shapesweep.shapes import text
from shapesweep.shapes.profiles import Box, Point, volume
from shapesweep.shapes.safe import SafeProfile, Target

_COMPARED = 256  # Shapes of a profile.
MOST_PROFILES = 4  # More engines than this are no remedy.
Shapes = Mapping[str, tuple[int, ...]]


def target_of(findings: Findings, trial: Trial) -> Target | None:
    return next((t for t in findings.safe.targets if (t.backend, t.precision) == _lane(trial)), None)


def twin(findings: Findings, trial: Trial) -> Trial | None:
    """The trial of another sweep with the same backend, precision and profile."""
    return next((t for t in findings.trials if (_lane(t), t.profile) == (_lane(trial), trial.profile)), None)


def serving(findings: Findings, trial: Trial) -> Sequence[SafeProfile]:
    """A few safe profiles that hold all the shapes of a trial, those it failed at included; or none.

    For a fault of the call order, they leave out the shapes that are harmful as a first call, or the corner
    of an assumed minimum that holds those.
    """
    target, box = target_of(findings, trial), trial.profile.box
    if target is None or findings.plan.signature.axes == ():
        return ()
    profiles = [each for each in target.profiles if each.profile.box.meets(box)]
    if len(profiles) > MOST_PROFILES or trial.profile in (each.profile for each in profiles):
        return ()
    harmful = [trial.call_order.harmful, *findings.standing(target).harmful] if trial.call_order else []
    boxes = [each.profile.box for each in profiles]
    if harmful and any(goals.lacks_only_corner(each, box, findings.plan) for each in boxes):
        return profiles
    if findings.space(target).uncovered(box, [*harmful, *boxes]):
        return ()
    return profiles if harmful or _right_where_wrong(findings, target, trial.points(*FAILING)) else ()


def instead(findings: Findings, trial: Trial) -> Sequence[SafeProfile]:
    """The safe profiles to use in place of a failed trial's own, unless that was seen to work in `findings`."""
    same, target = twin(findings, trial), target_of(findings, trial)
    if not trial.failed or target is None or (same and not same.failed):
        return ()
    return [each for each in target.profiles if each.profile.box.meets(trial.profile.box)]


def _right_where_wrong(findings: Findings, target: Target, wrong: Sequence[Point]) -> bool:
    """A sweep that chose its own probes may have missed the fault, so it must have run one of its shapes."""
    said = [findings.safe.check_point(point, [target]) for point in wrong]
    return not said or (all(each.verdict == "safe" for each in said) and any(each.tested for each in said))


def verified(findings: Findings, trial: Trial) -> bool:
    """Whether engines of the trial's backend and precision matched the reference, and did not only build."""
    if (same := twin(findings, trial)) and not same.failed:
        return same.status == "verified"
    target = target_of(findings, trial)
    return target is not None and bool(target.profiles) and all(each.verified for each in target.profiles)


def _failure(findings: Findings, trial: Trial | None) -> str:
    if trial is None:
        return ""
    low, _, high = trial.profile.points
    where = f"{text.span_text(findings.plan.signature, low, high)} in {trial.attempt.precision}"
    return f"the profile with {where} is {trial.status}" + (
        f" ({trial.message.rstrip('.')})" if trial.message else ""
    )


def objection(before: Findings, after: Findings, trial: Trial) -> str:
    """What speaks against a cure whose sweep is `after`. Nothing if it mends `trial` and loses nothing."""
    target = target_of(after, trial)
    boxes = [each.profile.box for each in target.profiles] if target else []
    if (
        target is None
        or not 0 < len(boxes) <= MOST_PROFILES
        or after.space(target).uncovered(trial.profile.box, boxes)
    ):
        failed = next((each for each in after.trials if each.failed and _lane(each) == _lane(trial)), None)
        return _failure(after, failed) or "its safe profiles leave out shapes of the trial"
    if not after.plan.lane(*_lane(trial)).cannot_run and not all(each.verified for each in target.profiles):
        return "it builds, but at no shape could it be compared with the original"
    for old, new in itertools.product(before.safe.targets, after.safe.targets):
        if (old.backend, old.precision) == (new.backend, new.precision):
            held = [each.profile.box for each in new.profiles]
            if any(after.space(new).uncovered(each.profile.box, held) for each in old.profiles):
                return f"it breaks what worked in {old.precision}"
    return ""


def second_fault(after: Findings, trial: Trial) -> Trial | None:
    """A failure that the cure has laid bare or left, in any precision, once the first one is seen to be gone."""
    old = {seen.call for seen in trial.decision.witnesses}

    def is_the_first(each: Trial) -> bool:
        same = (each.stage, each.message) == (trial.stage, trial.message)
        again = bool(old & {seen.call for seen in each.decision.witnesses}) if old else same
        return again and each.lane.name == trial.lane.name

    failed = [
        each
        for each in after.trials
        if each.failed and each.attempt.thorough and not each.blameless
        if not ((target := target_of(after, each)) and target.coverage == 1)
    ]
    return None if any(map(is_the_first, failed)) else next(iter(failed), None)


def price(after: Findings, trial: Trial) -> str:
    """What the cure costs against the engine that failed."""
    if (new := twin(after, trial)) is None:
        return ""
    parts = []
    if point := max(new.timings.keys() & trial.timings.keys(), key=volume, default=None):
        now, was = new.timings[point], trial.timings[point]
        change = f"against {text.ms_text(was.median)}" if speed.differ(now, was) else "as before"
        parts.append(f"{text.ms_text(now.median)} at {text.brief(after.plan.signature, point)}, {change}")
    if new.memory and trial.memory:
        now_size, was_size = map(text.size_text, (new.memory, trial.memory))
        parts.append(
            f"{now_size} of memory, {'as before' if now_size == was_size else f'against {was_size}'}"
        )
    return f"It takes {'; and '.join(parts)}." if parts else ""


def objection_to_gain(before: Findings, after: Findings, trial: Trial) -> str:
    """What speaks against a cure of the builder's rule. Its sweep may have other axes, so shapes are compared."""
    old, new = target_of(before, trial), target_of(after, trial)
    why = _failure(after, next((each for each in after.trials if each.failed), None))
    if old is None or new is None or not new.profiles:
        return why or "no profile is usable"

    def usable(findings: Findings, target: Target, shapes: Shapes) -> bool:
        return findings.safe.check(shapes, target.precision, target.backend).usable

    def drawn(findings: Findings, target: Target, boxes: Iterable[Box]) -> list[Shapes]:
        rows = (row for box in boxes for row in findings.space(target).sample(box, _COMPARED).tolist())
        return [findings.plan.signature.shapes(tuple(row)) for row in rows]

    for target in before.safe.targets:
        due = [each.profile.box for each in target.profiles]
        if target is old and trial.failed:
            due.append(trial.profile.box)
        if not all(usable(after, target, each) for each in drawn(before, target, due)):
            return why or f"its safe profiles in {target.precision} leave out shapes that they must hold"
    if trial.failed:
        return why if len(new.profiles) > 1 else ""
    shapes = drawn(after, new, (each.profile.box for each in new.profiles))
    if all(usable(before, old, each) for each in shapes):
        return why or "it gains no shapes"
    return ""


def _lane(trial: Trial) -> tuple[str, str]:
    return trial.attempt.backend, trial.attempt.precision
