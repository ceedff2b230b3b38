"""Runs down a fault that depends on the order of calls: the shortest sequence, the harmful shapes, and a cure."""

from __future__ import annotations

import shutil
from collections.abc import Sequence

from shapesweep.judge.regressions import middling
from shapesweep.planning import call_order, probes
from shapesweep.shapes import cases
from shapesweep.shapes.profiles import Box, Point, Profile
from shapesweep.shapes.space import Space
from shapesweep.store.trials import Call, CallOrder, Calls
from shapesweep.sweep.contexts import Context
from shapesweep.sweep.probe_pool import ProbePool

_AFTER_WARM_UP = 5  # Ordinary shapes that must be right after it, besides those that showed the fault.
_REPEATS = 2  # A call that is wrong by luck is seldom so this many times in a row.


def after_first_shape(context: Context) -> Calls:
    """If every fault so far came in contexts that began alike: that first call and a later one that it spoils.

    The first call itself may be wrong only now and then, as when it reads memory that was never written.
    """
    seen = context.engine.evidence.calls
    firsts = sorted({each.context[0].call for each in seen if each.failed_outright})
    if context.engine.lane.stateless or len({each.point for each in firsts}) != 1:
        return ()
    first, flags = firsts[0], cases.flags(firsts[0].case)
    right = {each.call for each in seen if each.status == "verified" and each.call.point != first.point}
    if not (later := [each for each in sorted(right) if cases.flags(each.case) == flags]):
        return ()
    calls = first, middling(later)
    for _ in range(_REPEATS):
        context.renew()
        last = [context.run(call) for call in calls][-1]
        if last.status != "inaccurate" or last.doubtful:
            return ()
    return calls


class OrderSearch:
    def __init__(self, own: Context, pool: ProbePool, space: Space, profile: Profile) -> None:
        self._own, self._pool, self._space, self._profile = own, pool, space, profile
        self._harmful: Box | None = None
        self._warm_up: Calls = ()
        self._calls: Calls | None = None
        self._one_kind = self._hopeless = False

    def run(self, spoiled: Calls, thorough: bool, known: Sequence[Box], one_kind: bool) -> CallOrder | None:
        """None if the fault does not come again, or if it is in `one_kind` of kernels and no first call cures it."""
        self._harmful = next((box for box in known if box.holds(spoiled[0].point)), None)
        is_known, self._one_kind = self._harmful is not None, one_kind
        work = [lambda context: self._narrow(context, spoiled, thorough)]
        if thorough or (one_kind and not is_known):
            work.insert(0, lambda context: self._find_warm_up(context, spoiled))
        self._pool.work(work)
        if self._calls is None or (self._hopeless and not is_known):
            return None
        first = self._calls[0].point
        return CallOrder(self._calls, self._harmful or Box(first, first), self._warm_up, is_known)

    def _narrow(self, context: Context, spoiled: Calls, thorough: bool) -> None:
        """To the shortest sequence; and if `thorough`, to the first shapes that do the same harm."""

        def goes_wrong(calls: Calls) -> bool:
            return not self._hopeless and self._statuses(context, calls)[-1] == "inaccurate"

        self._calls = calls = call_order.shortest(spoiled, goes_wrong)
        if calls and not (self._harmful and self._harmful.varying and self._harmful.holds(calls[0].point)):
            self._harmful = None
            if thorough:
                self._find_harmful(context, calls)

    def _statuses(self, context: Context, calls: Calls) -> list[str]:
        context.renew()
        return [context.run(call).status for call in calls]

    def _find_harmful(self, idle: Context, calls: Calls) -> None:
        """These many contexts share kernels, among themselves only. Profiles that leave the box out share none."""
        engine, flags = idle.engine, cases.flags(calls[0].case)
        cache = engine.scratch / "kernels"
        cache.mkdir(exist_ok=True)
        if engine.first_load and engine.first_load.exists():
            shutil.copytree(engine.first_load, cache, dirs_exist_ok=True)
        with idle.sharing(cache) as context:

            def harms(point: Point) -> bool:
                return not self._hopeless and "inaccurate" in self._statuses(
                    context, (Call(point, flags), *calls[1:])
                )

            self._harmful = call_order.harmful_box(self._space, self._profile.box, calls[0].point, harms)
        shutil.rmtree(cache, ignore_errors=True)

    def _find_warm_up(self, context: Context, calls: Calls) -> None:
        profile, flags = self._profile, cases.flags(calls[0].case)
        usual = probes.standard(self._space, profile, seed=0)[:_AFTER_WARM_UP]
        candidates = dict.fromkeys(
            (profile.opt, profile.max, self._space.snap(profile.box.middle, profile.box))
        )
        for point in [each for each in candidates if each is not None and each != calls[0].point][:2]:
            sequence = (Call(point, flags), *calls)
            context.renew()
            made = [context.run(call) for call in sequence]
            if made[-1].status != "verified" or any(each.failed_outright for each in made):
                continue
            more = tuple(Call(each, flags) for each in usual if Call(each, flags) not in sequence)
            if not any(context.run(call).failed_outright for call in more):
                self._warm_up = (*sequence, *more)
                return
        self._hopeless = self._one_kind
