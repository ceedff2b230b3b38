"""What is shipped is what was checked, and what `ranges` prints builds the same thing."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import shapesweep
from shapesweep.reporting import recipes
from shapesweep.shapes import text
from shapesweep.shapes.profiles import Box, Profile
from shapesweep.shapes.safe import SafeProfile, SafeRanges, Target
from shapesweep.shipping import guards
from tests.support import cli, cli_json, gpu_obstacle, prose, sweep, triton_config
from tests.synthetic import space_of

pytestmark = pytest.mark.slow

BUCKETS = {"dim": ["batch=1..4", "seq=64,128,256"], "grid": "exact", "build_only": True}
ASK = """
import json, sys, guard
assert "numpy" not in sys.modules and "shapesweep" not in sys.modules
names = "verdict", "reason", "engine", "profile", "pad_to", "split"
print(json.dumps([{n: getattr(each, n) for n in names} for each in map(guard.check, json.load(sys.stdin))]))
"""


def decisions(folder, shapes):
    command = [sys.executable, "-S", "-E", "-c", ASK]
    done = subprocess.run(command, cwd=folder, input=json.dumps(shapes), capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout)


def built_by(form, run):
    """Runs what --command prints, unchanged, in an empty folder."""
    Path(form).mkdir()
    words = cli("ranges", run, "--format", form, "--command").stdout
    path = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    program = [sys.executable, "-c"] if form == "python" else ["sh", "-ec"]
    done = subprocess.run([*program, words], cwd=form, env=path, capture_output=True, text=True)
    assert not done.returncode, done.stdout + done.stderr
    return sorted(each.name for each in Path(form).iterdir() if each.stat().st_size)


def test_three_buckets_ship_as_one_engine(model):
    run = sweep(
        model("bucketed_tokens"), **BUCKETS, precision="fp32,fp16", workspace="256M", optimization_level=2
    ).folder
    assert len(cli("ranges", run, "--command", "--precision", "fp16").stdout.splitlines()) == 3
    code, shipped = cli_json("ship", run, "--out", "served", "--accept-built", "--precision", "fp16")
    (engine,) = shipped["engines"]
    assert (code, shipped["precision"], Path(engine["path"]).is_file()) == (0, "fp16", True)
    assert [each["max"].rpartition("x")[2] for each in engine["profiles"]] == ["64", "128", "256"]
    manifest = json.loads(Path("served/manifest.json").read_text())
    assert set(manifest["files"]) == {"model.engine", "model.onnx", "guard.py", "guard.hpp", "example.py"}
    assert manifest["build_options"] == {"workspace": 2**28, "optimization_level": 2}
    assert {each["detectable_share"] for each in manifest["engines"][0]["profiles"]} == {None}
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    example = subprocess.run(
        [sys.executable, "served/example.py"], env=no_gpu, capture_output=True, text=True
    )
    assert example.returncode == 1 and example.stderr.startswith("Cannot load the engines, which need a GPU")
    (command,) = cli("ranges", run, "--command", "--precision", "fp16").stdout.splitlines()
    assert all(words in command for words in ("--profile=2", "workspace:256", "Level=2", "models/fp16-"))
    (chosen,) = decisions("served", [{"input_ids": [4, 128], "attention_mask": [4, 128]}])
    assert (chosen["engine"], chosen["profile"]) == ("model.engine", 1)
    assert cli("ship", run, "--out", "served", "--accept-built").returncode == 0
    assert built_by("python", run) == built_by("polygraphy", run) == ["model.engine"]


def test_an_engine_that_never_ran_passes_only_if_that_is_accepted(model):
    if not gpu_obstacle():
        pytest.skip("`ship` would run the engine here.")
    result = sweep(model("bucketed_tokens"), **BUCKETS, precision="fp32,fp16")
    shapes = result.safe.signature.shapes((4, 64))
    asked = ["check", result.folder, "--shape", text.shapes_text(shapes)]
    assert result.ok and [cli(*asked, *flag).returncode for flag in ([], ["--accept-built"])] == [1, 0]
    assert not result.safe.check(shapes) and result.safe.check(shapes, accept_built=True)
    refused = cli("ship", result.folder, "--out", "served")
    assert refused.returncode == 1 and "--accept-built" in refused.stdout and not Path("served").exists()
    assert cli_json("ship", result.folder, "--out", "served", "--accept-built")[1]["precision"] == "fp32"
    (decision,) = decisions("served", [shapes])
    assert (decision["verdict"], decision["engine"]) == ("builds", "model.engine")


def test_the_guard_routes_a_shape_only_to_a_profile_that_vouches_for_it():
    space = space_of(n=(1, 64))
    wide = SafeProfile(Profile((1,), (8,), (64,)), "wide", True, 1)
    near = SafeProfile(Profile((1,), (32,), (64,)), "near", True, 1, unchecked=(Box((40,), (64,)),))
    safe = SafeRanges("m", space.signature, space.envelope, None, (Target("b", "fp32", "", (wide, near), 1),))
    Path("guard.py").write_text(
        guards.sources(safe, [{"path": "model.engine", "places": [0, 1], "sha256": "", "weights": {}}])[
            "guard.py"
        ]
    )
    assert [each["profile"] for each in decisions(".", [{"x": [1, n]} for n in (8, 39, 40)])] == [0, 1, 0]


def test_profiles_that_do_not_build_together_ship_as_two_engines(model):
    ends = [{"min": "1x3x32x32", "max": "1x3x100x32"}, {"min": "1x3x101x32", "max": "1x3x256x32"}]
    result = sweep(model("if_resize"), profile=ends, build_only=True)
    assert (
        built_by("python", result.folder)
        == built_by("polygraphy", result.folder)
        == ["model-0.engine", "model-1.engine"]
    )
    shipped = shapesweep.ship(result, "served", accept_built=True, progress=False)
    assert [len(each["profiles"]) for each in shipped.engines] == [
        1,
        1,
    ] and "does not build" in shipped.summary
    assert decisions("served", [{"x": [1, 3, 256, 32]}])[0]["engine"] == "model-1.engine"


def test_the_guard_agrees_with_check_and_knows_its_engine(model):
    result = sweep(
        model("unet_concat"), min="1x4x16x16", max="4x4x64x64", backend="onnxruntime", max_builds=1, probes=6
    )
    assert shapesweep.ship(result, "served", progress=False).engines[0]["status"] == "verified"
    rng = np.random.default_rng(0)
    shapes = [
        [
            int(rng.integers(1, 7)),
            int(rng.choice([4] * 9 + [3])),
            *(rng.integers(1, 10, 2) * 8 - rng.choice([0, 0, 3], 2)).tolist(),
        ]
        for _ in range(400)
    ]
    found = decisions("served", [{"sample": each} for each in shapes])
    assert {each["verdict"] for each in found} == {"safe", "unsafe", "unknown"}
    for shape, each in zip(shapes, found, strict=True):
        verdict = result.safe.check(shape)
        assert (each["verdict"], each["engine"] is not None) == (verdict.verdict, bool(verdict))
        if not verdict and shape[1] == 4:
            assert each["reason"] == verdict.reason
        assert not each["pad_to"] or result.safe.check(each["pad_to"])
    padded, split = decisions("served", [{"sample": [1, 4, 33, 32]}, {"sample": [9, 4, 32, 32]}])
    assert (padded["pad_to"], split["split"]) == ({"sample": [1, 4, 40, 32]}, [4, 4, 1])
    assert "(4, " in subprocess.check_output([sys.executable, "served/example.py"], text=True)
    with Path("served/model.onnx").open("ab") as file:
        file.write(b"\0")
    assert (
        "is not the engine"
        in subprocess.run([sys.executable, "served/example.py"], capture_output=True, text=True).stderr
    )


def test_a_failure_leaves_no_folder_and_no_file_of_the_user_is_replaced(model):
    script = Path("script.py")
    script.write_text("def configure(network, config):\n    pass\n")
    result = sweep(model("bucketed_tokens"), **BUCKETS, builder_script=script)
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    assert "notes.txt" in cli("ship", result.folder, "--out", "mine").stderr
    assert cli("ship", result.folder, "--out", "edited", "--accept-built").returncode == 0
    Path("edited/example.py").write_text("mine")
    assert "example.py" in cli("ship", result.folder, "--out", "edited").stderr
    script.write_text("import os\ndef configure(network, config):\n    os.abort()\n")
    code, shipped = cli_json("ship", result.folder, "--out", "served", "--accept-built")
    assert (code, shipped["engines"]) == (1, []) and "SIGABRT" in shipped["summary"]
    assert sorted(each.name for each in Path().iterdir()) == ["edited", "mine", "results", "script.py"]


def test_triton_and_onnxruntime_get_what_they_can_read(model):
    result = sweep(model("bucketed_tokens"), **BUCKETS)
    shapesweep.ship(result, "served", accept_built=True, progress=False)
    done = cli("ranges", result.folder, "--format", "triton")
    config = triton_config(done.stdout)
    assert config.instance_group[0].profile == ["0", "1", "2"] and "mainline" in done.stderr
    assert [each.inputs["input_ids"].dims for each in config.model_warmup] == [[4, 64], [4, 128], [4, 256]]
    assert config.input[0].dims == [-1, -1] and not config.output
    lines = cli("ranges", result.folder, "--format", "onnxruntime").stdout.splitlines()
    assert [json.loads(line)["nv_profile_max_shapes"] for line in lines] == [
        f"input_ids:4x{n},attention_mask:4x{n}" for n in (64, 128, 256)
    ]
    mainline = replace(result.safe.targets[0], backend="tensorrt", version="10.9.0", precision="fp16")
    build = recipes.Build.of(result.safe, mainline, result.folder)
    assert "--strongly-typed --tf32" in recipes.render("polygraphy", build)
    assert "STRONGLY_TYPED" in recipes.render("python", build) and "trt_profile_min" in recipes.render(
        "onnxruntime", build
    )


def test_a_name_that_onnxruntime_cannot_take_is_refused(model):
    run = sweep(model("colon_name"), max="1x3x8x8", grid="exact", build_only=True).folder
    done = cli("ranges", run, "--format", "onnxruntime")
    assert (done.returncode, done.stdout) == (2, "") and "Rename" in done.stderr


def test_profiles_are_given_whole_by_flags_or_in_a_spec(model):
    path, wanted = (
        model("first_shape"),
        [("1x3x8x8", "1x3x16x16", "2x3x16x16"), ("4x3x32x32", "4x3x32x32", "4x3x64x64")],
    )
    flags = [
        "--profile=1",
        "--optShapes=x:4x3x32x32",
        "--maxShapes=x:4x3x64x64",
        "--profile",
        "0",
        "--min",
        "1x3x8x8",
        "--opt=1x3x16x16",
        "--max",
        "2x3x16x16",
    ]
    tables = (f'[[profile]]\nmin = "{low}"\nopt = "{opt}"\nmax = "{high}"\n' for low, opt, high in wanted)
    Path("spec.toml").write_text("".join(tables))
    for given in (flags, ["--spec", "spec.toml"]):
        _, plan = cli_json("run", path, *given, "--dry-run", "--precision", "fp32")
        assert [tuple(row[end][2:] for end in ("min", "opt", "max")) for row in plan["trials"]] == wanted
    assert cli("run", path, "--max", "1x3x8x8", *flags).returncode == 2


def test_profiles_and_their_opts_follow_the_traffic(model):
    Path("traffic.csv").write_text(
        "shape,count\n1x4x32x32,6000\n1x4x40x32,500\n4x4x128x128,300\n1x4x33x32,2000\n8x4x32x32,1200\n"
    )
    options = {
        "min": "1x4x16x16",
        "max": "4x4x128x128",
        "traffic": "traffic.csv",
        "build_only": True,
        "max_builds": 4,
    }
    result = sweep(model("unet_concat"), **options, max_profiles=2)
    (target,) = result.safe.targets
    assert {each.profile.opt for each in target.profiles} == {
        (1, 32, 32),
        (4, 128, 128),
    } and target.coverage == 1
    assert "68% are served as they are, 20% once padded, and 12% are refused" in prose(result)
    assert "The model rejects 1 row: n=1 h=33 w=32" in prose(result)
    assert "has its opt near busy shapes" in prose(result)
    result = sweep(model("unet_concat"), **options, max_profiles=1)
    (single,) = result.safe.targets[0].profiles
    assert single.profile.box == result.safe.envelope.box and "busy shapes" not in prose(result)


def test_verify_needs_a_gpu_or_a_real_engine(model):
    Path("other.engine").write_bytes(b"no engine")
    done = cli("verify", model("first_shape"), "other.engine")
    assert (done.returncode, "must run the engine" in done.stderr) == (
        3,
        True,
    ) or "cannot load" in done.stderr
