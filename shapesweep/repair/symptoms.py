"""Which trial to repair, and what counts as the same failure."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from shapesweep.analysis.findings import Findings
from shapesweep.errors import UsageError, unknown
from shapesweep.judge import causes
from shapesweep.judge.gates import FAILING
from shapesweep.judge.trials import Trial, comes_and_goes
from shapesweep.measure.metrics import broken, needed
from shapesweep.shapes.profiles import volume
from shapesweep.store.statuses import Stage
from shapesweep.store.sweeps import Plan
from shapesweep.store.trials import Call, Calls, Failure, Measurement, Probe

# An inner tensor may be a little over the gate and do no harm. It is the same fault only if it is off by
# this share of what the output was.
_SHARE = 0.2
_VARIABLE = re.compile(r"ForeignNode\[.*?\]\}|0x[0-9a-f]+|\d+")


def choose(findings: Findings, prefix: str | None) -> Trial | None:
    """The failed trial whose id starts so. Without a prefix the worst, or None if nothing failed."""
    if prefix is None:
        failed = [trial for group in findings.groups for trial in group.trials if trial.failed]
        return min(failed, key=lambda trial: (bool(obstacle(trial)), trial.flaky), default=None)
    found = [trial for trial in findings.trials if trial.id.startswith(prefix)]
    if not found:
        raise unknown("trial", prefix, (trial.id for trial in findings.trials))
    if len(found) > 1:
        ids = ", ".join(trial.id for trial in found[:5])
        raise UsageError(f"'{prefix}' starts the ids of {len(found)} trials, such as {ids}. Give more of it.")
    return found[0]


def obstacle(trial: Trial) -> str:
    """Why a trial has no fault of a compiler to explain or fix. Empty if it has one."""
    if not trial.failed:
        return f"Trial {trial.id} did not fail: it is {trial.status}. Leave it out for the worst one."
    if trial.shared_with:
        return f"Trial {trial.id} has the fault of trial {trial.shared_with}, so ask about that one."
    if trial.status == "inaccurate" and not failing_probes(trial):
        return f"No engine is at fault in trial {trial.id}: {trial.message}."
    if trial.stage in ("convert", "start") and trial.status != "inaccurate":
        return f"Trial {trial.id} failed before the compiler saw the model: {trial.message}"
    return ""


def _too_coarse(trial: Trial, probe: Probe) -> list[Measurement]:
    """Where the precision is to blame, its engines are within their noise and beyond the gate."""
    limits = (
        (each, trial.gate.limit(each.output)) for each in probe.measurements if trial.cause == "precision"
    )
    return [each for each, limit in limits if limit is not None and needed(each) > limit]


def failing_probes(trial: Trial) -> list[Probe]:
    """The smallest first. Of a fault of the call order, just the one that its sequence ends in."""
    if trial.call_order:
        return [probe for probe, _ in trial.probes if (probe.point, probe.case) == trial.call_order.calls[-1]]
    probes = (probe for probe, status in trial.probes if status in FAILING or _too_coarse(trial, probe))
    return sorted(probes, key=lambda probe: (len(calls_before(trial, probe)), volume(probe.point)))


def calls_before(trial: Trial, probe: Probe | None) -> Calls:
    """The calls that its context had made, unless it was seen to fail whatever came before."""
    if trial.call_order:
        return trial.call_order.calls[:-1]
    if probe is None or trial.decision.plain:
        return ()
    made = (
        each.history for each in trial.evidence.of(Call(probe.point, probe.case)) if each.status in FAILING
    )
    return min(made, key=len, default=())[:-1]


def comes_back_unreliably(trial: Trial) -> bool:
    return trial.flaky or bool(comes_and_goes(trial))


@dataclass(frozen=True)
class Outcome:
    """What came of building a piece, and of running it if that was called for."""

    failure: Failure | None = None
    measurements: tuple[Measurement, ...] = ()


class Symptom:
    """A trial's `failure`, or None for wrong numbers; and the `probe` that shows it, if it takes one."""

    def __init__(self, trial: Trial, plan: Plan, failures: Iterable[Failure]) -> None:
        self._trial, self._plan = trial, plan
        self.failure = next(filter(self._is_recorded, failures), None)
        probes = failing_probes(trial)
        self.probe: Probe | None = None
        self.output, self.limit, self.by_noise = "", 0.0, False
        if trial.status == "inaccurate":
            assert trial.worst is not None
            coarse = (each for probe in probes for each in _too_coarse(trial, probe))
            ordered = (
                m
                for p in probes
                for m in p.measurements
                if trial.call_order and trial.gate.output_status(m) == "inaccurate"
            )
            worst = max((*coarse, *ordered), key=needed, default=trial.worst[1])
            self.output = worst.output
            # Where rounding is the fault, being within the noise is no excuse.
            self.by_noise = trial.gate.rule(worst).noise is not None and trial.cause != "precision"
            self.limit = _SHARE * min(needed(worst), 1)
            if not self.by_noise or trial.gate.tolerance(self.output) is not None:
                self.limit = max(trial.gate.limit(self.output) or 0, self.limit)
            self.probe = next((each for each in probes if self.wrong(each.measurements)), trial.worst[0])
        elif self.stage in ("probe", "time"):
            self.probe = next(each for each in probes if each.failure and self._is_recorded(each.failure))
            self.failure = self.probe.failure
        elif self.stage == "release":
            self.probe = next((probe for probe, _ in trial.probes if probe.measurements), None)

    @property
    def stage(self) -> Stage | Literal["compare"]:
        return self.failure.stage if self.failure else "compare"

    def _is_recorded(self, failure: Failure) -> bool:
        trial, found = self._trial, causes.diagnose(failure, self._plan.nodes)
        return (failure.stage, failure.signal, found.message) == (trial.stage, trial.signal, trial.message)

    def wrong(self, measurements: Iterable[Measurement]) -> list[Measurement]:
        """Those that are as wrong as the trial's output was."""
        gate = self._trial.gate
        found = []
        for each in measurements:
            other = each.output in self._plan.outputs and each.output != self.output
            if each.blind == "too large" or (other and gate.output_status(each) != "inaccurate"):
                continue
            if broken(each) or (
                needed(each) > self.limit and not (self.by_noise and gate.within_noise(each))
            ):
                found.append(each)
        return found

    def shows_in(self, outcome: Outcome) -> bool:
        if self.failure is None:
            return outcome.failure is None and bool(self.wrong(outcome.measurements))
        return outcome.failure is not None and self.is_like(outcome.failure)

    def is_like(self, failure: Failure) -> bool:
        """Sizes and the names of fused nodes change as a graph shrinks. The other words must not."""
        own = self.failure
        if own is None or (failure.stage, failure.how, failure.signal) != (own.stage, own.how, own.signal):
            return False
        nodes = self._plan.nodes or {}
        ours, theirs = (causes.diagnose(each, nodes) for each in (own, failure))
        if ours.cause != theirs.cause:
            return False
        # These messages are about one node, and quote shape arithmetic that a cut replaces.
        about_one = ours.cause in ("invalid_shape", "unsupported_op") and "ForeignNode" not in ours.message
        if about_one and ours.node in nodes:
            return ours.node == theirs.node
        return own.how != "refused" or self._gist(ours.message) == self._gist(theirs.message)

    def _gist(self, message: str) -> list[str]:
        nodes = self._plan.nodes or {}
        words = re.split(r"[\s,()'\"]+", message.split(" ... ")[0])
        plain = " ".join(word for word in words if word.rstrip(":.;") not in nodes and "/" not in word)
        return re.findall(r"[A-Za-z_]+", _VARIABLE.sub("", plain))[:16]
