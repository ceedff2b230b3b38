"""One decision on one screen: speed, memory, and a minimum that is ours to raise."""

import json
from pathlib import Path

import pytest

import shapesweep
from shapesweep.analysis import speed
from shapesweep.shapes.profiles import Profile
from shapesweep.shapes.safe import SafeProfile, Target
from tests.support import cli, sweep


def target(precision, median, p95=None, coverage=1.0, profiles=1):
    each = SafeProfile(
        Profile((1,), (8,), (8,)), precision, True, coverage, timings=((8, median, p95 or median),)
    )
    return Target("tensorrt", precision, "", (each,) * profiles, coverage)


@pytest.mark.parametrize(
    ("offered", "chosen", "why"),
    [
        ([target("fp32", 3), target("fp16", 2), target("int8", 2.5)], "fp16", "fastest"),
        ([target("fp16", 2), target("int8", 1.95)], "fp16", "int8 is no faster"),
        ([target("fp32", 2.3), target("fp16", 2, 2.4)], "fp32", "fp16 is no faster"),
        ([target("fp32", 86, 140), target("fp16", 37, 39)], "fp32", "fp16 is no faster"),
        ([target("fp32", 3), target("fp16", 1, coverage=0.5)], "fp32", "covers the most"),
        ([target("fp32", 3), target("fp16", 1, profiles=2)], "fp32", "fewest profiles"),
    ],
)
def test_the_fastest_precision_that_covers_the_most_is_chosen(offered, chosen, why):
    found, said = speed.choose(offered, lambda each: 100 * each.coverage)
    assert found.precision == chosen and why in said


@pytest.mark.slow
def test_the_summary_is_one_screen_and_ship_takes_its_choice(model):
    result = sweep(
        model("first_shape"), max="4x3x64x64", precision="fp32,fp16", backend="onnxruntime", probe_budget=1
    )
    lines = str(result).splitlines()
    (row,) = (line.split() for line in lines if line.endswith("<- deploy"))
    assert len(lines) <= 20 and row[1:5] == ["verified", "1x3x8x8", "..", "4x3x64x64"] and "ms" in row
    assert shapesweep.ship(result, "deploy", probes=2, progress=False).precision == row[0]
    assert "Shapes tested" in cli("show", result.folder, "--verbose").stdout


@pytest.mark.slow
def test_memory_is_the_builders_figure_and_the_next_batch_does_not_fit(model):
    options = {"max": "8x4x512x512", "build_only": True, "max_builds": 12}
    whole = sweep(model("unet_concat"), **options | {"max_builds": 1}, out="whole").trials.memory_bytes[0]
    result = sweep(model("unet_concat"), memory=f"{whole * 45 // 100}B", **options)
    (chosen,) = result.safe.targets[0].profiles
    batch = chosen.profile.max[0]
    larger = result.trials.query(f"n_max == {batch + 1} and h_max == 512").memory_bytes
    assert chosen.profile.max[1:] == (512, 512) and chosen.memory <= whole * 0.45 < larger.min()
    assert f"fits up to {batch}x4x512x512, or up to 8x4x" in str(result) and "builder's figure" in str(result)
    assert "Loading adds about 50 MiB" in " ".join(str(result).split())
    said = json.loads(cli("check", result.folder, "--shape", "8x4x512x512", "--json").stdout)["shapes"][0]
    assert said["verdict"] == "unsafe" and f"ends at n={batch} h=512 w=512" in said["reason"]
    assert "builds and fits --memory" in " ".join(cli("show", result.folder, "--verbose").stdout.split())


@pytest.mark.slow
def test_the_builders_figure_comes_with_the_limit_that_leaves_room_for_loading(model):
    options = {"max": "8x4x512x512", "build_only": True, "max_builds": 1}
    whole = sweep(model("unet_concat"), **options, out="whole").trials.memory_bytes[0] // 2**20 + 1
    tight, roomy = (sweep(model("unet_concat"), memory=f"{whole + n}M", **options) for n in (10, 60))
    assert f"give --memory {whole - 40}M" in " ".join(str(tight).split()) and "is free" not in str(roomy)
    row = str(sweep(model("unet_concat"), memory=f"{whole - 10}M", **options, grid="exact")).splitlines()[3]
    assert "too large" in row and row.endswith("MiB")


@pytest.mark.slow
def test_memory_goes_to_the_traffic(model):
    Path("traffic.csv").write_text("shape,count\n3x4x192x192,99\n8x4x256x256,1\n")
    options = {"max": "8x4x256x256", "build_only": True}
    whole = sweep(model("unet_concat"), **options, max_builds=1, out="whole").trials.memory_bytes[0]
    result = sweep(
        model("unet_concat"), memory=f"{whole * 3 // 10}B", traffic="traffic.csv", max_builds=14, **options
    )
    assert result.safe.check("3x4x192x192").usable and not result.safe.check("8x4x256x256").usable
