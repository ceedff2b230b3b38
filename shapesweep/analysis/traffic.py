"""Which safe profiles serve a run's traffic best, and how much of it they serve."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shapesweep.judge.trials import Trial
from shapesweep.shapes.profiles import Point, volume
from shapesweep.shapes.safe import SafeRanges, Target
from shapesweep.shapes.serving import distance, heaviest, serving
from shapesweep.shapes.text import sizes_text
from shapesweep.store.sweeps import Plan

_BUSIEST = 256
_DEFAULT_MOST = 4
_GAIN = 0.002  # The share of the cost that one more profile must save.
_PER_DOUBLING = 0.1  # Without timings, how much slower a shape is taken to be for each doubling from opt.


def most_profiles(plan: Plan) -> int:
    return int(plan.options.get("max_profiles", _DEFAULT_MOST))


def fitted(cover: Sequence[Trial], offered: Sequence[Trial], plan: Plan) -> list[Trial]:
    """The ranges of the `cover` that serve most, each with its best opt, and then whichever others save most."""
    counts = {point: plan.requests[point] for point in heaviest(plan.requests, _BUSIEST)}
    timed = {t.id: {p.point: p.latency_ms for p, _ in t.probes if p.latency_ms is not None} for t in offered}
    holders = {point: [t for t in offered if t.profile.box.holds(point)] for point in counts}
    measured = {
        point: n
        for point, n in counts.items()
        if holders[point] and all(point in timed[t.id] for t in holders[point])
    }

    def cost(trials: Sequence[Trial]) -> float:
        profiles, total = [each.profile for each in trials], 0.0
        for point, count in (measured or counts).items():
            if (index := serving(profiles, point)) is not None:
                guess = volume(point) * (1 + _PER_DOUBLING * distance(point, profiles[index].opt))
                total += count * (timed[trials[index].id][point] if measured else guess)
        return total

    chosen = _serving_most(cover, plan.requests, most_profiles(plan))
    for index, trial in enumerate(chosen):
        rivals = [trial, *(each for each in offered if each.profile.box == trial.profile.box)]
        chosen[index] = min(rivals, key=lambda each: cost([*chosen[:index], each, *chosen[index + 1 :]]))
    inside = [t for t in offered if any(each.profile.box.covers(t.profile.box) for each in chosen)]
    while inside and len(chosen) < most_profiles(plan):
        best = min(inside, key=lambda each: cost([*chosen, each]))
        if cost([*chosen, best]) >= (1 - _GAIN) * cost(chosen):
            break
        chosen.append(best)
    return chosen


def _serving_most(cover: Sequence[Trial], counts: Mapping[Point, int], most: int) -> list[Trial]:
    left, chosen = dict(counts), list[Trial]()
    while len(chosen) < min(most, len(cover)):
        rest = (each for each in cover if not any(each is other for other in chosen))
        chosen.append(
            max(rest, key=lambda each: sum(n for point, n in left.items() if each.profile.box.holds(point)))
        )
        left = {point: n for point, n in left.items() if not chosen[-1].profile.box.holds(point)}
    return chosen


@dataclass(frozen=True)
class Served:
    """Shares of the requests. `rejected` are the rows that the model itself refuses, the busiest first."""

    served: float
    padded: float
    refused: float
    rejected: tuple[str, ...]


def served(plan: Plan, safe: SafeRanges, target: Target) -> Served:
    rejected = dict(plan.untied_traffic or {})
    as_is, padded, refused = 0, 0, sum(rejected.values())
    for point, count in plan.requests.items():
        sizes = plan.signature.sizes(point)
        if safe.check_point(point, [target]).usable:
            as_is += count
        elif safe.padded(point, sizes, [target]) is not None:
            padded += count
        else:
            refused += count
        if safe.model_rule and safe.model_rule.accepts(point, sizes) is False:
            rejected[sizes_text(plan.signature, point)] = count
    total, busiest = as_is + padded + refused, sorted(rejected, key=lambda name: -rejected[name])
    return Served(as_is / total, padded / total, refused / total, tuple(busiest))
