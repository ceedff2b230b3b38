"""Every gallery entry on TensorRT with a real GPU. What was seen is printed, which `-rA` shows."""

import pytest

import shapesweep
from shapesweep.api.demo import write_demos
from tests.support import cli

pytestmark = pytest.mark.gpu

RIGHT, WRONG = {"verified"}, {"inaccurate"}

# The statuses in fp32. What fp16 does depends on the kernels that a release picks.
EXPECTED = {
    "merged-decoder": {"build_failed", "run_failed"} | RIGHT,
    "if-flag-resize": RIGHT | WRONG,
    "first-shape": RIGHT | WRONG,
    "gated-depthwise": WRONG,
    "pooled-head": WRONG,
    "layernorm-overflow": RIGHT,
    "residual": RIGHT,
    "residual-planted": {"build_failed", "verified"},
    "patch-embed": RIGHT,
    "patch-embed-planted": WRONG,
    "grid-sample": RIGHT,
    "grid-sample-planted": WRONG,
    "attention-overflow": RIGHT,
    "attention-overflow-planted": WRONG,
    "deconv-padding": RIGHT,
    "deconv-padding-planted": WRONG,
    "clip": RIGHT,
    "clip-planted": WRONG,
}


@pytest.mark.parametrize("stem", EXPECTED)
def test_an_entry_or_its_planted_copy(stem):
    assert {path.stem for path in write_demos("specs") if path.suffix == ".toml"} == set(EXPECTED)
    # The residual model's tensors reach 250 MB, so it gets just the two profiles of the report.
    fewer = {
        "residual": ["--grid", "exact", "--max", "8x3x704x704", "--max", "8x3x512x512"],
        "merged-decoder": ["--max-builds", "5", "--probes", "1"],
    }.get(stem.removesuffix("-planted"), ["--max-builds", "4"])
    done = cli(
        "run",
        "--spec",
        f"specs/{stem}.toml",
        "--out",
        stem,
        "--precision",
        "fp32",
        "--probe-budget",
        "3",
        *("--backend", "auto", "--shape-mode", "auto") * stem.startswith("deconv"),  # Its spec asks for TVM.
        *fewer,
    )
    print(done.stdout or done.stderr)
    assert set(shapesweep.load(stem).trials.status) == EXPECTED[stem]
