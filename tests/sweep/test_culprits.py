"""Whole sweeps of models with the structure of pretrained ones: who is blamed, and when nobody can be."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T

import shapesweep
from shapesweep.graphs.walking import Index
from tests.models.cases import Net
from tests.repair.test_fix import computes_in
from tests.support import cli, prose, save, sweep
from tests.sweep.test_known_answers import outcomes

pytestmark = pytest.mark.slow

CPU = {"backend": "onnxruntime", "probe_budget": 1}
ONE = {**CPU, "grid": "exact"}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_scores_of_zero_beside_right_boxes_are_named(model, precision):
    options = {"max": "4x8x100", "precision": precision, **ONE}
    assert outcomes(sweep(model("boxes_and_scores"), **options)) == {("verified", "")}
    result = sweep(model("boxes_no_scores"), reference_model=model("boxes_and_scores"), **options)
    assert outcomes(result) == {("inaccurate", "mismatch")}
    assert "channels 4 to 7" in prose(result)
    assert shapesweep.load(result.folder, tolerance=0.1).safe.check("2x8x100").verdict == "unsafe"


def test_a_quiet_sigmoid_is_woken_or_proves_nothing(model):
    woken = sweep(model("quiet_sigmoid"), max="2x3x32x32", precision="fp32,fp16", **ONE)
    assert outcomes(woken) == {("verified", "")} and "drawn from 0..255" in prose(woken)
    quiet = sweep(model("quiet_sigmoid"), max="2x3x32x32", range="x=0..1", **ONE)
    assert outcomes(quiet) == {("built", "")} and set(quiet.probes.status) == {"inconclusive"}
    assert "--inputs" in prose(quiet) and "probes proved nothing" in prose(quiet)
    assert quiet.safe.check("2x3x32x32").verdict != "safe"


@pytest.mark.parametrize("backend", ["onnxruntime", "tvm"])
def test_noise_near_the_gate_gets_one_verdict_whatever_the_seed(model, backend):
    pytest.importorskip(backend)
    verdicts = set()
    for seed in range(3):
        result = sweep(model("noise_near_gate"), max="8x64", precision="fp16", backend=backend, seed=seed)
        verdicts.update(result.safe.check(f"{n}x64").verdict for n in range(1, 9))
    assert verdicts == {"unsafe"}
    assert outcomes(result) == {("inaccurate", "precision")} and len(result.trials) == 1
    assert "rounding alone costs" in prose(result)


def test_a_looser_tolerance_accepts_what_rounding_costs(model):
    result = sweep(model("noise_near_gate"), max="8x64", precision="fp16", **CPU)
    assert (
        not result.ok and shapesweep.load(result.folder, tolerance=0.5).safe.check("5x64").verdict == "safe"
    )


def test_a_tolerance_under_the_noise_blames_the_precision_at_every_shape(model):
    result = sweep(model("boxes_and_scores"), max="4x8x100", precision="fp16", tolerance=1e-5, **CPU)
    assert outcomes(result) == {("inaccurate", "precision")}
    assert {result.safe.check(f"{n}x8x100").verdict for n in range(1, 5)} == {"unsafe"}


def test_no_noise_is_measured_where_no_engine_runs(model):
    result = sweep(model("noise_near_gate"), max="8x64", precision="fp32,fp16", build_only=True, **CPU)
    assert [result.safe.check("3x64", each).verdict for each in ("fp32", "fp16")] == ["builds", "builds"]
    assert not any(result.findings.plan.rounding(lane).costs for lane in result.findings.plan.lanes)


def test_an_output_of_random_length_is_inconclusive(model):
    result = sweep(model("random_length"), max="16", **ONE)
    assert outcomes(result) == {("built", "")} and set(result.probes.status) == {"inconclusive"}


@pytest.mark.parametrize("kind", ["random", "chaotic"])
def test_a_wrong_shape_fails_though_the_numbers_prove_nothing(kind):
    def net(width):
        g = Net()
        x = g.dense(g.input("x", ["n", 32]), 32, 32)
        for _ in range(8):
            x = g.Add(x, g.RandomNormalLike(x)) if kind == "random" else g.Sin(g.Mul(x, g.const(30.0)))
        rows = g.Min(g.dim(x, 0), g.ints(width))
        g.output(g.Slice(x, g.ints(0), rows), 2)
        return save(g, f"{width}.onnx")

    result = sweep(net(3), reference_model=net(4), max="4x32", precision="fp32", **ONE)
    assert outcomes(result) == {("inaccurate", "wrong_shape")}
    assert result.safe.check("4x32").verdict == "unsafe"


def test_a_chaotic_output_is_inconclusive_in_every_precision():
    g = Net()
    x = g.dense(g.input("x", ["n", 32]), 32, 32)
    for _ in range(8):
        x = g.Sin(g.Mul(x, g.const(30.0)))
    g.output(x, 2)
    assert outcomes(sweep(save(g), max="4x32", precision="fp32,fp16", **ONE)) == {("built", "")}


def test_one_dead_output_keeps_an_engine_from_being_verified():
    g = Net()
    x = g.dense(g.input("x", ["n", 16]), 16, 16)
    g.output(x, 2)
    g.output(g.Relu(g.Sub(x, g.const(100.0))), 2, "dead")
    g.output(g.Expand(g.const(1.0), g.Shape(x)), 2, "ones")
    result = sweep(save(g), max="4x16", **ONE)
    assert outcomes(result) == {("built", "")} and "output 'dead'" in prose(result)
    assert shapesweep.load(result.folder, ignore_output="dead").safe.check("4x16").verdict == "safe"


def test_a_variance_beyond_fp16_is_not_clamped(model):
    for plain in (False, True):
        result = sweep(
            model("large_variance"), max="2x3x8x8", precision="fp16", plain_conversion=plain, **ONE
        )
        assert outcomes(result) == {("verified", "")}
        types = computes_in(result.folder / result.safe.targets[0].converted)
        assert (types["Conv"], types["BatchNormalization"]) == (T.FLOAT16, T.FLOAT)


@pytest.mark.parametrize(
    ("name", "largest", "ops"),
    [
        ("layernorm_overflow", "2x8x32", "Pow"),
        ("l2_over_time", "2x200x8", "ReduceSum"),
        ("rate_branch_overflow", "2x64", "Mul"),
    ],
)
def test_nodes_near_the_limit_stay_in_fp32_and_are_listed(model, name, largest, ops):
    pytest.importorskip("tvm")
    value = {"value": "sr=16000"} if name.startswith("rate") else {}
    result = sweep(model(name), max=largest, precision="fp16", backend="tvm", grid="exact", probes=4, **value)
    assert outcomes(result) == {("verified", "")}
    kept = result.safe.targets[0].kept_in_fp32
    assert any(ops in each for each in kept) and kept[0] in prose(result)


def test_an_additive_mask_is_clamped_and_keeps_nothing_in_fp32(model):
    result = sweep(model("bert"), max="2x16", precision="fp16", probes=3, **ONE)
    assert outcomes(result) == {("verified", "")} and not result.safe.targets[0].kept_in_fp32
    assert computes_in(result.folder / result.safe.targets[0].converted)["Softmax"] == T.FLOAT16


def test_a_wrong_file_of_ours_is_blamed_on_us_and_not_offered():
    g = Net()
    g.output(g.Mul(g.input("x", ["n", 16]), g.Sub(g.const(1000.3), g.const(1000.0))), 2)
    result = sweep(save(g), max="2x16", precision="fp32,fp16", build_only=True, **ONE)
    assert outcomes(result) == {("built", ""), ("inaccurate", "conversion")}
    assert result.safe.check("1x16", "fp16").verdict == "unsafe"
    assert "our rewritten model is wrong" in prose(result)
    assert not result.safe.targets[1].converted and not list(result.folder.glob("models/*/*"))


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8"])
def test_every_conversion_is_checked_without_a_gpu(precision):
    pytest.importorskip("tensorrt_rtx")
    g, rng = Net(), np.random.default_rng(0)
    x, large = g.input("x", ["n", 16]), 1000 * rng.normal(size=(16, 16))
    g.output(g.Sub(g.MatMul(x, g.const(large + rng.normal(size=(16, 16)))), g.MatMul(x, g.const(large))), 2)
    options = {"backend": "tensorrt-rtx", "build_only": True, "grid": "exact"}
    assert outcomes(sweep(save(g), max="2x16", precision=precision, **options)) == {
        ("inaccurate", "precision")
    }


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8"])
def test_the_reference_can_run_every_conversion(model, precision):
    pytest.importorskip("tensorrt_rtx")
    options = {"backend": "tensorrt-rtx", "build_only": True, "grid": "exact"}
    result = sweep(model("bert"), max="2x16", precision=precision, **options)
    plan = result.findings.plan
    rounding = plan.rounding(plan.lanes[0])
    assert rounding is not None and not rounding.unchecked
    built = result.folder / plan.lanes[0].converted
    assert built.is_file() and built.read_bytes() != model("bert").read_bytes()


def scaled(factor, name):
    g = Net()
    g.output(g.Mul(g.dense(g.input("x", ["n", 32]), 32, 32), g.const(factor)), 2)
    return save(g, name)


def test_the_cpu_is_allowed_no_tf32_and_atol_forgives():
    options = {"reference_model": scaled(1.0, "right.onnx"), "max": "2x32", **ONE}
    result = sweep(scaled(1.001, "off.onnx"), **options)
    assert outcomes(result) == {("inaccurate", "mismatch")}
    assert cli("show", result.folder, "--atol", "0.01").returncode == 0
    assert outcomes(sweep("off.onnx", atol=0.01, **options)) == {("verified", "")}
    assert "smaller --atol" in cli("show", result.folder, "--atol", "0.001").stderr


def test_a_fault_under_the_gate_of_fp16_counts_there_when_fp32_shows_it():
    options = {"reference_model": scaled(1.0, "right.onnx"), "min": "8x32", "max": "16x32", **ONE}
    alone = sweep(scaled(1.002, "off.onnx"), precision="fp16", out="alone", **options)
    assert outcomes(alone) == {("verified", "")} and "Add fp32 to --precision" in prose(alone)
    both = sweep("off.onnx", precision="fp32,fp16", **options)
    fine, coarse = both.findings.trials
    assert outcomes(both) == {("inaccurate", "mismatch")} and f"just as in trial {fine.id}" in coarse.message
    assert both.safe.check("12x32", "fp16").verdict == "unsafe"
    assert f"has the fault of trial {fine.id}" in cli("fix", both.folder, coarse.id).stderr
    assert outcomes(shapesweep.load(both.folder, tolerance=0.01)) == {("verified", "")}

    # This fault is under fp16's noise, so it costs that engine nothing.
    faint = sweep(scaled(1.0001, "faint.onnx"), precision="fp32,fp16", **options)
    assert list(faint.trials.status) == ["inaccurate", "verified"] and "Add fp32" not in prose(faint)


def test_a_fault_of_the_data_becomes_no_shape_rule():
    def clipped(limit, name):
        g = Net()
        g.output(g.Clip(g.input("x", ["n", 4]), "", g.const(limit)), 2)
        return save(g, name)

    options = {"reference_model": clipped(100.0, "right.onnx"), "max": "40x4", **CPU}
    for seed in range(3):
        result = sweep(clipped(2.6, "capped.onnx"), seed=seed, **options)
        assert {result.safe.check(f"{n}x4").verdict for n in range(1, 41)} == {"unsafe"}


def test_a_rewritten_model_is_compared_with_the_original(model):
    result = sweep(
        model("patch_embed"), max="1x3x56x56", rewrite="patch-conv", **{**ONE, "backend": "onnxruntime"}
    )
    (converted,) = result.findings.plan.rounding(result.findings.plan.lanes[0]).converted
    assert converted.noise is not None and converted.over.whole < 10
    assert "Conv" not in {
        node.op_type for node in Index(onnx.load(result.findings.plan.source).graph).producer.values()
    }


def test_a_filter_that_training_has_pruned_stays_at_zero_in_fp16():
    """Pretrained models hold weights near 1e-33. Raised to fp16's least number, 576 of them add up."""
    g = Net()
    weights = np.random.default_rng(0).normal(size=(4, 64, 3, 3)) / 24
    weights[2] = 1e-33
    g.output(g.Conv(g.Abs(g.input("x", ["n", 64, 16, 16])), g.const(weights)), 4)
    result = sweep(save(g), max="4x64x16x16", backend="onnxruntime", grid="exact", precision="fp16")
    assert list(result.trials.status) == ["verified"]
    (trial,) = result.findings.trials
    # A larger spread would have each probe measure its own noise, at several times the cost.
    assert max(each.spread for probe in trial.attempt.probes for each in probe.measurements) < 0.05


def test_a_model_with_nothing_in_fp32_has_no_fp16_to_fail():
    g = Net()
    x = g.input("x", ["n", 16], T.DOUBLE)
    g.output(g.Mul(x, x), 2, dtype=T.DOUBLE)
    result = shapesweep.run(save(g), max="4x16", progress=False, **ONE)
    assert result.findings.wholly_verified and result.safe.check("2x16").verdict == "safe"
    assert "fp16 was not swept" in prose(result)


def test_an_engine_built_beside_a_converted_model_outlasts_it():
    def revision(width):
        g = Net()
        g.output(g.dense(g.input("x", ["n", 16]), 16, width), 2)
        result = sweep(save(g), max="4x16", precision="fp16", probes=2, **ONE)
        return result.folder / result.safe.targets[0].converted

    first = revision(8)
    first.with_suffix(".engine").write_text("mine")
    assert revision(4).exists() and not first.exists()
    assert revision(8) == first and first.exists() and first.with_suffix(".engine").read_text() == "mine"
