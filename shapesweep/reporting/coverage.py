"""How far a recommendation was probed, and what limits it, as sentences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shapesweep.shapes import text
from shapesweep.shapes.axes import Signature
from shapesweep.shapes.safe import SafeProfile, SafeRanges, Target

if TYPE_CHECKING:
    from shapesweep.analysis.findings import Findings

_LISTED = 3


def detectable_share(draws: int) -> float:
    """The smallest share of bad shapes that this many uniform draws find 95% of the time."""
    return 1 - 0.05 ** (1 / draws) if draws else 1.0


def strength(each: SafeProfile) -> str:
    """Nothing for a profile that was only built."""
    if not each.verified:
        return ""
    if len(each.passed) >= each.held:
        return f"Right at all {each.held:,} of its shapes." if each.held > 1 else ""
    words = f"Run at {len(each.passed):,} of its {each.held:,} shapes, and right at each."
    run, rounds = each.rounds
    if rounds > 1:
        words += (
            f" Right at all {rounds:,} round shapes."
            if run == rounds
            else f" That leaves out {rounds - run:,} of {rounds:,} round shapes."
        )
    if each.sizes_left is not None:
        words += (
            f" {text.counted(each.sizes_left, 'size')} of single axes never ran."
            if each.sizes_left
            else " Every size of each axis ran."
        )
    if not each.drawn:
        return f"{words} None was drawn at random."
    share = f"{100 * detectable_share(each.drawn):.2g}%"
    draws = text.counted(each.drawn, "random draw")
    return f"{words} If {share} of its shapes were wrong, its {draws} would show it 95% of the time."


def cautions(signature: Signature, target: Target) -> list[str]:
    """What stands beside the recommended profiles: provisional ones, a warm-up, and what is unchecked."""
    lines = [
        f"Provisional, and not safe until the same command confirms it: {text.span_text(signature, *each.profile.box)}."
        for each in target.provisional[:_LISTED]
    ]
    for each in target.warm_ups[:1]:
        span, call = text.span_text(signature, *each.profile.box), text.point_text(signature, each.point)
        opening = f"Or keep {span}, and" if target.profiles else f"To keep {span},"
        lines.append(
            f"{opening} begin every context with a warm-up call at {call}. After that it was right "
            f"at {text.counted(each.shapes, 'shape')}, those that showed the fault among them."
        )
    unchecked = dict.fromkeys(box for each in target.profiles for box in each.unchecked)
    lines += [
        f"Unknown, as an output could not be judged there: {text.span_text(signature, *box)}."
        for box in list(unchecked)[:_LISTED]
    ]
    return lines


def branches(findings: Findings) -> list[str]:
    lines = []
    if idle := findings.plan.idle_branches:
        lines.append(
            f"Never seen to run, and so not checked: {_listed(idle)}. --value and --inputs can steer an If."
        )
    if sides := findings.plan.one_sided:
        lines.append(f"Some paths were not checked: {_listed(sides)}. Steer them with --range or --inputs.")
    return lines


def _listed(names: Sequence[str]) -> str:
    return text.joined(
        [*names[:_LISTED], *([f"{len(names) - _LISTED} more"] if len(names) > _LISTED else [])]
    )


def absence(safe: SafeRanges) -> str:
    """What an answer speaks of, if that could not be compared with the model."""
    if safe.absent and safe.digest:
        return f"The model could not be compared with the one that was swept. This is about SHA-256 {safe.digest}."
    return ""
