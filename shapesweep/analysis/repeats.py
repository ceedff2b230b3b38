"""What repeating a shape on fresh data shows: chance, a fault of the shape, or a fault of the data."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from shapesweep.analysis.gates import MARGINAL, Gate
from shapesweep.shapes import cases
from shapesweep.shapes.profiles import Point
from shapesweep.store.trials import Probe

DRAWS = 3  # The most data that a failing call is tried with.
_OFTEN = 4  # A right engine is not near its gate at one shape in this many,
_TIPS_OFTEN = 2  # nor on the other side of a choice at one in this many.
_TIPPING = 1e-5  # Noise under this hardly ever tips a choice.
_KERNELS = 6  # How many times more one context's kernels may round than another's. TensorRT-RTX showed 3.6.


@dataclass(frozen=True)
class Repeats:
    """`excused` are the points and cases that were wrong by chance. `erratic` says that data decides, not shape."""

    excused: frozenset[tuple[Point, str]] = frozenset()
    erratic: bool = False


def is_chance(draws: Sequence[Probe], gate: Gate) -> bool:
    """Whether the wrong ones among these draws of one shape are explained by luck."""
    statuses = [gate.probe_status(each) for each in draws]
    wrong = [each for each, status in zip(draws, statuses, strict=True) if status == "inaccurate"]
    tipped = all(any(each.jumpy for each in probe.measurements) for probe in wrong)
    missed, drawn = (len({each.case for each in some}) for some in (wrong, draws))
    often = missed >= DRAWS and missed * (_TIPS_OFTEN if tipped else _OFTEN) > drawn
    return bool(wrong) and not often and "verified" in statuses and all(map(gate.may_be_chance, wrong))


def wants_more(draws: Sequence[Probe], gate: Gate) -> bool:
    """Whether another draw could change what is concluded about the shape."""
    statuses = {gate.probe_status(each) for each in draws}
    if len(draws) >= DRAWS or not statuses <= {"inaccurate", "inconclusive"}:
        return False
    wrong = [each for each in draws if gate.probe_status(each) == "inaccurate"]
    return len(wrong) < 2 or all(map(gate.may_be_chance, wrong))


def right_cases(draws: Sequence[Probe], gate: Gate) -> set[str]:
    """The data that did better than the wrong draws. Where numbers cannot be judged, finite ones beat a NaN."""
    wrong = (each for each in draws if gate.probe_status(each) == "inaccurate")
    nonfinite = all(any(each.nonfinite for each in probe.measurements) for probe in wrong)
    passing = ("verified", "inconclusive") if nonfinite else ("verified",)
    return {each.case for each in draws if gate.probe_status(each) in passing}


def _near_the_gate(contexts: Sequence[Sequence[Probe]], gate: Gate) -> set[tuple[Point, str]]:
    """The calls that, on each context where they failed, were barely wrong before and after right fresh data.

    A context that has been spoiled gets fresh data wrong too, or is much further off than another context.
    """
    least: dict[tuple[Point, str, str], float] = {}
    for probe in itertools.chain(*contexts):
        for output in probe.measurements:
            key = probe.point, probe.case, output.output
            least[key] = min(output.error, least.get(key, output.error))

    def barely(probe: Probe) -> bool:
        wrong = [each for each in probe.measurements if gate.output_status(each) == "inaccurate"]
        return bool(wrong) and all(
            each.excess <= MARGINAL and each.error <= _KERNELS * least[probe.point, probe.case, each.output]
            for each in wrong
        )

    found: dict[tuple[Point, str], bool] = {}
    for context in contexts:
        failed = {(each.point, each.case) for each in context if gate.probe_status(each) == "inaccurate"}
        for point, case in failed:
            draws = [each for each in context if each.point == point]
            same = [n for n, each in enumerate(draws) if each.case == case]
            between = any(gate.probe_status(each) == "verified" for each in draws[same[0] : same[-1]])
            near = between and all(barely(draws[n]) for n in same)
            found[point, case] = found.get((point, case), True) and near
    return {call for call, near in found.items() if near}


def read(contexts: Sequence[Sequence[Probe]], gate: Gate) -> Repeats:
    """For the probes of one trial, context by context."""
    probes = list(itertools.chain(*contexts))
    groups: dict[tuple[Point, str], list[Probe]] = defaultdict(list)
    near = _near_the_gate(contexts, gate)
    for probe in probes:
        # Another context may have picked kernels that round the same data less.
        if (probe.point, probe.case) not in near or gate.probe_status(probe) != "verified":
            groups[probe.point, cases.split(probe.case)[0]].append(probe)
    excused: set[tuple[Point, str]] = set()
    # A shape counts once for each setting of the flags, as its padded and unpadded cases share their data.
    places: dict[str, set[tuple[Point, str]]] = defaultdict(set)
    unlikely: set[tuple[Point, str, int]] = set()
    for (point, case), draws in groups.items():
        place = point, cases.flags(case) if cases.is_unpadded(case) else case
        places["all"].add(place)
        wrong = [each for each in draws if gate.probe_status(each) == "inaccurate"]
        if not wrong:
            continue
        if case.startswith(cases.SAMPLE):  # It cannot be drawn anew, but synthetic data had its shape.
            draws = [each for each in probes if each.point == point]
        right = right_cases(draws, gate)
        if right & {each.case for each in wrong} or not right:
            # Or it is right and wrong on the same data, so the data is not to blame either.
            places["steady"].add(place)
        elif is_chance(draws, gate) and not case.startswith(cases.SAMPLE):
            excused.update((point, each.case) for each in wrong)
            jumps = [(p, each) for p in wrong for each in p.measurements if each.jumpy and each.excess > 1]
            places["tipped" if jumps else "marginal"].add(place)
            unlikely |= {
                (*place, cases.split(p.case)[1])
                for p, each in jumps
                if (each.noise or 0) < _TIPPING < each.error
            }
        else:
            places["mixed"].add(place)
    steady, mixed, marginal, tipped = (
        len(places[each]) for each in ("steady", "mixed", "marginal", "tipped")
    )
    if len(unlikely) >= DRAWS or (
        marginal + tipped >= DRAWS and marginal * _OFTEN + tipped * _TIPS_OFTEN > len(places["all"])
    ):
        return Repeats(erratic=True)
    # At one shape alone, it may be that shape's fault.
    return Repeats(frozenset(excused), bool(steady or mixed) and mixed + marginal > max(steady, 1))
