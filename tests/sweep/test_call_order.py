"""Faults that depend on what a context was called with before, on a backend that has a memory."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shapesweep
from shapesweep.judge import policy
from shapesweep.planning import call_order, sequences
from shapesweep.shapes.profiles import Box
from shapesweep.store.trials import Call
from tests.models.cases import Net
from tests.support import ENVIRONMENT, cli, prose, save
from tests.synthetic import space_of

pytestmark = pytest.mark.slow

QUICK = ["--backend", "memory", "--precision", "fp32", "--probe-budget", "1", "--max", "4x3x64x64"]


@pytest.fixture
def command(package, tmp_path):
    def run(fault, *arguments):
        more = {"PYTHONPATH": str(package), "MEMORY_FAULT": fault, "MEMORY_MARKER": str(tmp_path / "marker")}
        done = cli(*arguments, env={**ENVIRONMENT, **more})
        assert done.returncode in (0, 1), done.stderr
        return done

    return run


@pytest.fixture
def swept(command, model):
    def run(fault, *flags, path=None):
        command(fault, "run", path or model("first_shape"), *QUICK, "--out", "run", *flags)
        return shapesweep.load("run")

    return run


def verdict(result, n, h, w):
    return result.safe.check((n, 3, h, w)).verdict


def test_a_harmful_first_shape_is_found_left_out_and_cured_by_a_warm_up(swept):
    result = swept("tiny first", "--min", "1x3x8x8")
    assert set(result.trials.cause.dropna()) == {"call_order"} and not result.trials.flaky.any()
    assert "after a first call with n 1, h 8..15, w 8..15" in prose(result)
    for n, h, w in itertools.product((1, 2, 4), (8, 15, 16, 64), (8, 15, 16, 64)):
        assert verdict(result, n, h, w) == ("unsafe" if n == 1 and max(h, w) < 16 else "safe")
    assert "runs it first" in result.safe.check("1x3x9x9").reason
    (target,) = result.safe.targets
    assert target.warm_ups[0].point == (4, 64, 64) and "warm-up call at x:4x3x64x64" in prose(result)
    trial = result.findings.by_id[target.warm_ups[0].trial]
    assert len(trial.call_order.calls) == 2 and trial.call_order.calls in trial.sequences


def test_a_fault_of_two_precisions_is_told_once(swept):
    words = prose(swept("tiny first", "--precision", "fp16", "--grid", "exact"))
    assert words.count("engines go wrong") == 1 and "fp32, fp16: engines go wrong after a first call" in words


def test_a_profile_that_began_early_still_starts_a_context_next_to_the_harmful_shapes(swept):
    result = swept("next to tiny", "--max", "4x3x128x128", "--jobs", "8", "--max-builds", "3")
    assert verdict(result, 3, 16, 16) == "unsafe"


def test_a_fault_of_the_shape_starts_no_profile_above_the_corner(swept):
    result = swept("large", "--max", "4x3x128x128", "--jobs", "8", "--max-builds", "3")
    assert not any(
        each.profile.min == (1, 16, 16) for each in result.findings.trials if each.attempt.thorough
    )
    assert verdict(result, 4, 128, 128) == "unsafe"


@pytest.mark.parametrize(
    ("stage", "flags"), [("close", ()), ("time", ()), ("time at batch 2 or 3", ("--latency",))]
)
def test_a_crash_on_the_context_that_is_timed_counts(swept, monkeypatch, stage, flags):
    monkeypatch.setitem(ENVIRONMENT, "CRASH_IN", stage)
    result = swept("none", "--grid", "exact", *flags)
    assert list(result.trials.status) == ["crashed"] and not result.ok


def test_one_axis_at_its_minimum_is_enough(swept):
    result = swept("low first")
    assert [verdict(result, *point) for point in ((3, 15, 60), (1, 8, 8), (1, 16, 8))] == [
        "unsafe",
        "unsafe",
        "safe",
    ]


def test_a_shape_that_is_wrong_only_as_a_first_call(swept):
    result = swept("cold", "--grid", "exact")
    assert list(result.trials.cause) == ["call_order"] and "as a first call" in prose(result)
    assert verdict(result, 1, 12, 15) == "unsafe"


def test_a_fault_on_a_repeated_shape_leaves_nothing_safe(swept):
    result = swept("same twice", "--max-builds", "20")
    assert "call_order" in set(result.trials.cause) and not result.ok


def test_a_fault_that_does_not_come_again_is_intermittent(swept):
    result = swept("once", "--jobs", "1")
    assert set(result.trials.cause.dropna()) == {"intermittent"} and not result.ok
    assert "intermittent" in result.safe.check("2x3x32x32").reason


def test_a_first_call_that_is_wrong_at_times_is_left_out_if_it_spoils_later_ones(swept):
    """As with YOLOv8n in fp16."""
    result = swept("tiny first, once itself", "--jobs", "1")
    assert set(result.trials.cause.dropna()) == {"call_order"}
    assert [verdict(result, 1, size, size) for size in (8, 16)] == ["unsafe", "safe"]


def test_and_is_intermittent_if_it_spoils_none(swept):
    result = swept("cold once", "--jobs", "1")
    assert set(result.trials.cause.dropna()) == {"intermittent"} and not result.ok


def test_a_later_call_that_came_and_went_is_not_cleared_by_one_replay(swept):
    """Bad luck can look like a harmful first call."""
    result = swept("tiny first, mostly", "--jobs", "1")
    assert set(result.trials.cause.dropna()) == {"call_order"}
    assert result.safe.targets[0].profiles[0].calls >= policy.REPLAYS


def test_a_right_engine_is_confirmed_in_every_order(swept):
    result = swept("none", "--grid", "exact")
    (trial,) = result.findings.trials
    firsts = {calls[0].point for calls in trial.sequences}
    assert {(1, 8, 8), (4, 64, 64), (1, 36, 36), (2, 8, 36), (2, 36, 8)} <= firsts
    assert result.ok and list(result.trials.confirmed) == [True]


def test_shapes_that_fail_on_a_later_row_are_run_on_the_confirmed_engine_and_no_other_is_confirmed(swept):
    result = swept("pinned", "--dim", "n=1..40", "--jobs", "4")
    wrong = {point for trial in result.findings.trials for point in trial.points("inaccurate")}
    (chosen,) = result.safe.targets[0].profiles
    assert len(wrong) > 8 and wrong <= chosen.passed and chosen.profile.box == result.safe.envelope.box
    first, further = result.findings.by_id[chosen.trial].attempts
    assert len({probe.sequence for probe in further.probes}) > 1
    assert [each for trial in result.findings.trials for each in trial.attempts if each.thorough] == [first]


def test_explain_names_the_node_and_fix_cures_it_with_a_warm_up(swept, command):
    g = Net()
    g.output(g.Neg(g.conv(g.Abs(g.input("x", ["n", 3, "h", "w"])), 3, 3, k=1)), 4)
    swept("tiny first", "--min", "1x3x8x8", "--grid", "exact", path=save(g))
    found = json.loads(command("tiny first", "explain", "run", "--json").stdout)
    assert [each["op"] for each in found["nodes"]] == ["Conv"] and "first ran n=1 h=8 w=8" in found["summary"]
    folder = Path(found["reproducer"]).parent
    calls = json.loads((folder / "case.json").read_text())["calls"]
    assert calls == ["before-0.npz", "inputs.npz"]
    assert [each.shape for each in np.load(folder / calls[0]).values()] == [(1, 3, 8, 8)]
    fixed = json.loads(command("tiny first", "fix", "run", "--json").stdout)
    assert (fixed["status"], fixed["model"], fixed["warm_up"]) == ("verified", None, "x:4x3x64x64")
    assert shapesweep.load(fixed["run"]).safe.check("1x3x8x8").verdict == "safe"
    assert command("tiny first", "ship", fixed["run"], "--out", "deploy").returncode == 0
    assert json.loads(Path("deploy/manifest.json").read_text())["warm_up"] == {"x": [4, 3, 64, 64]}


SPACE = space_of(batch=(1, 8), h=(8, 300), w=(8, 300))
POINTS = st.tuples(st.integers(1, 8), st.integers(8, 300), st.integers(8, 300))


@given(POINTS, POINTS, POINTS)
def test_the_harmful_box_is_found_from_any_shape_in_it(a, b, c):
    low, start, high = zip(*map(sorted, zip(a, b, c, strict=True)), strict=True)
    asked = []
    found = call_order.harmful_box(
        SPACE, SPACE.box, start, lambda p: asked.append(p) or Box(low, high).holds(p)
    )
    assert found == Box(low, high) and len(asked) == len(set(asked)) < 80


@given(st.sets(st.integers(0, 7), min_size=1, max_size=2))
def test_a_sequence_shrinks_to_the_calls_that_matter(needed):
    calls = tuple(Call((n,), "") for n in range(9))
    found = call_order.shortest(calls, lambda some: needed <= {each.point[0] for each in some[:-1]})
    assert [each.point[0] for each in found] == [*sorted(needed), 8]
    assert call_order.shortest(calls, lambda some: False) is None


@given(st.lists(POINTS, min_size=2, max_size=20, unique=True), st.integers(0, 9))
def test_the_orders_hold_every_shape_and_switch_every_flag(points, seed):
    found = sequences.covering(points, (), ["f=1", "f=0"], seed)
    assert {call for calls in found for call in calls} >= set(itertools.product(points, ["f=1", "f=0"]))
    sizes = sorted(map(np.prod, points))
    assert {sizes[0], sizes[-1]} <= {np.prod(calls[0].point) for calls in found}
    steps = {(a.case, b.case) for calls in found for a, b in itertools.pairwise(calls) if a.point == b.point}
    assert steps >= {("f=1", "f=0"), ("f=0", "f=1"), ("f=1", "f=1#9")}
