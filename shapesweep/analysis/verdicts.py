"""From raw attempts to a status for each probe and each trial."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shapesweep.analysis import causes, culprits, repeats
from shapesweep.analysis.gates import FAILING, PROBE_ORDER, Gate, broken, failure_status, needed, within_noise
from shapesweep.analysis.shared_faults import SharedFaults
from shapesweep.shapes import cases
from shapesweep.shapes.profiles import Point, Profile
from shapesweep.store.statuses import Cause, Stage, Status
from shapesweep.store.sweeps import History, Plan
from shapesweep.store.trials import Attempt, Call, CallOrder, Calls, Failure, Measurement, Probe

_CONFIRMING = ("exhausted", "budget", "listed")
_SHAPE_ORDER = (*FAILING, "skipped", "verified", "inconclusive", "ignored")


@dataclass(frozen=True)
class Trial:
    """All attempts at one trial, judged. `probes` holds each probe's worst outcome, with its status."""

    id: str
    attempt: Attempt
    gate: Gate
    status: Status
    probes: tuple[tuple[Probe, Status], ...] = ()
    stage: Stage = "build"
    cause: Cause = ""
    node: str = ""
    message: str = ""
    signal: str = ""
    flaky: bool = False
    confirmed: bool = False  # Its sequences ran, and its further probes were not cut short.
    inconsistent: tuple[str, ...] = ()  # The builder's "not self-consistent" warnings.
    erratic: bool = False  # The data decides whether it is wrong, and not the shape.
    unproven: tuple[str, ...] = ()  # The outputs that no probe could judge.
    call_order: CallOrder | None = None
    leads: tuple[Calls, ...] = ()  # Sequences that ended in wrong numbers, which did not come again.
    attempts: Sequence[Attempt] = ()
    stateless: bool = False

    @property
    def profile(self) -> Profile:
        return self.attempt.profile

    @cached_property
    def shapes(self) -> dict[Point, Status]:
        """Each shape's worst status over its cases."""
        worst: dict[Point, Status] = {}
        rejected: dict[Point, Status] = {}
        for probe, status in self.probes:
            if status != "invalid":
                worst[probe.point] = min(status, worst.get(probe.point, status), key=_SHAPE_ORDER.index)
            elif not probe.case.startswith(
                cases.SAMPLE
            ):  # A sample that is rejected says nothing about its shape.
                rejected[probe.point] = status
        # A shape is the model's own if any setting of the flags takes it.
        return rejected | worst

    @cached_property
    def sequences(self) -> list[Calls]:
        """The calls that reached each context, in order."""
        return [tuple(Call(each.point, each.case) for each in own) for own in self._contexts()]

    def probes_of(self, calls: Calls) -> list[Probe]:
        """Those of a context that made just these calls, if any did."""
        return next(
            (own for own, made in zip(self._contexts(), self.sequences, strict=True) if made == calls), []
        )

    def _contexts(self) -> Iterator[list[Probe]]:
        return (own for attempt in self.attempts for own in attempt.contexts)

    @cached_property
    def failing_sequences(self) -> tuple[Calls, ...]:
        """What it takes to see its failures again: the calls of each context up to its first."""
        if self.call_order:
            return (self.call_order.calls,)
        failed = {(probe.point, probe.case) for probe, status in self.probes if status in FAILING}
        return self.sequences_to(failed)

    def sequences_to(self, wanted: Container[tuple[Point, str]]) -> tuple[Calls, ...]:
        """Each context's calls up to the first of these that failed there. If calls cannot matter, just that one."""
        found = []
        for probes, calls in zip(self._contexts(), self.sequences, strict=True):
            ends = [
                n
                for n, each in enumerate(probes)
                if calls[n] in wanted and self.gate.probe_status(each) in FAILING
            ]
            found += (
                [calls[n : n + 1] for n in ends] if self.stateless else [calls[: n + 1] for n in ends[:1]]
            )
        return tuple(dict.fromkeys(found))

    def points(self, *statuses: Status) -> list[Point]:
        return [point for point, status in self.shapes.items() if status in statuses]

    @cached_property
    def worst(self) -> tuple[Probe, Measurement] | None:
        """The judged output that is furthest off."""
        counted = [probe for probe, status in self.probes if status != "inconclusive"]
        probes = counted if any(probe.measurements for probe in counted) else [p for p, _ in self.probes]
        pairs = [
            (probe, each) for probe in probes for each in probe.measurements if self.gate.judges(each.output)
        ]
        return max(pairs, key=lambda pair: _gravity(pair[1], self.gate), default=None)

    @property
    def shared_with(self) -> str:
        """The trial of a finer precision, if only that shows this one's error to be a fault."""
        return self.worst[1].shared_with if self.cause == "mismatch" and self.worst else ""

    @property
    def condemns(self) -> bool:
        """Its fault has nothing to do with the profile, so no other profile is a cure."""
        return self.status == "inaccurate" and (self.erratic or self.cause in ("precision", "conversion"))

    @property
    def failed(self) -> bool:
        return self.status not in ("verified", "built")


def _gravity(measurement: Measurement, gate: Gate) -> tuple[bool, bool, bool, bool, float]:
    status = gate.output_status(measurement)
    wrong = status == "inaccurate"
    beyond = wrong and not within_noise(measurement)
    return wrong, beyond, broken(measurement), status != "inconclusive", needed(measurement)


def judge_all(history: History) -> list[Trial]:
    trials = [judge(attempts, history.plan) for attempts in history.attempts.values()]
    if not any(each.cause == "mismatch" for each in trials):
        return trials
    shared = SharedFaults(trials, history.plan)
    return [judge(marked, history.plan) if (marked := shared.marked(each)) else each for each in trials]


def judge(attempts: Sequence[Attempt], plan: Plan) -> Trial:
    """A failure in any attempt stands. If another attempt did not fail, the trial is flaky."""
    lane = plan.lane(attempts[0].backend, attempts[0].precision)
    gate = Gate(plan.tolerances, lane.judged_as)
    judged = [(probe, gate.probe_status(probe)) for attempt in attempts for probe in attempt.probes]
    doubtful = plan.by_noise and any(status == "inaccurate" for _, status in judged)
    contexts = (own for attempt in attempts for own in attempt.contexts)
    repeated = repeats.read(list(contexts), gate) if doubtful else repeats.Repeats()
    if repeated.excused:
        judged = [
            (p, "inconclusive" if (p.point, p.case) in repeated.excused else status) for p, status in judged
        ]
    worst: dict[tuple[Point, str], tuple[Probe, Status]] = {}
    for probe, status in judged:
        _, had = worst.setdefault((probe.point, probe.case), (probe, status))
        if PROBE_ORDER.index(status) < PROBE_ORDER.index(had):
            worst[probe.point, probe.case] = (probe, status)
    failures = [attempt.failure for attempt in attempts if attempt.failure]
    wrong = {key for key, (_, status) in worst.items() if status in FAILING}
    recovered = {(p.point, p.case) for p, status in judged if status == "verified"} & wrong
    orders = (each.call_order for each in attempts if each.call_order and each.call_order.calls[-1] in wrong)
    call_order = max(orders, key=lambda each: (bool(each.harmful.varying), len(each.warm_up)), default=None)
    shown = next((attempt for attempt in reversed(attempts) if attempt.engine_bytes), attempts[-1])
    passed = [probe for probe, status in worst.values() if status == "verified"]
    unproven = _unproven([probe for probe, _ in worst.values()], gate) if plan.by_noise else ()
    trial = Trial(
        attempts[0].trial,
        shown,
        gate,
        "verified" if passed and not unproven else "built",
        tuple(worst.values()),
        flaky=bool(recovered and not call_order) or 0 < len(failures) < len(attempts),
        confirmed=any(each.ended in _CONFIRMING and not each.cached for each in attempts),
        inconsistent=tuple(causes.tidy(each) for each in shown.warnings if "not self-consistent" in each),
        erratic=repeated.erratic and not call_order,
        unproven=unproven,
        call_order=call_order,
        attempts=tuple(attempts),
        stateless=lane.stateless,
    )
    if recovered and not call_order and plan.by_noise:
        trial = replace(
            trial, leads=trial.sequences_to({key for key in recovered if worst[key][1] == "inaccurate"})
        )
    failures += [probe.failure for probe, _ in worst.values() if probe.failure]
    if failures:
        order = ("crashed", "timeout", "build_failed", "run_failed")
        failure = min(failures, key=lambda each: order.index(failure_status(each)))
        found = causes.diagnose(failure, plan.nodes)
        return replace(
            trial, status=failure_status(failure), stage=failure.stage, signal=failure.signal, **vars(found)
        )
    if fault := _fault(trial, bool(wrong), culprits.of_lane(plan, lane), plan):
        stage: Stage = "convert" if fault.cause == "conversion" else "probe" if worst else "build"
        return replace(trial, status="inaccurate", stage=stage, **vars(fault))
    if trial.inconsistent:
        found = causes.diagnose(Failure("build", "refused", trial.inconsistent), plan.nodes)
        trial = replace(trial, node=found.node, message=found.message)
    return replace(trial, stage="probe" if trial.status == "verified" else "build")


def _unproven(probes: Sequence[Probe], gate: Gate) -> tuple[str, ...]:
    """The outputs that no probe could judge, and all those of a setting of the flags in which none could be."""
    told: dict[str, dict[str, bool]] = defaultdict(dict)
    for probe in probes:
        for each in probe.measurements:
            own = told[cases.flags(probe.case)]
            own[each.output] = own.get(each.output) or gate.output_status(each) != "inconclusive"
    idle = [name for flags, own in told.items() if flags and not any(own.values()) for name in own]
    never = [
        name for own in told.values() for name in own if not any(each.get(name) for each in told.values())
    ]
    return tuple(dict.fromkeys([*never, *idle]))


def _fault(trial: Trial, wrong: bool, of_lane: culprits.Fault | None, plan: Plan) -> culprits.Fault | None:
    """An engine built from a wrong file is not to blame. One that is beyond its noise is, however large that is."""
    if not wrong or (of_lane and of_lane.cause == "conversion"):
        return of_lane
    if trial.call_order:
        last = next(
            probe for probe, _ in trial.probes if (probe.point, probe.case) == trial.call_order.calls[-1]
        )
        found = max(last.measurements, key=lambda each: _gravity(each, trial.gate))
        return culprits.of_calls(trial.call_order.calls, found, plan.signature)
    assert trial.worst is not None
    found = trial.worst[1]
    if of_lane and not broken(found) and (trial.erratic or trial.gate.may_be_chance(trial.worst[0])):
        return of_lane
    return culprits.of_output(found, trial.gate)
