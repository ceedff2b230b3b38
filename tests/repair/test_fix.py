"""`fix` on real builders: TensorRT-RTX with no GPU, and TVM's CPU target for wrong numbers."""

import json
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
from onnx import TensorProto

import shapesweep
from shapesweep.analysis.findings import Findings
from shapesweep.api.features import explain, fix
from shapesweep.repair import symptoms, verifying
from shapesweep.store.trials import Failure
from tests.models.cases import Net
from tests.support import cli_json, save, sweep

pytestmark = pytest.mark.slow

RTX = {"backend": "tensorrt-rtx", "build_only": True}
HALF = {"backend": "tvm", "precision": "fp16", "grid": "exact", "probes": 2, "plain_conversion": True}


def computes_in(path):
    """The element type of each operator's output."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return {node.op_type: types[node.output[0]] for node in graph.node}


def test_an_overflow_is_named_and_fixed_with_the_matmul_still_in_half(model):
    pytest.importorskip("tvm")
    original = model("layernorm_overflow")
    run = sweep(original, max="2x8x32", **HALF)
    assert [each.op for each in explain(run, progress=False).nodes] == ["Pow"]
    code, result = cli_json("fix", run.folder)
    assert (code, result["status"]) == (0, "verified")
    assert json.loads((run.folder / "fix" / result["trial"] / "fix.json").read_text()) == result
    onnx.checker.check_model(result["model"], full_check=True)
    before, after = (onnx.load(each).graph for each in (original, result["model"]))
    assert (before.input, before.output) == (after.input, after.output)
    types = computes_in(result["model"])
    assert (types["MatMul"], types["Div"], types["Pow"]) == (
        TensorProto.FLOAT16,
        TensorProto.FLOAT16,
        TensorProto.FLOAT,
    )

    again = sweep(result["model"], reference_model=original, max="4x16x32", seed=5, out="again", **HALF)
    assert again.trials[["precision", "status"]].values.tolist() == [["fp16", "verified"]]
    assert not again.findings.plan.lanes[0].converted


def test_lost_precision_is_mended_by_the_fewest_nodes():
    pytest.importorskip("tvm")
    g = Net()
    x = g.input("x", ["n", 32])
    g.output(g.dense(g.Sub(g.Add(x, g.const(3000.0)), g.const(3000.0)), 32, 32), 2)
    result = fix(sweep(save(g), max="2x32", **HALF), progress=False)
    assert result.changes == ("Kept Add 'Add_0' in fp32.", "Kept Sub 'Sub_1' in fp32.")
    assert result.status == "verified"


def test_other_profiles_are_named_where_they_suffice(model):
    run = sweep(model("if_resize"), min="1x3x96x32", max="1x3x104x32", grid="exact", **RTX)
    result = fix(run, progress=False)
    assert (result.model, result.changes, result.status) == (None, (), "builds")
    assert sorted((each["min"], each["max"]) for each in result.profiles) == [
        ("x:1x3x101x32", "x:1x3x104x32"),
        ("x:1x3x96x32", "x:1x3x100x32"),
    ]


@pytest.mark.parametrize(("grid", "failed"), [("auto", False), ("exact", True)])
def test_axes_that_share_a_placeholder_are_separated(model, grid, failed):
    run = sweep(model("dims_question_mark"), max="4x3x6x8", grid=grid, max_builds=1, **RTX)
    assert run.findings.trials[0].failed == failed and not run.safe.check("2x3x5x7")
    result = fix(run, progress=False)
    assert result.status == "builds" and "accuracy was not checked" in result.summary
    dims = onnx.load(result.model).graph.input[0].type.tensor_type.shape.dim
    assert len({dim.dim_param for dim in dims if dim.dim_param}) == 3
    assert shapesweep.load(result.run).safe.check("4x3x6x8").usable


def test_separate_axes_are_no_fix_for_another_fault(model):
    source = onnx.load(model("if_resize"))
    for dim in source.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.dim_param = "?"
    for dim in source.graph.output[0].type.tensor_type.shape.dim:
        dim.ClearField("dim_param")
    result = fix(sweep(save(source), min="1x3x96x96", max="1x3x104x104", **RTX), progress=False)
    assert result.model is None and len(result.profiles) == 2
    assert result.tried[0]["remedy"] == "separate-axes" and "build_failed" in result.tried[0]["objection"]


def test_a_fix_must_pass_the_gate_that_the_run_was_loaded_with(model):
    pytest.importorskip("tvm")
    folder = sweep(model("layernorm_overflow"), max="2x8x32", **HALF).folder
    result = fix(shapesweep.load(folder, tolerance=0.02), progress=False)
    assert result.status == "verified" and set(shapesweep.load(result.run).probes.tolerance) == {0.02}


def test_the_gate_given_to_show_outlasts_explain_and_fix(model):
    pytest.importorskip("tvm")
    run = sweep(model("layernorm_overflow"), max="2x8x32", **{**HALF, "precision": "fp32,fp16"})
    assert run.safe.check("2x8x32", "fp32")
    cli_json("show", run.folder, "--tolerance", "0.0123")
    assert explain(run.folder, progress=False).ok and fix(run.folder, progress=False).ok
    assert "the gate is 0.0123" in (run.folder / "report.html").read_text()
    assert shapesweep.SafeRanges.load(run.folder).tolerances["default"] == 0.0123


def test_no_model_is_written_where_nothing_helps():
    g = Net()  # TensorRT-RTX cannot both stride and dilate, whatever the padding.
    form = {"strides": [2, 2], "dilations": [2, 2], "output_padding": [1, 1]}
    g.output(g.ConvTranspose(g.input("x", [1, 2, 4, 4]), g.weight(2, 2, 3, 3), **form), 4)
    run = sweep(save(g), grid="exact", **RTX)
    code, result = cli_json("fix", run.folder)
    assert (code, result["model"], result["changes"]) == (1, None, [])
    assert [each["remedy"] for each in result["tried"]][-2:] == ["barriers", "output-padding"]
    assert "ConvTranspose_0" in result["summary"]
    assert not list(Path(run.folder, "fix").rglob("*.onnx"))


def test_max_builds_bounds_the_searches_and_skips_no_setting(monkeypatch):
    monkeypatch.setattr("shapesweep.repair.session._WIDEST", 1)
    g = Net()
    form = {"strides": [2, 2], "dilations": [2, 2], "output_padding": [1, 1]}
    g.output(g.ConvTranspose(g.input("x", [1, 2, 4, 4]), g.weight(2, 2, 3, 3), **form), 4)
    result = fix(sweep(save(g), grid="exact", **RTX), max_builds=1, progress=False)
    assert {"optimization-level-2", "optimization-level-0"} <= {each["remedy"] for each in result.tried}


def test_the_default_trial_is_one_that_a_compiler_is_to_blame_for(model):
    run = sweep(model("dims_minus_one"), max="2x3x8x8", grid="exact", precision="fp32,fp16", **RTX)
    failures = {
        "fp32": Failure("build", "refused", ("No.",)),
        "fp16": Failure("convert", "timeout"),
    }
    attempts = {
        id: [replace(each[0], failure=failures[each[0].precision])]
        for id, each in run.findings.history.attempts.items()
    }
    chosen = symptoms.choose(Findings(replace(run.findings.history, attempts=attempts)), None)
    assert chosen.attempt.precision == "fp32"


def test_a_remedy_that_breaks_another_profile_is_refused(model):
    run = sweep(
        model("if_resize"),
        profile=[
            {"min": "1x3x96x32", "opt": "1x3x96x32", "max": "1x3x104x32"},
            {"min": "1x3x128x32", "max": "1x3x128x32"},
        ],
        **RTX,
    )
    before = run.findings
    (failed,) = (each for each in before.trials if each.failed)

    def sweep_in_which(fails):
        attempts = {
            id: [replace(each[0], failure=Failure("build", "refused", ("No.",)) if fails(id) else None)]
            for id, each in before.history.attempts.items()
        }
        return Findings(replace(before.history, attempts=attempts))

    assert verifying.objection(before, sweep_in_which(lambda id: False), failed) == ""
    assert "breaks what worked" in verifying.objection(
        before, sweep_in_which(lambda id: id != failed.id), failed
    )
    assert "build_failed" in verifying.objection(before, before, failed)


def test_profiles_that_never_ran_at_the_failing_shapes_are_no_remedy():
    def scaled(name, factor):
        g = Net()
        x = g.input("x", ["n", 4])
        odd = g.Equal(g.Gather(g.Shape(x), g.int0(0)), g.int0(5))
        g.output(g.Mul(x, g.Where(odd, g.const(factor), g.const(1.0))), 2)
        return save(g, f"{name}.onnx")

    right, wrong = scaled("right", 1.0), scaled("wrong", 2.0)
    common = {"backend": "onnxruntime", "grid": "exact", "min": "1x4", "max": "8x4", "reference_model": right}
    (failed,) = sweep(wrong, out="dense", **common).findings.trials
    sparse = sweep(wrong, out="sparse", opt="1x4", probes=2, **common)
    assert failed.points("inaccurate") == [(5,)] and sparse.safe.check("5x4")
    assert not verifying.serving(sparse.findings, failed)
    assert verifying.serving(sweep(right, out="mended", opt="1x4", **common).findings, failed)


def test_a_run_with_no_failure_needs_no_fix(model):
    result = fix(sweep(model("dims_minus_one"), max="2x3x8x8", grid="exact", **RTX), progress=False)
    assert result.ok and result.model is None and "nothing to fix" in result.summary
