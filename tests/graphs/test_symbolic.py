"""What the graph says of sizes, held to ONNX Runtime."""

import itertools

import numpy as np
import onnxruntime
import pytest

from shapesweep.graphs import skeleton
from shapesweep.graphs.symbolic import sizes
from shapesweep.graphs.symbolic.tensors import Demand
from shapesweep.inputs import info
from shapesweep.inputs.data import Recipe
from shapesweep.rules import demands
from tests.models.field import Net
from tests.support import save


def value(size, at):
    stored = demands.stored(Demand("", "{} {}", (size, 0)))
    return stored.values(at)[stored.sides[0]]


def expression(rng, depth):
    """A function of two integers or two sizes, given the operators to use."""
    if not depth:
        pick, number = rng.integers(3), int(rng.integers(-9, 40))
        return lambda a, b, ops: (a, b, number)[pick]
    left, right, op, divisor = (
        expression(rng, depth - 1),
        expression(rng, depth - 1),
        rng.integers(8),
        int(rng.integers(1, 9)),
    )

    def apply(a, b, ops):
        x, y = left(a, b, ops), right(a, b, ops)
        return [
            lambda: x + y,
            lambda: x - y,
            lambda: x * y,
            lambda: x // divisor,
            lambda: x % divisor,
            *(lambda f=f: f(x, y) for f in ops),
        ][op]()

    return apply


@pytest.mark.parametrize("seed", range(4))
def test_the_normal_form_keeps_every_value(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        formula = expression(rng, 3)
        size = formula(sizes.axis("a"), sizes.axis("b"), (sizes.minimum, sizes.maximum, sizes.at_least))
        for a, b in rng.integers(0, 50, (6, 2)).tolist():
            expected = formula(a, b, (min, max, lambda x, y: int(x >= y)))
            assert value(size, {"a": a, "b": b}) == expected and sizes.low(size) <= expected <= sizes.high(
                size
            )


def layer(g, x, rng):
    """Something that changes the sides of a 1x1xHxW tensor."""
    k, s, p = int(rng.integers(1, 5)), int(rng.integers(1, 4)), int(rng.integers(0, 2))
    window = {"kernel_shape": [k, 2], "strides": [s, int(rng.integers(1, 3))]}
    padding = (
        {"auto_pad": "SAME_UPPER"}
        if rng.random() < 0.2 and k >= s
        else {"pads": [min(p, k - 1), 0, int(rng.integers(k)), 1]}
    )
    match rng.integers(10):
        case 0 | 1:
            return g.Conv(
                x, g.weight(1, 1, k, 2), dilations=[1 + p * ("pads" in padding), 1], **window, **padding
            )
        case 2 | 3:
            pool = g.MaxPool if p else g.AveragePool
            return pool(x, ceil_mode=int(rng.integers(2)), **window, **padding)
        case 4:
            return g.ConvTranspose(x, g.weight(1, 1, k, 2), **window, **padding)
        case 5 | 6:
            return g.Resize(x, "", g.const([1, 1, rng.choice([0.25, 0.5, 1.5, 2, 3]), rng.choice([1, 2])]))
        case 7:
            return g.Reshape(x, g.ints(1, 1, -1, k + 1))
        case 8:
            return g.Slice(
                x, g.ints(rng.integers(-5, 4)), g.ints(rng.choice([-2, 9, 2**62])), g.ints(2), g.ints(s)
            )
    return g.Pad(x, g.ints(0, 0, k, 0, 0, 0, p, 1), mode=str(rng.choice(["constant", "reflect"])))


def random_graph(rng):
    g = Net()
    x, z = g.input("x", [1, 1, "a", "b"]), g.input("z", [1, 1, "c", 2])
    for _ in range(rng.integers(1, 4)):
        x = layer(g, x, rng)
    other = layer(g, z if rng.random() < 0.5 else "x", rng)
    columns = [g.ReduceSum(each, g.ints(3)) for each in (x, other)]
    match rng.integers(5):
        case 0:
            y = g.Add(*columns)
        case 1:
            y = g.Concat(*columns, axis=3)
        case 2:
            y = g.MatMul(g.Transpose(x, perm=[0, 1, 3, 2]), other)
        case 3:
            y = g.TopK(g.Reshape(g.Concat(*columns, axis=2), g.ints(-1)), g.ints(9), n_out=2)[0]
        case _:
            y = g.Reshape(columns[0], g.Shape(columns[1]))
    g.output(g.ReduceSum(y, keepdims=0), 0)
    return save(g)


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_mem_reuse, options.intra_op_num_threads = 4, False, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("seed", range(100))
def test_the_demands_are_met_exactly_where_onnx_runtime_runs(seed):
    rng = np.random.default_rng(seed)
    path = random_graph(rng)
    model = info.read(path)
    reading = demands.read(skeleton.load(path), Recipe(model.signature, model.roles))
    session, tests = session_of(path), list(map(demands.stored, reading.demands))
    assert not reading.blind
    for a, b, c in itertools.product(
        range(1, 20), rng.integers(1, 9, 2).tolist(), rng.integers(1, 14, 5).tolist()
    ):
        try:
            session.run(None, {"x": np.ones((1, 1, a, b), "f"), "z": np.ones((1, 1, c, 2), "f")})
            said = ""
        except Exception as error:
            said = str(error)
        at = {"a": a, "b": b, "c": c}
        broken = next((each for each in tests if not each.holds(at)), None)
        # It lets an empty tensor into a Concat or a Reshape that it does not fit. No rule follows it there.
        overlooked = (
            broken and broken.node.startswith(("Concat", "Reshape")) and demands.meets_empty(broken, at)
        )
        assert bool(broken) == bool(said) or overlooked, (at, broken and broken.complaint(at), said)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("clamp", "longest"), [(15, 39), (20, 16)])
def test_clamped_positions_outrun_their_table_only_if_the_clamp_does(order, clamp, longest):
    g = Net()
    length = g.Gather(g.Shape(g.input("x", ["t"])), g.int0(0))
    operands = [g.Range(g.int0(0), length, g.int0(1)), g.int0(clamp)][::order]
    g.output(g.Gather(g.weight(16, 4), g.Min(*operands)), 2)
    model = info.read(path := save(g))
    reading = demands.read(skeleton.load(path), Recipe(model.signature, model.roles))
    tests = list(map(demands.stored, reading.demands))
    assert max(t for t in range(1, 40) if all(each.holds({"t": t}) for each in tests)) == longest
