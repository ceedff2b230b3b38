"""Each rewrite keeps what the model computes, and leaves alone what it cannot keep."""

from copy import deepcopy

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto as T

from shapesweep.errors import UsageError
from shapesweep.graphs import files
from shapesweep.graphs.precisions import convert
from shapesweep.graphs.rewrites import OPERATORS, REWRITES, rewrite_file
from shapesweep.graphs.walking import all_nodes, attribute
from tests.graphs.test_precisions import builds, noise, run, run_literally, types_read_by
from tests.models.cases import CASES, Net

pytestmark = pytest.mark.slow

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
opsets = st.sampled_from([11, 13, 17, 19, 22])


def rewritten(name, model, nodes=None):
    result = deepcopy(model)
    assert REWRITES[name](result, nodes)
    onnx.checker.check_model(result, full_check=True)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    return result


def assert_same(result, model, feed, half=False):
    tolerance = 1e-2 if half else 1e-4
    for actual, expected in zip(run(result, feed), run(model, feed), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def operators(model):
    return [node.op_type for node in all_nodes(model.graph)]


def ints(data, low, high, count):
    return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))


def sampler(opset=17, half=False, rank=4, **attributes):
    g = Net(half)
    image = g.input("image", [f"i{axis}" for axis in range(rank)])
    grid = g.input("grid", [*(f"g{axis}" for axis in range(rank - 1)), rank - 2])
    g.output(g.GridSample(image, grid, **attributes), rank)
    return g.model(opset)


def layer(op_type, weight, opset=17, half=False, bias=0, **attributes):
    g = Net(half)
    x = g.input("x", [f"d{axis}" for axis in range(len(weight))])
    inputs = [x, g.weight(*weight), *([g.weight(bias)] if bias else [])]
    g.output(getattr(g, op_type)(*inputs, **attributes), len(weight))
    return g.model(opset)


def pool(kernel, opset=19, **attributes):
    g = Net()
    x = g.input("x", ["n", 2, *"hwd"[: len(kernel)]])
    form = {"kernel_shape": kernel, "ceil_mode": 1, "count_include_pad": 1, **attributes}
    g.output(g.Tanh(g.AveragePool(g.Sin(x), **form)), 2 + len(kernel))
    return g.model(opset)


@quick
@given(st.data(), st.sampled_from([16, 20, 22]), st.booleans(), st.sampled_from(["zeros", "border"]))
def test_grid_sample(data, opset, half, padding):
    model = sampler(opset, half, padding_mode=padding, align_corners=data.draw(st.integers(0, 1)))
    n, c, h, w, rows, columns = ints(data, 1, 5, 6)
    grid = noise(n, rows, columns, 2)
    if data.draw(st.booleans()):
        grid = np.round(grid * 2) / 2  # On pixels, edges and corners.
    dtype = np.float16 if half else np.float32
    result = rewritten("grid-sample", model)
    assert "GridSample" not in operators(result)
    assert_same(result, model, {"image": noise(n, c, h, w).astype(dtype), "grid": grid.astype(dtype)}, half)


def test_grid_sample_never_reads_outside_the_image():
    grid = np.array([[[[np.inf, 0], [0, -1e30], [np.nan, np.nan]]]], np.float32)
    (result,) = run(rewritten("grid-sample", sampler()), {"image": noise(1, 1, 3, 3), "grid": grid})
    np.testing.assert_array_equal(result.ravel()[:2], 0)


def test_grid_sample_finds_the_same_pixels_after_conversion_to_fp16(tmp_path):
    model = sampler()
    onnx.save(rewritten("grid-sample", model), tmp_path / "gathers.onnx")
    convert(tmp_path / "gathers.onnx", tmp_path / "half.onnx", "fp16")
    result = onnx.load(tmp_path / "half.onnx")
    assert types_read_by(result, "Flatten") == {T.FLOAT16}
    feed = {"image": noise(1, 1, 3, 5000), "grid": np.tanh(noise(1, 4, 8, 2))}
    np.testing.assert_allclose(run_literally(result, feed)[0], run(model, feed)[0], atol=1e-2)


@quick
@given(st.data(), opsets, st.booleans(), st.integers(1, 3), st.booleans())
def test_patch_conv(data, opset, half, rank, bias):
    kernel, pads = ints(data, 1, 4, rank), ints(data, 0, 1, 2 * rank)
    assume(max(kernel) > 1)
    model = layer("Conv", [3, 2, *kernel], opset, half, 3 * bias, strides=kernel, pads=pads)
    x = noise(*ints(data, 1, 2, 1), 2, *np.add(kernel, ints(data, 0, 7, rank)))
    result = rewritten("patch-conv", model)
    assert "Conv" not in operators(result)
    assert_same(result, model, {"x": x.astype(np.float16 if half else np.float32)}, half)


@quick
@given(st.data(), opsets, st.booleans(), st.integers(1, 3), st.booleans(), st.integers(1, 2))
def test_output_padding(data, opset, half, rank, bias, group):
    strides = ints(data, 2, 3, rank)
    extra = [data.draw(st.integers(0, stride - 1)) for stride in strides]
    assume(any(extra))
    attributes = {"pads": ints(data, 0, 2, 2 * rank), "dilations": ints(data, 1, 2, rank), "group": group}
    weight, channels = [4, 3, *ints(data, 1, 3, rank)], 3 * group * bias
    model = layer(
        "ConvTranspose", weight, opset, half, channels, strides=strides, output_padding=extra, **attributes
    )
    result = rewritten("output-padding", model)
    assert not any(attribute(node, "output_padding") for node in result.graph.node)
    x = noise(2, 4, *ints(data, 3, 5, rank))
    assert_same(result, model, {"x": x.astype(np.float16 if half else np.float32)}, half)


@quick
@given(st.data(), st.sampled_from([19, 22]), st.integers(1, 3))
def test_ceil_pool(data, opset, rank):
    kernel, strides = ints(data, 1, 4, rank), ints(data, 2, 3, rank)
    before = [data.draw(st.integers(0, size - 1)) for size in kernel]
    after = [data.draw(st.integers(0, max(a - b, 0))) for a, b in zip(kernel, strides, strict=True)]
    result = rewritten("ceil-pool", pool(kernel, opset, strides=strides, pads=before + after))
    assert not any(attribute(node, "count_include_pad") for node in result.graph.node)
    # By the definition, as older releases of ONNX Runtime get the original wrong.
    want = np.sin(x := noise(2, 2, *ints(data, 4, 9, rank)))
    for axis, (size, stride, *pads) in enumerate(zip(kernel, strides, before, after, strict=True), 2):
        rows = np.pad(np.moveaxis(want, axis, 0), [pads, *[(0, 0)] * (rank + 1)])
        starts = range(0, min(len(rows) - size + stride, len(rows) - pads[1]), stride)
        want = np.stack([rows[start : start + size].mean(0) for start in starts], axis)
    np.testing.assert_allclose(run(result, {"x": x})[0], np.tanh(want), atol=1e-5)


@quick
@given(st.lists(st.sampled_from(["?", "None", "n"]), min_size=4, max_size=4))
def test_separate_axes(dims):
    g = Net()
    g.output(g.Relu(g.input("x", dims)), 4)
    g.outs[0] = onnx.helper.make_tensor_value_info("y", T.FLOAT, dims)
    model = onnx.shape_inference.infer_shapes(g.model())
    result = deepcopy(model)
    shared = {name for name in ("?", "None") if dims.count(name) > 1}
    assert len(REWRITES["separate-axes"](result)) == len(shared)
    onnx.checker.check_model(result, full_check=True)
    names = [dim.dim_param for dim in result.graph.input[0].type.tensor_type.shape.dim]
    assert names == [f"x[{axis}]" if name in shared else name for axis, name in enumerate(dims)]
    assert not any(f'"{name}"' in str(result) for name in shared)
    assert_same(result, model, {"x": noise(2, 2, 2, 2)})


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("grid-sample", sampler(mode="nearest")),
        ("grid-sample", sampler(padding_mode="reflection")),
        ("grid-sample", sampler(20, rank=5)),
        ("patch-conv", layer("Conv", [2, 2, 3, 3], strides=[2, 2])),
        ("patch-conv", layer("Conv", [2, 2, 1, 1])),
        ("patch-conv", layer("Conv", [2, 1, 2, 2], strides=[2, 2], group=2)),
        ("patch-conv", layer("Conv", [2, 2, 2, 2], strides=[2, 2], dilations=[2, 2])),
        ("patch-conv", layer("Conv", [2, 2, 2, 2], strides=[2, 2], auto_pad="SAME_UPPER")),
        ("patch-conv", layer("Conv", [2, 2, 2, 2], 9, strides=[2, 2])),
        ("output-padding", layer("ConvTranspose", [2, 2, 2], strides=[2], output_padding=[0])),
        (
            "output-padding",
            layer("ConvTranspose", [2, 2, 2], strides=[2], output_padding=[1], output_shape=[9]),
        ),
        ("ceil-pool", pool([2], strides=[2], ceil_mode=0)),
        ("ceil-pool", pool([2], strides=[2], count_include_pad=0)),
        ("ceil-pool", pool([2], strides=[2], pads=[1, 1])),
        ("ceil-pool", pool([2], strides=[2], auto_pad="SAME_UPPER")),
        ("separate-axes", CASES["dims_minus_one"]()),
    ],
)
def test_other_forms_are_left_alone(name, model):
    result = deepcopy(model)
    assert REWRITES[name](result) == []
    assert result == model


def test_subgraphs_and_chosen_nodes():
    g, branches = Net(prefix="main_"), [Net(), Net()]
    x = g.conv(g.input("x", ["n", 2, "h", "w"]), 2, 2, 2, 2, 0)
    for size, b in enumerate(branches, 2):
        b.output(b.conv(x, 2, 2, size, size, 0), 4, "picked")
    flag = g.input("flag", [], T.BOOL)
    g.output(g.If(flag, then_branch=branches[0].graph(), else_branch=branches[1].graph()), 4)
    model = g.model()
    assert operators(rewritten("patch-conv", model, ["main_Conv_0"])).count("Conv") == 2
    result = rewritten("patch-conv", model)
    assert "Conv" not in operators(result)
    for value in (True, False):
        assert_same(result, model, {"x": noise(1, 2, 13, 15), "flag": np.array(value)})


def test_a_file_with_external_weights(tmp_path):
    source, target = tmp_path / "source.onnx", tmp_path / "out" / "target.onnx"
    onnx.save(CASES["topk_fixed"](), source, save_as_external_data=True, size_threshold=0)
    assert len(rewrite_file(source, target, list(REWRITES))) == 1
    assert files.weights_path(target).exists()
    actual, expected = (run(onnx.load(path), {"image": noise(1, 3, 90, 90)})[0] for path in (target, source))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    with pytest.raises(UsageError, match="Did you mean 'patch-conv'"):
        rewrite_file(source, target, ["patchconv"])
    with pytest.raises(UsageError, match="overwrite"):
        rewrite_file(source, source, ["patch-conv"])


@pytest.mark.parametrize(
    ("name", "case", "profile"),
    [
        (
            "grid-sample",
            "deformable_sampling",
            [[(1, 32, 4, 4), (2, 32, 8, 8), (2, 32, 9, 9)], [(1, 1, 32), (2, 5, 32), (2, 9, 32)]],
        ),
        ("patch-conv", "patch_embed", [[(1, 3, 14, 14), (2, 3, 30, 30), (2, 3, 60, 60)]]),
        ("output-padding", "deconv_output_padding", [[(1, 16, 4, 4), (2, 16, 8, 8), (2, 16, 9, 9)]]),
    ],
)
def test_the_result_builds_in_fp16(tmp_path, name, case, profile):
    assert OPERATORS[name] in operators(CASES[case]())
    onnx.save(rewritten(name, CASES[case]()), tmp_path / "rewritten.onnx")
    convert(tmp_path / "rewritten.onnx", tmp_path / "half.onnx", "fp16")
    assert builds(tmp_path / "half.onnx", *profile)


def test_a_file_with_unsorted_nodes_is_rewritten_whole(tmp_path):
    g = Net()
    pixels = g.Transpose(g.input("x", ["n", 3], T.UINT8))
    g.output(g.Relu(g.Cast(pixels, to=T.FLOAT)), 2)
    g.nodes.reverse()
    onnx.save(g.model(), tmp_path / "source.onnx")
    assert rewrite_file(tmp_path / "source.onnx", tmp_path / "target.onnx", ["early-cast"])
    assert_same(onnx.load(tmp_path / "target.onnx"), g.model(), {"x": np.arange(6, dtype="u1").reshape(2, 3)})
