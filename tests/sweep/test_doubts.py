"""What proves nothing, or is wrong too often to be chance, is no pass."""

import pytest
from onnx import TensorProto as T

from shapesweep.sweep import probing
from tests.models.cases import Net
from tests.support import save, sweep

pytestmark = pytest.mark.slow

CPU = {"backend": "onnxruntime", "grid": "exact"}


def behind_a_choice(name, faulty):
    g = Net()
    x = g.input("x", [1, "t", 64])
    y = g.Add(g.Tanh(x), g.GatherElements(x, g.ArgMax(x, axis=2), axis=2))
    if faulty:
        hit = g.Greater(g.Slice(x, g.ints(0, 0, 0), g.ints(1, 1, 1)), g.const(1.3))
        y = g.Mul(y, g.Add(g.const(1.0), g.Mul(g.Cast(hit, to=T.FLOAT), g.const(0.5))))
    g.output(y, 3)
    return save(g, name)


def test_a_choice_upstream_does_not_excuse_a_fault_on_a_tenth_of_the_data():
    right = behind_a_choice("right.onnx", False)
    options = {"max": "1x100x64", "probe_budget": 300, **CPU}
    assert sweep(right, **options).ok
    assert not sweep(behind_a_choice("wrong.onnx", True), reference_model=right, **options).ok


def test_a_branch_whose_check_cannot_fail_is_not_vouched_for_by_the_other():
    g, (quiet, loud) = Net(), (Net(prefix="then_"), Net(prefix="else_"))
    x, mode = g.input("x", ["n", 64]), g.input("mode", [], T.INT64)
    quiet.output(quiet.Mul(x, quiet.const(0.0)), 2, "a")
    loud.output(loud.Sigmoid(x), 2, "b")
    g.output(g.If(g.Equal(mode, g.int0(7)), then_branch=quiet.graph(), else_branch=loud.graph()), 2)
    assert sweep(save(g), max="4x64", **CPU).safe.check("2x64").verdict == "builds"


def test_shapes_that_prove_nothing_do_not_count_towards_enough(monkeypatch):
    monkeypatch.setattr(probing, "_OVERTIME", 1e9)  # So only the count ends it.
    g = Net()
    x = g.input("x", [1, "t", 64])
    odd = g.Cast(g.Mod(g.dim(x, 1), g.ints(2)), to=T.FLOAT)
    g.output(g.Mul(g.Tanh(x), odd), 3)
    result = sweep(save(g), max="1x999x64", precision="fp32", probe_budget=1e-6, **CPU)
    (chosen,) = result.safe.targets[0].profiles
    assert "inconclusive" in set(result.probes.status)
    assert 50 <= len(chosen.passed) < 100
