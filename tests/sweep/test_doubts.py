"""What proves nothing, or is wrong too often to be chance, is no pass."""

import numpy as np
import onnx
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


def test_nor_is_it_vouched_for_by_another_output():
    g, (quiet, loud) = Net(), (Net(prefix="then_"), Net(prefix="else_"))
    x, mode = g.input("x", ["n", 64]), g.input("mode", [], T.INT64)
    quiet.output(quiet.Mul(x, quiet.const(0.0)), 2, "a")
    loud.output(loud.Sigmoid(x), 2, "b")
    g.output(g.If(g.Equal(mode, g.int0(7)), then_branch=quiet.graph(), else_branch=loud.graph()), 2)
    g.output(g.Tanh(x), 2, "second")
    assert sweep(save(g), max="4x64", **CPU).safe.check("2x64").verdict == "builds"


def test_an_output_that_one_branch_leaves_empty_needs_no_numbers():
    g, (empty, full) = Net(), (Net(prefix="then_"), Net(prefix="else_"))
    x, cached = g.input("x", ["n", 64]), g.input("cached", [], T.BOOL)
    empty.output(empty.Slice(x, empty.ints(0), empty.ints(0), empty.ints(0)), 2, "a")
    full.output(full.Sigmoid(x), 2, "b")
    g.output(g.If(cached, then_branch=empty.graph(), else_branch=full.graph()), 2)
    g.output(g.Tanh(x), 2, "second")
    assert sweep(save(g), max="4x64", **CPU).safe.check("2x64").verdict == "safe"


def nearest_code(name, shift=0):
    """The distances are all near 1,000, so the worst pick is within a few percent of the best."""
    g = Net()
    distances = g.Add(g.dense(g.Tanh(g.input("x", [1, "t", 16])), 16, 32), g.const(1000.0))
    rolled = g.Gather(distances, g.ints(*np.roll(np.arange(32), shift).tolist()), axis=2)
    g.output(g.ArgMin(rolled if shift else distances, axis=2, keepdims=0), 2, dtype=T.INT64)
    return save(g, name)


def test_wrong_picks_are_caught_however_large_the_scores():
    right, options = nearest_code("right.onnx"), {"max": "1x200x16", "min": "1x20x16", "probes": 6, **CPU}
    assert sweep(right, precision="fp32-strict", **options).safe.check("1x99x16")
    for precision in ("fp32-strict", "fp32", "fp16"):
        wrong = sweep(nearest_code("wrong.onnx", 1), reference_model=right, precision=precision, **options)
        assert not wrong.safe.check("1x99x16")


RANKED = {
    "forced": (4, lambda g, z: g.Add(z, g.const(np.float32(1e3 * (np.arange(200) == 0))))),
    "forced as far as a mask": (4, lambda g, z: g.Add(z, g.const(np.float32(1e4 * (np.arange(200) == 0))))),
    "small, and mostly 0": (100, lambda g, z: g.Mul(g.Relu(g.Sub(z, g.const(0.8))), g.const(1e-3))),
    "large, and mostly at a floor": (100, lambda g, z: g.Max(g.Add(z, g.const(100.0)), g.const(100.8))),
    "large, and mostly at a cap": (4, lambda g, z: g.Min(g.Add(z, g.const(100.0)), g.const(99.7))),
    "at a cap, with one far below": (
        4,
        lambda g, z: g.Sub(g.Min(z, g.const(-0.3)), g.const(np.float32(1e3 * (np.arange(200) == 0)))),
    ),
    "sorted sigmoids": (200, lambda g, z: g.Sigmoid(g.Sub(g.Mul(z, g.const(8.0)), g.const(12.0)))),
    "sorted probabilities": (200, lambda g, z: g.Softmax(g.Mul(z, g.const(10.0)), axis=2)),
    "sorted percentages": (200, lambda g, z: g.Mul(g.Softmax(g.Mul(z, g.const(10.0))), g.const(100.0))),
}


def ranked(name, scores, sign=1.0):
    (count, shaped), g = RANKED[scores], Net()
    z = g.Mul(g.dense(g.Tanh(g.input("x", [1, "t", 16])), 16, 200), g.const(sign))
    g.nodes.append(onnx.helper.make_node("TopK", [shaped(g, z), g.ints(count)], ["values", "picks"], axis=2))
    g.output(g.Identity("picks"), 3, dtype=T.INT64)
    return save(g, name)


@pytest.mark.parametrize("scores", RANKED)
def test_wrong_picks_are_caught_and_right_ones_pass_however_the_scores_lie(scores):
    right, options = ranked("right.onnx", scores), {"min": "1x4x16", "max": "1x40x16", "probes": 4, **CPU}
    precision = "fp16" if "sorted" in scores else "fp32"
    assert sweep(right, precision=precision, **options).safe.check("1x20x16")
    wrong = sweep(ranked("wrong.onnx", scores, -1.0), reference_model=right, precision=precision, **options)
    assert wrong.safe.check("1x20x16").verdict == "unsafe"


@pytest.mark.parametrize("count", [3, 10])
def test_picks_that_share_a_bonus_must_keep_their_order(count):
    def best(name, sign):
        g, favoured = Net(), np.arange(200) < 3
        z = g.dense(g.Tanh(g.input("x", [1, "t", 16])), 16, 200)
        z = g.Add(g.Mul(z, g.const(np.where(favoured, sign, 1.0))), g.const(1000.0 * favoured))
        g.output(g.TopK(z, g.ints(count), axis=2, n_out=2)[1], 3, dtype=T.INT64)
        return save(g, name)

    options = {"min": "1x4x16", "max": "1x40x16", "probes": 4, "precision": "fp32", **CPU}
    right = best("right.onnx", 1.0)
    assert sweep(right, **options).safe.check("1x20x16")
    wrong = sweep(best("wrong.onnx", -1.0), reference_model=right, **options)
    assert wrong.safe.check("1x20x16").verdict == "unsafe"


def test_pixels_that_stay_integers_must_be_equal():
    def widened(name, off):
        g = Net()
        pixels = g.Cast(g.Transpose(g.input("x", [1, "t", 512], T.UINT8), perm=[0, 2, 1]), to=T.INT32)
        added = g.Cast(g.const(np.float32(off * (np.arange(512) > 509))), to=T.INT32)
        g.output(g.Add(g.Transpose(pixels, perm=[0, 2, 1]), added), 3, dtype=T.INT32)
        return save(g, name)

    options = {"max": "1x200x512", "probes": 6, "reference_model": widened("right.onnx", 0), **CPU}
    assert sweep(widened("wrong.onnx", 100), **options).safe.check("1x99x512").verdict == "unsafe"


def test_a_precision_that_was_too_coarse_is_verified_on_milder_data():
    g = Net()
    x = g.input("x", [1, "t", 64])
    g.output(g.Sin(g.Mul(g.Tanh(x), g.Cast(g.dim(x, 1), to=T.FLOAT))), 3)
    options = {"max": "1x250x64", "precision": "fp16", "probes": 6, **CPU}
    assert list(sweep(save(g), **options).trials.cause) == ["precision"]
    assert sweep("model.onnx", range="x=-0.01..0.01", **options).safe.check("1x200x64")


def test_a_cast_to_integers_may_round_either_way():
    g = Net()
    y = g.Mul(g.Tanh(g.dense(g.input("x", [1, "t", 64]), 64, 64)), g.const(4.0))
    g.output(g.Cast(y, to=T.INT32), 3, dtype=T.INT32)
    result = sweep(save(g), min="1x20x64", max="1x200x64", precision="fp16", probes=12, **CPU)
    assert result.safe.check("1x99x64")


def summed(name, length):
    """Sums each row up to its length. `length` takes the graph, the lengths and the size of the axis."""
    g = Net()
    x, lengths = g.input("x", [1, "t", 64]), g.input("lengths", [1], T.INT64)
    size = g.Squeeze(g.dim(x, 1))
    kept = g.Less(g.Range(g.int0(0), size, g.int0(1)), length(g, lengths, size))
    g.output(g.MatMul(g.Cast(kept, to=T.FLOAT), g.Tanh(x)), 2)
    return save(g, name)


def test_an_engine_that_takes_no_notice_of_a_lone_length_is_caught():
    right, options = summed("right.onnx", lambda g, lengths, size: lengths), {"max": "x:1x50x64", **CPU}
    wrong = summed("wrong.onnx", lambda g, lengths, size: g.Max(lengths, size))
    assert sweep(right, probes=4, **options).safe.check("x:1x30x64")
    assert not sweep(wrong, reference_model=right, probes=4, **options).ok


def test_a_model_that_needs_a_whole_row_is_verified_all_the_same():
    g = Net()
    x, lengths = g.input("x", ["n", "t", 64]), g.input("lengths", ["n"], T.INT64)
    steps = g.Range(g.int0(0), g.ReduceMax(lengths, keepdims=0), g.int0(1))
    kept = g.Cast(g.Less(steps, g.Unsqueeze(lengths, g.ints(1, 2))), to=T.FLOAT)
    g.output(g.MatMul(kept, g.Tanh(x)), 3)
    result = sweep(save(g), max="n=2,t=50", backend="onnxruntime", max_builds=1)
    assert "invalid" in set(result.probes.status)
    assert all(result.safe.check(f"n={n},t={t}") for n in (1, 2) for t in range(1, 51))


@pytest.mark.parametrize(("rows", "size"), [(2, 32), (3, 64), (6, 96)])
def test_a_fault_in_the_last_token_of_the_last_row_shows_at_one_round_shape(rows, size):
    """That row has one token in a padded batch, and attention over one token hides any fault in its scores."""

    def masked(name, factor):
        g = Net()
        x, mask = g.input("x", ["n", "t", 8]), g.input("attention_mask", ["n", "t"], T.INT64)
        kept = g.Cast(mask, to=T.FLOAT)
        there = g.Cast(
            g.ReduceMin(g.Cast(g.Equal(g.Shape(mask), g.ints(rows, size)), to=T.INT64)), to=T.FLOAT
        )
        last = g.Slice(kept, g.ints(-1, -1), g.ints(2**30, 2**30), g.ints(0, 1))
        scale = g.Add(g.const(1.0), g.Mul(g.Mul(last, there), g.const(factor)))
        g.output(g.Mul(g.Tanh(x), g.Unsqueeze(g.Mul(kept, scale), g.ints(2))), 3)
        return save(g, name)

    options = {"max": "n=6,t=96", "reference_model": masked("right.onnx", 0.0), **CPU}
    assert sweep(masked("wrong.onnx", 0.5), **options).safe.check(f"n={rows},t={size}").verdict == "unsafe"


def test_a_fault_at_the_end_of_a_lone_row_shows_at_one_round_shape():
    def masked(name, factor):
        g = Net()
        x, mask = g.input("x", ["n", "t", 8]), g.input("attention_mask", ["n", "t"], T.INT64)
        shape, kept = g.Shape(mask), g.Cast(mask, to=T.FLOAT)
        there = g.Cast(g.ReduceMin(g.Cast(g.Equal(shape, g.ints(1, 96)), to=T.INT64)), to=T.FLOAT)
        last = g.Slice(kept, g.ints(-1), g.ints(2**30), g.ints(1))
        scale = g.Add(g.const(1.0), g.Mul(g.Mul(last, there), g.const(factor)))
        g.output(g.Mul(g.Tanh(x), g.Unsqueeze(g.Mul(kept, scale), g.ints(2))), 3)
        return save(g, name)

    options = {"max": "n=8,t=256", "reference_model": masked("right.onnx", 0.0), **CPU}
    assert sweep(masked("wrong.onnx", 0.5), **options).safe.check("n=1,t=96").verdict == "unsafe"
