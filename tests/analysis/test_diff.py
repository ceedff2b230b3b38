"""`diff` on real runs of model revisions with planted faults."""

import os
from dataclasses import replace

import pytest

from shapesweep import Sweep, UsageError
from shapesweep.api.diff import diff
from shapesweep.options import Options
from shapesweep.sweep.reopening import keywords
from tests.models.cases import Net
from tests.support import ENVIRONMENT, cli, cli_json, save, sweep

pytestmark = pytest.mark.slow

SMALL = {"backend": "onnxruntime", "dim": "n=1..8", "grid": "exact", "probe_budget": 1}


def revision(name, factor=1.0, above=0, axis="n", input="x", most=None):
    """Scales its result when there are more than `above` rows, and rejects more than `most`."""
    g = Net()
    x = g.input(input, [axis, 16])
    rows = g.Gather(g.Shape(x), g.int0(0))
    scale = g.Where(g.Greater(rows, g.int0(above)), g.const(factor), g.const(1.0))
    if most:
        scale = g.Mul(scale, g.Gather(g.const([1.0] * (most + 1)), rows))
    g.output(g.Mul(g.dense(x, 16, 16), scale), 2)
    return save(g, f"{name}.onnx")


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("baseline")
        patch.chdir(folder)
        return sweep(revision("good"), out=folder / "a", **SMALL)


def like(baseline, model, **options):
    return sweep(model, like=baseline.folder, backend="onnxruntime", out=f"{model.stem}-run", **options)


def planted(baseline, **fault):
    return like(baseline, revision("bad", **fault), reference_model=baseline.findings.plan.source)


def kinds(changes):
    return {each.kind for each in changes}


def probed(run):
    return {(t.profile, p.point, p.case) for t in run.findings.trials for p, _ in t.probes}


def test_like_lines_up_exactly_and_shapes_are_shown_side_by_side(baseline):
    again = like(baseline, revision("same"), seed=0)
    assert probed(again) == probed(baseline)
    code, found = cli_json("diff", baseline.folder, again.folder, "--strict")
    assert (code, found["regressions"], found["fixes"], found["not_compared"]) == (0, [], [], [])
    assert [row["shape"] for row in found["shapes"]] == [f"x:{n}x16" for n in range(1, 9)]
    assert "x:8x16" in str(diff(baseline, again))


def test_wrong_shapes_are_a_regression_one_way_and_a_fix_the_other(baseline):
    bad = planted(baseline, factor=1.5, above=5)
    found = diff(baseline, bad)
    assert kinds(found.regressions) == {"started_failing", "shape_failed", "range_shrank"}
    assert [row.shape for row in found.found.shapes if row.change] == ["x:6x16", "x:7x16", "x:8x16"]
    back = diff(bad, baseline)
    assert back.ok and kinds(back.fixes) == {"stopped_failing", "shape_mended", "range_grew"}
    assert cli("diff", baseline.folder, bad.folder).returncode == 1


@pytest.mark.parametrize(("factor", "expected"), [(1.0005, set()), (1.006, {"error_grew"})])
def test_growth_under_the_gate_counts_but_noise_does_not(baseline, factor, expected):
    assert kinds(diff(baseline, planted(baseline, factor=factor), tolerance=0.01).regressions) == expected


def test_a_looser_tolerance_hides_nothing(baseline):
    source = baseline.findings.plan.source
    loose = like(baseline, revision("bad", 1.5), reference_model=source, tolerance=0.9)
    assert loose.ok and "shape_failed" in kinds(diff(baseline, loose).regressions)
    assert "shape_failed" not in kinds(diff(baseline, loose, tolerance=0.9).regressions)


def test_losing_the_accuracy_check_is_a_regression(baseline):
    unrun = like(baseline, revision("same"), build_only=True)
    assert kinds(diff(baseline, unrun).regressions) == {"unchecked"}
    assert diff(unrun, baseline).ok


def test_wrong_numbers_are_not_mended_by_a_run_that_did_not_look(baseline):
    bad = planted(baseline, factor=1.5, above=5)
    assert not diff(bad, like(baseline, revision("same"), build_only=True)).fixes
    sparse = sweep(revision("sparse"), probes=2, **SMALL)
    ran = {point for _, point, _ in probed(sparse)}
    (grown,) = (each for each in diff(bad, sparse).fixes if each.kind == "range_grew")
    assert grown.count == 8 - len({(6,), (7,), (8,)} - ran) < 8


def test_a_shape_whose_match_proved_nothing_can_still_start_failing():
    def scaled(name, offset):
        g = Net()
        g.output(g.Add(g.Mul(g.input("x", ["n", 16]), g.const(0.0)), g.const(offset)), 2)
        return save(g, f"{name}.onnx")

    blind = sweep(scaled("zeros", 0.0), **SMALL)
    wrong = like(blind, scaled("ones", 1.0), reference_model="zeros.onnx")
    assert {"started_failing", "shape_failed"} <= kinds(diff(blind, wrong).regressions)


def test_a_revision_that_rejects_shapes_shrinks_the_range(baseline):
    found = diff(baseline, sweep(revision("short", most=5), **{**SMALL, "grid": "auto"}))
    assert [(each.kind, each.count) for each in found.regressions] == [("range_shrank", 3)]


def test_a_narrower_sweep_is_said_and_fails_only_a_strict_diff(baseline):
    narrow = sweep(revision("renamed", axis="rows", input="data"), **{**SMALL, "dim": "rows=1..4"})
    found = diff(baseline, narrow)
    assert found.ok and found.found.compared["verdicts"] == 4
    assert "No regression in what could be compared" in str(found) and "x:5x16" in str(found)
    assert not diff(baseline, narrow, strict=True).ok


def test_errors_that_a_larger_atol_hid_are_not_compared(baseline):
    source = baseline.findings.plan.source
    hidden = like(baseline, revision("bad", factor=1.01), reference_model=source, atol=0.5)
    found = diff(baseline, hidden, strict=True)
    assert not found.ok and "--atol" in str(found)


def test_like_asks_the_builder_if_the_first_run_did(model):
    pytest.importorskip("tensorrt_rtx")
    options = {"backend": "tensorrt-rtx", "build_only": True}
    profile = {"min": "1x3x8x8", "max": "1x3x16x16"}
    first = sweep(model("deconv_residual"), profile=[profile], out="a", **options)
    second = sweep(model("deconv_residual"), like="a", out="b", **options)
    assert first.findings.plan.builder_rules
    assert second.findings.plan.builder_rules == first.findings.plan.builder_rules
    assert Options.of(keywords(first.findings.plan)).asks_builder  # As `fix` and `ship` reopen it.


def test_a_dry_run_like_another_lists_its_profiles(model):
    first = sweep(model("deconv_residual"), max="2x3x16x16", backend="onnxruntime", max_builds=2, probes=2)
    planned = sweep(model("deconv_residual"), like=first.folder, backend="onnxruntime", dry_run=True)
    assert sorted(each["max"] + each["opt"] + each["min"] for each in planned.rows) == sorted(
        first.trials["max"] + first.trials["opt"] + first.trials["min"]
    )


def test_an_interrupted_run_is_said(baseline):
    cut = Sweep(baseline.folder, replace(baseline.findings.history, undone=None))
    assert "B is unfinished" in str(diff(baseline, cut))


@pytest.mark.parametrize("other", [{"dim": "n=20..22"}, {"precision": "fp16"}])
def test_runs_with_nothing_in_common_are_an_error(baseline, other):
    with pytest.raises(UsageError, match="nothing in common"):
        diff(baseline, sweep(revision("same"), **{**SMALL, **other}))


def test_backends_of_one_run_and_a_profile_that_stops_building(model):
    pytest.importorskip("tensorrt_rtx")
    options = {"max": "1x3x128x128", "min": "1x3x64x64", "grid": "exact", "build_only": True}
    both = sweep(model("if_resize"), backend="onnxruntime,tensorrt-rtx", **options)
    assert diff(both, both, strict=True).ok
    found = diff(both, both, backend="onnxruntime,tensorrt-rtx")
    assert kinds(found.regressions) == {"stopped_building", "range_shrank"}
    assert found.found.environment["backend"] == ("onnxruntime", "tensorrt-rtx")
    assert "started_building" in kinds(diff(both, both, backend="tensorrt-rtx,onnxruntime").fixes)


@pytest.mark.skipif(
    not os.environ.get("SHAPESWEEP_RTX_1_4"),
    reason="SHAPESWEEP_RTX_1_4 names no folder with TensorRT-RTX 1.4",
)
def test_int8_builds_on_rtx_1_7_and_not_on_1_4(model):
    net = model("deconv_residual")
    new = sweep(
        net,
        min="1x3x32x32",
        max="2x3x64x64",
        grid="exact",
        precision="fp32,int8",
        backend="tensorrt-rtx",
        build_only=True,
    )
    path = os.pathsep.join([os.environ["SHAPESWEEP_RTX_1_4"], ENVIRONMENT["PYTHONPATH"]])
    cli(
        "run",
        net,
        "--like",
        new.folder,
        "--backend",
        "tensorrt-rtx",
        "--build-only",
        "--out",
        "old",
        env={**ENVIRONMENT, "PYTHONPATH": path},
    )
    code, found = cli_json("diff", new.folder, "old")
    assert code == 1 and found["environment"]["version"]["b"].startswith("1.4")
    assert {(each["kind"], each["precision"]) for each in found["regressions"]} == {
        ("stopped_building", "int8"),
        ("range_shrank", "int8"),
    }
