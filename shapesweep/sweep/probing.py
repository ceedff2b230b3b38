"""Takes one built engine through its sequences and its further shapes, and makes the calls that the judge needs."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from shapesweep.isolation.workers import Worker
from shapesweep.judge import blind_spots, policy
from shapesweep.judge.decision import Need, at_shape, recovered
from shapesweep.judge.evidence import Seen
from shapesweep.judge.gates import FAILING
from shapesweep.judge.trials import one_kind
from shapesweep.planning import probes
from shapesweep.planning.coverage import Mix, Stream, due_shapes
from shapesweep.planning.jobs import Job, Purpose
from shapesweep.reporting.progress import Progress
from shapesweep.shapes import cases
from shapesweep.shapes.profiles import Point, moved, volume
from shapesweep.shapes.space import Space
from shapesweep.store.statuses import Ending
from shapesweep.store.trials import Call, CallOrder, Calls, Timing
from shapesweep.sweep import agenda, order_faults
from shapesweep.sweep.agenda import Setup
from shapesweep.sweep.contexts import BuiltEngine, Context
from shapesweep.sweep.probe_pool import ProbePool, Work
from shapesweep.sweep.services import Compiler

T = TypeVar("T")

_AHEAD = 6
_LEAST_EXTRA = 8
_BORDER_STEPS = 8  # Of bisection, at the ends of a region where nothing can be judged.
_TIMED = 4  # Calls that tell what more of their kind would cost.
_HOPELESS = 3
_ENOUGH = 50  # Shapes that a slow engine must be right at before its budget counts as spent,
_OVERTIME = 4  # for as long as this many budgets.
_CHEAP = 1 / 15  # The share of the budget for the optional shapes of an ordinary attempt.
_CHEAP_SHAPE, _SAMPLED = 0.8, 200  # Seconds that an engine takes for a new shape, over so many.
_TELLING = 3  # Shapes that make a first verdict.
_EXAMINED = 2  # Failing shapes that are replayed to find the cause.
_LENGTHS = (4, 8, 4, 16, 4, 64, 4, 256)  # Of the sequences of further shapes, in turn.
_PATIENCE = 30  # Seconds that a row waits for a quiet GPU before it stops the other work.
_WORTH_A_LOAD = 4  # A context is renewed only once it has worked this many times as long as it took to load.


class Prober:
    """What was measured is in `engine`, whatever happens. `ended` says how probing ended.

    `tell` is called once a few shapes are right, once one is wrong, and once there are `suspect_starts`.
    """

    def __init__(
        self,
        engine: BuiltEngine,
        setup: Setup,
        space: Space,
        job: Job,
        cache: Path | None,
        tell: Callable[[], None] = lambda: None,
        progress: Progress | None = None,
    ) -> None:
        self.timings: list[Timing] = []
        self._progress = progress or Progress(False)
        self.ended: Ending = ""
        self.call_order: CallOrder | None = None
        self._engine, self._setup, self._space, self._job = engine, setup, space, job
        self._agenda = agenda.agenda(setup, space, job)
        self._flags = setup.recipe.cases_of(job.place)
        self._own = Context(engine, cache)
        helpers = max(engine.host.jobs // len(setup.plan.lanes) - 1, 1)
        helped = (job.thorough or job.purpose == Purpose.CLEARING) and not job.lane.stateless
        self._pool = ProbePool(self._own, cache, helpers if helped else 0)
        self._tell, self._told = tell, set[tuple[bool, bool]]()
        self._passed: dict[Point, bool] = {}
        self._proved: set[Point] = set()  # Without those that passed a check that could not fail.
        self._wrong: list[Seen] = []  # Calls that failed outright, which may still be under examination.
        self._done: set[Call] = set()
        self._under_way: set[Point] = set()  # Further shapes, which count towards enough.
        self._asked: set[Need] = set()
        self._examined: set[Point] = set()
        self._intermittent = False
        self._spoiled: Calls = ()  # Its last call went wrong, and is right in another sequence.
        self._cut_short = False
        self._deadline: float | None = None
        self._extra = 0

    def prefetch(self) -> None:
        """Lets the reference work while the engine builds."""
        for call in itertools.islice(itertools.chain(*self._agenda.sequences), 2 * _AHEAD):
            self._prefetch(call)

    def run(self, worker: Worker[Compiler], runs: bool = True) -> None:
        """Takes over the worker that built the engine. Raises Failed if the engine cannot be loaded or released."""
        own, job, host = self._own, self._job, self._engine.host
        own.worker = worker
        if runs and not job.lane.cannot_run:
            own.load()
            self._probe_all()
        if own.worker:
            own.worker.within(host.timeout).release()

    def _probe_all(self) -> None:
        job, box = self._job, self._job.profile.box
        listed = job.exactly is not None or bool(self._setup.probing.count)
        jobs: list[Work] = [
            partial(self._follow, calls, time.monotonic() + _CHEAP * self._setup.probing.seconds)
            for calls in self._agenda.sequences
        ]
        jobs += [partial(self._replay, calls) for calls in job.replays]
        if job.timed:
            jobs.append(self._time)
        planned = (call.point for calls in self._agenda.sequences for call in calls)
        mix = Mix(self._space, box, self._setup.recipe.seed, planned) if job.thorough and not listed else None
        name = f"{job.lane.precision} shapes" if mix else ""
        with self._progress.bar(name) as self._bar:
            self._due = min(due_shapes(self._space, box), round(self._space.count(box))) if mix else 0
            self._pool.work(jobs, partial(self._further, mix) if mix else None)
        if mix:
            self._find_borders()
        if job.thorough:
            self._top_up(fresh=not listed)
        if self._is_answered():
            return
        if len(self._spoiled) == 1 or (self._intermittent and not self._spoiled):
            self._spoiled = order_faults.after_first_shape(self._own) or self._spoiled
        if self._spoiled:
            search = order_faults.OrderSearch(self._own, self._pool, self._space, job.profile)
            self.call_order = search.run(self._spoiled, job.thorough, [*job.harmful], self._one_kind())
        elif not (listed or self._intermittent or self._one_kind()):
            self._trace()
        if self._cut_short or (mix and not all(self._passed.values())):
            whole = not self._cut_short and len(self._passed) >= self._space.count(box)
            self.ended = "exhausted" if whole else "fault"
        elif job.thorough:
            self.ended = "listed" if listed else self.ended or "exhausted"

    def _follow(self, calls: Calls, until: float, context: Context) -> None:
        probing = self._setup.probing
        if not all(self._passed.values()):  # The order of calls no longer matters, only the shapes.
            new = tuple(call for call in calls if call not in self._done)
            self._cut_short |= len(new) < len(calls)
            calls = new
        context.renew()
        for call in self._ahead((call, None) for call in calls):
            if self._spoiled or self._intermittent or self._hopeless(context) or self._is_answered():
                self._cut_short = True
                return
            if call[0].point not in self._agenda.optional or time.monotonic() < until:
                self._probe(context, call[0], timed=probing.latency and call[0] not in self._done)

    def _replay(self, calls: Calls, context: Context) -> None:
        """With no other call between them."""
        if self._is_answered():
            return
        context.renew()
        made = [context.run(call) for call in calls]
        self._settle(context, [each.call.point for each in made])

    def _time(self, context: Context) -> None:
        if not any(each.failure for each in self._engine.log):
            calls = tuple(Call(point, self._flags[0]) for point in self._job.timed)
            self.timings = context.timings(calls, 0 if self._job.thorough else _PATIENCE)
            self._settle(context, [each.point for each in self._engine.log if each.failure])

    def _is_answered(self) -> bool:
        """An experiment asks only whether the fault is still there, and not for its cause."""
        return bool(self._job.experiment) and any(
            each.failed_outright for each in self._engine.evidence.calls
        )

    def _hopeless(self, context: Context) -> bool:
        """An engine that has refused every shape so far is not worth a new process for each of the rest."""
        refused = all(each.failure and each.failure.how == "refused" for each in self._engine.log)
        return refused and context.worker is None and len(self._passed) >= _HOPELESS

    def _further(self, mix: Mix, context: Context) -> None:
        """Until the budget or the space is spent. New contexts give ever more shapes a turn at being first."""
        flags, lengths = self._flags, itertools.cycle(_LENGTHS)
        length = next(lengths)
        self._deadline = self._deadline or time.monotonic() + self._setup.probing.seconds
        calls = (
            (Call(point, self._case(point, flag, stream)), stream) for point, stream in mix for flag in flags
        )
        for call, stream in self._ahead(calls):
            if self._wrong or not all(self._passed.values()):
                return
            if cases.flags(call.case) == flags[0]:
                cheap = self._is_cheap()
                self._bar.show(len(self._passed), max(self._due if cheap else _ENOUGH, len(self._passed)))
                if self._is_late(_ENOUGH):
                    self.ended = "budget"
                    probing = self._setup.probing
                    if not cheap or time.monotonic() > self._deadline - probing.seconds + probing.longest:
                        return
                    mix.keep_to_due()
                worked = time.monotonic() - context.loaded_at > _WORTH_A_LOAD * context.load_seconds
                if len(context.calls) >= length and worked:
                    context.renew()
                    length = next(lengths)
            begun = time.monotonic()
            self._under_way.add(call.point)
            self._probe(context, call, uniform=stream.uniform)
            self._under_way.discard(call.point)
            mix.charge(stream, time.monotonic() - begun)

    def _case(self, point: Point, flag: str, stream: Stream) -> str:
        """Where rows are independent, a few of them make every batch, so that the reference computes few."""
        plan = self._setup.plan
        if not plan.rows_independent or plan.signature.batch is None:
            return flag
        largest = self._job.profile.max[plan.signature.batch]
        pooled = point[plan.signature.batch] > cases.POOLED_ROWS or (
            stream.grouped and largest >= cases.POOLED_ROWS
        )
        return cases.arranged(flag) if pooled else flag

    def _is_cheap(self) -> bool:
        seconds = self._engine.seconds.get("shape_s", ())[:_SAMPLED]
        return len(seconds) >= _TIMED and statistics.median(seconds) <= _CHEAP_SHAPE

    def _one_kind(self) -> bool:
        evidence = self._engine.evidence
        return bool(one_kind([each for each in evidence.calls if each.failed_outright], evidence.gate))

    def _find_borders(self) -> None:
        """Narrows each region in which an output proves nothing, as all of it will be `unknown`."""
        box, flag = self._job.profile.box, self._flags[0]
        for _ in range(_BORDER_STEPS):
            ends = [
                self._space.snap(
                    moved(inner, spot.axis, (inner[spot.axis] + outer[spot.axis] + up) // 2), spot.box
                )
                for spot in blind_spots.find(self._engine.evidence)[1]
                if spot.axis is not None
                for up, (inner, outer) in enumerate(((spot.first, spot.box.min), (spot.last, spot.box.max)))
            ]
            for point in ends:
                if point and box.holds(point) and point not in self._passed and all(self._passed.values()):
                    self._probe(self._own, Call(point, flag))

    def _top_up(self, fresh: bool) -> None:
        """A few right calls can be luck. More are made on `fresh` data while that is cheap, and then repeated."""
        evidence = self._engine.evidence
        made = [each.call for each in evidence.calls if each.rulings]
        right = {each.call for each in evidence.calls if each.status == "verified"}
        # The shapes that this context has met need no new kernels.
        known = sorted(
            right.intersection(self._own.calls) or right, key=lambda call: (volume(call.point), call)
        )
        lacking, times = policy.LEAST_DRAWS - len(set(made)), list[float]()
        for turn, call in zip(range(policy.LEAST_CALLS - len(made)), itertools.cycle(known)):
            if not all(self._passed.values()):
                return
            dear = (
                len(times) >= _TIMED and policy.LEAST_CALLS * statistics.median(times) > policy.CHEAP_SECONDS
            )
            if dear and not fresh:
                return
            if dear and turn >= lacking:
                fresh, times = False, []
            if fresh and not call.case.startswith(cases.SAMPLE):
                draws = (cases.split(each.call.case)[1] for each in evidence.shapes[call.point])
                call = Call(call.point, cases.redrawn(call.case, max(draws) + 1))
            begun = time.monotonic()
            self._own.run(call)
            times.append(time.monotonic() - begun)
            self._settle(self._own, [call.point])

    def _is_late(self, enough: int = 0) -> bool:
        assert self._deadline is not None
        self._extra += 1
        hung = any(each.failure and each.failure.how == "timeout" for each in self._engine.log[-_AHEAD:])
        few = len({*(self._proved or self._passed), *self._under_way}) < enough
        overtime = (_OVERTIME - 1) * self._setup.probing.seconds if few and not hung else 0
        return time.monotonic() > self._deadline + overtime and (self._extra > _LEAST_EXTRA or hung)

    def _trace(self) -> None:
        """Maps a fault that depends on the shape, with each setting of the flags on a context of its own."""
        wrong = (
            each.call.case
            for each in self._engine.evidence.calls
            if each.status in FAILING and not self._passed.get(each.call.point)
        )
        flags = [
            flag
            for flag in dict.fromkeys(
                cases.flags(case) for case in wrong if not case.startswith(cases.SAMPLE)
            )
            if flag in self._flags
        ]
        self._deadline, self._extra = time.monotonic() + self._setup.probing.seconds, 0
        if len(self._flags) > 1:
            self._own.renew()
        for point in probes.tracing(self._space, self._job.profile.box, self._passed):
            if self._is_late() or self._spoiled:
                return
            for call in (Call(point, flag) for flag in flags[:1] or self._flags[:1]):
                if call not in self._done:
                    self._probe(self._own, call)

    def _prefetch(self, call: Call) -> None:
        self._engine.references.prefetch(*self._engine.source(call)[:2])

    def _ahead(self, coming: Iterable[tuple[Call, T]]) -> Iterator[tuple[Call, T]]:
        """Keeps the reference a few calls ahead. Helpers keep it busy enough as they are."""
        waiting: deque[tuple[Call, T]] = deque()
        for each in coming:
            self._prefetch(each[0])
            waiting.append(each)
            if len(waiting) > (_AHEAD if self._job.lane.stateless or self._is_cheap() else 1):
                yield waiting.popleft()
        yield from waiting

    def suspect_starts(self) -> set[Point]:
        """The first shape of each context that went wrong, once a call that failed was right on another."""
        with self._engine.lock:
            if not any(recovered(self._engine.evidence, each) for each in self._wrong):
                return set()
            return {each.context[0].call.point for each in self._wrong}

    def saw_fault(self) -> bool:
        return any(each.status in FAILING for each in self._engine.evidence.calls)

    def _probe(self, context: Context, call: Call, timed: bool = False, uniform: bool = False) -> None:
        self._done.add(call)
        if (seen := context.run(call, timed, uniform)).failed_outright:
            self._wrong.append(seen)
            self._announce()
        self._settle(context, [call.point])
        for case in self._setup.recipe.companions(self._setup.plan.signature.sizes(call.point), call.case):
            if (other := Call(call.point, case)) not in self._done and self._passed.get(call.point):
                self._probe(context, other)

    def _settle(self, context: Context, points: Iterable[Point]) -> None:
        """Makes the calls that the judge needs in order to decide at these shapes."""
        pending = list(dict.fromkeys(points))
        while pending:
            if (need := self._next_need(pending[0])) is None:
                del pending[0]
                continue
            if need.replay:
                context.renew()
            pending += [each.call.point for each in map(context.run, need.calls) if each.status != "verified"]
        self._announce()

    def _announce(self) -> None:
        good = not self._wrong and all(self._passed.values())
        news = good, bool(self.suspect_starts())
        if news not in self._told and (not good or len(self._passed) >= _TELLING):
            self._told.add(news)
            self._tell()

    def _next_need(self, point: Point) -> Need | None:
        """With none left, the decision is noted. Where kernels are shared, another attempt finds the cause."""
        with self._engine.lock:
            decision = at_shape(self._engine.evidence, point)
            self._intermittent |= decision.rule == "intermittent"
            if decision.rule == "call_order" and not self._spoiled:
                self._spoiled = next(
                    each.history for each in decision.witnesses if each.status == "inaccurate"
                )
            known = self._job.cached or self._spoiled or self._intermittent
            examines = not known and len(self._examined | {point}) <= _EXAMINED
            for need in () if self._is_answered() else decision.needs:
                if need not in self._asked and (examines or not need.replay):
                    self._asked.add(need)
                    self._examined |= {point} if need.replay else set()
                    return need
            if any(each.rulings or each.probe.failure for each in self._engine.evidence.shapes[point]):
                self._passed[point] = decision.status not in FAILING
            if decision.status == "verified":
                self._proved.add(point)
            return None

    def close(self) -> None:
        self._own.close()
