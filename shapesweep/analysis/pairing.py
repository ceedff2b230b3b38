"""Lines two runs up by precision and input shapes, as trial ids and axis names differ between them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from shapesweep.analysis.findings import Findings
from shapesweep.judge.gates import FAILING, Gate
from shapesweep.judge.trials import Trial
from shapesweep.shapes.axes import Misfit
from shapesweep.shapes.profiles import Point, Shape
from shapesweep.shapes.safe import Target, Verdict
from shapesweep.shapes.space import as_points
from shapesweep.shapes.text import shape_text, shapes_text
from shapesweep.store.statuses import Status
from shapesweep.store.sweeps import Lane
from shapesweep.store.trials import Measurement, Probe

_SAMPLED = 2048  # Shapes of an envelope whose verdicts are compared, besides all that were tried.

Shapes = tuple[Shape, ...]  # One for each input.
Span = tuple[Shapes, Shapes, Shapes]  # A profile's min, opt and max.


def _usual(found: Measurement, gate: Gate) -> float:
    """A gate that follows the noise lies much nearer to right engines than a fixed one does."""
    allowed, limit = gate.rule(found).gate or 0.0, gate.limit(found.output) or 0.0
    if found.noise and found.noise.share is None:  # Integers, where one flip more or less is chance.
        allowed = max(allowed, limit)
    return allowed * (0.2 if allowed == limit else 0.5)


@dataclass(frozen=True)
class Outcome:
    """One probe of one engine. `errors` are by output, for those that are finite and judged.

    Right engines stay under `limits`.
    """

    status: Status
    errors: Mapping[str, float]
    limits: Mapping[str, float]
    broken: bool

    @classmethod
    def of(cls, probe: Probe, status: Status, gate: Gate) -> Outcome:
        # What proves nothing has no error to speak of.
        telling = [each for each in probe.measurements if gate.output_status(each) != "inconclusive"]
        limits = {each.output: _usual(each, gate) for each in telling if gate.judges(each.output)}
        judged = [each for each in probe.measurements if each.output in limits]
        errors = {each.output: each.error for each in judged if not each.nonfinite and not each.wrong_shape}
        return cls(status, errors, limits, bool(probe.failure) or len(errors) < len(judged))

    @property
    def error(self) -> float | None:
        return None if self.broken else max(self.errors.values(), default=None)

    @property
    def gravity(self) -> float:
        return math.inf if self.error is None else self.error


@dataclass(frozen=True, eq=False)
class LaneResults:
    """One precision, backend and GPU of a run. `inputs` names its inputs in the order that both runs share."""

    findings: Findings
    lane: Lane
    target: Target
    trials: Sequence[Trial]
    inputs: tuple[str, ...]

    def shapes(self, point: Point) -> Shapes:
        signature = self.findings.plan.signature
        sizes = signature.sizes(point)
        return tuple(signature.input(name).numbers(sizes) for name in self.inputs)

    def point(self, shapes: Shapes) -> Point | None:
        """None if the model's inputs cannot have these shapes."""
        signature = self.findings.plan.signature
        try:
            return signature.point(signature.read(dict(zip(self.inputs, shapes, strict=True))))
        except Misfit:
            return None

    def text(self, shapes: Shapes) -> str:
        return shapes_text(dict(zip(self.inputs, shapes, strict=True)))

    def profile_text(self, span: Span) -> str:
        write = self.text if len(self.inputs) > 1 else lambda shapes: shape_text(shapes[0])
        return " ".join(f"{end} {write(each)}" for end, each in zip(("min", "opt", "max"), span, strict=True))

    @cached_property
    def by_profile(self) -> dict[Span, Trial]:
        return {
            (self.shapes(t.profile.min), self.shapes(t.profile.opt), self.shapes(t.profile.max)): t
            for t in self.trials
        }

    @cached_property
    def outcomes(self) -> dict[tuple[Shapes, str], dict[Span, Outcome]]:
        """For each shape and case of data, what each engine made of it."""
        found: dict[tuple[Shapes, str], dict[Span, Outcome]] = defaultdict(dict)
        for span, trial in self.by_profile.items():
            for probe, status in trial.probes:
                if status not in ("invalid", "skipped"):
                    found[self.shapes(probe.point), probe.case][span] = Outcome.of(probe, status, trial.gate)
        return dict(found)

    def candidates(self) -> list[Shapes]:
        """Where a verdict could differ: every shape that was tried, and a sample of the rest."""
        points = set(as_points(self.findings.space(self.target).sample(most=_SAMPLED)))
        points.update(point for trial in self.trials for point in (*trial.profile.points, *trial.shapes))
        for rule in filter(None, (self.findings.safe.model_rule, self.target.builder_rule)):
            points |= rule.accepted | rule.rejected
        return [self.shapes(point) for point in points]

    def verdict(self, shapes: Shapes) -> Verdict:
        point = self.point(shapes)
        if point is None:
            return Verdict("unsafe", False, "the model's inputs cannot have this shape")
        if self.shapes(point) != shapes:
            return Verdict("unknown", False, "the run tied its axes in a way that leaves it out")
        return self.findings.safe.check_point(point, [self.target])

    def failed_at(self, shapes: Shapes) -> bool:
        """Profiles that hold it were tried, and none of them can be recommended."""
        point = self.point(shapes)
        if point is None or self.shapes(point) != shapes:
            return False
        plan = self.findings.plan
        return (
            plan.envelope.holds(point, plan.signature.sizes(point))
            and any(trial.profile.box.holds(point) for trial in self.trials)
            and not any(each.profile.box.holds(point) for each in self.target.profiles)
        )

    def disproved_by(self, verdict: Verdict, shapes: Shapes) -> bool:
        """Whether another run's usable verdict rests on as much evidence as this run's failure there.

        A build says nothing of an engine that failed when run, nor an inference of a shape seen to fail.
        """
        point = self.point(shapes)
        if point is None or (verdict.verdict == "safe" and verdict.tested):
            return True
        ran = [trial for trial in self._failed_when_run if trial.profile.box.holds(point)]
        if verdict.verdict == "builds":
            return not ran
        return not any(trial.shapes.get(point) in FAILING for trial in ran)

    @cached_property
    def _failed_when_run(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.failed and built(trial)]


def built(trial: Trial) -> bool:
    return not (trial.failed and trial.stage in ("start", "convert", "parse", "build"))


def sides(findings: Findings, inputs: tuple[str, ...]) -> list[LaneResults]:
    return [
        LaneResults(findings, each.lane, target, [findings.by_id[t.id] for t in each.trials], inputs)
        for each, target in zip(findings.standings, findings.safe.targets, strict=True)
    ]


def pair(ours: Sequence[LaneResults], theirs: Sequence[LaneResults]) -> list[tuple[LaneResults, LaneResults]]:
    """Within a precision: like with like first, then each of the rest with each of the rest."""
    keys: list[Callable[[LaneResults], tuple[str, ...]]] = [
        lambda side: (side.lane.precision, side.lane.backend, side.target.gpu),
        lambda side: (side.lane.precision, side.lane.backend),
        lambda side: (side.lane.precision,),
    ]
    pairs: list[tuple[LaneResults, LaneResults]] = []
    for key in keys:
        taken = {side for each in pairs for side in each}
        pairs += [(a, b) for a in ours for b in theirs if key(a) == key(b) and not {a, b} & taken]
    return pairs


def shared_outcomes(a: LaneResults, b: LaneResults) -> dict[Shapes, list[tuple[Outcome, Outcome]]]:
    """Engines of the same profile are compared where there are any; otherwise each run's best.

    A fault of a profile that only one run tried is thus not taken for a change at that shape.
    """
    shared: dict[Shapes, list[tuple[Outcome, Outcome]]] = defaultdict(list)
    for (shapes, case), ours in a.outcomes.items():
        if theirs := b.outcomes.get((shapes, case)):
            alike = [(ours[span], theirs[span]) for span in ours if span in theirs]
            shared[shapes] += alike or [(_best(ours), _best(theirs))]
    return shared


def _best(outcomes: Mapping[Span, Outcome]) -> Outcome:
    return min(outcomes.values(), key=lambda each: (each.status in FAILING, each.gravity))
