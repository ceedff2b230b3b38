"""Which trials of one precision may be recommended, in the light of all that its folder has seen."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from shapesweep.judge import culprits, policy, regressions
from shapesweep.judge.decision import unsteady
from shapesweep.judge.evidence import Seen
from shapesweep.judge.regressions import Outcome, Regression
from shapesweep.judge.trials import Trial
from shapesweep.shapes import cases
from shapesweep.shapes.profiles import Box, Point, Profile
from shapesweep.shapes.safe import Hazard
from shapesweep.shapes.space import Space, limits
from shapesweep.store.sweeps import Lane, Plan
from shapesweep.store.trials import Call, Calls


class Edge(NamedTuple):
    """A fault that sets in by degrees as an axis grows, as when a sum overflows.

    Sizes from `first` were wrong at times, and all above `last` always.
    """

    axis: int
    first: int
    last: int

    def beyond(self, whole: Box) -> Box:
        return whole.with_axis(self.axis, self.last + 1, whole.max[self.axis])

    def avoided(self, whole: Box) -> Box:
        return whole.with_axis(self.axis, self.first // policy.EDGE_MARGIN + 1, whole.max[self.axis])


class Debts(NamedTuple):
    """What an engine must still pass: `calls` in any order, and each of `sequences` on a fresh context."""

    calls: Calls = ()
    sequences: tuple[Calls, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.calls or self.sequences)


def harmful(trials: Iterable[Trial]) -> dict[Box, Trial]:
    """The regions of shapes that spoil a context, each with a trial that shows it. None lies inside another."""
    found = {trial.call_order.harmful: trial for trial in trials if trial.call_order}
    return {
        box: trial
        for box, trial in sorted(found.items(), key=lambda pair: pair[0])
        if not any(other != box and other.covers(box) for other in found)
    }


class Standing:
    """`trials` are the lane's in this sweep. `folder` are those of any sweep, precision or shipment of the model."""

    def __init__(self, plan: Plan, lane: Lane, trials: Sequence[Trial], folder: Iterable[Trial] = ()) -> None:
        self.plan, self.lane, self.trials = plan, lane, trials
        known = {each.id: each for each in (*folder, *trials)}.values()
        # An engine that never reached a GPU counts for all.
        self._known = [
            each
            for each in known
            if each.lane.backend == lane.backend and (each.attempt.gpu in (lane.gpu, "") or not lane.gpu)
        ]
        own: set[object] = {
            (plan.settings, lane.backend, lane.version, lane.precision, lane.converted, lane.gpu)
        }
        own |= {each.settings for each in trials}
        self._alike = [each for each in self._known if each.settings in own]

    @cached_property
    def regressions(self) -> list[Regression]:
        return regressions.of(self._known)

    @cached_property
    def suspects(self) -> tuple[Point, ...]:
        """The shapes at which some engine failed, whatever came before."""
        return tuple(sorted({each.call.point for each in self.regressions if not each.trial.call_order}))

    @cached_property
    def harmful(self) -> dict[Box, Trial]:
        return harmful(self._alike)

    @cached_property
    def edge(self) -> Edge | None:
        wrong = {point for each in self._alike if not each.call_order for point in each.points("inaccurate")}
        right = {point for each in self._alike for point in each.points("verified")} if wrong else set()
        for axis in range(len(min(right))) if right else ():
            sizes, good = {point[axis] for point in wrong}, {point[axis] for point in right}
            first, last = min(sizes), max(good)
            beyond = sum(size > last for size in sizes)
            if min(good) < first <= last < policy.EDGE_WIDTH * first and beyond >= policy.EDGE_SIZES:
                return Edge(axis, first, last)
        return None

    @cached_property
    def avoided(self) -> list[Box]:
        """The shapes that no profile may hold: those that spoil a context, and those near a fault's edge."""
        return [*self.harmful, *([self.edge.avoided(self.plan.envelope.box)] if self.edge else [])]

    def fits(self, trial: Trial) -> bool:
        return not self.plan.memory_limit or (trial.memory or 0) <= self.plan.memory_limit

    @cached_property
    def dead_end(self) -> Trial | None:
        """A trial which shows that searching other profiles would be in vain."""
        by_kernels = [each for each in self.harmful.values() if each.kernels][policy.HARMFUL_BY_KERNELS :]
        thorough = (each for each in self.trials if any(one.thorough for one in each.attempts))
        return next((each for each in thorough if each.beyond_profiles), next(iter(by_kernels), None))

    def usable(self, trial: Trial) -> bool:
        """It did all that can be asked of it here, and neither the model nor the builder rejects an endpoint."""
        plan = self.plan
        if trial.failed or trial.flaky or trial.inconsistent or not self.fits(trial):
            return False
        ran = trial.unproven or trial.points("inconclusive", "ignored", "skipped")
        if trial.status == "built" and not (self.lane.cannot_run or ran):
            return False
        rules, profile = plan.rules(self.lane.backend), trial.profile
        top = plan.signature.sizes(profile.max)
        overhangs = not all(each.holds(top) for each in limits(plan.signature, plan.envelope, rules))
        for point in profile.points[: 2 if overhangs else 3]:
            said = (rule.accepts(point, plan.signature.sizes(point)) for rule in rules if rule)
            if False in said or trial.shapes.get(point) == "invalid":
                return False
        return True

    @cached_property
    def candidates(self) -> list[Trial]:
        """The usable trials that hold no shape which must be avoided."""
        return [t for t in self.trials if self.usable(t) and not any(map(t.profile.box.meets, self.avoided))]

    def _held(self, box: Box, place: int) -> list[Regression]:
        """The regressions that a profile can take: by their shape, and by the values that it fixes.

        Those of one trial share their replays.
        """
        names = [each.name for each in self.plan.signature.inputs]
        fixed = cases.fixed(self.plan.values_of(place), names)
        held = [
            each
            for each in self.regressions
            if box.holds(each.call.point)
            and all(cases.values(cases.flags(each.call.case), name) in ((), fixed[name]) for name in fixed)
        ]
        shared = Counter(each.trial.id for each in held if each.times > 1)
        return [replace(each, times=-(-each.times // (shared[each.trial.id] or 1))) for each in held]

    def outcomes(self, trial: Trial, *wanted: Outcome) -> list[Regression]:
        """The regressions that its profile can take, and that came out in one of these ways on its engine."""
        held = self._held(trial.profile.box, trial.attempt.place)
        return [each for each in held if regressions.outcome(each, trial) in wanted]

    def debts(self, profile: Profile, place: int, trial: Trial | None = None) -> Debts:
        """Of a new engine with this profile, or of the one in `trial`."""
        box = profile.box
        owed = (
            [] if self.lane.cannot_run else self.outcomes(trial, "owed") if trial else self._held(box, place)
        )
        sequences = dict.fromkeys(filter(None, (each.sequence_in(box) for each in owed)))
        times = Counter[Call]()
        for each in owed:
            times[each.call] = max(times[each.call], each.times)
        times -= Counter(each[-1] for each in sequences)
        return Debts(tuple(times.elements()), (*sequences, *(self._unbegun(trial) if trial else ())))

    def _unbegun(self, trial: Trial) -> Iterator[Calls]:
        """A sequence from each neighbour of a harmful first shape, unless `trial` has run another shape after it."""
        plan = self.plan
        if not self.harmful or self.lane.stateless or "probes" in plan.options:
            return
        right = [seen.call for seen, status in trial.calls if status == "verified"]
        firsts = {own[0].point for own in trial.sequences if any(each.point != own[0].point for each in own)}
        unmade = {seen.call for seen in trial.evidence.calls if seen.status in ("invalid", "skipped")}
        space = Space(plan.signature, plan.envelope, plan.rules(self.lane.backend))
        for point in space.neighbours(self.harmful, trial.profile.box):
            if point in firsts or not (others := [each for each in right if each.point != point]):
                continue
            later = regressions.middling(others)
            calls = (Call(point, cases.flags(each.case)) for each in (later, *right))
            if first := next((each for each in calls if each not in unmade), None):
                yield first, later

    def confirmed(self, trial: Trial) -> bool:
        """Whether it may vouch for its profile. A build is all that can be asked where no engine runs."""
        if self.lane.cannot_run:
            return self.plan.current
        return trial.confirmed and not (
            self.outcomes(trial, "owed", "masked", "skipped") or any(self._unbegun(trial))
        )

    @cached_property
    def masked(self) -> dict[str, list[Regression]]:
        """By trial that did not fail: the faults of other precisions that this one is too coarse to rule out."""
        found = {each.id: self.outcomes(each, "masked") for each in self.trials if not each.failed}
        return {trial: own for trial, own in found.items() if own}

    def with_shared_faults(self) -> list[Trial]:
        """The trials, of which those that are plainly as far off as a finer precision's failure fail too."""

        def marked(trial: Trial) -> Trial:
            replays = [(each, regressions.replays(each, trial)[0]) for each in self.masked.get(trial.id, ())]
            plain = [(each, seen.worst[0]) for each, seen in replays if _stands_out(seen)]
            if 2 * len(plain) <= len(replays):
                return trial
            source, found = plain[0][0].trial.id, plain[0][1]
            words = (
                f"output '{found.output}' is off by {found.error:.2g}, just as in trial {source}, "
                "whose finer precision shows that this is no rounding"
            )
            return replace(trial, status="inaccurate", cause="mismatch", message=words, shared_with=source)

        return list(map(marked, self.trials))

    @cached_property
    def intermittent(self) -> Trial | None:
        """A trial in which a sequence was far off that was right another time, on an engine built just the same."""
        engines: dict[tuple[Profile, bool], list[Trial]] = defaultdict(list)
        for trial in self._alike:
            engines[trial.profile, trial.attempt.joint].append(trial)
        for same in engines.values():
            wrong: dict[Point, Trial] = {p: each for each in same for p in each.points("inaccurate")}
            for point, trial in wrong.items():
                firsts = (
                    each.context[0].call.point
                    for each in unsteady(
                        [seen for each in same for seen in each.evidence.shapes.get(point, ())]
                    )
                )
                if any(not any(box.holds(first) for box in self.harmful) for first in firsts):
                    return trial
        return None

    @cached_property
    def condemnation(self) -> Hazard | None:
        """Why nothing is safe at this precision, whatever the profile."""
        whole, precision = self.plan.envelope.box, self.lane.precision
        if trial := self.intermittent:
            cause = "kernels" if trial.kernels else "intermittent"
            words = f"in trial {trial.id}, the same calls were right one time and far off another ({cause})"
            return Hazard(whole, words, cause, trial.id)
        # What rounding costs depends on the data and the sizes, so each sweep finds that out for its own.
        earlier = (t for t in self._alike if t.cause != "precision")
        condemning = (t for t in (*self.trials, *earlier) if t.condemns and t.cause != "intermittent")
        if trial := next(
            (t for t in condemning if t.cause == "precision" or not (t.erratic and self.edge)), None
        ):
            words = f"trial {trial.id} is inaccurate ({trial.cause}), and no profile can cure that"
            return Hazard(whole, words, trial.cause, trial.id)
        if len(self.harmful) > policy.MOST_HARMFUL:
            words = (
                f"it is inaccurate (call_order) after first shapes from {len(self.harmful)} separate regions"
            )
            return Hazard(whole, words, "call_order", next(iter(self.harmful.values())).id)
        if fault := culprits.of_lane(self.plan, self.lane):
            return Hazard(whole, f"{precision} is inaccurate ({fault.cause}): {fault.message}", fault.cause)
        for own in self.masked.values():
            source = own[0].trial
            why = (
                "its replay is in too much doubt"
                if source.lane.precision == precision
                else f"{precision} is too coarse"
            )
            words = f"{why} to rule out the fault of trial {source.id} in {source.lane.precision}"
            return Hazard(whole, words, "mismatch", source.id)
        return None


def _stands_out(seen: Seen) -> bool:
    return any(
        ruling.noise and found.error > policy.STANDS_OUT * ruling.noise for found, ruling in seen.outputs
    )
