"""The gallery and `demo`, with no GPU."""

import importlib.util
from pathlib import Path

import onnx
import pytest

import shapesweep
from shapesweep.api.demo import demo, write_demos
from shapesweep.gallery.entries import ENTRIES
from tests.support import ROOT, cli, cli_json, prose

pytestmark = pytest.mark.slow

ON_CPU = {"backend": "onnxruntime", "precision": "fp32", "progress": False}
REPORTED, SMALLER = "input:8x3x704x704", "input:8x3x512x512"


def test_the_plain_demo_shows_a_builder_failure_beside_profiles_that_build():
    done = cli("demo")
    assert done.returncode == 0
    assert (
        "builds fail when n varies and the maximum of t is above 1 (or the maximum of p is above 0"
        in " ".join(done.stdout.split())
    )
    trials = shapesweep.load("results/demo-merged-decoder").trials
    assert set(trials.status) == {"built", "build_failed"}
    assert set(trials.cause.dropna()) == {"internal_assert"}


def test_profiles_holds_the_specs_that_the_package_writes():
    """After a change to an entry, delete its files in profiles/ and run `shapesweep demo --write profiles`."""
    code, written = cli_json("demo", "--write", "fresh")
    assert code == 0
    specs = {Path(each).name: Path(each).read_text() for each in written["files"] if each.endswith(".toml")}
    assert specs == {path.name: path.read_text() for path in (ROOT / "profiles").glob("*.toml")}
    for path in Path("fresh").glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)


@pytest.mark.parametrize("name", ["clip.onnx", "clip.toml"])
def test_a_users_file_of_the_same_name_is_never_replaced(name):
    assert write_demos("models", "clip") == write_demos("models", "clip")
    Path("models", name).write_text("mine")
    for write in (lambda: write_demos("models"), lambda: demo("clip", out="models", **ON_CPU)):
        with pytest.raises(shapesweep.UsageError, match=name):
            write()
    assert Path("models", name).read_text() == "mine" and not Path("models/residual.onnx").exists()


def test_every_entry_is_listed_and_documented():
    names = [row["name"] for row in cli_json("demo", "--list")[1]["demos"]]
    assert names == [entry.name for entry in ENTRIES]
    manual = (ROOT / "docs" / "gallery.md").read_text()
    assert [name for name in names if f"## `{name}`" not in manual] == []


def test_the_default_grid_holds_both_profiles_of_the_residual_report():
    write_demos("specs", "residual")
    rows = shapesweep.run(spec="specs/residual.toml", dry_run=True).rows
    maxes = {row["max"] for row in rows if (row["min"], row["opt"]) == ("input:1x3x512x512", SMALLER)}
    assert maxes >= {REPORTED, SMALLER}


def test_the_planted_assertion_tells_those_profiles_apart():
    options = {"max": [REPORTED, SMALLER], "grid": "exact", "backend": "tensorrt-rtx", "build_only": True}
    rows = demo("residual", planted=True, progress=False, **options).sweep.trials.set_index("max")
    assert dict(rows.status) == {REPORTED: "build_failed", SMALLER: "built"}
    assert rows.cause[REPORTED] == "internal_assert"


@pytest.mark.parametrize("name", ["grid-sample", "attention-overflow", "clip"])
def test_only_the_planted_copy_is_inaccurate(name):
    original, planted = (demo(name, planted=each, probes=2, **ON_CPU) for each in (False, True))
    assert (set(original.sweep.trials.status), set(planted.sweep.trials.status)) == (
        {"verified"},
        {"inaccurate"},
    )
    assert ("PLANTED" in str(original), "PLANTED" in str(planted)) == (False, True)


def test_the_planted_patch_fault_is_found_at_1008_only():
    probes = demo("patch-embed", planted=True, min="1x3x224x224", probes=2, **ON_CPU).sweep.probes
    assert set(probes.h[probes.status == "verified"]) == {224}
    assert probes.max_abs[probes.h == 1008].max() == pytest.approx(2.8, abs=0.01)


def test_sizes_that_fit_no_rule_are_listed():
    code, found = cli_json("demo", "deconv_padding", "--planted", "--backend", "onnxruntime", "--out", "here")
    assert (code, found["demo"]["planted"]) == (0 if found["usable"] else 1, True)
    result = shapesweep.load("here")
    wrong = dict(zip(result.probes.h, result.probes.status != "verified", strict=True))
    assert wrong == {size: size in (5, 6, 7, 9) for size in range(4, 11)}
    assert "when h is 5, 6, 7 or 9" in prose(result)
    assert "is odd" not in prose(result)


@pytest.mark.skipif(not importlib.util.find_spec("tvm"), reason="needs shapesweep[tvm]")
def test_attention_really_overflows_on_tvm():
    trials = demo("attention-overflow", backend="tvm", probes=2, progress=False).sweep.trials
    assert dict(zip(trials.precision, trials.status, strict=True)) == {
        "fp32": "verified",
        "fp16": "inaccurate",
    }


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("resdual", {}, "Did you mean 'residual'"),
        ("merged-decoder", {"planted": True}, "no planted copy"),
        ("clip", {"out": "taken/run"}, "Cannot write to taken"),
        ("clip", {"dry_run": True}, "no dry run"),
    ],
)
def test_bad_usage_is_named(name, options, words):
    Path("taken").touch()
    with pytest.raises(shapesweep.UsageError, match=words):
        demo(name, **options)
    assert not Path("results").exists()
