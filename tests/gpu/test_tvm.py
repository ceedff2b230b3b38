"""TVM's `cuda` target. Each test prints what it saw, which `-rA` shows."""

import pytest

import shapesweep
from tests.support import cli, cli_json, prose, sweep

pytestmark = pytest.mark.gpu("tvm")

TARGET = ("--backend", "tvm", "--target", "cuda")
SIZES = range(4, 11)


def shown(*arguments):
    done = cli(*arguments)
    print("$ shapesweep", *arguments, f"\n{done.stdout or done.stderr[-3000:]}", flush=True)
    return done.returncode


def by_size(folder):
    probes = shapesweep.load(folder).probes
    return dict(zip(probes.h, probes.status, strict=True))


def test_deconv_padding_is_right_at_every_size_beside_llvm():
    assert shown("demo", "deconv-padding", "--target", "llvm", "--out", "llvm") == 0
    for mode in ("static", "symbolic"):
        like = ("--like", "llvm", "--shape-mode", mode, "--out", mode)
        assert shown("run", "llvm/deconv-padding.onnx", *TARGET, *like) == 0
        assert shown("diff", "llvm", mode) == 0
        assert by_size(mode) == dict.fromkeys(SIZES, "verified")
        (trial,) = shapesweep.load(mode).trials.to_dict("records")
        assert (trial["mode"], bool(trial["gpu"])) == (mode, True)
    assert len(cli_json("diff", "llvm", "static")[1]["shapes"]) == len(SIZES)


def test_the_planted_sizes_are_caught():
    shown("demo", "deconv-padding", "--planted", *TARGET, "--out", "planted")
    assert by_size("planted") == {
        size: "inaccurate" if size in (5, 6, 7, 9) else "verified" for size in SIZES
    }
    assert "when h is 5, 6, 7 or 9" in prose(shapesweep.load("planted"))


def test_a_square_of_negative_numbers_is_nan_in_either_precision(model):
    """TVM 0.27 compiles with --use_fast_math, under which a power of a negative number is NaN."""
    options = {"max": "4x64x32", "grid": "exact", "probes": 4, "precision": "fp32,fp16", "latency": True}
    result = sweep(
        model("layernorm_overflow"), plain_conversion=True, backend="tvm", target=TARGET[-1], **options
    )
    print(result)
    assert set(zip(result.trials.status, result.trials.cause, strict=True)) == {("inaccurate", "nonfinite")}
    timed = result.probes.groupby(["trial", *result.safe.signature.axes]).latency_ms.max()
    assert (timed > 0).all()  # A repeat on fresh data is not timed again.
