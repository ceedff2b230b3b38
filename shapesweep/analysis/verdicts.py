"""From raw attempts to a status for each probe and each trial."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shapesweep.analysis import causes
from shapesweep.records.sweeps import History, Plan, Tolerances
from shapesweep.records.trials import Attempt, Failure, Measurement, Probe
from shapesweep.shapes.profiles import SAMPLE, Point, Profile

# Gates on the relative L2 error; docs/accuracy.md has the reasons.
GATES = {
    "fp32": 1e-2,
    "fp32-strict": 1e-3,
    "fp16": 3e-2,
    "fp16-weak": 3e-2,
    "bf16": 1e-1,
    "int8": 2e-1,
    "fp8": 2e-1,
}
PEAK_ALLOWANCE = 2  # One element may be off by this many gates, of its row's largest.

FAILING = ("crashed", "timeout", "run_failed", "inaccurate")  # Of a probe, the gravest first.
_SHAPE_ORDER = (*FAILING, "invalid", "skipped", "verified", "inconclusive", "ignored")
_PROBE_ORDER = (*FAILING, "verified", "inconclusive", "ignored", "invalid", "skipped")


def needed(measurement: Measurement) -> float:
    """The least tolerance that would pass its numbers."""
    return max(measurement.error, measurement.peak / PEAK_ALLOWANCE)


@dataclass(frozen=True)
class Gate:
    tolerances: Tolerances
    precision: str

    def limit(self, output: str) -> float | None:
        """None for an output that is ignored."""
        if any(_names(pattern, output) for pattern in self.tolerances.ignored):
            return None
        own = self.tolerances.outputs or {}
        default = GATES[self.precision] if self.tolerances.default is None else self.tolerances.default
        return own.get(output, next((own[pattern] for pattern in own if _names(pattern, output)), default))

    def output_status(self, measurement: Measurement) -> str:
        limit = self.limit(measurement.output)
        if limit is None:
            return "ignored"
        if measurement.nonfinite or measurement.wrong_shape or needed(measurement) > limit:
            return "inaccurate"
        if measurement.ignores_mask and limit <= GATES[self.precision]:
            return "inaccurate"
        return "inconclusive" if measurement.blind else "verified"

    def probe_status(self, probe: Probe) -> str:
        if probe.failure:
            return _failure_status(probe.failure)
        if probe.invalid or probe.skipped:
            return "invalid" if probe.invalid else "skipped"
        return min(
            map(self.output_status, probe.measurements), key=_PROBE_ORDER.index, default="inconclusive"
        )


def _names(pattern: str, output: str) -> bool:
    return pattern == output or fnmatch.fnmatchcase(output, pattern)


def _failure_status(failure: Failure) -> str:
    if failure.how in ("crashed", "timeout"):
        return failure.how
    return "build_failed" if failure.stage in ("convert", "parse", "build") else "run_failed"


@dataclass(frozen=True)
class Trial:
    """All attempts at one trial, judged. `probes` holds each probe's worst outcome, with its status."""

    id: str
    attempt: Attempt
    gate: Gate
    status: str
    probes: tuple[tuple[Probe, str], ...] = ()
    stage: str = ""
    cause: str = ""
    node: str = ""
    message: str = ""
    signal: str = ""
    flaky: bool = False
    thorough: bool = False
    inconsistent: tuple[str, ...] = ()  # The builder's "not self-consistent" warnings.

    @property
    def profile(self) -> Profile:
        return self.attempt.profile

    @cached_property
    def shapes(self) -> dict[Point, str]:
        """Each shape's worst status over its cases."""
        worst: dict[Point, str] = {}
        for probe, status in self.probes:
            # A sample that the model rejects says nothing about its shape.
            if status != "invalid" or not probe.case.startswith(SAMPLE):
                worst[probe.point] = min(status, worst.get(probe.point, status), key=_SHAPE_ORDER.index)
        return worst

    def points(self, *statuses: str) -> list[Point]:
        return [point for point, status in self.shapes.items() if status in statuses]

    @cached_property
    def worst(self) -> tuple[Probe, Measurement] | None:
        """The judged output that is furthest off."""
        pairs = [
            (p, m) for p, _ in self.probes for m in p.measurements if self.gate.limit(m.output) is not None
        ]
        return max(pairs, key=lambda pair: _gravity(pair[1], self.gate), default=None)

    @property
    def failed(self) -> bool:
        return self.status not in ("verified", "built")


def _gravity(measurement: Measurement, gate: Gate) -> tuple[bool, bool, float]:
    broken = bool(measurement.nonfinite or measurement.wrong_shape)
    return gate.output_status(measurement) == "inaccurate", broken, needed(measurement)


def judge_all(history: History) -> list[Trial]:
    return [judge(attempts, history.plan) for attempts in history.attempts.values()]


def judge(attempts: Sequence[Attempt], plan: Plan) -> Trial:
    """A failure in any attempt stands. If another attempt did not fail, the trial is flaky."""
    gate = Gate(plan.tolerances, plan.lane(attempts[0].backend, attempts[0].precision).judged_as)
    judged = [[(probe, gate.probe_status(probe)) for probe in attempt.probes] for attempt in attempts]
    worst: dict[tuple[Point, str], tuple[Probe, str]] = {}
    for probe, status in (pair for each in judged for pair in each):
        _, had = worst.setdefault((probe.point, probe.case), (probe, status))
        if _PROBE_ORDER.index(status) < _PROBE_ORDER.index(had):
            worst[probe.point, probe.case] = (probe, status)
    failures = [attempt.failure for attempt in attempts if attempt.failure]
    wrong = {key for key, (_, status) in worst.items() if status in FAILING}
    recovered = any(s == "verified" and (p.point, p.case) in wrong for each in judged for p, s in each)
    shown = next((attempt for attempt in reversed(attempts) if attempt.engine_bytes), attempts[-1])
    trial = Trial(
        attempts[0].trial,
        shown,
        gate,
        "verified" if any(status == "verified" for _, status in worst.values()) else "built",
        tuple(worst.values()),
        flaky=recovered or 0 < len(failures) < len(attempts),
        thorough=any(attempt.thorough for attempt in attempts),
        inconsistent=tuple(causes.tidy(each) for each in shown.warnings if "not self-consistent" in each),
    )
    failures += [probe.failure for probe, _ in worst.values() if probe.failure]
    if failures:
        order = ("crashed", "timeout", "build_failed", "run_failed")
        failure = min(failures, key=lambda each: order.index(_failure_status(each)))
        found = causes.diagnose(failure, plan.nodes)
        return replace(
            trial, status=_failure_status(failure), stage=failure.stage, signal=failure.signal, **vars(found)
        )
    if wrong:
        return _inaccurate(trial)
    if trial.inconsistent:
        found = causes.diagnose(Failure("build", "refused", trial.inconsistent), plan.nodes)
        trial = replace(trial, node=found.node, message=found.message)
    return replace(trial, stage="probe" if trial.status == "verified" else "build")


def _inaccurate(trial: Trial) -> Trial:
    assert trial.worst is not None
    _, found = trial.worst
    if found.wrong_shape:
        cause, words = "wrong_shape", f"is {found.wrong_shape}"
    elif found.nonfinite:
        cause, words = "nonfinite", f"has {found.nonfinite:,} values that are NaN, infinite or never written"
    elif found.ignores_mask:
        cause, words = "mismatch", f"is off by {found.error:.2g}, just as if the mask were ignored"
    else:
        limit = trial.gate.limit(found.output)
        cause, words = (
            "mismatch",
            f"is off: it needs a tolerance of {needed(found):.2g}, and the gate is {limit:g}",
        )
    return replace(
        trial, status="inaccurate", stage="probe", cause=cause, message=f"output '{found.output}' {words}"
    )
