"""When a fault of fp32 counts against an fp16 engine that is within its gate."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from shapesweep.analysis.findings import Findings
from shapesweep.analysis.verdicts import judge, judge_all
from shapesweep.reporting.bulletins import Bulletins
from shapesweep.store.sweeps import Cost, History, Lane, Rounding
from shapesweep.store.trials import Measurement, Probe
from tests.synthetic import attempt_of, plan_of, space_of

SIZES = (1, 8, 64, 256)
NOISE = {"fp32": 1e-6, "fp16": 1e-3}


def both_precisions():
    plan = plan_of(space_of(n=(1, 256)))
    return replace(plan, lanes=(*plan.lanes, Lane("b", "fp16", "1", "fp16", "strong")))


def attempt(name, precision, errors):
    noise = NOISE[precision]
    measured = (Measurement("y", each, noise=noise, excess=each / (6 * noise)) for each in errors)
    probes = tuple(Probe((size,), "", (each,)) for size, each in zip(SIZES, measured, strict=True))
    return replace(attempt_of(name, 1, 256), precision=precision, probes=probes)


@pytest.mark.parametrize(
    ("fine", "coarse", "status"),
    [
        ([4e-3] * 4, [4e-3, 5e-3, 4e-3, 1e-3], "inaccurate"),
        ([1e-6, 4e-3, 4e-3, 4e-3], [1e-3, 4e-3, 5e-3, 4e-3], "inaccurate"),  # As attention over one token.
        ([1e-6, 1e-6, 4e-3, 4e-3], [1e-3, 1e-3, 5e-3, 4e-3], "inaccurate"),
        ([1e-6, 1e-6, 1e-6, 3e-3], [1e-3, 1e-3, 1e-3, 3e-3], "verified"),  # One shape may be chance.
        ([1e-6, 1e-6, 3e-3, 3e-3], [3e-3] * 4, "verified"),
        ([1e-6, 4e-3, 4e-3, 4e-3], [1e-3] * 4, "verified"),  # The fault is fp32's alone.
        ([1e-6, 1e-6, 1e-6, 3e-3], [3e-3] * 4, "verified"),  # It is as far off where fp32 is right.
        ([3e-3, 0.1, 0.1, 0.1], [3e-3] * 4, "verified"),  # One shape is alike by chance.
        ([1e-3] * 4, [1e-3] * 4, "verified"),  # That much is rounding.
        ([5e-4, 5e-4, 4e-3, 4e-3], [1e-3, 1e-3, 4e-3, 4e-3], "inaccurate"),  # Too small to show at two.
        ([5e-4, 5e-4, 5e-4, 4e-3], [1e-3, 1e-3, 1e-3, 4e-3], "verified"),
    ],
)
def test_it_counts_against_every_engine_of_the_precision_or_none(fine, coarse, status):
    plan = both_precisions()
    attempts = attempt("a", "fp32", fine), attempt("b", "fp16", coarse), attempt("c", "fp16", coarse)
    trials = judge_all(History(plan, {each.trial: [each] for each in attempts}))
    assert [each.status for each in trials] == ["inaccurate", status, status]
    assert all(set(each.shapes.values()) == {status} for each in trials[1:])


def test_a_fault_that_both_precisions_see_leaves_the_narrower_profile():
    errors = [1e-6, 1e-6, 0.1, 0.1]
    narrow = attempt("c", "fp16", [1e-3] * 4)
    attempts = (
        attempt("a", "fp32", errors),
        attempt("b", "fp16", errors),
        replace(narrow, probes=narrow.probes[:2]),
    )
    trials = judge_all(History(both_precisions(), {each.trial: [each] for each in attempts}))
    assert [each.status for each in trials] == ["inaccurate", "inaccurate", "verified"]


@pytest.mark.parametrize(
    ("fine", "coarse", "status"),
    [
        ([1e-6, 1e-6, 2.5e-3, 2.5e-3], [1e-3, 1e-3, 2.5e-3, 2.5e-3], "verified"),
        ([1e-6, 1e-6, 5.5e-3, 5.5e-3], [2.5e-3, 2.5e-3, 5.5e-3, 5.5e-3], "inaccurate"),
    ],
)
def test_rounding_that_is_worse_at_some_shapes_counts_neither_way(fine, coarse, status):
    plan = both_precisions()
    plan = replace(plan, roundings={plan.lanes[1].name: Rounding((Cost("y", 2.5e-3, least_error=1e-3),))})
    attempts = attempt("a", "fp32", fine), attempt("b", "fp16", coarse)
    assert judge_all(History(plan, {each.trial: [each] for each in attempts}))[1].status == status


def test_a_nan_beside_the_fault_does_not_hide_it():
    fine = attempt("a", "fp32", [4e-3] * 4)
    nan = Probe((256,), "", (Measurement("y", nonfinite=1),))
    attempts = (
        replace(fine, probes=(*fine.probes[:3], nan)),
        replace(fine, trial="narrow", probes=fine.probes[:1]),
        attempt("b", "fp16", [1e-3, 4e-3, 4e-3, 4e-3]),
    )
    trials = judge_all(History(both_precisions(), {each.trial: [each] for each in attempts}))
    assert [each.cause for each in trials] == ["nonfinite", "mismatch", "mismatch"]


def test_a_shared_fault_is_told_apart_from_the_precisions_own():
    errors = [1e-6, 4e-3, 4e-3, 0.1]
    wide = attempt("b", "fp16", errors)
    attempts = attempt("a", "fp32", errors), wide, replace(wide, trial="c", probes=wide.probes[:3])
    findings = Findings(History(both_precisions(), {each.trial: [each] for each in attempts}))
    patterns = {group.example.id: group.pattern for group in findings.groups}
    assert patterns["c"] == "as those of a finer precision do"
    assert "256" in patterns["b"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("fine", "doubted"), [([4e-3] * 4, True), ([1e-6, 4e-3, 4e-3, 4e-3], True), ([1e-6] * 4, False)]
)
def test_progress_warns_of_what_the_summary_may_take_back(fine, doubted, order):
    plan, lines = both_precisions(), []
    bulletins = Bulletins(plan, SimpleNamespace(tell=lines.append))
    for each in [attempt("a", "fp32", fine), attempt("b", "fp16", [4e-3] * 4)][::order]:
        bulletins.so_far(each)
        bulletins.settled(judge([each], plan), confirmed=True)
    last = [line for line in lines if line.startswith("fp16")][-1]
    assert last.endswith("may hide the fault that fp32 shows" if doubted else "(confirmed)")


def test_one_faint_draw_does_not_clear_a_model_of_one_shape():
    attempts = [attempt(name, name, [4e-3, 4e-3, 4e-3, 1.9e-3]) for name in NOISE]
    redrawn = {
        each.trial: [
            replace(each, probes=tuple(replace(p, point=(8,), case=f"#{p.point[0]}") for p in each.probes))
        ]
        for each in attempts
    }
    assert [each.status for each in judge_all(History(both_precisions(), redrawn))] == ["inaccurate"] * 2
