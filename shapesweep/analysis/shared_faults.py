"""A fault that a finer precision shows can hide under the gate of a coarser one.

Such a fault counts against all engines of the coarser precision or against none, so it leaves nothing to search for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from shapesweep.analysis.arithmetic import GATES
from shapesweep.analysis.gates import broken
from shapesweep.shapes.profiles import Point
from shapesweep.store.sweeps import Plan
from shapesweep.store.trials import Attempt, Measurement, Probe

if TYPE_CHECKING:
    from shapesweep.analysis.verdicts import Trial

_ALIKE = 1.5  # Two errors within this ratio are taken for the same.
_STANDS_OUT = 2  # Times the noise. A smaller error may be alike by chance.


class _Output(NamedTuple):
    backend: str
    precision: str
    name: str


_Seen = dict[tuple[Point, str], Measurement]


class SharedFaults:
    """The outputs that are mostly off by as much as in a finer precision, where that is wrong."""

    def __init__(self, trials: Iterable[Trial], plan: Plan) -> None:
        right: dict[_Output, _Seen] = defaultdict(dict)
        wrong: dict[_Output, _Seen] = defaultdict(dict)
        passed: dict[_Output, _Seen] = defaultdict(dict)  # By engines that never failed.
        blamed: dict[_Output, Trial] = {}
        limits: dict[_Output, float] = {}
        for trial in trials:
            for probe, each in ((p, found) for p, _ in trial.probes for found in p.measurements):
                key = _Output(trial.attempt.backend, trial.attempt.precision, each.output)
                limits[key], status = GATES[trial.gate.precision], trial.gate.output_status(each)
                if status == "verified":
                    right[key][probe.point, probe.case] = each
                    if not trial.failed:
                        passed[key][probe.point, probe.case] = each
                elif status == "inaccurate" and not broken(each):
                    wrong[key][probe.point, probe.case] = each
                    if trial.cause == "mismatch":
                        blamed.setdefault(key, trial)

        def shares(coarse: _Output, fine: _Output) -> bool:
            if fine not in right:
                return _mostly_alike(right[coarse] | wrong[coarse], wrong[fine], {}, 0)
            # Where the coarse engines failed too, the search has already left those shapes out.
            return _mostly_alike(passed[coarse], wrong[fine], right[fine], _worst_noise(plan, coarse))

        self._sources = {
            coarse: trial.id
            for fine, trial in blamed.items()
            if trial.gate.tolerance(fine.name) is None
            for coarse in passed
            if (coarse.backend, coarse.name) == (fine.backend, fine.name)
            and limits[fine] < limits[coarse]
            and shares(coarse, fine)
        }

    def marked(self, trial: Trial) -> list[Attempt] | None:
        """Its attempts, if it passed only because rounding hides another trial's fault."""
        lane = trial.attempt.backend, trial.attempt.precision
        sources = {key.name: source for key, source in self._sources.items() if key[:2] == lane}
        if trial.failed or not sources:
            return None
        return [replace(a, probes=tuple(_marked(each, sources) for each in a.probes)) for a in trial.attempts]


def _marked(probe: Probe, sources: Mapping[str, str]) -> Probe:
    measurements = (replace(each, shared_with=sources.get(each.output, "")) for each in probe.measurements)
    return replace(probe, measurements=tuple(measurements))


def _worst_noise(plan: Plan, output: _Output) -> float:
    """Plain passes borrow the least noise of any shape, which rounding alone can exceed at others."""
    rounding = plan.rounding(plan.lane(output.backend, output.precision))
    costs = rounding.costs if rounding else ()
    return max((each.most or 0 for each in costs if each.output == output.name), default=0)


def _mostly_alike(coarse: _Seen, wrong: _Seen, right: _Seen, noise: float) -> bool:
    """Whether the coarse errors follow those of the finer precision, which has `wrong` and `right` calls.

    A fault can vanish at some shapes, as one in attention does for a single token. Such a shape speaks
    against sharing only if the coarse error still stands out there. So does one where the fault is too small to show.
    """

    def stands_out(error: float, beside: Measurement) -> bool:
        return beside.noise is not None and error > _STANDS_OUT * max(beside.noise, noise)

    raised = {call for call, found in coarse.items() if stands_out(found.error, found)}
    both = coarse.keys() & wrong.keys()
    faint = {call for call in both - raised if not stands_out(wrong[call].error, coarse[call])}
    alike = [
        call
        for call in raised & wrong.keys()
        if wrong[call].error / _ALIKE < coarse[call].error < wrong[call].error * _ALIKE
    ]
    telling = (both - faint) | (raised & right.keys())
    doubtful = bool(right) or 2 * len(alike) <= len(both)
    by_chance = doubtful and len({point for point, _ in alike}) < 2
    return 2 * len(alike) > len(telling) and not by_chance
