"""Every gallery entry on TensorRT with a real GPU. What was seen is printed, which `-rA` shows."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import shapesweep
from shapesweep.api.demo import write_demos
from shapesweep.isolation.host import cores
from tests.support import cli

pytestmark = pytest.mark.gpu

BACKEND = "auto"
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


def run(stem):
    # The residual model's tensors reach 250 MB, so it gets just the two profiles of the report.
    fewer = {
        "residual": ["--grid", "exact", "--max", "8x3x704x704", "--max", "8x3x512x512"],
        "merged-decoder": ["--max-builds", "5", "--probes", "1"],
    }.get(stem.removesuffix("-planted"), ["--max-builds", "4"])
    fewer += ["--precision", "fp32", "--probe-budget", "3", "--jobs", "2"]
    return cli("run", "--spec", f"specs/{stem}.toml", "--backend", BACKEND, "--out", stem, *fewer)


def test_every_entry_and_every_planted_copy():
    """They run side by side, since most of an engine's time goes on compiling kernels on one core."""
    stems = [path.stem for path in write_demos("specs") if path.suffix == ".toml"]
    seen = {}
    with ThreadPoolExecutor(max(cores() // 2, 1)) as pool:
        for stem, done in zip(stems, pool.map(run, stems), strict=True):
            print(f"\n=== {stem}: exit {done.returncode}", flush=True)
            if not done.stdout:
                print(done.stderr[-1500:])
                continue
            trials = shapesweep.load(stem).trials
            for (precision, status), rows in trials.groupby(["precision", "status"]):
                shapes = f"{rows.shapes_failed.sum()} of {rows.shapes_tested.sum()} shapes failed"
                print(f"{precision} {status}: {len(rows)} trials, {shapes}, worst {rows.worst_error.max()}")
            print(done.stdout)
            seen[stem] = set(trials.status)
    assert seen == EXPECTED
