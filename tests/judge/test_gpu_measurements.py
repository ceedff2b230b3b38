"""Raw measurements of pretrained models from TensorRT-RTX 1.6 on an H100. Any policy must judge them so."""

import tarfile

import pytest

import shapesweep
from tests.support import ROOT


@pytest.mark.parametrize(
    ("folder", "safe", "causes"),
    [
        ("efficientnet", {"fp16"}, {("fp32", "kernels")}),
        ("efficientnet-cured", {"fp32", "fp16"}, set()),
        ("rec6", set(), {("fp32", "kernels"), ("fp16", "internal_assert")}),
    ],
)
def test_wrong_engines_are_caught_and_right_ones_raise_no_alarm(folder, safe, causes):
    with tarfile.open(ROOT / "tests/data/gpu-measurements.tar.xz") as archive:
        archive.extractall(filter="data")
    result = shapesweep.load(folder)
    asked = {each.lane.precision: each for each in reversed(result.findings.trials)}
    assert {name for name, each in asked.items() if each.status == "verified"} == safe
    assert {(each.lane.precision, each.cause) for each in result.findings.trials if each.failed} == causes
