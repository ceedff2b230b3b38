"""Samples as people have them are read right, or refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto as T
from onnx import helper
from PIL import Image

from shapesweep.comparison import intended_inputs
from shapesweep.errors import UsageError
from shapesweep.gallery.net import Net
from shapesweep.inputs import info, samples
from shapesweep.inputs.data import Recipe
from tests.support import save

GREY = np.arange(0, 245, 7, dtype=np.uint8).reshape(5, 7)
RGB = np.dstack([GREY, 255 - GREY, GREY // 2])
BLACK, INK = np.zeros_like(GREY), np.where(GREY > 100, 255, 0).astype(np.uint8)
CHW = RGB.transpose(2, 0, 1)[None]


def recipe(dims=("n", 3, "h", "w"), dtype=T.FLOAT, others=()):
    net = Net()
    net.output(net.input("images", dims, dtype), 4, dtype=dtype)
    for name in others:
        net.input(name, ["n", 2])
    model = info.read(save(net))
    return Recipe(model.signature, model.roles)


def read(name, **options):
    return [each["images"] for each in samples.read(Path(name), recipe(**options), samples.Pixels())]


def palette(**info):
    image = Image.fromarray(INK // 255)
    image.putpalette([0, 0, 0, 0, 0, 0] if info else [0, 0, 0, 255, 255, 255])
    image.info.update(info)
    return image


FILES = {
    "16.pgm": (Image.fromarray(GREY.astype(np.int32) * 257), GREY),
    "16.png": (Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
    "big-endian.tif": (Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")), GREY),
    "int32.tif": (Image.fromarray(GREY.astype(np.int32) * 257), GREY),
    "int32-bytes.tif": (Image.fromarray(GREY.astype(np.int32)), GREY),
    "float.tif": (Image.fromarray(GREY / np.float32(255)), GREY),
    "float-bytes.tif": (Image.fromarray(GREY.astype(np.float32)), GREY),
    "black-on-clear.png": (Image.fromarray(np.dstack([BLACK] * 3 + [GREY])), 255 - GREY),
    "white-on-clear.png": (Image.fromarray(np.dstack([~BLACK] * 3 + [GREY])), GREY),
    "la.png": (Image.fromarray(np.dstack([BLACK, GREY])), 255 - GREY),
    "palette.png": (palette(), INK),
    "palette-on-clear.png": (palette(transparency=0), 255 - INK),
    "cmyk.tif": (Image.fromarray(RGB).convert("CMYK"), RGB),
    "1-bit.pbm": (Image.fromarray(INK > 0), INK),
    "a.gif": (Image.fromarray(GREY), GREY),
    "a.TGA": (Image.fromarray(RGB), RGB),
}


@pytest.mark.parametrize("name", FILES)
def test_images_are_read_as_a_viewer_shows_them(name):
    image, shown = FILES[name]
    image.save(name)
    right = np.broadcast_to(np.atleast_3d(shown), RGB.shape)
    np.testing.assert_allclose(read(name)[0][0] * 255, right.transpose(2, 0, 1), atol=1e-3)
    np.testing.assert_array_equal(read(name, dims=("n", "h", "w", 3), dtype=T.UINT8)[0][0], right)


def test_orientation_is_applied_and_no_suffix_is_needed():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save("photo", "PNG", exif=exif)
    np.testing.assert_array_equal(read("photo", dtype=T.UINT8), [CHW])


@pytest.mark.parametrize(
    ("name", "array", "words"),
    [
        ("12-bit.png", GREY.astype(np.uint16) * 16, "0 to 3808"),
        ("8-in-16.pgm", GREY.astype(np.int32), "0 to 238"),
        ("signed.tif", GREY.astype(np.int32) - 100, "-100 to 138"),
        ("huge.tif", GREY.astype(np.int32) << 20, "is expected"),
        ("faint.tif", GREY / np.float32(1e6), "is expected"),
        ("holes.tif", np.where(INK, np.nan, GREY).astype(np.float32), "nan"),
        ("clear.png", np.dstack([RGB, BLACK]), "one flat colour"),
        ("blank.png", BLACK, "one flat colour"),
    ],
)
def test_images_that_would_be_blank_or_guessed_are_refused(name, array, words):
    Image.fromarray(array).save(name)
    with pytest.raises(UsageError, match=words):
        read(name)


def test_compare_does_not_guess_what_lies_behind_transparency(tmp_path):
    Image.fromarray(np.dstack([RGB, GREY])).save("a.png")
    with pytest.raises(UsageError, match="transparent"):
        intended_inputs.read(["a.png"], recipe(), samples.Pixels(), {}, tmp_path)
    Image.fromarray(np.dstack([RGB, ~BLACK])).save("a.png")
    feeds, _ = intended_inputs.read(["a.png"], recipe(dtype=T.UINT8), samples.Pixels(), {}, tmp_path)
    np.testing.assert_array_equal(feeds["images"], CHW)


@pytest.mark.parametrize("array", [CHW * 1e-12, 1 + CHW * 1e-7, CHW * 1e4])
def test_an_array_that_its_input_would_flatten_or_overflow_is_refused(array):
    np.save("a.npy", array)
    with pytest.raises(UsageError, match="float16, which cannot hold"):
        read("a.npy", dtype=T.FLOAT16)


@pytest.mark.parametrize(
    ("array", "dims", "right"),
    [
        (RGB, ("n", 3, "h", "w"), CHW),
        (RGB[None], (1, 3, 5, 7), CHW),
        (CHW[0], ("n", "h", "w", 3), RGB[None]),
        (GREY, ("n", 1, "h", "w"), GREY[None, None]),
        (RGB[:3], ("n", 3, "h", "w"), RGB[None, :3]),
    ],
)
def test_channels_are_moved_where_the_layout_is_plain(array, dims, right):
    np.save("a.npy", array)
    np.testing.assert_array_equal(read("a.npy", dims=dims, others=["scale"]), [right])


def test_extra_keys_are_left_out_but_a_misspelt_input_is_not():
    np.savez("a.npz", images=CHW, label=3, path="a.png", meta=np.array({}))
    np.testing.assert_array_equal(read("a.npz"), [CHW])
    np.savez("a.npz", images=CHW, scale_factors=np.ones((1, 2)))
    with pytest.raises(UsageError, match="Did you mean 'scale_factor'"):
        read("a.npz", others=["scale_factor"])


@pytest.mark.parametrize("notes", ["annotations.json", "annotations/val.json"])
def test_annotations_beside_images_are_passed_over(notes):
    Path("set/annotations").mkdir(parents=True)
    Path("set", notes).write_text(json.dumps({"images": [{"id": 1, "file_name": "a.png"}]}))
    Image.fromarray(RGB).save("set/a.png")
    np.testing.assert_array_equal(read("set", dtype=T.UINT8), [CHW])
    pytest.importorskip("polygraphy.json").save_json([{"images": CHW}], "set/inputs.json")
    assert len(read("set")) == 2


def test_a_sample_for_a_bf16_input_survives_storing(tmp_path):
    np.save("a.npy", CHW)
    made = recipe(dtype=T.BFLOAT16)
    (sample,), _ = samples.store([Path("a.npy")], made, samples.Pixels(), tmp_path / "stored")
    np.testing.assert_array_equal(np.load(sample.files["images"]), CHW)


TENSOR = helper.make_tensor_type_proto(T.FLOAT, None)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (helper.make_sequence_type_proto(TENSOR), "a sequence"),
        (helper.make_map_type_proto(T.INT64, TENSOR), "a map"),
        (helper.make_optional_type_proto(TENSOR), "an optional"),
    ],
)
def test_outputs_must_be_tensors(kind, words):
    net = Net()
    net.output(net.input("x", ["n"]), 1)
    net.outs[0].type.CopyFrom(kind)
    with pytest.raises(UsageError, match=f"Output 'y' is {words}"):
        info.read(save(net))


@pytest.mark.parametrize("screen", ["", "Clip", "Where", "Slice"])
def test_ids_beyond_their_table_are_refused_only_if_they_must_reach_it(screen):
    net = Net()
    ids = net.input("ids", ["n", "t"], T.INT64)
    if screen == "Clip":
        ids = net.Clip(ids, net.int0(0), net.int0(9))
    elif screen == "Where":
        ids = net.Where(net.Less(ids, net.int0(10)), ids, net.int0(0))
    elif screen == "Slice":
        ids = net.cut(ids, 1, 0, 2)
    net.output(net.Gather(net.weight(10, 4), ids), 3)
    model = info.read(save(net))
    np.save("ids.npy", [[1, 2, 50]])
    found = samples.read(Path("ids.npy"), Recipe(model.signature, model.roles), samples.Pixels())
    if screen:
        assert next(found)["ids"].tolist() == [[1, 2, 50]]
    else:
        with pytest.raises(UsageError, match="table of 10, but holds 50"):
            next(found)
