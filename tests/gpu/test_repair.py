"""`explain` and `fix` on a real GPU. Each test prints what it saw, which `-rA` shows."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import shapesweep
from benchmarks import bare
from shapesweep.api.features import explain, fix
from shapesweep.graphs.walking import all_nodes
from tests.gpu.test_verdicts import DETECTOR
from tests.graphs.test_rewrites import pool
from tests.repair.test_fix import computes_in
from tests.support import save, sweep

pytestmark = pytest.mark.gpu


def on_its_own(explanation):
    script = Path(explanation.reproducer).with_name("reproduce.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done


SERVE = """
import sys, example, numpy as np, onnxruntime
server, reference = example.Server(), onnxruntime.InferenceSession(sys.argv[1])
for shape in sys.argv[2:]:
    feeds = {"x": np.random.default_rng(0).random(tuple(map(int, shape.split("x"))), np.float32)}
    (got,), (want,) = server.infer(feeds).values(), reference.run(None, feeds)
    print(np.linalg.norm(got - want) / np.linalg.norm(want))
"""


def example_error(folder, model, *shapes):
    """The worst relative error of the shipped server, over calls at these shapes."""
    command = [sys.executable, "-c", SERVE, Path(model).absolute(), *shapes]
    return np.max([float(each) for each in subprocess.check_output(command, cwd=folder).split()])


def test_the_pow_is_named_and_fixed(model):
    run = sweep(
        model("layernorm_overflow"),
        max="4x64x32",
        precision="fp16",
        grid="exact",
        probes=3,
        plain_conversion=True,
    )
    found, fixed = explain(run, progress=False), fix(run, progress=False)
    print(run, found, fixed, sep="\n\n")
    assert (found.nodes[0].op, found.nodes[0].role) == ("Pow", "overflows")
    assert fixed.status == "verified"
    assert computes_in(fixed.model)["MatMul"] == onnx.TensorProto.FLOAT16
    assert found.confirmed, on_its_own(found)


@pytest.mark.parametrize(
    ("name", "least", "most", "cause", "strategy", "barriers"),
    [
        ("gated_depthwise", "1x120x1x4", "6x120x1x80", "kernels", "eager", []),
        ("pooled_head", "16x512x1x1", "16x512x1x1", "mismatch", "eager", ["Conv_1_o0"]),
    ],
)
def test_a_miscompilation_ends_as_an_engine_that_is_right(
    model, name, least, most, cause, strategy, barriers
):
    run = sweep(path := model(name), min=least, max=most, probe_budget=3)
    fixed = fix(run, progress=False)
    shipped = shapesweep.ship(fixed.run, "deploy", progress=False)
    print(run, fixed, shipped, sep="\n\n")
    manifest = json.loads(Path("deploy/manifest.json").read_text())
    assert list(run.trials.cause) == [cause] and shipped.ok
    assert (manifest["specialization"], manifest["barriers"]) == (strategy, barriers)
    assert max(bare.on_shipped(Path("deploy"), str(path), count=6)) < bare.GATE
    assert example_error("deploy", path, least, most) < bare.GATE


def test_the_reproducer_of_wrong_rows_fails_on_its_own(model):
    profile = {"min": "1x1x64x64", "opt": "2x1x64x64", "max": "8x1x64x64"}
    run = sweep(model("if_flag_resize"), **profile, grid="exact", probes=4)
    found = explain(run, max_builds=14, progress=False)
    print(run, found, f"{found.builds} builds", sep="\n\n")
    done = on_its_own(found)
    assert done.returncode == 1 and "FAILED (compare)" in done.stdout
    assert found.confirmed


@pytest.mark.parametrize(("size", "pad"), [(2, 0), (3, 1)])
def test_a_pool_that_overhangs_is_wrong_until_it_is_rewritten(size, pad):
    path = save(pool([size] * 2, strides=[2, 2], pads=[pad] * 4))
    options = {"min": "1x2x8x8", "max": "2x2x17x17", "grid": "exact", "probes": 6}
    runs = sweep(path, **options), sweep(path, **options, rewrite="ceil-pool", out="cured")
    print(*runs, sep="\n\n")
    assert [set(each.trials.status) for each in runs] == [{"inaccurate"}, {"verified"}]


def test_a_detector_with_grid_sample_rewritten_is_verified(model):
    run = sweep(model("rtdetr"), **DETECTOR, rewrite="grid-sample", probes=6)
    print(run)
    assert "GridSample" not in {node.op_type for node in all_nodes(onnx.load(run.findings.plan.source).graph)}
    assert set(run.trials.status) == {"verified"}
