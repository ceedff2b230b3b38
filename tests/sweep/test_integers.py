"""Outputs that are rounded from floats: rounding flips a few values, and a fault in a few is no such flip."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto as T

from shapesweep import compare
from tests.models.cases import Net
from tests.support import save, sweep

pytestmark = pytest.mark.slow

CPU = {"backend": "onnxruntime", "precision": "fp32,fp16", "grid": "exact", "probe_budget": 1}


def mask(name, rows, inverted=0):
    g = Net()
    flips = np.arange(rows)[:, None] >= rows - inverted
    above = g.Greater(g.conv(g.input("x", ["n", 3, rows, 16]), 3, 1), g.const(0.0))
    g.output(g.Xor(above, g.const(flips, bool)), 4, dtype=T.BOOL)
    return save(g, name)


@pytest.mark.parametrize("backend", ["onnxruntime", "tvm"])
@pytest.mark.parametrize("rows", [4, 32, 256])
def test_flips_by_rounding_raise_no_alarm(rows, backend):
    pytest.importorskip(backend)
    result = sweep(mask("model.onnx", rows), max=f"4x3x{rows}x16", **CPU | {"backend": backend})
    assert result.findings.wholly_verified and (rows == 4 or (result.probes.error > 0).any())


def test_one_wrong_row_in_256_is_no_rounding():
    faulty, right = mask("wrong.onnx", 256, inverted=1), mask("right.onnx", 256)
    result = sweep(faulty, reference_model=right, max="4x3x256x16", **CPU)
    assert result.probes.error.max() < 0.01 and not result.ok


def test_flips_by_underflow_raise_no_alarm():
    g = Net()
    scores = g.Softmax(g.Mul(g.conv(g.input("x", ["n", 3, 32, 32]), 3, 8), g.const(3.0)), axis=1)
    g.output(g.Greater(scores, g.const(0.0)), 4, dtype=T.BOOL)
    result = sweep(save(g), max="4x3x32x32", **CPU | {"precision": "fp16"})
    assert "inaccurate" not in set(result.trials.status) and (result.probes.error > 0).any()


@pytest.mark.parametrize(("inverted", "verdict"), [(0, "match"), (1, "application")])
def test_compare_tells_a_wrong_row_too(inverted, verdict):
    x = np.random.default_rng(0).standard_normal((1, 3, 256, 16), np.float32)
    np.save("x.npy", x)
    np.save("y.npy", onnxruntime.InferenceSession(mask("app.onnx", 256, inverted)).run(None, {"x": x})[0])
    options = {"backend": "onnxruntime", "precision": "fp32", "time_budget": 1}
    assert compare(mask("model.onnx", 256), inputs="x.npy", outputs="y.npy", **options).verdict == verdict
