"""The noise model against kernels that are emulated: sums in fp16, and a recurrent layer that rounds at each step."""

from pathlib import Path

import numpy as np
import pytest

from shapesweep.backends import ort
from shapesweep.gallery.net import Net
from shapesweep.graphs import files, rounding
from shapesweep.judge.gates import Gate
from shapesweep.measure import arithmetic, noise
from shapesweep.measure.matching import Expected
from shapesweep.store.sweeps import Tolerances, Yardstick
from shapesweep.sweep.services.rounder import Rounder
from tests.support import save

GATE = Gate(Tolerances(), "fp16")
ON_GPU = Yardstick("fp16", arithmetic.usual("fp16", on_gpu=True))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def half(array):
    return array.astype(np.float16).astype(np.float32)


def summed_in_half(x, weights):
    """Like a tensor core, it adds eight exact products at a time."""
    x, weights, total = half(x), half(weights), 0
    for at in range(0, len(weights), 8):
        total = half(total + x[:, at : at + 8] @ weights[at : at + 8])
    return total


def softmax(logits):
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def product(weights, probabilities=False):
    g = Net()
    logits = g.MatMul(g.input("x", ["n", len(weights)]), g.const(weights))
    g.output(g.Softmax(logits) if probabilities else logits, 2)
    return Path(save(g.model()))


def ruling(path, x, got, yardstick=ON_GPU):
    feeds = {"x": x}
    expected = Expected(ort.Session(path, threads=1).run(feeds))
    known = Rounder(path, 1).measure(feeds, expected, [], yardstick)
    return Gate(Tolerances(), yardstick.precision).rule(noise.compare({"y": got}, expected, known)[0])


@pytest.mark.parametrize("terms", [64, 2304, 4608, 9216, 36864])
def test_a_sum_in_half_passes_however_long_and_a_lost_tail_does_not(terms):
    x, weights = np.maximum(normal(32, terms), 0), normal(terms, 64, seed=1) / np.float32(terms**0.5)
    path, kept = product(weights), terms - terms // 64
    assert ruling(path, x, summed_in_half(x, weights)).excess < 0.75
    assert ruling(path, x, summed_in_half(x[:, :kept], weights[:kept])).cause == "mismatch"


@pytest.mark.parametrize("depth", [1, 3, 12])
def test_tf32_that_cuts_its_operands_passes_however_deep_and_a_lost_term_does_not(depth):
    def cut(array):
        return (array.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)

    g, x = Net(), normal(32, 64)
    tensor, got, short = g.input("x", ["n", 64]), x, x * (np.arange(64) > 0).astype(np.float32)
    for weights in (normal(64, 64, seed=1 + layer) / 6 for layer in range(depth)):
        tensor = g.Relu(g.MatMul(tensor, g.const(weights)))
        got, short = np.maximum(cut(got) @ cut(weights), 0), np.maximum(short @ weights, 0)
    g.output(tensor, 2)
    path, tf32 = Path(save(g.model())), Yardstick("fp32", "tf32")
    assert ruling(path, x, got, tf32).excess < 0.6
    assert ruling(path, x, short, tf32).cause == "mismatch"


def test_whole_numbers_stay_exact_in_tf32():
    feeds, path = {"x": np.ones((4, 20), np.float32)}, product(np.tri(20, dtype=np.float32))
    expected = Expected(ort.Session(path, threads=1).run(feeds))
    session = ort.Session(rounding.rounded(files.load(path)).SerializeToString())
    got = session.run(feeds | rounding.settings([11, 11, 20, 20, 11], 0, 0, cut=arithmetic.CUT))
    assert np.array_equal(got["y"], expected.outputs["y"])


class TestNoisyRows:
    """In three rows, large terms cancel. A rare class can then grow many times over, which two draws seldom show."""

    weights = normal(64, 12)
    weights[32:] -= weights[32:].mean(0)

    def rules(self, spoil, tails):
        path, found = product(self.weights, True), set()
        for seed in range(12):
            x = normal(400, 64, seed=seed)
            x[:3, 32:] += 300
            logits = x @ self.weights
            got = spoil(softmax(logits + 3 * (half(x) @ half(self.weights) - logits)))
            found.add(ruling(path, x, got, Yardstick("fp32", "tf32", tails=tails)).rule)
        return found

    def test_three_times_the_noise_fails_no_call_outright_once_its_tails_are_measured(self):
        assert "beyond" in self.rules(lambda p: p, tails=False)
        assert self.rules(lambda p: p, tails=True) <= {"within", "near"}

    def test_a_quiet_row_that_is_halved_still_fails(self):
        factors = np.ones((400, 12), np.float32)
        factors[200] = 0.5
        assert self.rules(lambda p: p * factors, tails=True) == {"beyond"}


class TestClassifier:
    """An offset that all classes share cancels in the softmax, but its rounding does not."""

    weights = 2 * normal(256, 12)
    weights += 4 - weights.mean(0)

    def rulings(self, spoil, seeds):
        path, inputs = product(self.weights, True), (1 + normal(200, 256, seed=seed) for seed in range(seeds))
        return [ruling(path, x, spoil(softmax(summed_in_half(x, self.weights)))) for x in inputs]

    def test_rounding_near_ties_is_no_mismatch(self):
        assert "mismatch" not in {each.cause for each in self.rulings(lambda p: p, 20)}

    def test_a_lost_class_is(self):
        assert {each.status for each in self.rulings(lambda p: p * (np.arange(12) != 4), 5)} == {"inaccurate"}


def recurrent(op, direction, opset=17):
    gates, ways = {"LSTM": 4, "GRU": 3, "RNN": 1}[op], 1 + (direction == "bidirectional")
    g = Net()
    w, r = (g.const(0.3 * normal(ways, gates * 8, width, seed=width)) for width in (5, 8))
    bias = g.const(normal(ways, 2 * gates * 8))
    g.output(getattr(g, op)(g.input("x", ["t", "b", 5]), w, r, bias, hidden_size=8, direction=direction), 4)
    return Path(save(g.model()))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_layer_is_the_same_when_it_is_stepped(op, direction):
    path, feeds = recurrent(op, direction), {"x": normal(7, 3, 5)}
    stepped = rounding.rounded(files.load(path))
    assert "Scan" in {node.op_type for node in stepped.graph.node}
    got = ort.Session(stepped.SerializeToString()).run(feeds | rounding.settings([22] * 5, 0, 0))
    np.testing.assert_allclose(got["y"], ort.Session(path).run(feeds)["y"], atol=1e-4)


def test_a_cell_that_remembers_gathers_the_rounding_of_every_step():
    steps, size = 512, 32
    w, r = 0.01 * normal(4 * size, 4), 0.001 * normal(4 * size, size, seed=1)
    bias = np.repeat(np.float32([0, 2, 9, 0]), size)  # The gates: input, output, forget and cell.
    g = Net()
    given = (w[None], r[None], np.concatenate([bias, 0 * bias])[None])
    g.output(g.LSTM(g.input("x", ["t", 1, 4]), *map(g.const, given), hidden_size=size), 4)
    x, h, c, outputs = normal(steps, 1, 4), np.zeros(size), np.zeros(size), []
    for row in half(x[:, 0]):
        *opened, new = (half(w) @ row + half(r) @ h + bias).reshape(4, size)
        enter, leave, keep = 1 / (1 + np.exp(-np.array(opened)))
        c = half(keep * c + enter * np.tanh(new))
        outputs.append(h := half(leave * np.tanh(c)))
    assert ruling(Path(save(g.model())), x, np.float32(outputs)[:, None, None]).excess < 0.5
