"""Whose fault wrong numbers are: our conversion's, the precision's or the engine's."""

from __future__ import annotations

from dataclasses import dataclass

from shapesweep.analysis.gates import Gate, broken, needed, within_noise
from shapesweep.shapes import text
from shapesweep.shapes.axes import Signature
from shapesweep.store.statuses import Cause
from shapesweep.store.sweeps import Lane, Plan
from shapesweep.store.trials import Calls, Measurement


@dataclass(frozen=True)
class Fault:
    cause: Cause
    message: str


def of_lane(plan: Plan, lane: Lane) -> Fault | None:
    """What the reference alone shows, before any engine is built."""
    rounding, gate = plan.rounding(lane), Gate(plan.tolerances, lane.judged_as)
    if rounding is None:
        return None
    for each in rounding.converted:
        if gate.output_status(each) == "inaccurate" and not within_noise(each):
            words = of_output(each, gate).message
            return Fault("conversion", f"with no engine involved, the rewritten model's {words}")
    for cost in rounding.costs:
        limit = gate.limit(cost.output)
        if limit is None or cost.most is None or cost.most <= limit:
            continue
        # An engine that runs is held to the user's own tolerance. In fp32 there is nothing better to move to.
        own = gate.tolerance(cost.output) is not None
        if lane.cannot_run if own else not lane.judged_as.startswith("fp32"):
            return Fault(
                "precision",
                f"rounding to {lane.precision} alone moves output '{cost.output}' by {cost.most:.2g}, "
                f"and the gate is {limit:g}",
            )
    return None


def of_output(found: Measurement, gate: Gate) -> Fault:
    """For an output that is inaccurate."""
    name = f"output '{found.output}'"
    if found.wrong_shape:
        return Fault("wrong_shape", f"{name} is {found.wrong_shape}")
    if found.nonfinite:
        return Fault(
            "nonfinite", f"{name} has {found.nonfinite:,} values that are NaN, infinite or never written"
        )
    if found.ignores_mask:
        return Fault("mismatch", f"{name} is off by {found.error:.2g}, just as if the mask were ignored")
    if found.shared_with:
        return Fault(
            "mismatch",
            f"{name} is off by {found.error:.2g}, just as in trial {found.shared_with}, "
            "whose finer precision shows that this is no rounding",
        )
    off = f"{name} is off{found.channel and f' in {found.channel}'}: it needs a tolerance of {needed(found):.2g}"
    if found.noise is not None and gate.tolerance(found.output) is None:
        return Fault("mismatch", f"{off}, and that is {found.excess:.3g} times what rounding can explain")
    words = f"{off}, and the gate is {gate.limit(found.output):g}"
    if within_noise(found):
        return Fault("precision", f"{words}, which is less than rounding alone costs")
    return Fault("mismatch", words)


def of_calls(calls: Calls, found: Measurement, signature: Signature) -> Fault:
    """For an output that is inaccurate at the last of these calls, and right in another order."""
    *before, last = (
        f"{text.point_text(signature, each.point)}{each.case and f' ({each.case})'}" for each in calls
    )
    amount = "broken" if broken(found) else f"off by {needed(found):.2g}"
    when = (
        f"after {'a first call' if len(before) == 1 else 'calls'} at {text.joined(before[:4])}"
        if before
        else "as a first call"
    )
    return Fault(
        "call_order", f"output '{found.output}' is {amount} at {last} {when}, and is right in another order"
    )
