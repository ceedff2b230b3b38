"""From a wrong engine, through its factor and its cure, to a shipped one that is right."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto as T

import shapesweep
from shapesweep.graphs.rewrites import REWRITES
from shapesweep.planning import shrinking
from tests.graphs.test_rewrites import pool
from tests.models.field import Net
from tests.support import ENVIRONMENT, cli, prose, save, sweep

slow = pytest.mark.slow
FLAGS = [
    "--backend",
    "faulty",
    "--precision",
    "fp32",
    "--probe-budget",
    "0.5",
    "--max",
    "4x24x8",
    "--out",
    "run",
]


@pytest.fixture
def command(package):
    def run(fault, *arguments, **more):
        environment = {**ENVIRONMENT, "PYTHONPATH": str(package), "FAULT": fault, "STATEFUL": "1", **more}
        done = cli(*arguments, env=environment)
        assert done.returncode in (0, 1), done.stderr
        return done

    return run


def layers():
    g = Net()
    x = g.input("x", ["n", "t", 8])
    for op in ("Sigmoid", "Erf", "Sin", "Softsign", "Tanh"):
        x = getattr(g, op)(g.dense(x, 8, 8))
    g.output(x, ["n", "t", 8])
    return save(g)


@slow
@pytest.mark.parametrize(
    ("fault", "cause", "words", "settings", "barriers"),
    [
        (
            "kernels == 'eager'",
            "kernels",
            "with the kernels of --specialization eager",
            {"specialization": "none"},
            [],
        ),
        (
            "kernels == 'eager' and luck < 0.7",
            "kernels",
            "--specialization eager",
            {"specialization": "none"},
            [],
        ),
        ("'Erf' in fused and least != most", "mismatch", "only static engines are right", None, ["Erf_3_o0"]),
        ("{'Erf', 'Sin'} & fused", "mismatch", "whatever the profile", None, ["Erf_3_o0", "Sin_5_o0"]),
    ],
)
def test_run_names_the_factor_and_fix_ends_with_a_run_that_ships(
    command, fault, cause, words, settings, barriers
):
    ran = command(fault, "run", layers(), *FLAGS, KERNELS="1")
    result = shapesweep.load("run")
    assert (
        ran.returncode == 1 and list(result.trials.cause) == [cause] and words in " ".join(ran.stdout.split())
    )
    assert "Next: shapesweep fix run" in ran.stdout and result.safe.check("2x9x8").verdict == "unsafe"
    fixed = json.loads(command(fault, "fix", "run", "--json", KERNELS="1").stdout)
    assert (fixed["status"], fixed["settings"]) == ("verified", settings)
    cured = shapesweep.load(fixed["run"])
    assert cured.findings.wholly_verified and cured.findings.standings[0].regressions
    assert shapesweep.load("run").safe.check("2x9x8").verdict == "unsafe"
    assert command(fault, "ship", fixed["run"], "--out", "deploy", KERNELS="1").returncode == 0
    manifest = json.loads(Path("deploy/manifest.json").read_text())
    assert manifest["barriers"] == barriers and manifest["specialization"] == (settings or {}).get(
        "specialization"
    )
    assert [each["name"] for each in manifest["outputs"]] == ["y"]


@slow
def test_a_pool_that_is_wrong_at_odd_sizes_is_rewritten(command):
    fault = "'count_include_pad' in attributes and x.shape[2] % 2"
    path = save(pool([2], strides=[2]))
    assert [each["op"] for each in shapesweep.inspect(path)["risky_operators"]] == ["AveragePool"]
    command(fault, "run", path, *FLAGS[:6], "--min", "1x2x4", "--max", "2x2x40", "--out", "run")
    fixed = json.loads(command(fault, "fix", "run", "--json").stdout)
    assert fixed["status"] == "verified" and "AveragePool" in fixed["changes"][0]
    assert shapesweep.load(fixed["run"]).safe.check("2x2x9").verdict == "safe"


@slow
@pytest.mark.parametrize("searched", [False, True])
def test_profiles_cure_a_harmful_first_call_only_if_they_hold_the_other_shapes(command, model, searched):
    ends = 'profile = [{min = "1x3x8x8", max = "4x3x64x64"}, {min = "4x3x64x64", max = "4x3x64x64"}]'
    Path("spec.toml").write_text('min = "1x3x8x8"\nmax = "4x3x64x64"' if searched else ends)
    flags = ["--spec", "spec.toml", "--backend", "memory", *FLAGS[2:6], "--out", "run"]
    command("", "run", model("first_shape"), *flags, MEMORY_FAULT="tiny first")
    fixed = json.loads(command("", "fix", "run", "--json", MEMORY_FAULT="tiny first").stdout)
    assert fixed["warm_up"] and ("Or change nothing" in fixed["summary"]) == searched
    assert bool(fixed["profiles"]) == searched


@slow
def test_the_precision_that_was_cured_is_the_one_to_ship(command):
    fault = "kernels == 'eager' and precision == 'fp32'"
    command(fault, "run", layers(), *FLAGS, "--precision", "fp16", "--probes", "4", KERNELS="1")
    assert "--out deploy --precision fp32" in command(fault, "fix", "run", KERNELS="1").stdout


@slow
def test_a_second_fault_gets_a_second_cure(command):
    fault = "kernels == 'eager' or (precision == 'fp16' and 'Erf' in fused)"
    command(fault, "run", layers(), *FLAGS, "--precision", "fp16", "--probes", "4", KERNELS="1")
    trial = shapesweep.load("run").trials.query("precision == 'fp32'").trial.iloc[0]
    fixed = json.loads(command(fault, "fix", "run", trial, "--json", KERNELS="1").stdout)
    assert fixed["settings"] == {"specialization": "none"} and len(fixed["changes"]) == 2
    assert shapesweep.load(fixed["run"]).findings.wholly_verified


@slow
def test_an_engine_that_cannot_be_loaded_starts_no_search_and_one_barrier_cures_both_precisions(command):
    dynamic = "'Erf' in fused and least != most"
    fault, more = (
        f"{dynamic} and kernels == 'none'",
        {"KERNELS": "1", "LOAD_FAULT": f"{dynamic} and precision == 'fp16'"},
    )
    ran = command(fault, "run", layers(), *FLAGS, "--precision", "fp16", **more)
    assert list(shapesweep.load("run").trials.status) == ["inaccurate", "run_failed"]
    assert "only static engines are right" in " ".join(ran.stdout.split())
    fixed = json.loads(command(fault, "fix", "run", "--json", **more).stdout)
    assert fixed["settings"] is None and len(fixed["changes"]) == 1
    assert shapesweep.load(fixed["run"]).findings.wholly_verified


@slow
def test_cures_that_are_tried_side_by_side_each_convert_their_own_model(command, package):
    fault = "'Erf' in fused and precision == 'fp16'"
    command(fault, "run", layers(), *FLAGS[:2], *FLAGS[4:], "--precision", "fp16", "--probes", "4")
    Path("sitecustomize.py").write_text("import os\nos.sched_getaffinity = lambda pid: set(range(8))\n")
    path = os.pathsep.join(map(str, (package, Path.cwd())))
    fixed = json.loads(command(fault, "fix", "run", "--json", PYTHONPATH=path).stdout)
    assert fixed["status"] == "verified" and "Erf_3_o0" in fixed["changes"][0]


@slow
def test_a_blamed_node_is_rewritten(command):
    g = Net()
    g.output(g.Tanh(g.conv(g.input("x", [1, 3, 8, 8]), 3, 4, k=4, s=4, p=0)), 4)
    command("'Conv' in operators", "run", save(g), *FLAGS[:6], "--out", "run")
    fixed = json.loads(command("'Conv' in operators", "fix", "run", "--json").stdout)
    assert fixed["status"] == "verified" and "Conv_0" in fixed["changes"][0]
    assert "Conv" not in {node.op_type for node in onnx.load(fixed["model"]).graph.node}


@slow
def test_profiles_are_searched_along_a_factor_that_mattered(command):
    command("opt[0] > 1 and x.shape[0] == 1", "run", layers(), *FLAGS, "--max-builds", "4")
    result = shapesweep.load("run")
    assert result.findings.trials[0].factors["opt"] and result.findings.wholly_verified


@slow
def test_an_exact_grid_builds_nothing_for_an_experiment(command):
    command("least != most", "run", layers(), *FLAGS, "--grid", "exact")
    (trial,) = shapesweep.load("run").findings.trials
    assert not trial.experiments and [each.build_s is None for each in trial.attempts] == [False, True]


@slow
def test_a_retrained_model_is_told_from_a_wrong_engine():
    def weights(scale, name):
        g = Net()
        g.output(g.Tanh(g.Mul(g.input("x", ["n", 16]), g.const(scale))), 2)
        return save(g, name)

    options = {"backend": "onnxruntime", "max": "4x16", "grid": "exact"}
    result = sweep(weights(1.2, "new.onnx"), reference_model=weights(1, "old.onnx"), **options)
    assert not result.ok and "away from --reference-model. The engine matches its own model" in prose(result)
    assert "shapesweep fix" not in str(result)


@slow
def test_the_model_s_own_reference_leaves_the_runs_of_the_original_alone():
    def weights(bias, name):
        g = Net()
        g.output(g.Tanh(g.Add(g.input("x", ["n", "t", 16]), g.const(bias))), 3)
        return save(g, name)

    options = {
        "backend": "onnxruntime",
        "max": "4x40x16",
        "precision": "fp32,fp16",
        "jobs": 1,
        "max_builds": 3,
    }
    result = sweep(weights(0.2, "new.onnx"), reference_model=weights(0, "old.onnx"), **options)
    assert len(result.trials) > 2 and set(result.probes.status) == {"inaccurate"}


def pooled(flat):
    g = Net()
    x = g.Squeeze(g.GlobalAveragePool(g.input("x", ["n", 4, "h", "w"])))
    g.output(g.dense(g.Reshape(x, g.ints(-1, 4)) if flat else x, 4, 3), ["n", 3])
    return g.model()


def bytes_in():
    g = Net()
    x = g.Transpose(g.input("x", ["n", 6, 6, 3], T.UINT8), perm=[0, 3, 1, 2])
    x = g.Div(g.Mul(g.Sub(x, g.const(100, np.uint8)), g.const(7, np.uint8)), g.const(3, np.uint8))
    g.output(g.conv(g.float(x), 3, 2), ["n", 2, 6, 6])
    return g.model()


@pytest.mark.parametrize(
    ("make", "name", "shape"),
    [(lambda: pooled(True), "squeeze-axes", (1, 4, 5, 5)), (bytes_in, "early-cast", (3, 6, 6, 3))],
)
def test_a_rewrite_for_a_refusal_changes_no_value(make, name, shape):
    model, changed = make(), make()
    assert REWRITES[name](changed)
    onnx.checker.check_model(changed)
    feeds = {"x": np.random.default_rng(0).integers(0, 256, shape).astype("f" if shape[1] == 4 else "B")}
    before, after = (
        onnxruntime.InferenceSession(each.SerializeToString(), providers=["CPUExecutionProvider"]).run(
            None, feeds
        )
        for each in (model, changed)
    )
    np.testing.assert_array_equal(before, after)


def test_a_squeeze_that_may_drop_the_batch_is_left_alone():
    assert not REWRITES["squeeze-axes"](pooled(False)) and REWRITES["squeeze-axes"](
        pooled(False), least={"n": 2}
    )


@slow
@pytest.mark.parametrize(("make", "most"), [(lambda: pooled(True), "4x4x8x8"), (bytes_in, "4x6x6x3")])
def test_an_everyday_refusal_is_fixed_and_its_reason_is_a_real_one(make, most):
    result = sweep(save(make()), max=most, build_only=True)
    least = f"1x{most.partition('x')[2]}"
    verdict = result.safe.check(least)
    assert not verdict.usable and "driver" not in verdict.reason and len(verdict.reason.split()) > 3
    fixed = shapesweep.fix(result, progress=False)
    assert fixed.status == "builds" and shapesweep.load(fixed.run).safe.check(least).verdict == "builds"


@given(st.integers(1, 300), st.sets(st.integers(0, 299), min_size=1, max_size=3), st.integers(2, 7))
def test_the_fewest_barriers_are_those_that_are_needed(count, needed, ways):
    items, rounds = tuple(map(str, range(count))), []

    def hold(parts):
        rounds.append(parts)
        return [set(map(str, needed)) <= set(each) for each in parts]

    found = shrinking.fewest(items, hold, ways)
    assert found == (tuple(map(str, sorted(needed))) if max(needed) < count else None)
    assert len(needed) > 1 or len(rounds) <= 10


@slow
def test_the_example_hides_a_barrier():
    from shapesweep.graphs.rewrites import barriers

    model = onnx.load(layers())
    barriers.mark(model, {"Erf_3_o0": (T.FLOAT, 3)})
    result = sweep(save(model, "cured.onnx"), max="2x4x8", backend="onnxruntime", grid="exact", probes=2)
    shapesweep.ship(result, "deploy", progress=False)
    printed = subprocess.run(
        [sys.executable, "example.py"], cwd="deploy", capture_output=True, text=True, check=True
    )
    assert printed.stdout == "y (2, 4, 8) float32\n"
