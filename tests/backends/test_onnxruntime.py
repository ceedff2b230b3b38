"""ONNX Runtime as the reference."""

from contextlib import closing

import numpy as np
import onnx
import onnx.parser
import pytest

from shapesweep.backends.protocol import Refusal
from shapesweep.inputs import info
from shapesweep.inputs.data import Recipe
from shapesweep.isolation.host import Host
from shapesweep.sweep.references import References
from shapesweep.sweep.services import sessions
from tests.graphs.test_rewrites import pool
from tests.models.cases import Net
from tests.support import save


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "skipped"),
    [
        ("CUBLAS failure 13", True),
        ("CUDNN_FE failure 11", True),
        ("CUDA failure 700", True),
        ("CUDA_block", False),
    ],
)
def test_only_the_model_can_reject_a_shape(tmp_path, words, skipped):
    """ONNX Runtime quotes a failing node's name, which is how these words get into a refusal on the CPU."""
    g = Net(prefix=words)
    g.output(g.Reshape(g.input("x", ["n"]), g.ints(-1, 2)), 2)
    model = info.read(save(g))
    recipe = Recipe(model.signature, model.roles, 0, {}, {})
    with closing(Host(tmp_path, 120)) as host, closing(References(host, model, recipe)) as references:
        (answer,) = references.accepts([{"n": 3}])
    assert (bool(answer.skipped), bool(answer.invalid)) == (skipped, not skipped)


@pytest.mark.parametrize("old", [True, sessions._MISCOUNTS])
def test_a_window_that_overhangs_averages_only_the_input(monkeypatch, tmp_path, old):
    monkeypatch.setattr(sessions, "_MISCOUNTS", old)
    g = Net()
    inner = g.Mul(g.input("x", [1, 1, 31, 31]), g.const(np.ones((31, 31))))
    g.output(g.AveragePool(inner, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1), 4)
    onnx.save(g.model(17), path := tmp_path / "pool.onnx", save_as_external_data=True)
    found = sessions.reference_session(path, expose=[inner]).run({"x": np.ones((1, 1, 31, 31))})
    assert found.keys() == {"y", inner} and found["y"].shape == (1, 1, 16, 16) and (found["y"] == 1).all()


def test_an_old_release_refuses_a_pool_that_cannot_be_put_right(monkeypatch):
    monkeypatch.setattr(sessions, "_MISCOUNTS", True)
    with pytest.raises(Refusal, match="miscounts the last window"):
        sessions.reference_session(save(pool([3], strides=[3], pads=[1, 1])))


def test_a_pool_in_a_function_is_put_right_too(monkeypatch):
    monkeypatch.setattr(sessions, "_MISCOUNTS", True)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "own": 1]>
        main (float[1, 1, 3, 3] x) => (float[1, 1, 2, 2] y) { y = own.Pool<up = 1>(x) }
        <domain: "own", opset_import: ["": 17]>
        Pool<up>(a) => (b) {
            b = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode: int = @up, count_include_pad = 1>(a)
        }""")
    assert (sessions.reference_session(save(model)).run({"x": np.ones((1, 1, 3, 3))})["y"] == 1).all()
