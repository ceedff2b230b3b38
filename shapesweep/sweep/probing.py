"""Takes one built engine through its sequences, its further shapes, and the search for what went wrong."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TypeVar

from shapesweep.analysis import repeats
from shapesweep.analysis.gates import FAILING, Gate
from shapesweep.isolation.workers import Worker
from shapesweep.planning import probes
from shapesweep.planning.coverage import Mix
from shapesweep.shapes import cases
from shapesweep.shapes.profiles import Point
from shapesweep.shapes.space import Space
from shapesweep.store.statuses import Ending
from shapesweep.store.trials import Call, CallOrder, Calls, Probe
from shapesweep.sweep import orders
from shapesweep.sweep.contexts import BuiltEngine, Context
from shapesweep.sweep.crew import Crew
from shapesweep.sweep.order_faults import OrderSearch
from shapesweep.sweep.orders import Order, Setup
from shapesweep.sweep.services import Compiler

T = TypeVar("T")

_AHEAD = 6
_LEAST_EXTRA = 8
_LEAST_DRAWS = 8  # Of data, behind a confirmed profile.
_HOPELESS = 3
_ENOUGH = 50  # Shapes that a slow engine must be right at before its budget counts as spent,
_OVERTIME = 4  # for as long as this many budgets.
_CHEAP = 1 / 15  # The share of the budget for the optional shapes of an ordinary attempt.
_TELLING = 3  # Shapes that make a first verdict.
_PLAIN_FAULTS = 2  # After this many shapes that are wrong on a fresh context too, no more are so tested.
_LENGTHS = (4, 8, 4, 16, 4, 64, 4, 256)  # Of the sequences of further shapes, in turn.
_WORTH_A_LOAD = 4  # A context is renewed only once it has worked this many times as long as it took to load.


class Prober:
    """What was measured is in `engine`, whatever happens. `ended` says how probing ended.

    `tell` is called once a few shapes are right, and once one is wrong.
    """

    def __init__(
        self,
        engine: BuiltEngine,
        setup: Setup,
        space: Space,
        order: Order,
        cache: Path | None,
        tell: Callable[[], None] = lambda: None,
    ) -> None:
        self.ended: Ending = ""
        self.call_order: CallOrder | None = None
        self._engine, self._setup, self._space, self._order = engine, setup, space, order
        self._agenda = orders.agenda(setup, space, order)
        self._gate = Gate(setup.plan.tolerances, order.lane.judged_as)
        self._own = Context(engine, cache)
        helpers = max(engine.host.jobs // len(setup.plan.lanes) - 1, 1)
        helped = (order.thorough or order.parallel) and not order.lane.stateless
        self._crew = Crew(self._own, cache, helpers if helped else 0)
        self._tell, self._told = tell, set[bool]()
        self._passed: dict[Point, bool] = {}
        self._proved: set[Point] = set()  # Without those that passed a check that could not fail.
        self._done: set[Call] = set()
        self._under_way: set[Point] = set()  # Further shapes, which count towards enough.
        self._plain_faults = 0
        self._spoiled: Calls = ()  # Its last call went wrong, and is right in another sequence.
        self._cut_short = False
        self._deadline: float | None = None
        self._extra = 0

    def prefetch(self) -> None:
        """Lets the reference work while the engine builds."""
        for call in itertools.islice(itertools.chain(*self._agenda.sequences), 2 * _AHEAD):
            self._prefetch(call)

    def run(self, worker: Worker[Compiler]) -> None:
        """Takes over the worker that built the engine. Raises Failed if the engine cannot be loaded or released."""
        own, order, host = self._own, self._order, self._engine.host
        own.worker = worker
        if not order.lane.cannot_run:
            # Engines that load together compile the same kernels, which one could leave for the rest.
            with host.leaders.follow(order.lane) if order.cached else nullcontext():
                own.load()
            self._probe_all()
        if own.worker:
            own.worker.within(host.timeout).release()

    def _probe_all(self) -> None:
        order, box = self._order, self._order.profile.box
        listed = order.exactly is not None or bool(self._setup.probing.count)
        jobs = [
            partial(self._follow, calls, time.monotonic() + _CHEAP * self._setup.probing.seconds)
            for calls in self._agenda.sequences
        ]
        jobs += [partial(self._replay, calls) for calls in order.replays]
        planned = (call.point for calls in self._agenda.sequences for call in calls)
        mix = (
            Mix(self._space, box, self._setup.recipe.seed, planned) if order.thorough and not listed else None
        )
        self._crew.work(jobs, partial(self._further, mix) if mix else None)
        if mix and not self._spoiled and all(self._passed.values()):
            self._vary_data()
        if self._spoiled:
            if order.on_spoiled:
                order.on_spoiled(self._spoiled[0].point)
            search = OrderSearch(self._own, self._crew, self._space, order.profile, self._gate)
            self.call_order = search.run(self._spoiled, order.thorough, [*order.harmful])
        elif not listed:
            self._trace()
        if self._cut_short or (mix and not all(self._passed.values())):
            whole = not self._cut_short and len(self._passed) >= self._space.count(box)
            self.ended = "exhausted" if whole else "fault"
        elif order.thorough:
            self.ended = "listed" if listed else self.ended or "exhausted"

    def _follow(self, calls: Calls, until: float, context: Context) -> None:
        probing = self._setup.probing
        if not all(self._passed.values()):  # The order of calls no longer matters, only the shapes.
            new = tuple(call for call in calls if call not in self._done)
            self._cut_short |= len(new) < len(calls)
            calls = new
        context.renew()
        for call in self._ahead((call, None) for call in calls):
            if self._spoiled or self._hopeless(context):
                self._cut_short = True
                return
            if call[0].point not in self._agenda.optional or time.monotonic() < until:
                self._probe(context, call[0], timed=probing.latency and call[0] not in self._done)

    def _replay(self, calls: Calls, context: Context) -> None:
        """With no other call between them."""
        context.renew()
        for call in calls:
            probe = context.run(call)
            if self._is_failing(probe) and not self._gate.may_be_chance(probe):
                self._passed[call.point] = False
                return self._examine(context, context.calls) if not probe.failure else None

    def _hopeless(self, context: Context) -> bool:
        """An engine that has refused every shape so far is not worth a new process for each of the rest."""
        refused = all(each.failure and each.failure.how == "refused" for each in self._engine.log)
        return refused and context.worker is None and len(self._passed) >= _HOPELESS

    def _further(self, mix: Mix, context: Context) -> None:
        """Until the budget or the space is spent. New contexts give ever more shapes a turn at being first."""
        flags, lengths = self._setup.recipe.cases, itertools.cycle(_LENGTHS)
        length = next(lengths)
        self._deadline = self._deadline or time.monotonic() + self._setup.probing.seconds
        for call, stream in self._ahead(
            (Call(point, flag), stream) for point, stream in mix for flag in flags
        ):
            if not all(self._passed.values()):
                return
            if call.case == flags[0]:
                if self._is_late(_ENOUGH):
                    self.ended = "budget"
                    return
                worked = time.monotonic() - context.loaded_at > _WORTH_A_LOAD * context.load_seconds
                if len(context.calls) >= length and worked:
                    context.renew()
                    length = next(lengths)
            begun = time.monotonic()
            self._under_way.add(call.point)
            self._probe(context, call, uniform=stream.uniform)
            self._under_way.discard(call.point)
            mix.charge(stream, time.monotonic() - begun)

    def _vary_data(self) -> None:
        """A profile of few shapes gets more data instead, as one draw can be lucky. The judge counts near misses."""
        turns = zip(range(len(self._passed), _LEAST_DRAWS), itertools.cycle(sorted(self._proved)))
        for (turn, point), flag in itertools.product(turns, self._setup.recipe.cases):
            first = Call(point, cases.redrawn(flag, cases.REPEATED + repeats.DRAWS * turn))
            for call in (first, *self._companions(first)):
                probe = self._own.run(call)
                if self._is_failing(probe) and not self._gate.may_be_chance(probe):
                    return self._probe(self._own, call)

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
            each.case
            for each in self._engine.log
            if self._is_failing(each) and not self._passed.get(each.point)
        )
        flags = [
            flag
            for flag in dict.fromkeys(
                cases.flags(case) for case in wrong if not case.startswith(cases.SAMPLE)
            )
            if flag in self._setup.recipe.cases
        ]
        self._deadline, self._extra = time.monotonic() + self._setup.probing.seconds, 0
        if len(self._setup.recipe.cases) > 1:
            self._own.renew()
        for point in probes.tracing(self._space, self._order.profile.box, self._passed):
            if self._is_late() or self._spoiled:
                return
            for call in (Call(point, flag) for flag in flags[:1] or self._setup.recipe.cases[:1]):
                if call not in self._done:
                    self._probe(self._own, call)

    def _prefetch(self, call: Call) -> None:
        self._engine.references.prefetch(self._setup.plan.signature.sizes(call.point), call.case)

    def _ahead(self, coming: Iterable[tuple[Call, T]]) -> Iterator[tuple[Call, T]]:
        """Keeps the reference a few calls ahead. Helpers keep it busy enough as they are."""
        waiting: deque[tuple[Call, T]] = deque()
        for each in coming:
            self._prefetch(each[0])
            waiting.append(each)
            if len(waiting) > (_AHEAD if self._order.lane.stateless else 1):
                yield waiting.popleft()
        yield from waiting

    def saw_fault(self) -> bool:
        return any(map(self._is_failing, self._engine.log))

    def _is_failing(self, probe: Probe) -> bool:
        return self._gate.probe_status(probe) in FAILING

    def _probe(self, context: Context, call: Call, timed: bool = False, uniform: bool = False) -> None:
        """A shape that is wrong, or that proves nothing, is run again on fresh data."""
        self._done.add(call)
        gate, draws = self._gate, [context.run(call, timed, uniform)]
        while self._worth_repeating(draws, context):
            draws.append(
                context.run(
                    Call(call.point, cases.redrawn(call.case, cases.split(call.case)[1] + len(draws)))
                )
            )
        wrong = [Call(each.point, each.case) for each in draws if gate.probe_status(each) == "inaccurate"]
        history = (
            context.calls[: len(context.calls) - context.calls[::-1].index(wrong[0])]
            if wrong and wrong[0] in context.calls
            else ()
        )
        excused = repeats.is_chance(draws, gate)
        if wrong and repeats.right_cases(draws, gate):
            # Only if the same data is wrong again was it the data's doing.
            excused &= self._is_failing(context.run(wrong[0]))
        if draws[0].measurements or draws[0].failure:
            good = excused or not any(map(self._is_failing, draws))
            self._passed[call.point] = self._passed.get(call.point, True) and good
            if any(gate.probe_status(each) == "verified" for each in draws):
                self._proved.add(call.point)
            if good not in self._told and (not good or len(self._passed) >= _TELLING):
                self._told.add(good)
                self._tell()
        if history and not excused:
            self._examine(context, history)
        for other in self._companions(call):
            if other not in self._done and self._passed.get(call.point):
                self._probe(context, other)

    def _companions(self, call: Call) -> list[Call]:
        sizes = self._setup.plan.signature.sizes(call.point)
        return [Call(call.point, case) for case in self._setup.recipe.companions(sizes, call.case)]

    def _worth_repeating(self, draws: list[Probe], context: Context) -> bool:
        """Fresh data will not wake outputs that responded to none so far."""
        if draws[0].case.startswith(cases.SAMPLE) or not repeats.wants_more(draws, self._gate):
            return False
        return self._is_failing(draws[0]) or any(not cost.blind for cost in context.costs.values())

    def _examine(self, context: Context, calls: Calls) -> None:
        """Finds out whether the last of these calls, which went wrong, is right after other ones.

        With shared kernels that is left to the attempt that repeats the failure without them.
        """
        if (
            self._order.lane.stateless
            or self._order.cached
            or self._spoiled
            or self._plain_faults >= _PLAIN_FAULTS
        ):
            return
        last, profile = calls[-1], self._order.profile
        others = [point for point in (profile.max, profile.min) if point != last.point]
        if len(calls) == 1 and not others:
            return
        context.renew()
        if len(calls) == 1:
            context.run(Call(others[0], cases.flags(last.case)))
        if self._gate.probe_status(context.run(last)) == "verified":
            self._spoiled = self._spoiled or calls
        else:
            self._plain_faults += 1

    def close(self) -> None:
        self._own.close()
