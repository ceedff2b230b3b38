"""From numbers to verdicts, and from verdicts to what `check` says."""

import subprocess
import sys

import numpy as np
import pytest

from shapesweep.analysis import patterns
from shapesweep.analysis.findings import Findings
from shapesweep.errors import UsageError
from shapesweep.judge.gates import Gate
from shapesweep.judge.trials import judge
from shapesweep.measure import metrics
from shapesweep.measure.matching import Choice, Expected
from shapesweep.measure.noise import compare
from shapesweep.shapes.profiles import Profile
from shapesweep.shapes.rules import Period, Rule
from shapesweep.shapes.safe import SafeRanges
from shapesweep.store.sweeps import History, Tolerances
from shapesweep.store.trials import Failure, Measurement
from tests.support import ENVIRONMENT
from tests.synthetic import attempt_of, plan_of, space_of

GATE = Gate(Tolerances(), "fp32")
THRESHOLD = Choice("threshold", (), ("y",))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def changed(array, where, value):
    array = array.copy()
    array[where] = value
    return array


def passes(got, want, *choices, **known):
    got, want = (each if isinstance(each, dict) else {"y": each} for each in (got, want))
    found = compare(got, Expected(want, choices=choices, **known), {})
    return {GATE.output_status(each) for each in found} == {"verified"}


@pytest.mark.parametrize("scale", [1e-20, 1, 1e5, 1e20])
def test_noise_passes_and_faults_do_not_at_any_scale(scale):
    want = normal(4, 5000) * np.float32(scale)
    assert passes(want * (1 + 1e-3 * normal(4, 5000, seed=1)), want, batch=4)
    faults = [
        want * 1.05,
        want[::-1],
        want[:, 1:],
        changed(want, 3, want[0]),
        changed(want, (0, 0), scale * 9),
    ]
    faults += [changed(want, (3, -1), value) for value in (np.nan, np.inf)]
    assert not any(passes(got, want, batch=4) for got in faults)


def test_a_faint_row_is_judged_on_its_own_scale():
    want = normal(2, 100) * np.float32([[1], [0.02]])
    assert not passes(changed(want, 1, want[1] * 1.2), want, batch=2)


@pytest.mark.parametrize("fill", [-1e4, -3.4e38, -np.inf])
def test_masked_scores_neither_drown_a_fault_nor_raise_an_alarm(fill):
    want = changed(normal(100), slice(50, None), fill)
    got = changed(want, slice(50, None), -65504)
    assert passes(got, want)
    assert not passes(changed(got, 0, 5), want)
    assert metrics.measure("y", changed(got, 99, -1), want).error >= 1


@pytest.mark.parametrize("level", [-1e4, -2e4, -1e5, -1e9])
def test_large_values_beside_small_ones_are_compared(level):
    want = changed(normal(8, 5), (..., 0), level + 50 * normal(8, seed=1))
    assert passes(want * (1 + 1e-4 * normal(8, 5, seed=2)), want)
    assert not any(passes(changed(want, (..., 0), want[:, 0] * each), want) for each in (0.95, 2.0, 4.0))
    assert passes(changed(want, (..., 0), -np.inf), want) == (level < -65504)


def test_a_useless_scale_lets_nothing_through():
    assert not passes(np.ones(3), np.zeros(3), typical={"y": np.nan})


def test_outputs_that_prove_nothing_are_not_verified():
    arrays = {"empty": np.zeros(0), "constant": np.ones(9), "non-finite": np.full(9, np.nan), "": normal(9)}
    assert [metrics.blindness(each) for each in arrays.values()] == list(arrays)
    assert GATE.output_status(Measurement("y", blind="constant")) == "inconclusive"


def test_integers_are_exact_unless_they_come_from_a_threshold():
    want = normal(64, 64) > 0
    flipped = changed(want, (0, 0), not want[0, 0])
    assert not passes(flipped, want)
    assert passes(flipped, want, THRESHOLD)


def test_a_flip_may_give_a_rare_label_but_no_quantity_far_beyond_the_right_ones():
    assert passes(changed(labels := (normal(128, 128) > 0).astype(np.int64), (0, 0), 90), labels, THRESHOLD)
    want = np.abs(30 * normal(128, 128)).astype(np.int64)
    assert passes(changed(want, (0, 0), want.max() + 1), want, THRESHOLD)
    assert not passes(changed(want, (0, 0), 777), want, THRESHOLD)


def test_a_sparse_mask_that_comes_out_empty_is_wrong():
    want = normal(128, 128) > 2.7
    assert want.mean() < 0.01
    assert not passes(np.zeros_like(want), want, THRESHOLD)


@pytest.mark.parametrize(("dtype", "blank"), [(np.uint8, 255), (np.int64, -1)])
def test_an_unwritten_column_of_a_mask_is_wrong(dtype, blank):
    want = normal(8, 512) > 0
    assert not passes(changed(want.astype(dtype), (..., -1), blank), want, THRESHOLD)


def test_an_image_in_bytes_may_be_rounded_either_way():
    exact = np.clip(128 + 50 * normal(64, 64), 1, 254)
    want, got = exact.astype(np.uint8), (exact + 0.1 * normal(64, 64, seed=1)).astype(np.uint8)
    assert (got != want).mean() > 0.05
    assert passes(got, want)
    assert not passes(changed(got, (0, 0), 0), want)
    assert not passes(np.roll(got, 1), want)


def test_a_lost_mask_is_caught_below_the_gate():
    want = normal(500)
    unmasked = want + 0.005 * normal(500, seed=1)
    expected = Expected({"y": want}, unmasked={"y": unmasked})
    found = (compare({"y": got}, expected, {})[0] for got in (unmasked, want + 0.005 * normal(500, seed=2)))
    assert [GATE.rule(each).status == "inaccurate" for each in found] == [True, False]


class TestTopK:
    """Forty of sixty boxes, with near-ties at ranks 3 and 4 and at the cut."""

    scores = np.linspace(1, 0, 60, dtype=np.float32)
    scores[[4, 40]] = scores[[3, 39]] - 1e-5
    boxes, right = normal(60, 4), np.arange(40)

    def passes(self, picks, spoil=lambda boxes: boxes):
        choice = Choice("TopK", ("i",), ("boxes",), self.right[None], self.scores[None])
        got = {"i": picks[None], "boxes": spoil(self.boxes[picks])[None]}
        return passes(got, {"i": self.right[None], "boxes": self.boxes[None, :40]}, choice)

    def test_near_ties_may_swap(self):
        assert self.passes(changed(self.right, [3, 4, 39], [4, 3, 40]))

    @pytest.mark.parametrize(("ranks", "picks"), [([0, 9], [9, 0]), (39, 59), (4, 3), (39, -1)])
    def test_wrong_picks_are_caught(self, ranks, picks):
        assert not self.passes(changed(self.right, ranks, picks))

    @pytest.mark.parametrize(("rows", "value"), [(7, 0.5), (39, 0), (39, np.nan), (39, 1e4), ((..., 2), 0.1)])
    def test_wrong_boxes_are_caught_behind_a_swap(self, rows, value):
        assert not self.passes(changed(self.right, [3, 4], [4, 3]), lambda boxes: changed(boxes, rows, value))


@pytest.mark.parametrize("lead", [(), (1,)])
def test_detections_may_come_in_any_order(lead):
    want = normal(*lead, 12, 6)
    choice = Choice("NonMaxSuppression", (), ("y",), np.zeros((12, 3)))
    assert passes(want[..., ::-1, :], want, choice)
    assert not passes(changed(want, (..., 5, 0), 2)[..., ::-1, :], want, choice)
    assert not passes(want[..., :6, :], want, choice)


def test_tolerances_by_output():
    gate = Gate(Tolerances(0.1, {"box*": 0.5, "boxes": 0.2}, ("aux_*",)), "fp32")
    assert [gate.limit(name) for name in ("y", "box", "boxes", "aux_1")] == [0.1, 0.5, 0.2, None]


SPACE = space_of(h=(1, 64))
BY_8 = Rule(SPACE.envelope, (Period("h", 8, frozenset({0})),), confirmed=True)
CRASH = Failure("build", "crashed", signal="SIGSEGV")


def found(*attempts, rule=None, **options):
    history = History(plan_of(SPACE, rule, **options), undone=())
    for attempt in attempts:
        history.attempts.setdefault(attempt.trial, []).append(attempt)
    return Findings(history)


def verdicts(safe, *sizes):
    return [safe.check((1, size)).verdict for size in sizes]


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"errors": {1: 1e-3, 64: 1e-3}}, "verified"),
        ({"errors": {1: 1e-3, 64: 0.02}}, "inaccurate"),
        ({}, "built"),
        ({"failure": Failure("build", "refused")}, "build_failed"),
        ({"failure": Failure("load", "refused")}, "run_failed"),
        ({"failure": Failure("build", "timeout")}, "timeout"),
        ({"errors": {1: 0.0}, "failure": CRASH}, "crashed"),
    ],
)
def test_statuses_and_what_is_recommended(fields, status):
    findings = found(attempt_of("a", 1, 64, **fields))
    assert findings.trials[0].status == status
    assert bool(findings.safe.check((1, 9))) == findings.wholly_verified == (status == "verified")


@pytest.mark.parametrize(
    ("first", "cause"), [({"failure": CRASH}, "crash"), ({"errors": {64: 0.5}}, "intermittent")]
)
def test_a_failure_that_does_not_repeat_stands(first, cause):
    findings = found(attempt_of("a", 1, 64, **first), attempt_of("a", 1, 64, {64: 0.0}))
    assert findings.trials[0].cause == cause and not findings.usable


def test_an_engine_that_never_ran_only_builds():
    assert verdicts(found(attempt_of("a", 8, 32), cannot_run="no GPU").safe, 9, 33) == ["builds", "unknown"]
    warned = attempt_of("a", 8, 32, warnings=("Profile kMIN values are not self-consistent.",))
    assert not found(warned, cannot_run="no GPU").usable


def test_a_size_that_failed_elsewhere_must_be_tried_before_it_is_safe():
    wrong = attempt_of("a", 1, 64, {20: 0.5, 64: 0.0})
    assert verdicts(found(wrong, attempt_of("b", 1, 32, {32: 0.0})).safe, 20) == ["unsafe"]
    assert verdicts(found(wrong, attempt_of("b", 1, 32, {20: 0.0})).safe, 20) == ["safe"]


def test_an_unconfirmed_rule_speaks_only_for_what_was_tested():
    rule = Rule(SPACE.envelope, accepted=frozenset({(8,), (64,)}), rejected=frozenset({(9,)}))
    safe = found(attempt_of("a", 8, 64, {64: 0.0}), rule=rule).safe
    assert verdicts(safe, 8, 9, 10) == ["safe", "unsafe", "unknown"]


def pattern(*trials):
    return patterns.of_shapes(["h"], [judge([each], plan_of(SPACE)) for each in trials], [])


@pytest.mark.parametrize(
    ("wrong", "words"),
    [({5, 6, 7, 9}, "5, 6, 7 or 9"), (range(5, 41, 2), "odd"), (range(30, 41), "30 or more")],
)
def test_a_pattern_is_one_that_the_data_bears_out(wrong, words):
    assert (
        pattern(attempt_of("a", 4, 40, {h: float(h in wrong) for h in range(4, 41)})) == f"when h is {words}"
    )


def test_wrong_above_opt():
    trials = [attempt_of(str(opt), 1, 8, {h: float(h > opt) for h in range(1, 9)}, opt) for opt in (2, 4)]
    assert pattern(*trials) == "above opt on h"


def test_what_failed_profiles_share():
    failing, working = (
        [Profile((low,), (high,), (high,)) for low, high in spans]
        for spans in ([(32, 256), (64, 128)], [(32, 100), (101, 256)])
    )
    assert patterns.of_profiles(["h"], failing, working) == "when the range of h crosses from 100 to 101"


@pytest.fixture
def saved(tmp_path):
    attempts = (attempt_of("a", 8, 32, {8: 0.0, 32: 0.0}), attempt_of("b", 48, 64, failure=CRASH))
    safe = found(*attempts, rule=BY_8).safe
    (tmp_path / "safe.json").write_text(safe.to_json())
    return safe


def test_safe_json_reads_back_and_checks(saved, tmp_path):
    safe = SafeRanges.load(tmp_path)
    assert safe == saved
    assert verdicts(safe, 8, 16, 17, 40, 56, 72) == ["safe", "safe", "unsafe", "unknown", "unsafe", "unknown"]
    assert [safe.check((1, h)).tested for h in (8, 16)] == [True, False]
    assert [safe.check((1, h)).nearest for h in (1, 17, 33)] == ["x:1x8", "x:1x24", None]
    assert safe.check("2x8").verdict == safe.check("1x8x8").verdict == "unsafe"


@pytest.mark.parametrize(("text", "words"), [('{"format": 99}', "Upgrade"), ('{"for', "not a safe.json")])
def test_other_files_are_no_safe_json(tmp_path, text, words):
    (tmp_path / "safe.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        SafeRanges.load(tmp_path)


def test_a_service_needs_only_the_standard_library(saved):
    script = (
        "import sys; from shapesweep import SafeRanges; print(SafeRanges.load('.').check('1x9').nearest,"
        "*{'numpy', 'pandas', 'onnx', 'onnxruntime', 'typer'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], env=ENVIRONMENT).split() == [b"x:1x16"]
