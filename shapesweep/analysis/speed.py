"""Which precision to deploy, and what a range of shapes costs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shapesweep.judge import policy
from shapesweep.judge.trials import Trial
from shapesweep.shapes.safe import Target
from shapesweep.shapes.text import ms_text
from shapesweep.store.trials import Timing

_WIDEST_FIRST = ("fp32", "fp32-strict", "bf16", "fp16", "fp16-weak", "int8", "fp8")


def differ(a: Timing, b: Timing) -> bool:
    """By more than the timing's own noise."""
    fast, slow = sorted((a, b), key=lambda each: each.median)
    spread = slow.p95 - slow.median
    return slow.median - spread > max(fast.median * (1 + policy.TIMING_NOISE), fast.p95)


def timings(target: Target) -> dict[tuple[int, ...], Timing]:
    """Of its first profile. The last is at opt, or at the busiest shape."""
    rows = target.profiles[0].timings if target.profiles else ()
    return {(point := tuple(map(int, row[:-2]))): Timing(point, row[-2], row[-1]) for row in rows}


def choose(offered: Sequence[Target], shapes: Callable[[Target], float]) -> tuple[Target, str]:
    """The fastest verified one among those that hold the most `shapes` in the fewest profiles, and why."""

    def rank(target: Target) -> tuple[bool, bool, int, int]:
        verified = all(each.verified for each in target.profiles)
        return (
            target.backend.startswith("tensorrt"),
            verified,
            round(shapes(target)) * verified,
            -len(target.profiles) * verified,
        )

    top = max(map(rank, offered))
    best = sorted(
        (each for each in offered if rank(each) == top), key=lambda each: _WIDEST_FIRST.index(each.precision)
    )
    if not top[1]:
        return best[0], "as no precision was verified"
    if not best[1:]:
        return best[0], "the verified precision that covers the most, in the fewest profiles"
    common = [point for point in timings(best[0]) if all(point in timings(each) for each in best)]
    if not common:
        return best[-1], "the narrowest precision that covers as much as any, as none was timed"
    times = [timings(each)[common[-1]] for each in best]
    fastest = min(times, key=lambda each: each.median)
    place = next(n for n, each in enumerate(times) if not differ(each, fastest))
    rival = min((n for n in range(len(best)) if n != place), key=lambda n: times[n].median)
    if not differ(times[place], times[rival]):
        return best[place], f"as {best[rival].precision} is no faster, within the timing's noise"
    return (
        best[place],
        f"the fastest verified precision: {ms_text(times[place].median)}, "
        f"against {ms_text(times[rival].median)} in {best[rival].precision}",
    )


def prices(wide: Trial, others: Sequence[Trial]) -> list[tuple[Trial, Timing, Timing]]:
    """For a static engine, and for the same range with another opt: its timing at its opt, and that of `wide` there."""
    found = []
    for static in (True, False):
        rivals = (
            t
            for t in others
            if t.status == "verified"
            and t is not wide
            and t.profile.opt in t.timings.keys() & wide.timings.keys()
        )
        for each in rivals:
            if (not each.profile.box.varying) if static else each.profile.box == wide.profile.box:
                found.append((each, each.timings[each.profile.opt], wide.timings[each.profile.opt]))
                break
    return found
