"""`ship` replaces only what it wrote, and a full disk is no result."""

import json
import os
import resource
import runpy
import tarfile
from pathlib import Path

import onnx
import pytest

import shapesweep
from shapesweep.gallery.net import Net
from shapesweep.shipping import packing
from tests.support import ROOT, cli, save, sweep

pytestmark = pytest.mark.slow

QUICK = {"backend": "onnxruntime", "grid": "exact", "probes": 3, "max": "8x512"}


def dense():
    g = Net()
    g.output(g.Tanh(g.dense(g.input("x", ["n", 512]), 512, 512)), 2)
    return g.model()


@pytest.fixture
def run():
    onnx.save(dense(), "model.onnx", save_as_external_data=True, location="weights")
    result = sweep("model.onnx", **QUICK)
    assert shapesweep.ship(result, "served", progress=False).ok
    return result


def edit_manifest():
    manifest = json.loads(Path("served/manifest.json").read_text())
    Path("served/manifest.json").write_text(json.dumps({**manifest, "approved_by": "ops"}, indent=2) + "\n")


CHANGES = {
    "manifest.json": edit_manifest,
    "latest": lambda: os.symlink(Path.cwd(), "served/latest"),
    "dangling": lambda: os.symlink("nowhere", "served/dangling"),
    "logs": lambda: Path("served/logs").mkdir(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_the_user_changed_is_not_replaced(run, name):
    CHANGES[name]()
    with pytest.raises(shapesweep.UsageError, match=f"holds {name}"):
        shapesweep.ship(run, "served", progress=False)
    assert os.path.lexists(f"served/{name}")


def test_nor_is_a_file_that_comes_while_it_runs(run, monkeypatch):
    write = packing.write
    monkeypatch.setattr(packing, "write", lambda *given: (Path("served/notes").touch(), write(*given))[1])
    with pytest.raises(shapesweep.UsageError, match="holds notes"):
        shapesweep.ship(run, "served", progress=False)
    assert Path("served/notes").exists() and Path("served/guard.py").exists()


def test_a_shipment_for_another_backend_or_interface_is_not_replaced(run):
    pytest.importorskip("tensorrt_rtx")
    before = Path("served/manifest.json").read_bytes()
    built = sweep("model.onnx", **QUICK | {"backend": "tensorrt-rtx"}, build_only=True, out="built")
    with pytest.raises(shapesweep.UsageError, match="holds a shipment for onnxruntime"):
        shapesweep.ship(built, "served", accept_built=True, progress=False)
    g = Net()
    g.output(g.Tanh(g.input("other", ["n", 512])), 2)
    onnx.save(g.model(), "other.onnx")
    with pytest.raises(shapesweep.UsageError, match=r"of model\.onnx, with other inputs"):
        shapesweep.ship(sweep("other.onnx", **QUICK), "served", progress=False)
    assert Path("served/manifest.json").read_bytes() == before


def test_a_manifest_of_release_0_2_is_carried_along(run):
    with tarfile.open(ROOT / "tests/data/release-0.2.tar.xz") as archive:
        archive.extractall("old", filter="data")
    before = Path("old/shipped/manifest.json").read_bytes()
    for _ in range(2):
        assert shapesweep.ship(run, "old/shipped", progress=False).ok
        assert [each.read_bytes() for each in Path("old/shipped").glob("manifest.earlier-*")] == [before]


def test_the_guard_checks_external_weights(run):
    check_engine = runpy.run_path("served/guard.py")["check_engine"]
    check_engine("served/model.onnx")
    Path("served/weights").write_bytes(Path("served/weights").read_bytes()[::-1])
    with pytest.raises(ValueError, match="weights that were checked"):
        check_engine("served/model.onnx")


def test_a_full_disk_is_a_machine_error_and_the_next_run_works():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    flags = [f"--{name}={value}" for name, value in QUICK.items()]
    command = ["run", save(dense()), "--precision", "fp16", "--out", "run", *flags]
    done = cli(*command, preexec_fn=limit)
    assert done.returncode == 3 and "could not be written" in done.stderr
    assert cli(*command).returncode == 0 and set(shapesweep.load("run").trials.status) == {"verified"}
