"""What shapesweep itself costs: for a trial, for a rerun, for --help, and as the trials multiply."""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

import shapesweep
from benchmarks.common import SHAPESWEEP, measure, model
from shapesweep import backends
from shapesweep.backends.protocol import Task


def trial_overhead(folder: Path) -> None:
    """The time for each further trial of a one-job sweep, less the same builds in this process."""
    source = model("unet_concat", folder)
    options = {
        "min": "1x4x64x64",
        "max": "4x4x128x128",
        "precision": "fp32",
        "grid": "full",
        "build_only": True,
    }
    seconds = {}
    for builds in (1, 1, 61):  # The first learns the rules, which the others find in the journal.
        start = time.perf_counter()
        sweep = shapesweep.run(
            source, max_builds=builds, jobs=1, out=folder / "overhead", progress=False, **options
        )
        seconds[builds] = time.perf_counter() - start
    ours = (seconds[61] - seconds[1]) / 60
    backend, bare = backends.create("tensorrt-rtx", Task("fp32")), []
    for trial in sweep.findings.trials:
        start = time.perf_counter()
        backend.build(backend.parse(source), sweep.safe.signature.ranges(trial.profile), folder / "engine")
        bare.append(time.perf_counter() - start)
    warm = statistics.mean(bare[1:])
    print(
        f"a trial: {ours * 1000:.0f} ms, a warm build {warm * 1000:.0f} ms, overhead {(ours - warm) * 1000:.0f} ms"
    )


def repeats(folder: Path) -> None:
    command = [
        *SHAPESWEEP,
        "run",
        model("deconv_residual", folder),
        "--max",
        "8x3x704x704",
        "--out",
        folder / "again",
    ]
    first = measure(command)
    journal = (folder / "again" / "journal.jsonl").read_bytes()
    again = statistics.median(measure(command).seconds for _ in range(5))
    unchanged = journal == (folder / "again" / "journal.jsonl").read_bytes()
    print(
        f"a sweep: {first.seconds:.1f} s and {first.peak_mb:.0f} MB; again: {again:.2f} s, no builds: {unchanged}"
    )
    print(f"--help: {statistics.median(measure([*SHAPESWEEP, '--help']).seconds for _ in range(9)):.2f} s")


def scaling(folder: Path) -> None:
    source = model("dims_minus_one", folder)
    for builds in (500, 5000):
        plan = [
            "--max",
            "4x3x16x16",
            "--grid",
            "full",
            "--levels",
            "4",
            "--max-builds",
            builds,
            "--probes",
            "2",
        ]
        where = ["--backend", "onnxruntime", "--precision", "fp32", "--out", folder / str(builds)]
        used = measure([*SHAPESWEEP, "run", source, *plan, *where])
        print(
            f"{builds} trials: {used.seconds:.0f} s; parent {used.cpu_seconds:.1f} s of CPU, {used.peak_mb:.0f} MB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for benchmark in (repeats, scaling, trial_overhead):
            benchmark(Path(scratch))
