"""Reading a model without its weights, and making inputs that mean something to it."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T

from shapesweep.errors import UsageError
from shapesweep.graphs import skeleton
from shapesweep.inputs import info
from shapesweep.inputs.data import Recipe, Sample
from shapesweep.shapes import cases
from tests.models.field import Net
from tests.support import save

SIZES = {"batch": 4, "seq": 20, "h": 64, "w": 48}


def recipe(build, **options):
    net = Net()
    net.output(build(net), 1)
    model = info.read(save(net))
    return Recipe(model.signature, model.roles, **options)


def text(net):
    net.input("attention_mask", ["batch", "seq"], T.INT64)
    net.input("position_ids", ["batch", "seq"], T.INT64)
    ids = net.input("input_ids", ["batch", "seq"], T.INT64)
    return net.Gather(net.weight(50, 8), net.Add(ids, net.int0(2)))


def speech(net):
    net.input("audio_lengths", ["batch"], T.INT64)
    net.input("padding_mask", ["batch", "seq"], T.BOOL)
    return net.input("audio", ["batch", "seq", 8])


def picture(net):
    net.input("flag", [], T.BOOL)
    net.input("target_sizes", ["batch", 2], T.INT64)
    return net.input("image", ["batch", 3, "h", "w"])


def test_ids_stay_inside_their_table_and_positions_count_up():
    feeds = recipe(text).feeds({"batch": 40, "seq": 30})
    assert (feeds["input_ids"].min(), feeds["input_ids"].max()) == (0, 47)
    assert (feeds["position_ids"] == np.arange(30)).all()


def test_masks_are_padded_and_never_empty():
    made = recipe(text)
    for batch, seq in [(1, 1), (1, 2), (1, 64), (2, 2), (8, 1), (8, 33)]:
        mask = made.feeds({"batch": batch, "seq": seq})["attention_mask"]
        assert mask[:, 0].all() and (np.diff(mask) <= 0).all()
        assert mask.all() == (seq == 1)


@pytest.mark.parametrize("case", ["", "#3", "cache=1", "cache=1#3", "arranged", "cache=1,arranged#3"])
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_rows_that_are_padded_are_also_run_whole(case, rows):
    made, lone = recipe(text), {"batch": rows, "seq": 64}
    (other,) = made.companions(lone, case)
    assert (cases.flags(other), cases.split(other)[1]) == (cases.flags(case), cases.split(case)[1])
    assert cases.pattern(other) == cases.pattern(case)
    assert made.feeds(lone, other)["attention_mask"].all() and not made.companions(lone, other)
    assert not made.companions({"batch": rows, "seq": 1}, case)
    assert not replace(made, values={"attention_mask": (1, 0)}).companions(lone, case)


def test_lengths_agree_with_their_axis_and_their_mask():
    feeds = recipe(speech).feeds(SIZES)
    lengths = feeds["audio_lengths"]
    assert 0 < lengths.min() < lengths.max() == 20
    assert ((~feeds["padding_mask"]).sum(1) == lengths).all()


def test_images_are_smooth_and_rows_differ():
    feeds = recipe(picture).feeds(SIZES)
    image = feeds["image"]
    assert 0.8 < np.corrcoef(image[..., 1:].ravel(), image[..., :-1].ravel())[0, 1] < 0.97
    assert 0.7 < image.std() < 1.3
    assert np.abs(np.corrcoef(image.reshape(4, -1)) - np.eye(4)).max() < 0.7
    assert np.abs(np.diff(image)).max() > 2  # Text and shapes have edges.
    assert feeds["target_sizes"].tolist() == [[64, 48]] * 4


def test_flags_go_both_ways_unless_the_user_sets_them():
    made = recipe(picture)
    assert [made.feeds(SIZES, case)["flag"].item() for case in made.cases] == [True, False]
    fixed = recipe(picture, values={"flag": (0,)})
    assert [fixed.feeds(SIZES, case)["flag"].item() for case in fixed.cases] == [False]


def test_data_follows_the_seed_and_the_users_range():
    a, b, c = (recipe(picture, seed=n, ranges={"image": (0, 1)}).feeds(SIZES)["image"] for n in (0, 0, 1))
    assert (a == b).all() and (a != c).any()
    assert 0 <= a.min() < 0.1 and 0.9 < a.max() <= 1


def test_a_float_mask_takes_a_range_with_no_whole_number():
    made = recipe(lambda net: net.input("mask", ["batch", "seq"]), ranges={"mask": (0.2, 0.8)})
    assert 0.1 < np.ptp(made.feeds(SIZES)["mask"]) <= 0.6


@pytest.mark.parametrize("build", [text, speech, picture])
def test_axes_may_be_empty(build):
    made, sizes = recipe(build), {**SIZES, "seq": 0, "h": 0}
    for tensor, array in zip(made.signature.inputs, made.feeds(sizes).values(), strict=True):
        assert (array.shape, array.dtype.name) == (tensor.shape(sizes), tensor.dtype)


def test_one_sample_is_used_as_it_is_and_adapted_to_rows_that_differ(tmp_path):
    real = np.random.default_rng(0).uniform(10, 20, (1, 3, 8, 8)).astype(np.float32)
    np.save("image.npy", real)
    made = recipe(picture, samples=(Sample({"image": tmp_path / "image.npy"}, {"image": real.shape}),))
    assert (made.feeds({"batch": 1, "h": 8, "w": 8}, "sample 0")["image"] == real).all()
    image = made.feeds(SIZES)["image"]
    assert image.shape == (4, 3, 64, 48) and image.min() >= 10
    assert len({row.tobytes() for row in image}) == 4


def test_axes_shape_tensors_and_listed_initializers():
    net = Net()
    x = net.input("x", ["?", "?", None, -1])
    net.input(bias := net.weight(1), [1])
    net.output(net.Reshape(net.Add(x, bias), net.input("size", [2], T.INT64)), 2)
    signature = info.read(save(net)).signature
    assert signature.axes == ("x[0]", "x[1]", "x[2]", "x[3]", "size[0]", "size[1]")
    assert signature.placeholders == {"?": ("x[0]", "x[1]")}


@pytest.fixture
def small():
    net = Net()
    net.output(net.Relu(text(net)), 3)
    return save(net)


def test_the_skeleton_leaves_only_large_weights_out(small):
    whole = onnx.load(small)
    whole.graph.initializer[0].ClearField("raw_data")
    assert skeleton.load(small) == whole


def test_a_file_cut_anywhere_is_refused(small):
    whole = small.read_bytes()
    for cut in {*range(0, len(whole), 7), *range(len(whole) - 20, len(whole))}:
        small.write_bytes(whole[:cut])
        with pytest.raises(UsageError, match=r"empty|truncated"):
            info.read(small)


@pytest.mark.parametrize(
    ("contents", "words"),
    [(b"version https://git-lfs.github.com", "LFS"), (b"PK\x03\x04..", "zip"), (b"<html>", "not an ONNX")],
)
def test_other_files_are_named(small, contents, words):
    small.write_bytes(contents)
    with pytest.raises(UsageError, match=words):
        info.read(small)


def test_an_unknown_element_type_is_refused(small):
    model = onnx.load(small)
    model.graph.input[0].type.tensor_type.elem_type = 99
    with pytest.raises(UsageError, match="attention_mask"):
        info.read(save(model))


def test_external_weights_must_be_whole(small):
    onnx.save(onnx.load(small), small, save_as_external_data=True, location="weights")
    _, weights = info.read(small).files
    weights.write_bytes(b"short")
    with pytest.raises(UsageError, match="truncated"):
        info.read(small)
    weights.unlink()
    with pytest.raises(UsageError, match="missing"):
        info.read(small)


def feeds_of(g, **sizes):
    found = info.read(save(g))
    return Recipe(found.signature, found.roles).feeds(sizes)


@pytest.mark.parametrize(("hides", "bias"), [(0, False), (1, False), (0, True), (1, True)])
def test_a_masks_polarity_follows_its_use_whatever_its_name(hides, bias):
    g = Net()
    x, mask = g.input("x", ["n", "t"]), g.float(g.input("attention_mask" if hides else "m", ["n", "t"], 7))
    hidden = mask if hides else g.Sub(g.const(1), mask)
    scores = (
        g.Add(x, g.Mul(hidden, g.const(-1e4))) if bias else g.Where(g.Cast(hidden, to=9), g.const(-1e9), x)
    )
    g.output(g.Softmax(scores), 2)
    given = feeds_of(g, n=2, t=16)["attention_mask" if hides else "m"]
    assert (given[0] != hides).all() and given[1, -1] == hides


@pytest.mark.parametrize("op", ["Log", "Sqrt", "Reciprocal"])
def test_an_argument_stays_in_its_domain(op):
    g = Net()
    g.output(getattr(g, op)(g.Sub(g.input("x", ["n", 8]), g.const(2))), 2)
    assert feeds_of(g, n=50)["x"].min() > 2


def test_each_column_of_an_index_spans_its_own_table():
    g = Net()
    ids = g.input("ids", ["n", 2], 7)
    rows = (g.Gather(g.weight(size, 4), g.Gather(ids, g.int0(n), axis=1)) for n, size in enumerate((3, 500)))
    g.output(g.Add(*rows), 2)
    small, large = feeds_of(g, n=200)["ids"].max(0)
    assert small == 2 and 400 < large < 500


def test_a_mask_of_fixed_length_may_choose_minus_infinity():
    g = Net()
    bias = g.Where(g.input("m", ["n", 16], T.BOOL), g.const(0), g.const(-np.inf))
    g.output(g.Softmax(g.Add(g.input("x", ["n", 16]), bias)), 2)
    assert info.read(save(g)).roles["m"].kind == "mask"


def test_the_order_of_the_nodes_in_the_file_makes_no_difference():
    g = Net()
    g.output(g.ArgMax(g.Relu(g.input("x", ["n", 8]))), 2, dtype=T.INT64)
    in_order = info.read(save(g))
    g.nodes.reverse()
    reverse = info.read(save(g))
    assert (reverse.fixed, reverse.selections) == ((), in_order.selections)


def test_a_graph_with_a_cycle_is_refused():
    g = Net()
    g.output(g.Add(g.input("x", ["n"]), "y"), 1)
    with pytest.raises(UsageError, match="its own output"):
        info.read(save(g))
