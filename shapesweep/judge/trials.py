"""From the attempts at one trial to its status, its cause and its message."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from shapesweep.judge import blind_spots, causes, culprits
from shapesweep.judge.blind_spots import BlindSpot
from shapesweep.judge.decision import Decision, decide, recovered, unsteady
from shapesweep.judge.evidence import Evidence, Seen
from shapesweep.judge.gates import FAILING, PROBE_STATUSES, Gate, failure_status, gravity
from shapesweep.shapes.profiles import Point, Profile
from shapesweep.store.statuses import Cause, Stage, Status
from shapesweep.store.sweeps import History, Lane, Plan
from shapesweep.store.trials import Attempt, Call, CallOrder, Calls, Failure, Measurement, Probe, Timing

_CONFIRMING = ("exhausted", "budget", "listed")
_FAILURES = ("crashed", "timeout", "build_failed", "run_failed")  # The gravest first.


@dataclass(frozen=True, eq=False)
class Trial:
    """All attempts at one trial, judged. `calls` holds each distinct call's worst outcome, with its status.

    `settings` covers all but the profile that makes its engine what it is.
    """

    id: str
    attempt: Attempt
    attempts: Sequence[Attempt]
    lane: Lane
    settings: object
    evidence: Evidence
    decision: Decision
    by_shape: Mapping[Point, Decision]
    calls: tuple[tuple[Seen, Status], ...]
    status: Status
    stage: Stage = "build"
    cause: Cause = ""
    node: str = ""
    message: str = ""
    signal: str = ""
    flaky: bool = False
    confirmed: bool = False  # Its sequences ran, and its further probes were not cut short.
    inconsistent: tuple[str, ...] = ()  # The builder's "not self-consistent" warnings.
    unproven: tuple[str, ...] = ()  # The outputs that were hardly ever judged.
    blind_spots: tuple[BlindSpot, ...] = ()
    call_order: CallOrder | None = None
    kernels: str = ""  # The one kind of kernels that is wrong, where the others are right.
    factors: Mapping[str, bool] = field(default_factory=dict)  # By experiment, whether the failure was gone.
    experiments: Sequence[Attempt] = ()
    memory: int | None = None  # The bytes of the loaded engine, one context, and its inputs and outputs.
    fixed_memory: int = 0  # The loaded engine's part of that, which no smaller profile saves.
    shared_with: str = ""  # The finer precision's trial, if only that shows this error to be a fault.

    @property
    def profile(self) -> Profile:
        return self.attempt.profile

    @property
    def gate(self) -> Gate:
        return self.evidence.gate

    @cached_property
    def probes(self) -> tuple[tuple[Probe, Status], ...]:
        return tuple((seen.probe, status) for seen, status in self.calls)

    @cached_property
    def shapes(self) -> dict[Point, Status]:
        return {point: each.status for point, each in self.by_shape.items()}

    @cached_property
    def sequences(self) -> list[Calls]:
        """The calls that reached each context, in order."""
        contexts = (own for attempt in self.attempts for own in attempt.contexts)
        return [tuple(Call(each.point, each.case) for each in own) for own in contexts]

    @cached_property
    def failing_sequences(self) -> tuple[Calls, ...]:
        """What it takes to see its failures again: the calls of each context up to its first."""
        if self.call_order:
            return (self.call_order.calls,)
        firsts: dict[int, Seen] = {}
        for seen in sorted(self.decision.witnesses, key=lambda each: each.index):
            firsts.setdefault(id(seen.context), seen)
        return tuple(dict.fromkeys(each.history for each in firsts.values()))

    def points(self, *statuses: Status) -> list[Point]:
        return [point for point, status in self.shapes.items() if status in statuses]

    @cached_property
    def worst(self) -> tuple[Probe, Measurement] | None:
        """The judged output that is furthest off."""
        counted = [seen for seen, status in self.calls if status != "inconclusive" and seen.rulings]
        outputs = [
            (gravity(found, ruling), seen.probe, found)
            for seen in counted or (seen for seen, _ in self.calls)
            for found, ruling in seen.outputs
            if ruling.status != "ignored"
        ]
        return max(outputs, key=lambda each: each[0])[1:] if outputs else None

    @cached_property
    def timings(self) -> dict[Point, Timing]:
        probes = (probe for attempt in self.attempts for probe in attempt.probes)
        found = [
            Timing(p.point, p.latency_ms, p.latency_p95_ms or p.latency_ms)
            for p in probes
            if p.latency_ms is not None
        ]
        return {
            each.point: each for each in (*found, *(t for attempt in self.attempts for t in attempt.timings))
        }

    @property
    def runs_wrongly(self) -> bool:
        """It built, and then failed at a call or when it was loaded. Experiments can tell what that depends on."""
        unloadable = self.status == "run_failed" and self.stage == "load" and self.cause != "out_of_memory"
        return bool(self.decision.witnesses) or unloadable

    @property
    def beyond_profiles(self) -> bool:
        """The experiments show that no other range of shapes would be right, so none is worth searching for."""
        factors = self.factors
        if (
            "static" not in factors
            or factors.get("opt")
            or not (self.decision.witnesses or factors["static"])
        ):
            return False
        if self.cause == "kernels":
            return True
        right, wrong = len(self.points("verified")), len(self.points(*FAILING))
        return not (factors.get("narrow") or factors.get("batch")) and (
            right <= wrong if factors["static"] else not right
        )

    @property
    def erratic(self) -> bool:
        """The data decides whether it is wrong, and not the shape."""
        return self.decision.rule == "data"

    @property
    def by_luck(self) -> bool:
        """A failure came and went, other than at a harmful first shape. A cause that was found may be luck too."""
        if self.cause == "intermittent" or (self.flaky and self.status == "crashed"):
            return True
        shapes = (point for point, each in self.by_shape.items() if each.rule == "intermittent")
        return any(not (self.call_order and self.call_order.harmful.holds(point)) for point in shapes)

    @property
    def blameless(self) -> bool:
        """Its numbers are wrong through rounding alone or through our conversion, and not through the compiler."""
        return self.cause in ("precision", "conversion")

    @property
    def condemns(self) -> bool:
        """Its fault has nothing to do with the profile, so no other profile is a cure."""
        return self.status == "inaccurate" and (
            self.erratic or self.blameless or self.cause == "intermittent"
        )

    @property
    def failed(self) -> bool:
        return self.status not in ("verified", "built")


def judge(attempts: Sequence[Attempt], plan: Plan) -> Trial:
    """A failure in any attempt stands. If another attempt did not fail, the trial is flaky."""
    experiments = [each for each in attempts if each.experiment]
    attempts = [each for each in attempts if not each.experiment]
    lane = plan.lane(attempts[0].backend, attempts[0].precision)
    swept = [each for each in attempts if not each.shipped] or attempts
    shown = max(reversed(swept), key=lambda each: (bool(each.engine_bytes), each.build_s is not None))
    evidence = Evidence(Gate.of(plan, lane), shown.profile, lane.stateless, attempts)
    decision, by_shape = decide(evidence)
    unproven, spots = blind_spots.find(evidence)
    wrong = {each.call for each in decision.witnesses}
    orders = (each.call_order for each in attempts if each.call_order and each.call_order.calls[-1] in wrong)
    call_order = max(orders, key=lambda each: (bool(each.harmful.varying), len(each.warm_up)), default=None)
    kernels = one_kind(decision.witnesses, evidence.gate)
    if kernels and call_order and not (call_order.warm_up or call_order.known):
        call_order = None
    failures = [attempt.failure for attempt in attempts if attempt.failure]
    came_right = not (call_order or kernels) and any(recovered(evidence, each) for each in decision.witnesses)
    fixed = _fixed_memory(swept, lane)
    contexts = [each.device_bytes for each in swept if each.device_bytes is not None]
    trial = Trial(
        attempts[0].trial,
        shown,
        tuple(attempts),
        lane,
        (plan.settings or plan.id, lane.backend, lane.version, lane.precision, lane.converted, shown.gpu),
        evidence,
        decision,
        by_shape,
        _distinct(evidence, wrong),
        "verified" if decision.status == "verified" and not unproven else "built",
        flaky=(came_right and decision.rule != "intermittent") or 0 < len(failures) < len(attempts),
        confirmed=plan.current and any(each.ended in _CONFIRMING and not each.cached for each in attempts),
        inconsistent=tuple(causes.tidy(each) for each in shown.warnings if "not self-consistent" in each),
        unproven=unproven,
        blind_spots=spots,
        call_order=call_order,
        kernels=kernels,
        factors={each.experiment: cured for each in experiments if (cured := _cures(each, plan)) is not None},
        experiments=experiments,
        memory=fixed + max(contexts) + sum(plan.tensor_bytes(shown.profile.max)) if contexts else None,
        fixed_memory=fixed,
    )
    failures += [each.probe.failure for each in decision.witnesses if each.probe.failure]
    if failures:
        failure = min(failures, key=lambda each: _FAILURES.index(failure_status(each)))
        found = causes.diagnose(failure, plan.nodes)
        return replace(
            trial, status=failure_status(failure), stage=failure.stage, signal=failure.signal, **vars(found)
        )
    if fault := _fault(trial, culprits.of_lane(plan, lane), plan):
        stage: Stage = "convert" if fault.cause == "conversion" else "probe" if trial.calls else "build"
        return replace(trial, status="inaccurate", stage=stage, **vars(fault))
    if trial.inconsistent:
        found = causes.diagnose(Failure("build", "refused", trial.inconsistent), plan.nodes)
        trial = replace(trial, node=found.node, message=found.message)
    return replace(trial, stage="probe" if trial.status == "verified" else "build")


def _fixed_memory(attempts: Sequence[Attempt], lane: Lane) -> int:
    """The file stands for the weights only if no build told their size. A replay builds nothing.

    Where no engine runs, it is the builder's figure alone.
    """
    weights = max(each.weights_bytes or 0 for each in attempts) or max(e.engine_bytes or 0 for e in attempts)
    return weights if lane.cannot_run else weights + max(each.overhead_bytes for each in attempts)


def one_kind(witnesses: Sequence[Seen], gate: Gate) -> str:
    """The kind of kernels that every failing call blames, if each of them was right on another kind."""
    wrong = set()
    for seen in witnesses:
        found = seen.raw.measurements
        own = {each.kernels for each in found if gate.output_status(each) == "inaccurate"}
        if not own or own == {each.kernels for each in found}:
            return ""
        wrong |= own
    outright = any(each.failed_outright and each.worst[1].cause != "precision" for each in witnesses)
    return wrong.pop() if len(wrong) == 1 and outright else ""


def _cures(experiment: Attempt, plan: Plan) -> bool | None:
    """None if it tells nothing."""
    lanes = (
        each
        for each in plan.lanes
        if (each.backend, each.precision) == (experiment.backend, experiment.precision)
    )
    if (lane := next(lanes, None)) is None or experiment.ended == "interrupted":
        return None
    decision, _ = decide(Evidence(Gate.of(plan, lane), experiment.profile, lane.stateless, [experiment]))
    return False if experiment.failure or decision.witnesses else decision.status == "verified" or None


def _distinct(evidence: Evidence, wrong: set[Call]) -> tuple[tuple[Seen, Status], ...]:
    """A doubtful call that fresh draws have excused is no pass, and no failure."""
    worst: dict[Call, tuple[Seen, Status]] = {}
    for seen in evidence.calls:
        status = "inconclusive" if seen.status == "inaccurate" and seen.call not in wrong else seen.status
        _, had = worst.setdefault(seen.call, (seen, status))
        if PROBE_STATUSES.index(status) < PROBE_STATUSES.index(had):
            worst[seen.call] = seen, status
    return tuple(worst.values())


def comes_and_goes(trial: Trial) -> list[Seen]:
    """Its calls that were far off one time and right another, but for those that a harmful first shape explains."""
    shapes = (point for point, each in trial.by_shape.items() if each.rule == "intermittent")
    found = (seen for point in shapes for seen in unsteady(trial.evidence.shapes[point]))
    order = trial.call_order
    return [seen for seen in found if not (order and order.harmful.holds(seen.context[0].call.point))]


def _fault(trial: Trial, of_lane: culprits.Fault | None, plan: Plan) -> culprits.Fault | None:
    """An engine built from a wrong file is not to blame. One that is beyond its noise is, however large that is."""
    witnesses = trial.decision.witnesses
    if not witnesses or (of_lane and of_lane.cause == "conversion"):
        return of_lane
    unexplained = comes_and_goes(trial)
    if trial.kernels and (unexplained or not trial.call_order):
        return culprits.of_kernels(
            trial.kernels, max(witnesses, key=lambda each: gravity(*each.worst)), plan.signature
        )
    if unexplained:
        return culprits.of_chance(unexplained[0], plan.signature)
    if trial.call_order:
        last = next(each for each in witnesses if each.call == trial.call_order.calls[-1])
        return culprits.of_calls(trial.call_order.calls, last.worst[0], plan.signature)
    worst = max(witnesses, key=lambda each: gravity(*each.worst))
    found, ruling = worst.worst
    if of_lane and ruling.rule != "broken" and (trial.erratic or worst.doubtful):
        return of_lane
    return culprits.of_output(found, trial.gate)


def judge_all(history: History) -> tuple[list[Trial], list[Trial]]:
    """The trials of the latest sweep, and the model's others, which are judged at the same tolerances."""
    gates = history.plan.tolerances
    earlier = [judge(attempts, replace(plan, tolerances=gates)) for plan, attempts in history.earlier]
    return [judge(attempts, history.plan) for attempts in history.attempts.values()], earlier
