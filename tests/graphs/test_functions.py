"""What lies inside a model's local functions counts as part of it."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from onnx import helper, numpy_helper

from shapesweep.errors import UsageError
from shapesweep.gallery.net import Net
from shapesweep.graphs import files, risks
from shapesweep.graphs.functions import inlined
from shapesweep.graphs.walking import attribute
from shapesweep.inputs import info
from tests.support import save, sweep

WEIGHT = np.arange(300, dtype=np.float32)


@pytest.fixture
def model():
    """Its one node calls a function, which has a weight and an If with a weight in each branch."""
    branches = {}
    for name in ("then_branch", "else_branch"):
        branch = Net(prefix=name)
        branch.output(branch.Constant(value=numpy_helper.from_array(WEIGHT)), 1, name)
        branches[name] = branch.graph()
    body = Net(prefix="body_")
    weight = body.Constant(value=numpy_helper.from_array(WEIGHT))
    body.output(body.Add(weight, body.If("flag", **branches)), 1)
    net = Net()
    net.output(net.Block(net.input("flag", [], T.BOOL), domain="local"), 1)
    model = net.model(domains=["local"])
    model.functions.append(
        helper.make_function("local", "Block", ["flag"], ["y"], body.nodes, model.opset_import[:1])
    )
    return model


def test_a_function_needs_no_plugin_and_its_operators_are_seen(model):
    assert [op for op, _ in risks.find(model)] == ["If"]
    assert "If" in info.read(save(model)).operators


def test_the_external_weights_of_a_function_belong_to_the_model(model):
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", convert_attribute=True)
    path = Path("model.onnx")
    files.load_weights(loaded := files.load(path), path.parent)
    assert loaded.SerializeToString().count(WEIGHT.tobytes()) == 3
    assert [each.name for each in info.read(path).files] == ["model.onnx", "weights"]
    Path("weights").unlink()
    with pytest.raises(UsageError, match="missing"):
        info.read(path)


def ranker(name, wrong_from=300):
    """A function looks ids up in a table and keeps the 3 best. The rows from `wrong_from` on are halved."""
    table = np.random.default_rng(0).standard_normal((300, 16), np.float32)
    table[wrong_from:] /= 2
    body = Net(prefix="body_")
    rows = body.Gather(body.Constant(value=numpy_helper.from_array(table)), "ids")
    three = body.Constant(value=numpy_helper.from_array(np.array([3])))
    body.nodes.append(helper.make_node("TopK", [rows, three], ["best", "where"]))
    body.nodes.append(helper.make_node("Cast", ["where"], ["y"], to=T.FLOAT))
    body.nodes.append(helper.make_node("Add", ["y", "best"], ["z"]))
    net = Net()
    net.output(net.Rank(net.input("ids", [1, "n"], T.INT64), domain="local"), 3)
    model = net.model(domains=["local"])
    model.functions.append(
        helper.make_function("local", "Rank", ["ids"], ["z"], body.nodes, model.opset_import[:1])
    )
    return save(model, name)


def test_a_table_and_a_choice_inside_a_function_are_seen():
    found = info.read(ranker("model.onnx"))
    assert found.roles["ids"].kind == "index" and [each.op for each in found.selections] == ["TopK"]


@pytest.mark.slow
def test_a_fault_behind_the_higher_ids_of_a_function_is_caught():
    options = {"max": "1x32", "backend": "onnxruntime", "grid": "exact", "probes": 4}
    right = ranker("right.onnx")
    assert set(sweep(right, **options).trials.status) == {"verified"}
    wrong = sweep(ranker("wrong.onnx", 100), reference_model=right, **options)
    assert set(wrong.trials.status) == {"inaccurate"}


def calling(*functions, inputs=("x",)):
    net = Net()
    net.input("x", ["n", 16])
    net.output(net.Outer(*inputs, domain="local"), 2)
    model = net.model(domains=["local"])
    model.ir_version = 9
    model.functions.extend(functions)
    return model


def function(name, node, *domains, **more):
    imports = [helper.make_opsetid("", 16), *(helper.make_opsetid(each, 1) for each in domains)]
    return helper.make_function("local", name, ["a"], ["b"], [node], imports, **more)


def test_inlining_keeps_default_attributes_and_imports():
    leaky, call = (
        helper.make_node("LeakyRelu", ["a"], ["b"]),
        helper.make_node("Inner", ["a"], ["b"], domain="local"),
    )
    for node in (leaky, call):
        node.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    inner = function("Inner", leaky, "com.microsoft", attribute_protos=[helper.make_attribute("alpha", 0.5)])
    for more, alpha in (
        ({"attributes": ["alpha"]}, 0.5),
        ({"attribute_protos": [helper.make_attribute("alpha", 2.0)]}, 2),
    ):
        model = inlined(calling(inner, function("Outer", call, "local", **more)))
        assert not model.functions and attribute(model.graph.node[0], "alpha") == alpha
        assert "com.microsoft" in {each.domain for each in model.opset_import}


def test_a_function_that_cannot_be_inlined_is_refused():
    with pytest.raises(UsageError, match="calls itself"):
        inlined(calling(function("Outer", helper.make_node("Outer", ["a"], ["b"], domain="local"), "local")))
    with pytest.raises(UsageError, match="cannot be inlined"):
        inlined(calling(function("Outer", helper.make_node("Relu", ["a"], ["b"])), inputs=("x", "x")))
