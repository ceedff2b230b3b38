"""`compare` on the output of applications with planted slips."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from PIL import Image

from shapesweep import UsageError
from shapesweep.comparison import dumps
from shapesweep.comparison.comparing import compare
from tests.applications import MEAN, STD, infer, picture, preprocess
from tests.models.cases import Net
from tests.support import cli, cli_json, gpu_obstacle, save

pytestmark = pytest.mark.slow


def named(found):
    return [sorted(each.slips) for each in found.suspects]


def judged(model, meant, got, **options):
    np.savez("in.npz", **meant)
    np.savez("out.npz", **got)
    return compare(model, inputs="in.npz", outputs="out.npz", **{"backend": "onnxruntime", **options})


@pytest.mark.parametrize(
    ("slip", "expected"),
    [
        ({}, []),
        ({"pitch": 768}, [["padded_rows"]]),
        ({"bgr": True}, [["bgr"]]),
        ({"hwc": True}, [["layout"]]),
    ],
)
def test_clip(model, slip, expected):
    clip = model("clip_vision")
    np.save("in.npy", preprocess(picture()))
    infer(clip, pixel_values=preprocess(picture(), **slip))["image_embeds"].tofile("out.bin")
    code, found = cli_json("compare", clip, "--inputs", "in.npy", "--outputs", "out.bin")
    assert (code, found["verdict"]) == ((1, "application") if slip else (0, "match"))
    assert [each["slips"] for each in found["suspects"]] == expected


def small(name="small.onnx", gain=1.0):
    g = Net()
    g.output(g.Mul(g.conv(g.input("x", ["n", 3, "h", "w"]), 3, 4, s=2), g.const(gain)), 4)
    return save(g, name)


IMAGE = picture(20, 30)
RIGHT = preprocess(IMAGE)
FED = {
    "aligned to 4 bytes": (preprocess(IMAGE, pitch=92), ["padded_rows"]),
    "pitched tensor": (
        np.pad(RIGHT, [(0, 0)] * 3 + [(0, 2)]).ravel()[: RIGHT.size].reshape(RIGHT.shape),
        ["padded_rows"],
    ),
    "not scaled": (preprocess(IMAGE, divisor=1), ["scaling"]),
    "not normalised": (preprocess(IMAGE, mean=0, std=1), ["normalisation"]),
    "ImageNet": (preprocess(IMAGE, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)), ["normalisation"]),
    "half bytes": (
        np.append(RIGHT.astype("f2"), np.zeros(RIGHT.size, "f2")).view("f4").reshape(RIGHT.shape),
        ["dtype"],
    ),
    "BGR and HWC": (preprocess(IMAGE, bgr=True, hwc=True), ["bgr", "layout"]),
    "BGR and padded": (preprocess(IMAGE, bgr=True, pitch=128), ["bgr", "padded_rows"]),
}


@pytest.mark.parametrize("case", FED)
def test_slips_in_feeding_are_named_through_rounding_noise(case):
    fed, expected = FED[case]
    found = judged(small(), {"x": RIGHT}, {"y": infer(small(), x=fed)["y"].astype(np.float16)})
    assert (found.verdict, named(found)) == ("application", [expected])


@pytest.mark.parametrize(
    ("misread", "kind"),
    [
        (lambda y: y.transpose(0, 2, 3, 1), "layout"),
        (lambda y: np.append(y.astype("f2"), np.zeros(y.size, "f2")).view("f4"), "dtype"),
    ],
)
def test_slips_in_reading(misread, kind):
    assert named(judged(small(), {"x": RIGHT}, {"y": misread(infer(small(), x=RIGHT)["y"])})) == [[kind]]


def test_a_slip_is_named_even_within_the_gate():
    found = judged(small(), {"x": RIGHT}, infer(small(), x=FED["ImageNet"][0]), tolerance=0.5)
    assert named(found) == [["normalisation"]]


def test_an_image_file_and_a_grey_one_that_cannot_show_bgr():
    grey = np.repeat(IMAGE[..., :1], 3, -1)
    for image in (IMAGE, grey):
        Image.fromarray(image).save("in.png")
        np.save("y.npy", infer(small(), x=preprocess(image, bgr=True))["y"])
        found = compare(small(), inputs="in.png", outputs="y.npy", mean=MEAN, std=STD)
        assert named(found) == ([] if image is grey else [["bgr"]])
    assert found.ok and "BGR" in found.notes[0]


def test_raw_inputs_need_a_shape():
    RIGHT.tofile("in.bin")
    np.save("y.npy", infer(small(), x=RIGHT)["y"])
    assert compare(small(), inputs="in.bin", outputs="y.npy", shape="1x3x20x30").ok
    done = cli("compare", small(), "--inputs", "in.bin", "--outputs", "y.npy")
    assert done.returncode == 2 and "--shape" in done.stderr


def test_a_given_engine_is_blamed_only_if_it_is_wrong():
    right, wrong = small(), small("wrong.onnx", gain=1.3)
    for engine, verdict in ((wrong, "engine"), (right, "application")):
        Path("engine").write_bytes(bytes(engine))  # ONNX Runtime's engine is the path of a model.
        found = judged(right, {"x": RIGHT}, infer(wrong, x=RIGHT), engine="engine")
        assert (found.verdict, found.suspects, found.engines[0].reproduces) == (verdict, (), engine == wrong)


def test_the_engine_of_another_model_is_refused_and_not_blamed():
    g = Net()
    g.output(g.Relu(g.input("image", ["n", 3, "h", "w"])), 4)
    Path("engine").write_bytes(bytes(save(g, "other.onnx")))
    with pytest.raises(UsageError, match="--engine was not built from small"):
        judged(small(), {"x": RIGHT}, infer(small(gain=1.3, name="wrong.onnx"), x=RIGHT), engine="engine")


def test_an_engine_is_built_to_tell_the_two_apart():
    found = judged(small(), {"x": RIGHT}, {"y": np.zeros((1, 4, 10, 15), np.float32)})
    assert (found.verdict, found.suspects, found.engines[0].status) == ("application", (), "verified")


def test_nothing_is_blamed_when_nothing_was_shown():
    if not gpu_obstacle():
        pytest.skip("TensorRT runs engines here")
    found = judged(small(), {"x": RIGHT}, infer(small("wrong.onnx", gain=1.3), x=RIGHT), backend="auto")
    assert (found.verdict, found.suspects) == ("unknown", ())


def test_inputs_are_never_made_up(model):
    with pytest.raises(UsageError, match="Every input is needed"):
        judged(model("bert"), {"input_ids": np.ones((1, 4), np.int64)}, {"y": np.ones(3)})


def test_few_digits_are_forgiven_but_too_few_are_refused():
    faint = small(gain=0.01)
    np.save("x.npy", RIGHT)
    values = infer(faint, x=RIGHT)["y"].ravel()
    np.savetxt("y.txt", values, "%.3f")
    assert compare(faint, inputs="x.npy", outputs="y.txt").ok
    np.savetxt("y.txt", values[:10], "%.6f")
    assert "first 10 of" in str(compare(faint, inputs="x.npy", outputs="y.txt", partial=True))
    np.savetxt("y.txt", values, "%.1f")
    with pytest.raises(UsageError, match="more digits"):
        compare(faint, inputs="x.npy", outputs="y.txt")


VALUES = np.array([[0.5, -1.25], [3e-5, 2.0]], np.float32)


def parsed(content):
    Path("dump").write_bytes(content if isinstance(content, bytes) else content.encode())
    return dumps.read_outputs(["dump"], {"y": VALUES}, set(), False)["y"].values


@pytest.mark.parametrize(
    "content",
    [
        "0.5 -1.25 3e-05 2\n",
        "\ufeff0.5,-1.25,\r\n3E-5,2.0,\r\n",
        "0,5;-1,25\n0,00003;2\n",
        "0,5\n-1,25\n3,0e-5\n2,0\n",
        "Loaded engine 2 in 14 ms\nOutput: 0.5 \u22121.25 3e-5 2\nDone\n",
        "Latency: 3.2\ny:\n0.5 -1.25 3e-5 2\n",
        "y[0] = 0.5\ny[1] = -1.25\ny[2] = 3e-5\ny[3] = 2\n",
        ",0,1\n0,0.5,-1.25\n1,3e-05,2.0\n",
        "tensor([[ 0.5, -1.25],\n [3e-5, 2.]], device='cuda:0', dtype=torch.float16)",
        "{0.5f, -1.25f, 3e-5f, 2.0f}",
        "[01/02/2025-10:00:00] [I] y: (2x2)\n[01/02/2025-10:00:00] [I] 0.5 -1.25 3e-05 2\n",
        json.dumps([{"name": "y", "dimensions": "2x2", "values": [0.5, -1.25, 3e-5, 2]}]),
        repr(VALUES),
        VALUES.tobytes(),
        VALUES.astype(np.float64).tobytes(),
    ],
)
def test_forms_of_dump(content):
    np.testing.assert_allclose(parsed(content), VALUES, rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("0.5 1.5 2.5", "3 values"),
        ("[0.5 ... 2.0]", "leaves values out"),
        ("0.5 1.2.5 1.0 2.0", "line 1"),
        ("no", "no numbers"),
        ("0.5,(1.25),1.0,2.0", "negative"),
        ("#N/A,1.5,1.0,2.0", "#N/A"),
        (b"\0" * 13, "13 bytes"),
    ],
)
def test_dumps_that_do_not_fit_name_the_cause(content, cause):
    with pytest.raises(UsageError, match=cause):
        parsed(content)


@pytest.mark.parametrize("form", ["%.3g", "%.2e"])
def test_rounding_to_significant_digits_is_forgiven_and_no_more(form):
    g = Net()
    g.output(g.Softmax(g.input("x", ["n", 64])), 2)
    path, x = save(g), 4 * np.random.default_rng(0).normal(size=(1, 64)).astype(np.float32)
    np.save("x.npy", x)
    for gain in (1, 1.02):
        np.savetxt("y.txt", gain * infer(path, x=x)["y"], form)
        assert compare(path, inputs="x.npy", outputs="y.txt", backend="onnxruntime").ok == (gain == 1)


@pytest.mark.parametrize("content", ["1 20 0.25 0", "[1.0, 20.0, 0.25, 0.0]"])
def test_a_few_round_values_do_not_pass_for_few_significant_digits(content):
    g = Net()
    g.output(g.Abs(g.input("x", [4])), 1)
    np.save("x.npy", np.array([1, 20.4, 0.25, 0], np.float32))
    Path("y.txt").write_text(content)
    assert not compare(save(g), inputs="x.npy", outputs="y.txt", backend="onnxruntime").ok


def test_a_mistake_in_an_image_of_bytes_is_reproduced_exactly():
    g = Net()
    x = g.Cast(g.input("x", ["n", "h", "w", 3], TensorProto.UINT8), to=TensorProto.FLOAT)
    g.output(g.conv(g.Transpose(x, perm=[0, 3, 1, 2]), 3, 4), 4)
    path, image = save(g), np.random.default_rng(0).integers(0, 256, (1, 20, 30, 3), np.uint8)
    found = judged(path, {"x": image}, infer(path, x=image[:, ::-1].copy()), precision="fp32-strict")
    assert [each.description for each in found.suspects] == ["the image is upside down"]


def test_an_input_takes_the_name_that_it_is_given():
    g = Net()
    g.output(g.Sub(g.input("file", ["n", 4]), g.input("other", ["n", 4])), 2)
    values = np.arange(4, dtype=np.float32)[None]
    (3 * values).tofile("first.bin")
    np.savez("second.npz", values)
    np.save("y.npy", 2 * values)
    assert compare(save(g), inputs=["file=first.bin", "other=second.npz"], outputs="y.npy").ok
