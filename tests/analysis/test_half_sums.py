"""A GPU kernel may sum in fp16. Near a tie, that moves a probability by far more than its usual noise."""

from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

from shapesweep.analysis import arithmetic, noise
from shapesweep.analysis.matching import Expected
from shapesweep.backends import ort
from shapesweep.gallery.net import Net
from shapesweep.store.sweeps import Yardstick
from shapesweep.sweep.services.rounder import Rounder
from tests.support import save

ROWS, WIDTH, CLASSES = 200, 256, 12
WEIGHTS = np.random.default_rng(0).normal(0, 2, (WIDTH, CLASSES)).astype(np.float32)
# An offset that all classes share cancels in the softmax, but its rounding does not.
WEIGHTS += 4 - WEIGHTS.mean(0)
ON_CPU, ON_GPU = (Yardstick("fp16", arithmetic.usual("fp16", on_gpu)) for on_gpu in (False, True))


def classifier(softmax=True):
    g = Net()
    logits = g.MatMul(g.input("x", ["n", WIDTH]), g.const(WEIGHTS))
    g.output(g.Softmax(logits) if softmax else logits, 2)
    return Path(save(g.model()))


def summed_in_half(x):
    """Like a tensor core, it adds a few exact products at a time."""
    x, weights = (each.astype(np.float16).astype(np.float32) for each in (x, WEIGHTS))
    logits = np.zeros((len(x), CLASSES), np.float16)
    for at in range(0, WIDTH, 8):
        logits = (logits + x[:, at : at + 8] @ weights[at : at + 8]).astype(np.float16)
    odds = np.exp(logits.astype(np.float32) - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def judged(path, engine, seeds):
    """For each seed, what each yardstick makes of the engine."""
    rounder, session = Rounder(path, 1), ort.Session(path, threads=1)
    for seed in seeds:
        feeds = {"x": np.random.default_rng(seed).normal(1, 1, (ROWS, WIDTH)).astype(np.float32)}
        expected, got = Expected(session.run(feeds)), {"y": engine(feeds["x"])}
        known = (rounder.measure(feeds, expected, [], each) for each in (ON_CPU, ON_GPU))
        yield [noise.compare(got, expected, each, 0.03)[0] for each in known]


def test_sums_in_half_pass_on_a_gpu_and_the_whole_output_keeps_its_gate():
    found = list(judged(classifier(), summed_in_half, range(40)))
    assert sum(cpu.excess > 1 for cpu, _ in found) >= 3
    assert max(gpu.excess for _, gpu in found) < 1
    assert [gpu.allowed for _, gpu in found] == pytest.approx([cpu.allowed for cpu, _ in found])


def test_a_lost_class_is_still_caught():
    def engine(x):
        return summed_in_half(x) * (np.arange(CLASSES) != 4)

    assert all(gpu.excess > 10 for _, gpu in judged(classifier(), engine, range(5)))


def test_zeroed_small_probabilities_count_as_much_as_on_a_cpu():
    def engine(x):
        logits = x @ WEIGHTS
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return np.where(odds < 1e-4, 0, odds / odds.sum(1, keepdims=True))

    found = list(judged(classifier(), engine, range(5)))
    assert [gpu.excess for _, gpu in found] == pytest.approx([cpu.excess for cpu, _ in found])


def test_a_model_that_refuses_coarser_rounding_keeps_its_noise():
    """The largest logit is an index, and only coarse sums take it past the end of the table."""
    g, x = Net(), np.ones((1, WIDTH), np.float32)
    logits = g.MatMul(g.input("x", ["n", WIDTH]), g.const(WEIGHTS))
    index = g.Cast(g.ReduceMax(logits, keepdims=0), to=TensorProto.INT64)
    g.output(g.Add(logits, g.Gather(g.const([0] * 50), index)), 2)
    path, feeds = Path(save(g.model())), {"x": x * (49.9 / (x @ WEIGHTS).max())}
    (found,) = (
        Rounder(path, 1)
        .measure(feeds, Expected(ort.Session(path, threads=1).run(feeds)), [], ON_GPU)
        .values()
    )
    assert found.deviation is not None and found.coarse is None


def test_a_noise_that_many_elements_carry_is_not_widened():
    found = list(judged(classifier(softmax=False), lambda x: x @ WEIGHTS + np.eye(ROWS, CLASSES), range(3)))
    assert [gpu for _, gpu in found] == [cpu for cpu, _ in found]
