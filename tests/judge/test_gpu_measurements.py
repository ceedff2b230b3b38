"""Measurements from TensorRT-RTX 1.6 on an H100, to four digits. Any policy must judge them so."""

import tarfile
from dataclasses import replace

import pytest

import shapesweep
from tests.support import ROOT, spans


def measured(folder):
    with tarfile.open(ROOT / "tests/data/gpu-measurements.tar.xz") as archive:
        archive.extractall(filter="data")
    return shapesweep.load(folder)


@pytest.mark.parametrize(
    ("folder", "verified", "causes"),
    [
        ("yolov8n", {"fp32", "fp16"}, set()),
        ("minilm", {"fp32", "fp16"}, set()),
        ("rec", {"fp32"}, {("fp16", "precision")}),
        ("silero6", {"fp32"}, {("fp16", "precision")}),
        ("efficientnet", {"fp16"}, {("fp32", "kernels")}),
        ("efficientnet-cured", {"fp32", "fp16"}, set()),
        ("rec6", set(), {("fp32", "kernels"), ("fp16", "internal_assert")}),
        # In fp16 no call came after the harmful first one, so these calls can blame only the kernels.
        ("yolov8n-from-32", set(), {("fp32", "call_order"), ("fp16", "kernels")}),
        ("gated_depthwise", set(), {("fp32", "kernels")}),
        ("pooled_head", set(), {("fp16", "mismatch")}),
        ("rtdetr", set(), {("fp32", "mismatch")}),  # Its pools are wrong at odd sizes.
        ("first_shape", set(), {("fp32", "call_order")}),
    ],
)
def test_wrong_engines_are_caught_and_right_ones_raise_no_alarm(folder, verified, causes):
    result = measured(folder)
    asked = {each.lane.precision: each for each in reversed(result.findings.trials)}
    assert {name for name, each in asked.items() if each.status == "verified"} == verified
    assert {(each.lane.precision, each.cause) for each in result.findings.trials if each.failed} == causes


def test_yolov8n_gets_one_profile_in_each_precision_and_its_fault_is_told_once():
    result = measured("yolov8n-headline")
    assert [spans(result, each) for each in ("fp32", "fp16")] == [[((1, 64, 64), (8, 704, 704))]] * 2
    words = " ".join(str(result).split())
    assert words.count("engines go wrong after a first call") == 1 and "Found in fp32, fp16" in words
    assert "A static engine is" in words and len(str(result).splitlines()) <= 20


def test_a_profile_vouches_only_once_a_context_began_next_to_the_harmful_shapes():
    findings = measured("yolov8n-headline").findings
    best = findings.by_id[findings.safe.select("fp32")[0].profiles[0].trial]
    standing = findings.standing_of(best)
    assert standing.confirmed(best) and not standing.debts(best.profile, 0, best)
    (first, *_) = findings.space(findings.safe.targets[0]).neighbours(standing.harmful, best.profile.box)
    stopped = replace(
        best,
        attempts=tuple(
            replace(each, probes=tuple(p for own in each.contexts if own[0].point != first for p in own))
            for each in best.attempts
        ),
    )
    assert not standing.confirmed(stopped)
    assert [each[0].point for each in standing.debts(best.profile, 0, stopped).sequences] == [first]


def test_rounding_at_a_call_that_once_failed_is_not_taken_for_that_fault():
    result = measured("rec6-cured")
    assert result.findings.standings[1].regressions and result.findings.wholly_verified
    assert result.safe.check("5x3x48x640", precision="fp16").verdict == "safe"


def test_a_large_error_that_passes_in_fp32_is_explained():
    result = measured("rec")
    assert result.safe.check("3x3x48x320", precision="fp32").verdict == "safe"
    assert "An error of 11% passes, as rounding alone explains it" in str(result)
    assert "An error of" not in str(measured("minilm"))
    tolerated = shapesweep.load("rec", tolerance=0.9)
    assert tolerated.findings.choice("fp32")[0] and "An error of" not in str(tolerated)
