"""The one decision, on made-up calls."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shapesweep.analysis.findings import Findings
from shapesweep.judge import policy
from shapesweep.judge.decision import at_shape
from shapesweep.judge.evidence import Evidence
from shapesweep.judge.gates import Gate
from shapesweep.judge.trials import judge
from shapesweep.shapes import cases
from shapesweep.shapes.profiles import Box
from shapesweep.store.sweeps import History, Tolerances
from shapesweep.store.trials import Call, CallOrder, Failure, Measurement, Probe
from tests.synthetic import attempt_of, measured, plan_of, space_of

SPACE = space_of(n=(0, 100))
PLAN = plan_of(SPACE, precisions=("fp32", "fp16"), stateless=True)
TIE = {"jumpy": True, "jump": 1.0}


def drawn(size, *excesses, **fields):
    """Draws of data at one shape, with errors in gates."""
    return [
        Probe((size,), cases.redrawn("", draw), (measured(excess / 100, **fields),))
        for draw, excess in enumerate(excesses)
    ]


RIGHT = [probe for size in range(20) for probe in drawn(size, 0.2)]


def judged(probes, precision="fp32", plan=PLAN):
    return judge([attempt_of("t", 0, 100, precision=precision, probes=tuple(probes))], plan)


@pytest.mark.parametrize(
    ("probes", "rule"),
    [
        (drawn(30, 1.5, *[0.3] * 8), "right"),
        (drawn(30, 1.5, 1.2, 1.2, *[0.3] * 6), "right"),
        (drawn(30, 1.5, 1.2, 1.2, 1.2, *[0.3] * 5), "data"),
        (drawn(30, 1.5, 1.5, 1.5, 1.5), "rate"),
        (drawn(30, 1.5), "rate"),
        (drawn(30, 50, 50), "failed"),
        (drawn(30, 50, *[0.3] * 8), "data"),
        (drawn(30, 50, *[0.3] * 8, **TIE), "right"),
        (drawn(30, 50, *[0.3] * 8, jumpy=True, jump=1e-3), "data"),
        (drawn(30, 50, 50, 50, 50, 0.3, **TIE), "data"),
        (drawn(30, 0.3) + drawn(30, 50), "intermittent"),
    ],
    ids=[
        *("barely", "barely, at the cap", "barely, too often", "always barely", "barely, and no fresh draw"),
        *(
            "always",
            "on one draw",
            "at a tie",
            "behind a choice with a clear margin",
            "at a tie too often",
            "by luck",
        ),
    ],
)
def test_what_fresh_draws_decide_at_one_shape(probes, rule):
    assert judged(RIGHT + probes).by_shape[30,].rule == rule


@pytest.mark.parametrize("fields", [TIE, {"jumpy": True}])
def test_an_engine_that_is_wholly_off_at_half_its_shapes_is_not_excused_by_ties(fields):
    wrong = [probe for size in range(30, 50) for probe in drawn(size, 100, *[0.2] * 8, **fields)]
    trial = judged(RIGHT + wrong)
    assert (trial.status, trial.condemns) == ("inaccurate", True)


@given(st.lists(st.sampled_from([0.2, 1.5, 50]), min_size=20, max_size=20), st.booleans())
def test_its_needs_end_and_no_call_beyond_doubt_passes(excesses, at_tie):
    evidence = Evidence(Gate(Tolerances(), "fp32"), attempt_of("t", 0, 100).profile, stateless=True)
    by_case = {each.case: each for each in drawn(5, *excesses, **(TIE if at_tie else {}))}
    evidence.add(by_case[""])
    while (decision := at_shape(evidence, (5,))).needs:
        evidence.add(by_case[decision.needs[0].calls[-1].case])
        assert len(evidence.calls) <= 2 * policy.DRAWS
    errors = {each.call: each.probe.measurements[0].error for each in evidence.calls}
    wrong = [each for each in errors.values() if each > 0.01]
    if decision.status == "verified":
        assert at_tie or max(errors.values()) < policy.NEAR * 0.01
        assert len(wrong) <= 1 + policy.RATE * policy.DRAWS and (not wrong or len(errors) > policy.DRAWS)
    else:
        assert decision.witnesses and wrong


@given(st.floats(0.031, 0.5), st.floats(0.5, 4))
def test_below_fp32_an_error_above_the_limit_is_no_pass_even_within_the_noise(error, times):
    probes = [Probe((size,), "", (measured(error, error / times),)) for size in range(20)]
    assert judged(probes, "fp16").status == "inaccurate"


def test_rounding_beyond_the_limit_names_the_tolerance_that_accepts_it():
    probes = [Probe((size,), "", (measured(0.117, 0.04),)) for size in range(20)]
    trial = judged(probes, "fp16")
    assert trial.cause == "precision" and "0.12" in trial.message and "--tolerance 0.12" in trial.message
    assert judged(probes, "fp16", replace(PLAN, tolerances=Tolerances(0.12))).status == "verified"


def verdicts(attempts, *sizes, precision=None, plan=PLAN):
    safe = Findings(History(plan, {each.trial: [each] for each in attempts}, ())).safe
    return [safe.check((1, size), precision).verdict for size in sizes]


@pytest.mark.parametrize(
    ("told", "expected"),
    [
        (range(1), ["builds", "builds", "builds"]),
        (range(60), ["safe", "safe", "unknown"]),
        ([size for size in range(100) if size != 80], ["safe", "safe", "safe"]),
    ],
)
def test_each_output_needs_its_own_evidence(told, expected):
    probes = tuple(
        Probe(
            (n,),
            "",
            (measured(0), measured(0, output="z") if n in told else Measurement("z", blind="constant")),
        )
        for n in range(101)
    )
    assert verdicts([attempt_of("t", 0, 100, probes=probes)], 0, 30, 80, precision="fp32") == expected


def at(name, precision, errors, high=100):
    noise = {"fp32": 1e-6, "fp16": 1e-3}[precision]
    probes = tuple(Probe((size,), "", (measured(error, noise),)) for size, error in errors.items())
    return attempt_of(name, 0, high, precision=precision, probes=probes)


@pytest.mark.parametrize(
    ("coarse", "expected"),
    [
        ({8: 1e-3}, ["unknown", "unknown"]),
        ({8: 1e-3, 64: 1e-3}, ["safe", "safe"]),
        ({8: 1e-3, 64: 4e-3}, ["unsafe", "unsafe"]),
    ],
    ids=["never ran it", "is free of it", "could not have shown it"],
)
def test_a_failure_in_fp32_must_be_cleared_in_fp16(coarse, expected):
    attempts = at("a", "fp32", {8: 1e-6, 64: 4e-3}), at("b", "fp16", coarse)
    assert verdicts(attempts, 8, 64, precision="fp16") == expected


@pytest.mark.parametrize(
    ("fault", "replay", "expected"),
    [
        (drawn(40, 50), drawn(40, 2), "safe"),
        (drawn(40, 1, nonfinite=1), drawn(40, 2), "safe"),
        (drawn(40, 3.5), drawn(40, 2), "unsafe"),
        (drawn(40, 50), drawn(40, 24, **TIE), "unsafe"),
        (drawn(40, 1, nonfinite=1), drawn(40, 100, **TIE), "unsafe"),
    ],
)
def test_a_doubtful_replay_clears_a_fault_only_near_its_gate_and_far_below_the_fault(fault, replay, expected):
    wrong = attempt_of("a", 0, 100, probes=(*drawn(8, 0.2), *fault))
    fresh = drawn(40, *[0.2] * (policy.DRAWS + 1))[1:]
    cured = attempt_of("b", 0, 50, probes=(*drawn(8, 0.2), *replay, *fresh))
    assert verdicts([wrong, cured], 40, precision="fp32") == [expected]


@pytest.mark.parametrize(("before", "expected"), [(0.2, "safe"), (3.5, "unsafe")])
def test_each_output_of_a_doubtful_replay_is_held_to_its_own_failure(before, expected):
    def both(size, *pairs):
        return [
            Probe((size,), cases.redrawn("", draw), (measured(y / 100), measured(z / 100, output="z")))
            for draw, (y, z) in enumerate(pairs)
        ]

    wrong = attempt_of("a", 0, 100, probes=(*both(8, (0.2, 0.2)), *both(40, (50, before))))
    replays = both(40, (0.2, 2.9), *[(0.2, 0.2)] * policy.DRAWS)
    cured = attempt_of("b", 0, 50, probes=(*both(8, (0.2, 0.2)), *replays))
    assert verdicts([wrong, cured], 40, precision="fp32") == [expected]


def test_replays_that_flicker_do_not_clear_a_fault_that_came_and_went():
    wrong = attempt_of("a", 0, 100, precision="fp16", probes=(*drawn(40, 0.2), *drawn(40, 50)))
    flickering = (*drawn(40, 0.2), *drawn(40, 2.9)) * (policy.REPLAYS // 2)
    cured = attempt_of("b", 0, 50, probes=(*flickering, *drawn(40, *[0.2] * (policy.DRAWS + 1))[1:]))
    assert verdicts([wrong, cured], 40, precision="fp32") == ["unsafe"]


def test_fresh_draws_do_not_excuse_a_crash_that_followed_doubtful_numbers():
    first, *fresh = drawn(40, 1.5, *[0.2] * policy.DRAWS)
    crashed = replace(first, failure=Failure("time", "crashed"))
    assert judged([*RIGHT, crashed, *fresh]).status == "crashed"


def test_a_neighbour_of_harm_is_begun_with_flags_that_it_takes_and_followed_by_a_call():
    def ran(size, case, sequence, error=2e-3):
        return Probe((size,), case, (measured(error),), sequence=sequence)

    def owed(*probes):
        spoils = CallOrder((Call((1,), ""), Call((100,), "")), Box((0,), (9,)))
        calls = ran(1, "", 0), ran(100, "", 0, 0.5), ran(1, "", 1), ran(100, "", 1, 0.5), ran(100, "", 2)
        own = ran(100, "", 0), ran(50, "f=1", 0), ran(20, "f=0", 0), *probes
        attempts = (
            attempt_of("a", 0, 100, probes=calls, call_order=spoils),
            attempt_of("b", 10, 100, probes=own),
        )
        findings = Findings(History(plan_of(SPACE), {each.trial: [each] for each in attempts}, ()))
        standing = findings.standing_of(trial := findings.by_id["b"])
        firsts = [each[0] for each in standing.debts(trial.profile, 0, trial).sequences]
        assert standing.confirmed(trial) != bool(firsts)
        return firsts

    assert owed() == [Call((10,), "f=1")]
    assert owed(Probe((10,), "f=1", invalid="no", sequence=1)) == [Call((10,), "")]
    assert owed(ran(10, "f=1", 1), ran(10, "f=1#1", 1)) == [Call((10,), "f=1")]
    assert owed(ran(10, "f=1", 1), ran(50, "f=1", 1)) == []


def test_a_fault_that_both_precisions_see_leaves_the_narrower_profile():
    wide = [at(name, name, {8: 1e-6, 64: 0.5}) for name in ("fp32", "fp16")]
    assert verdicts([*wide, at("c", "fp16", {8: 1e-3}, high=32)], 8, 64, precision="fp16") == [
        "safe",
        "unsafe",
    ]


def test_one_intermittent_engine_rules_out_every_profile_with_its_settings():
    lucky = attempt_of("a", 0, 50, probes=tuple(RIGHT))
    unlucky = attempt_of("b", 60, 100, probes=(*drawn(70, 0.2), *drawn(70, 50)))
    assert verdicts([lucky, unlucky], 5, precision="fp32") == ["unsafe"]


def test_a_call_that_was_wrong_after_others_is_cleared_only_by_the_same_sequence():
    plan, small, large = plan_of(SPACE), drawn(1, 0.2), drawn(9, 0.2)
    spoiled = attempt_of("a", 0, 100, probes=(*small, *drawn(9, 50)))
    others = [attempt_of("b", 0, 50, probes=tuple(calls)) for calls in (large + small, small + large)]
    assert [verdicts([spoiled, each], 9, plan=plan) for each in others] == [["unsafe"], ["safe"]]


def test_a_replay_adds_nothing_to_an_engine_s_memory():
    built = attempt_of("t", 1, 8, {8: 0}, engine_bytes=9000, weights_bytes=1000, device_bytes=500)
    replayed = replace(built, weights_bytes=None)
    assert judge([built, replayed], PLAN).memory == judge([built], PLAN).memory
    assert judge([replayed], PLAN).memory == judge([built], PLAN).memory + 8000


def test_memory_has_what_loading_adds_where_engines_run_and_is_the_builder_s_figure_elsewhere():
    built = attempt_of("t", 1, 8, weights_bytes=1000, device_bytes=500, overhead_bytes=70)
    buffers = sum(PLAN.tensor_bytes((8,)))
    assert judge([built], PLAN).memory == 1570 + buffers
    assert judge([built], plan_of(SPACE, cannot_run="no GPU")).memory == 1500 + buffers
