"""TensorRT-RTX 1.6 spoils a context whose first call leaves a convolution with an output of 1x1."""

import subprocess
import sys
from pathlib import Path

import pytest

import shapesweep
from benchmarks import bare
from tests.gpu.test_repair import example_error
from tests.support import prose

pytestmark = pytest.mark.gpu


def test_a_harmful_first_shape_is_found_left_out_explained_and_cured(model):
    path = str(model("first_shape"))
    result = shapesweep.run(
        path, max="4x3x128x128", precision="fp32", probe_budget=3, max_builds=4, progress=False
    )
    print(result)
    assert "call_order" in set(result.trials.cause) and "after a first call with n 1, h 8..15" in prose(
        result
    )
    assert result.safe.check("1x3x8x8", "fp32").verdict == "unsafe"
    assert result.safe.check("2x3x64x64", "fp32").verdict == "safe"
    shapesweep.ship(result, out="deploy", progress=False)
    assert max(bare.on_shipped(Path("deploy"), path, count=8)) < bare.GATE
    small, middle, large = ({"x": shape} for shape in ((1, 3, 8, 8), (1, 3, 64, 64), (4, 3, 128, 128)))
    assert bare.worst_errors(path, [small, large, large], [[small, middle]])[0] > bare.GATE

    found = shapesweep.explain(result, progress=False)
    script = Path(found.reproducer).with_name("reproduce.py")
    alone = subprocess.run([sys.executable, script], capture_output=True, text=True)
    fixed = shapesweep.fix(result, progress=False)
    print(found, alone.stdout, alone.stderr, fixed, sep="\n\n")
    assert "Conv" in [node.op for node in found.nodes]
    assert alone.returncode == 1 and "FAILED (compare)" in alone.stdout
    assert fixed.status == "verified" and fixed.warm_up
    assert shapesweep.ship(fixed.run, out="cured", progress=False).ok
    assert example_error("cured", path, "1x3x8x8", "1x3x64x64", "4x3x128x128") < bare.GATE


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("patch_embed", {"max": "2x3x224x224"}),
        ("deconv_residual", {"max": "4x3x64x64", "probes": 5}),
        ("dims_minus_one", {"max": "4x3x48x64"}),
    ],
)
def test_an_alarm_at_the_smallest_shapes_is_one_that_bare_tensorrt_shows_too(model, name, options):
    """These graphs are right at ordinary shapes, but their smallest give a convolution an output of 1x1."""
    path = str(model(name))
    result = shapesweep.run(path, grid="exact", precision="fp32", probe_budget=3, progress=False, **options)
    print(result)
    (trial,), shapes = result.findings.trials, result.safe.signature.shapes
    if trial.status != "verified":
        assert trial.cause == "call_order"
        calls = [shapes(call.point) for call in trial.call_order.calls]
        assert bare.worst_errors(path, list(map(shapes, trial.profile.points)), [calls])[0] > bare.GATE
