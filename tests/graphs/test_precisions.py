"""Converted models keep their interface, compute nearly the same, and build."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto as T
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from shapesweep.errors import UsageError
from shapesweep.graphs import files
from shapesweep.graphs.precisions import PRECISIONS, ConversionError, convert, native_precision
from shapesweep.graphs.walking import Index, all_nodes
from tests.models import exported
from tests.models.cases import CASES, Net

pytestmark = pytest.mark.slow

TOLERANCE = {"fp16": 5e-3, "bf16": 2e-2, "int8": 3e-2, "fp8": 1e-1}


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def run(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feed)


def run_literally(model, feed):
    """In the declared types. ONNX Runtime's CPU kernels compute half in fp32, and have no bf16."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feed)


def error(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return np.max([np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in pairs])


def builds(path, *profile):
    """Whether TensorRT-RTX builds the file, given each input's min, opt and max in turn."""
    trt = pytest.importorskip("tensorrt_rtx")
    if not hasattr(builds, "logger"):
        builds.logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(builds.logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, builds.logger)
    assert parser.parse_from_file(str(path)), parser.get_error(0)
    shapes = builder.create_optimization_profile()
    for position, bounds in enumerate(profile):
        shapes.set_shape(network.get_input(position).name, *bounds)
    config.add_optimization_profile(shapes)
    return builder.build_serialized_network(network, config) is not None


@pytest.fixture
def converted(tmp_path):
    """Converts a model, and checks what holds for every conversion."""

    def go(model, precision="fp16", feeds=(), keep=()):
        source, target = tmp_path / "source.onnx", tmp_path / "target.onnx"
        onnx.save(model, source)
        convert(source, target, precision, lambda: feeds, keep)
        assert files.check_failure(target) is None
        result = onnx.load(target)
        constants = {tensor.name for tensor in model.graph.initializer}
        assert list(result.graph.input) == [each for each in model.graph.input if each.name not in constants]
        assert result.graph.output == model.graph.output
        return result

    return go


def types_read_by(model, op_type):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.input)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {types[name] for node in graph.node if node.op_type == op_type for name in node.input}


@pytest.mark.parametrize("name", [*sorted(set(CASES) - {"external_data"}), "bert", "segformer", "rtdetr"])
def test_every_model_converts_to_valid_fp16(converted, name):
    model = CASES[name]() if name in CASES else onnx.load(exported(name, Path()))
    converted(model)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("opset", [11, 17, 22])
def test_a_conv_net_agrees_in_every_precision(converted, precision, opset):
    model = CASES["deconv_residual"]()
    model.opset_import[0].version = opset
    for node in model.graph.node:
        node.name = ""
    feeds = [{"input": noise(1, 3, 8, 8)}, {"input": noise(2, 3, 4, 6)}]
    result = converted(model, precision, feeds)
    actual = (run_literally if precision == "bf16" else run)(result, feeds[1])
    assert 0 < error(actual, run(model, feeds[1])) < TOLERANCE[precision]
    assert (native_precision(model), native_precision(result)) == (None, precision)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_conv_net_builds_in_every_precision(converted, tmp_path, precision):
    trt = pytest.importorskip("tensorrt_rtx")
    if precision in ("int8", "fp8") and tuple(map(int, trt.__version__.split(".")[:2])) < (1, 7):
        pytest.skip("older releases refuse this model once quantised")
    converted(CASES["deconv_residual"](), precision, [{"input": noise(1, 3, 8, 8)}])
    assert builds(tmp_path / "target.onnx", [(1, 3, 16, 16), (2, 3, 32, 32), (2, 3, 64, 64)])


def test_attention_that_zeroes_nan_rows_builds_in_bf16(converted, tmp_path):
    converted(onnx.load(exported("bert", Path())), "bf16")
    assert builds(tmp_path / "target.onnx", *[[(1, 8), (2, 32), (4, 64)]] * 3)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_awkward_inputs_and_outputs_survive(converted, precision):
    g = Net()
    x = g.input("x", [2, 4])
    g.input("unused", [3])
    hidden = g.dense(x, 4, 4)
    g.input(g.inits[0].name, [4, 4])
    g.output(g.dense(g.Cast(hidden, to=T.FLOAT), 4, 4), 2)
    g.output(g.dense(hidden, 4, 4), 2, "z")
    g.outs += [helper.make_tensor_value_info(name, T.FLOAT, [2, 4]) for name in (hidden, x)]
    g.outs.append(helper.make_tensor_value_info(g.weight(3), T.FLOAT, [3]))
    model, feed = g.model(19), {"x": noise(2, 4), "unused": noise(3)}
    actual = run_literally(converted(model, precision, [feed]), feed)
    assert error(actual, run(model, feed)) < TOLERANCE[precision]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("keep", [(), ("MatMul_0",), ("Max_1", "Add_2")])
def test_branches_that_share_names_and_read_from_outside(converted, precision, keep):
    g, branches = Net(prefix="main_"), [Net(), Net()]
    x = g.input("x", [2, 4])
    outer = g.dense(x, 4, 4)
    for scale, b in enumerate(branches, 1):
        b.output(b.Add(b.Max(b.MatMul(x, b.weight(4, 4, scale=scale)), outer), x), 2, "picked")
    flag = g.input("flag", [], T.BOOL)
    g.output(g.If(flag, then_branch=branches[0].graph(), else_branch=branches[1].graph()), 2)
    result = converted(g.model(), precision, keep=keep)
    for value in (True, False):
        feed = {"x": noise(2, 4), "flag": np.array(value)}
        assert error(run_literally(result, feed), run(g.model(), feed)) < TOLERANCE[precision]


@pytest.mark.parametrize("keep", [(), ("Loop_1",)])
def test_a_loop_in_fp16(converted, keep):
    g, body = Net(), Net(prefix="body_")
    x = g.input("x", [2, 4])
    body.input("turn", [], T.INT64)
    body.output(body.input("going", [], T.BOOL), 0, "more", T.BOOL)
    body.output(body.Max(body.dense(body.input("state", [2, 4]), 4, 4), x), 2, "next")
    start = g.Relu(x)
    g.output(g.Loop(g.int0(3), "", start, body=body.graph()), 2)
    feed = {"x": noise(2, 4)}
    assert error(run(converted(g.model(), keep=keep), feed), run(g.model(), feed)) < TOLERANCE["fp16"]


def test_constants_in_every_spelling(converted):
    g = Net()
    x = g.input("x", ["n", 4])
    lowest = g.Constant(value=numpy_helper.from_array(np.array(np.finfo(np.float32).min)))
    zeros = g.ConstantOfShape(g.Shape(x))
    x = g.Add(g.Mul(x, g.Constant(value_float=2.0)), g.Constant(value_floats=[1.0, 2.0, 3.0, 4.0]))
    g.output(g.Add(x, g.Mul(zeros, lowest)), 2)
    feed = {"x": noise(2, 4)}
    assert error(run_literally(converted(g.model()), feed), run(g.model(), feed)) < TOLERANCE["fp16"]


@pytest.mark.parametrize("way", ["Sqrt", "Unsqueeze", "Add"])
def test_a_divisor_is_never_rounded_to_zero(converted, way):
    g = Net()
    x, small = g.Mul(g.input("x", ["n", 4]), g.const([1, 1, 1, 0])), g.const([0.5, 0.3, 0.2, 1e-8])
    more = {"Sqrt": [], "Unsqueeze": [g.ints(0)], "Add": [g.Abs(x)]}[way]
    g.output(g.Div(x, getattr(g, way)(small, *more)), 2)
    feed = {"x": noise(2, 4)}
    assert error(run_literally(converted(g.model()), feed), run(g.model(), feed)) < TOLERANCE["fp16"]


def test_sizes_above_2048_stay_exact(converted):
    g = Net()
    x = g.input("x", [1, "n"])
    half = g.const(0.5)
    count = g.Floor(g.Mul(g.Cast(g.dim(x, 1), to=T.FLOAT), half))
    g.output(g.cut(g.Mul(x, half), 1, 0, g.Cast(count, to=T.INT64)), 2)
    g.output(g.Range(g.const(0), g.Squeeze(count), g.const(1)), 1, "steps")
    values, steps = run_literally(converted(g.model()), {"x": noise(1, 4102)})
    assert values.shape == (1, 2051)
    np.testing.assert_array_equal(steps, np.arange(2051))


def test_kept_nodes_do_not_overflow(converted):
    model, feed = CASES["layernorm_overflow"](), {"hidden": noise(2, 3, 32)}
    expected = run(model, feed)
    assert error(run_literally(converted(model), feed), expected) > 0.5
    first = next(i for i, node in enumerate(model.graph.node) if node.op_type == "Pow")
    mended = converted(model, keep=[node.name for node in model.graph.node[first : first + 4]])
    assert error(run_literally(mended, feed), expected) < TOLERANCE["fp16"]
    assert types_read_by(mended, "MatMul") == {T.FLOAT16}


def test_a_kept_node_reads_unrounded_values(converted):
    g = Net()
    x, weight = g.input("x", [4, 4]), g.weight(4, 4)
    g.output(g.Add(x, g.Transpose(g.Identity(weight))), 2)
    g.output(g.Mul(x, weight), 2, "z")
    feed = {"x": noise(4, 4)}
    result = converted(g.model(), keep=["Add_2", "out_y"])
    np.testing.assert_array_equal(run_literally(result, feed)[0], run(g.model(), feed)[0])
    assert types_read_by(result, "Mul") == {T.FLOAT16}


def test_only_the_chosen_nodes_read_quantised_values(converted):
    g = Net()
    x = g.input("x", [2, 4])
    g.output(g.Add(g.dense(x, 4, 4), g.dense(x, 4, 4)), 2)
    result = converted(g.model(), "int8", [{"x": noise(2, 4)}], keep=["MatMul_1"])
    producer = Index(result.graph).producer
    rounded = {name for name, node in producer.items() if node.op_type == "DequantizeLinear"}
    assert [node.name for node in all_nodes(result.graph) if rounded & set(node.input)] == ["MatMul_0"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_external_weights_move_beside_the_target(tmp_path, precision):
    source, target = tmp_path / "in" / "model.onnx", tmp_path / "out" / "model.onnx"
    source.parent.mkdir()
    model, feed = CASES["deconv_residual"](), {"input": noise(1, 3, 4, 4)}
    expected = run(model, feed)
    onnx.save(model, source, save_as_external_data=True, location="weights", size_threshold=0)
    untouched, sizes = source.parent.stat().st_mtime_ns, set()
    for _ in range(2):
        convert(source, target, precision, lambda: [feed])
        sizes.add(files.weights_path(target).stat().st_size)
    assert source.parent.stat().st_mtime_ns == untouched
    assert len(sizes) == 1
    assert set(target.parent.iterdir()) == {target, files.weights_path(target)}
    assert native_precision(onnx.load(target, load_external_data=False)) == precision
    actual = (run_literally if precision == "bf16" else run)(onnx.load(target), feed)
    assert error(actual, expected) < TOLERANCE[precision]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_model_with_nothing_to_convert_is_refused(converted, tmp_path, precision):
    g = Net()
    g.output(g.Neg(g.input("x", [2], T.INT64)), 1, dtype=T.INT64)
    with pytest.raises(ConversionError, match=f"source.onnx to {precision}: it has no fp32"):
        converted(g.model(), precision)
    assert [path.name for path in tmp_path.iterdir()] == ["source.onnx"]


def test_bad_requests_say_what_is_wrong(converted):
    model = CASES["layernorm_overflow"]()
    with pytest.raises(UsageError, match="Did you mean 'fp16'"):
        converted(model, "fp61")
    with pytest.raises(ConversionError, match="Did you mean 'Pow_3'"):
        converted(model, keep=["Pow3"])
    with pytest.raises(ConversionError, match="calibration data is empty"):
        converted(model, "int8")


def test_an_invalid_result_is_our_failure(converted, monkeypatch):
    monkeypatch.setattr("shapesweep.graphs.precisions.conversion.sort_nodes", lambda graph: None)
    with pytest.raises(ConversionError, match="not valid ONNX"):
        converted(CASES["layernorm_overflow"]())


def test_a_model_exported_in_half_holds_fp16():
    assert native_precision(CASES["bert_tokens"](half=True)) == "fp16"
    assert native_precision(CASES["if_flag_resize"](half=True)) == "fp16"


def test_importing_leaves_onnx_runtime_alone():
    code = "import sys, shapesweep.graphs.precisions.native; sys.exit('onnxruntime' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_an_operator_that_onnx_runtime_had_before_onnx_converts_to_fp16(tmp_path):
    """Its optimiser writes LayerNormalization into models older than opset 17."""
    g = Net()
    x = g.LayerNormalization(g.dense(g.input("x", ["n", 8]), 8, 8), g.weight(8), g.weight(8))
    g.output(g.dense(x, 8, 8), 2)
    onnx.save(model := g.model(14), tmp_path / "source.onnx")
    convert(tmp_path / "source.onnx", tmp_path / "target.onnx", "fp16")
    feed = {"x": noise(3, 8)}
    assert 0 < error(run(onnx.load(tmp_path / "target.onnx"), feed), run(model, feed)) < TOLERANCE["fp16"]
