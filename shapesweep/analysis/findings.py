"""All that is derived from a sweep's history, for every view of it to share."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from shapesweep.analysis import patterns, ranges, speed, traffic
from shapesweep.judge import standing
from shapesweep.judge.gates import FAILING
from shapesweep.judge.standing import Standing
from shapesweep.judge.trials import Trial, judge_all
from shapesweep.shapes import text
from shapesweep.shapes.safe import SafeRanges, Target
from shapesweep.shapes.space import Space
from shapesweep.store.sweeps import History

# From the worst: wrong numbers go unnoticed in production, and the rest do not.
GRAVITY = ("inaccurate", "crashed", "run_failed", "timeout", "build_failed", "built", "verified")


@dataclass(frozen=True)
class Group:
    """Trials of one backend that failed alike, or that drew the same warning. `pattern` says when."""

    trials: tuple[Trial, ...]
    pattern: str

    @property
    def example(self) -> Trial:
        return self.trials[0]

    @property
    def precisions(self) -> list[str]:
        return list(dict.fromkeys(trial.attempt.precision for trial in self.trials))


class Findings:
    def __init__(self, history: History) -> None:
        self.history, self.plan = history, history.plan
        judged, self.earlier = judge_all(history)
        self.standings = ranges.standings(self.plan, judged, self.earlier)
        marked = {trial.id: trial for each in self.standings for trial in each.with_shared_faults()}
        self.trials = sorted(
            (marked[each.id] for each in judged), key=lambda t: self.plan.lanes.index(t.lane)
        )

    @cached_property
    def safe(self) -> SafeRanges:
        return ranges.safe_ranges(self.plan, self.standings)

    def choice(self, precision: str | None = None, backend: str | None = None) -> tuple[Target | None, str]:
        """The one target to deploy; and why, if there was a choice."""
        offered = [
            each
            for each in self.safe.select(precision, backend)
            if each.profiles and (precision or not each.unasked)
        ]
        if not offered[1:]:
            return next(iter(offered), None), ""
        return speed.choose(offered, lambda target: target.coverage * self.space(target).count())

    @cached_property
    def by_id(self) -> dict[str, Trial]:
        return {trial.id: trial for trial in self.trials}

    @cached_property
    def recommended(self) -> set[str]:
        return {each.trial for target in self.safe.targets for each in target.profiles}

    def standing(self, target: Target) -> Standing:
        key = target.backend, target.precision, target.gpu
        return next(
            each for each in self.standings if (each.lane.backend, each.lane.precision, each.lane.gpu) == key
        )

    def standing_of(self, trial: Trial) -> Standing:
        return next(each for each in self.standings if any(other.id == trial.id for other in each.trials))

    def is_confirmed(self, trial: Trial) -> bool:
        return self.standing_of(trial).confirmed(trial)

    @cached_property
    def served(self) -> list[tuple[Target, traffic.Served]]:
        return [
            (each, traffic.served(self.plan, self.safe, each))
            for each in self.safe.targets
            if (self.plan.traffic or self.plan.untied_traffic) and each.profiles
        ]

    def trials_of(self, target: Target) -> list[Trial]:
        lane = self.plan.lane(target.backend, target.precision)
        return [trial for trial in self.trials if trial.lane == lane]

    def space(self, target: Target) -> Space:
        """The shapes that the model and this target's builder accept."""
        rules = [self.safe.model_rule, self.plan.builder_rules.get(target.backend)]
        return Space(self.plan.signature, self.plan.envelope, rules)

    @cached_property
    def groups(self) -> list[Group]:
        """The gravest first."""
        alike: dict[tuple[str, ...], list[Trial]] = defaultdict(list)
        gradual = any(each.edge for each in self.standings)
        for trial in self.trials:
            if trial.status == "inaccurate":
                apart = (
                    (trial.condemns and not (trial.erratic and gradual)) or trial.call_order or trial.kernels
                )
                cause = trial.cause if apart or trial.shared_with else ""
                alike[trial.attempt.backend, trial.status, trial.attempt.precision, cause].append(trial)
            elif trial.failed or trial.inconsistent:
                gist = re.sub(r"\d+|kM[A-Z]+|f(16|32)", "", trial.message)[:60] if not trial.node else ""
                status = trial.status if trial.failed else ""
                alike[trial.attempt.backend, status, trial.cause, trial.stage, trial.node, gist].append(trial)
        groups = [Group(tuple(trials), self.pattern(trials)) for trials in alike.values()]
        return sorted(groups, key=lambda group: (GRAVITY.index(group.example.status), -len(group.trials)))

    def pattern(self, failing: list[Trial]) -> str:
        lanes = {trial.lane.name for trial in failing}
        others = [trial for trial in self.trials if trial.lane.name in lanes and trial not in failing]
        peers = [trial for trial in self.trials if trial.lane.name in lanes and not trial.failed]
        axes = text.axis_names(self.plan.signature)
        if harmful := standing.harmful(failing):
            spans = [text.span_text(self.plan.signature, *box) for box in harmful]
            return f"after a first call with {'; or with '.join(spans[:3])}"
        if all(trial.cause == "kernels" for trial in failing):
            return f"with the kernels of --specialization {failing[0].kernels}, and not with the others"
        if words := next(filter(None, map(patterns.of_factors, failing)), ""):
            return words
        if all(trial.cause == "intermittent" for trial in failing):
            return "now and then, on calls that are right at other times"
        if all(trial.condemns for trial in failing):
            return "" if failing[0].blameless else "on some data and not on other, whatever the shape"
        if all(trial.shared_with for trial in failing):
            return "as those of a finer precision do"
        if all(trial.flaky for trial in failing):
            return "but not in a fresh process"
        if any(trial.points(*FAILING) for trial in failing):
            edges = (each.edge for each in self.standings if each.lane.name in lanes)
            edge = next(edges, None) if failing[0].status == "inaccurate" else None
            return patterns.of_shapes(axes, failing, peers, edge)
        steady = sorted({trial.profile for trial in failing if not trial.flaky})
        working = sorted({trial.profile for trial in peers if not trial.inconsistent})
        return "" if others and not working else patterns.of_profiles(axes, steady, working)

    @property
    def usable(self) -> bool:
        return any(target.profiles for target in self.safe.targets if not target.unasked)

    @cached_property
    def wholly_verified(self) -> bool:
        """Every shape of the envelope is safe, at every precision asked for."""
        plan = self.plan
        asked = set() if plan.native else set(plan.options.get("precision", ()))
        if self.history.undone is None or asked - {lane.precision for lane in plan.lanes}:
            return False
        everything = Space(plan.signature, plan.envelope)
        for target in (each for each in self.safe.targets if not each.unasked):
            boxes = [each.profile.box for each in target.profiles if each.whole]
            if everything.uncovered(everything.box, boxes):
                return False
            rules = [rule for rule in (self.safe.model_rule, target.builder_rule) if rule]
            if any(plan.envelope.holds(p, plan.signature.sizes(p)) for rule in rules for p in rule.rejected):
                return False
            if self.space(target).count() < everything.count():
                return False
        return True
