"""What failures have in common, in words. A pattern is stated only if no observation contradicts it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from shapesweep.judge.gates import FAILING
from shapesweep.judge.standing import Edge
from shapesweep.judge.trials import Trial
from shapesweep.shapes.profiles import Point, Profile
from shapesweep.shapes.rules import Period
from shapesweep.shapes.text import joined, listing

_MOST_COMPARED = 400
_CURES = {
    "opt": "with another opt",
    "narrow": "in a narrower profile",
    "batch": "with the batch pinned",
    "static": "when static",
}

Trait = tuple[str, Callable[[Profile], bool]]


def of_shapes(
    axes: Sequence[str], failing: Sequence[Trial], others: Sequence[Trial], edge: Edge | None = None
) -> str:
    """Where engines that built go wrong, as in `when h is 5, 6, 7 or 9`. Empty if they did not run."""
    wrong = {point for trial in failing for point in trial.points(*FAILING)}
    right = {point for trial in failing for point in trial.points("verified")}
    elsewhere = {point for trial in others for point in trial.points("verified")}
    if not wrong:
        return ""
    if not right:
        return f"at all {len(wrong)} shapes tried" if len(wrong) > 1 else "at the one shape tried"
    if edge:
        return f"when {axes[edge.axis]} is above {edge.last}, and on some data from {edge.first}"
    if wrong & (right | elsewhere) and (words := _beside_opt(axes, failing)):
        return words
    for passing in () if wrong & right else (right | (elsewhere - wrong), right):
        if words := _by_size(axes, wrong, passing):
            return words
    cures = [words for name, words in _CURES.items() if any(each.factors.get(name) for each in failing)]
    unless = f", and not {joined(cures, 'or')}" if cures else ""
    return _beside_opt(axes, failing) or f"at {len(wrong)} of the {len(wrong | right)} shapes tried{unless}"


def of_factors(trial: Trial) -> str:
    """What the experiments showed to matter, where it is not the shape."""
    factors = trial.factors
    if right := [name.split()[1] for name, cured in factors.items() if cured and name.startswith("kernels")]:
        return f"unless they run with --specialization {right[0]}"
    if trial.beyond_profiles:
        return (
            "in every dynamic profile tried: only static engines are right"
            if factors["static"]
            else "whatever the profile"
        )
    return ""


def _beside_opt(axes: Sequence[str], trials: Sequence[Trial]) -> str:
    for axis, (word, sign) in itertools.product(range(len(axes)), (("above", 1), ("below", -1))):
        if all(sign * (p[axis] - t.profile.opt[axis]) > 0 for t in trials for p in t.points(*FAILING)):
            return f"{word} opt on {axes[axis]}"
    return ""


def _by_size(axes: Sequence[str], wrong: set[Point], right: set[Point]) -> str:
    good = [{point[axis] for point in right} for axis in range(len(axes))]
    for count in (1, 2):
        for chosen in itertools.combinations(range(len(axes)), count):
            culprits = [[axis for axis in chosen if point[axis] not in good[axis]] for point in wrong]
            if all(culprits):
                # A size is named only where no other axis could be to blame.
                bad = {
                    axis: {p[axis] for p, c in zip(wrong, culprits, strict=True) if c == [axis]}
                    for axis in chosen
                }
                parts = [_sizes(axes[axis], sizes, good[axis]) for axis, sizes in bad.items() if sizes]
                if len(parts) == count:
                    return "when " + ", or when ".join(parts)
    return ""


def _untried(wrong: int, right: int) -> str:
    return f" (the next size tried, {right}, is right)" if abs(wrong - right) > 1 else ""


def _sizes(axis: str, bad: set[int], good: set[int]) -> str:
    if len(bad) > 2:
        if min(bad) > max(good):
            return f"{axis} is {min(bad)} or more{_untried(min(bad), max(good))}"
        if max(bad) < min(good):
            return f"{axis} is {max(bad)} or less{_untried(max(bad), min(good))}"
        for period in range(2, 65):
            residues = frozenset(size % period for size in bad)
            repeats = len(bad) > 4 and max(bad) - min(bad) >= 2 * period and len(bad) >= 2 * len(residues)
            if repeats and residues.isdisjoint(size % period for size in good):
                return str(Period(axis, period, residues))
    return f"{axis} is {listing(bad)}"


def of_profiles(axes: Sequence[str], failing: Sequence[Profile], working: Sequence[Profile]) -> str:
    """What sets failed profiles apart from working ones, as in `when batch varies`."""
    if not working:
        return "in every profile tried" if len(failing) > 1 else ""
    if len(failing) < 2 or len(failing) + len(working) > _MOST_COMPARED:
        return ""
    everything = [*failing, *working]
    wanted = (1 << len(failing)) - 1
    rivals: dict[int, dict[str, str]] = defaultdict(dict)
    for axis, (words, test) in _traits(axes, failing, working):
        rivals[sum(test(profile) << bit for bit, profile in enumerate(everything))].setdefault(axis, words)
    traits = {bits: _either(*by_axis.values()) for bits, by_axis in rivals.items()}
    if wanted in traits:
        return f"when {traits[wanted]}"
    sufficient = [bits for bits in traits if bits and not bits & ~wanted]
    necessary = [bits for bits in traits if bits & wanted == wanted]
    for a, b in itertools.combinations(sufficient, 2):
        if a | b == wanted:
            return f"when {joined([traits[a], traits[b]], 'or')}"
    for a, b in itertools.combinations(necessary, 2):
        if a & b == wanted:
            return f"when {joined([traits[a], traits[b]])}"
    return ""


def _either(first: str, *others: str) -> str:
    return f"{first} (or {joined(others, 'or')}: the trials do not tell which)" if others else first


def _traits(
    axes: Sequence[str], failing: Sequence[Profile], working: Sequence[Profile]
) -> Iterator[tuple[str, Trait]]:
    """The simplest first. Thresholds are the ends of working profiles, which the search has pushed out."""

    def of_axis(name: str, i: int) -> list[list[Trait]]:
        tops, bottoms = sorted({p.max[i] for p in working}), sorted({p.min[i] for p in working})
        opts = [p.opt[i] for p in working]

        def crossing(size: int) -> Trait:
            after = min((each for each in bottoms if each > size), default=size + 1)
            return (
                f"the range of {name} crosses from {size} to {after}",
                lambda p: p.min[i] <= size < p.max[i],
            )

        def above(size: int) -> Trait:
            return f"the maximum of {name} is above {size}", lambda p: p.max[i] > size

        def below(size: int) -> Trait:
            return f"the minimum of {name} is below {size}", lambda p: p.min[i] < size

        return [
            [(f"{name} varies", lambda p: p.min[i] < p.max[i])],
            [above(tops[-1]), below(bottoms[0])],
            [
                (f"opt is below the maximum of {name}", lambda p: p.opt[i] < p.max[i]),
                (f"opt is above the minimum of {name}", lambda p: p.opt[i] > p.min[i]),
                (f"opt for {name} is above {max(opts)}", lambda p: p.opt[i] > max(opts)),
                (f"opt for {name} is below {min(opts)}", lambda p: p.opt[i] < min(opts)),
            ],
            [crossing(size) for size in tops[::-1] if any(size < each for each in bottoms)],
            [*map(above, tops[:-1]), *map(below, bottoms[1:])],
        ]

    for tier in zip(*(of_axis(name, index) for index, name in enumerate(axes)), strict=True):
        yield from ((axis, trait) for axis, traits in zip(axes, tier, strict=True) for trait in traits)
