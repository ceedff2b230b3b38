"""Which integer outputs rounding can reach, so that they need not be equal."""

import pytest
from onnx import TensorProto as T

from shapesweep.graphs import selections
from shapesweep.graphs.walking import Index
from tests.models.cases import Net


def branches(g, pixels, first):
    """An If whose first output is `first` of the pixels, and whose second is a float."""
    then, otherwise = Net(prefix="then_"), Net(prefix="else_")
    for each in (then, otherwise):
        each.output(first(each, pixels), 3, f"{each.prefix}first")
        each.output(each.Cast(pixels, to=T.FLOAT), 3, f"{each.prefix}second")
    flag = g.input("flag", [], T.BOOL)
    return g.If(flag, then_branch=then.graph(), else_branch=otherwise.graph(), n_out=2)[0]


def halved(g, pixels):
    return g.Mul(g.Cast(pixels, to=T.FLOAT), g.const(0.5))


@pytest.mark.parametrize(
    ("made", "rounded"),
    [
        (halved, True),
        (lambda g, p: branches(g, p, halved), True),
        (lambda g, p: branches(g, p, lambda each, q: each.Add(q, q)), False),
        (lambda g, p: g.Add(p, g.CastLike(g.ints(1), p)), False),
    ],
)
def test_pixels_are_exact_unless_they_pass_through_floats(made, rounded):
    g = Net()
    pixels = g.Cast(g.input("x", [1, "t", 8], T.UINT8), to=T.INT32)
    g.output(g.Cast(made(g, pixels), to=T.INT64), 3, dtype=T.INT64)
    graph = g.model().graph
    assert [each.op for each in selections.find(graph, Index(graph))] == ["threshold"] * rounded
