"""Prints the table of docs/performance.md.

    python -m benchmarks.speed [PART ...] [--folder FOLDER]

P is Polygraphy on the asked profile in fp32, at 8 of the sweep's shapes. Every command starts with an empty driver
cache. Each sweep stays in FOLDER/results, beside its log and the time that each stage took.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import psutil

import shapesweep
from benchmarks import bare
from benchmarks.common import cold, measure, model
from benchmarks.corpus import __main__ as corpus
from benchmarks.corpus.fetching import fetch
from benchmarks.simulated import __main__ as simulated
from benchmarks.speed import polygraphy
from shapesweep.analysis import speed
from shapesweep.judge.trials import Trial
from shapesweep.reporting.recipes import Build

WITH_GPU = ("yolov8n", "bare", "headline", "minilm")
WITHOUT_GPU = ("mainline", "detr", "small-builds", "shape-faults")
BOTH = ("fp32", "fp16")
Rows = Iterator[tuple[str, str, str]]


@dataclass(frozen=True)
class Timed:
    """`lines` are those of stderr, each with its time. `peak` is the memory of all its processes together."""

    sweep: shapesweep.Sweep
    seconds: float
    lines: list[tuple[float, str]]
    peak: int

    def first(self, pattern: str) -> float:
        return next((when for when, line in self.lines if re.match(pattern, line)), float("nan"))

    def recommended(self, precision: str) -> Trial:
        return self.sweep.findings.by_id[self.sweep.safe.select(precision)[0].profiles[0].trial]


def peak_memory(process: psutil.Popen) -> int:
    """Pages that several processes share count once."""
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children(True))))
        time.sleep(0.5)
    return peak


def timed(path: Path, flags: str, out: Path, weigh: bool = False) -> Timed:
    shutil.rmtree(out, ignore_errors=True)
    out.parent.mkdir(exist_ok=True)
    command = [
        sys.executable,
        "-m",
        "benchmarks.stages",
        out.with_suffix(".stages"),
        "run",
        path,
        *flags.split(),
        "--out",
        out,
    ]
    lines, begun = [], time.monotonic()
    with (
        out.with_suffix(".log").open("w", buffering=1) as log,
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(1) as scale,
    ):
        process = psutil.Popen(
            command, stdout=log, stderr=subprocess.PIPE, text=True, env=cold(Path(scratch))
        )
        peak = scale.submit(peak_memory if weigh else psutil.Popen.wait, process)
        for line in process.stderr:
            lines.append((time.monotonic() - begun, line))
            print(f"{lines[-1][0]:6.1f} {line}", end="", file=log)
        seconds = time.monotonic() - begun
    return Timed(shapesweep.load(out), seconds, lines, peak.result())


@dataclass
class Benchmark:
    folder: Path
    scratch: Path
    ps: dict[str, float] = field(default_factory=dict)

    def run(self, name: str, label: str, flags: str, weigh: bool = False) -> Timed:
        return timed(fetch(name, self.folder), flags, self.folder / "results" / f"{name}-{label}", weigh)

    def polygraphy(self, done: Timed, trial: Trial, shapes: int) -> float:
        command = polygraphy.command(done.sweep, trial, list(trial.shapes)[:shapes], self.scratch)
        return measure(command, cold(self.scratch)).seconds

    def in_p(self, done: Timed, seconds: float) -> str:
        if (model := done.sweep.findings.plan.source) not in self.ps:
            self.ps[model] = self.polygraphy(done, done.recommended("fp32"), 8)
        return f"{seconds / self.ps[model]:.1f} P ({seconds:.0f} s; P is {self.ps[model]:.1f} s)"

    @cached_property
    def from_64(self) -> Timed:
        return self.run("yolov8n", "from-64", "--min 1x3x64x64 --max 8x3x704x704")

    def yolov8n(self) -> Rows:
        done = self.from_64
        first = max(done.first(f"{each}: (verified|inaccurate)") for each in BOTH)
        yield "GPU, YOLOv8n from 64x64: first verdicts", "1.2 P", self.in_p(done, first)
        shapes = min(len(done.recommended(each).shapes) for each in BOTH)
        yield f"The same: all done, {shapes} shapes an engine", "3.5 P", self.in_p(done, done.seconds)

    def bare(self) -> Rows:
        """Ours counts from the first build until both asked profiles are confirmed, and bare processes once loaded."""
        done = self.from_64
        shapes = sum(len(done.recommended(each).shapes) for each in BOTH)
        end = max(done.first(rf"{each}: .*\(confirmed\)") for each in BOTH)
        ours, theirs = shapes / (end - done.first(r"\w+: builds")), bare.shapes_a_second(done.sweep)
        yield (
            "The same: new shapes a second, over bare processes",
            "0.7x",
            f"{ours / theirs:.2f}x ({ours:.1f} against {theirs:.1f})",
        )

    def headline(self) -> Rows:
        done = self.run("yolov8n", "headline", "--max 8x3x704x704")
        safe, found = done.sweep.safe, "call_order" in set(done.sweep.trials.cause)
        profiles = " and ".join(str(len(each.profiles)) for each in safe.targets)
        what = f"{profiles} profiles, the call-order fault {'found' if found else 'missed'}"
        yield f"GPU, YOLOv8n from the assumed minimum: {what}", "5 P", self.in_p(done, done.seconds)
        types = {each.name: each.dtype for each in safe.signature.inputs}
        for target in (each for each in safe.targets if each.profiles):
            best, path = target.profiles[0], Build.of(safe, target, done.sweep.folder).model
            timings, shapes = speed.timings(target), safe.signature.shapes
            times, taken = bare.cost(
                str(path), list(map(shapes, best.profile.points)), list(map(shapes, timings)), types
            )
            pairs = zip(timings.values(), times, strict=True)
            yield (
                f"The same: {target.precision} latencies, against a bare timing",
                "15%",
                ", ".join(f"{a.median:.2f} against {b:.2f} ms" for a, b in pairs),
            )
            taken += sum(done.sweep.findings.plan.tensor_bytes(best.profile.max))
            yield (
                "And its memory, against what a loaded engine and its buffers take",
                "15%",
                f"{best.memory / 2**20:.0f} against {taken / 2**20:.0f} MiB",
            )

    def minilm(self) -> Rows:
        done = self.run("minilm", "sweep", "--max 8x512")
        least = min(
            (target.profiles[0] for target in done.sweep.safe.targets), key=lambda each: len(each.passed)
        )
        what = f"{len(least.passed)} shapes an engine, {least.rounds[0]} of {least.rounds[1]} round ones"
        what += f", {least.sizes_left} sizes left out"
        yield f"GPU, MiniLM to 8x512: {what}", "all, in 6 P", self.in_p(done, done.seconds)

    def mainline(self) -> Rows:
        simulated.sweep("slow_builds", "--out", str(out := self.scratch / "mainline"))
        done = shapesweep.load(out)
        builds = sum(each.build_s is not None for trial in done.findings.trials for each in trial.attempts)
        verified = (
            "the whole envelope" if all(each.coverage == 1 for each in done.safe.targets) else "not all"
        )
        yield (
            "Simulated mainline, 130 s builds and 3 s shape checks: full builds",
            "5",
            f"{builds}, {verified} verified",
        )

    def detr(self) -> Rows:
        done = self.run(
            "detr",
            "built",
            "--max batch=8,height=1333,width=1333 --build-only --max-builds 1",
            weigh=True,
        )
        first, alone = done.first("fp32: builds"), self.polygraphy(done, done.sweep.findings.trials[0], 0)
        yield (
            "No GPU, DETR to 8x3x1333x1333: first saved build, over a bare build",
            "2x",
            f"{first / alone:.1f}x ({first:.0f} s against {alone:.0f} s)",
        )
        yield "The same: peak memory, with the fp16 build", "4 GB", f"{done.peak / 1e9:.1f} GB"

    def small_builds(self) -> Rows:
        flags = "--min 1x4x64x64 --max 4x4x128x128 --grid full --max-builds 12 --build-only"
        done = timed(model("unet_concat", self.scratch), flags, self.folder / "results" / "small")
        loop = sum(self.polygraphy(done, each, 0) for each in done.sweep.findings.trials)
        yield (
            "No GPU: 24 small builds, against a Polygraphy loop",
            "3x",
            f"{loop / done.seconds:.1f}x ({done.seconds:.1f} s against {loop:.1f} s)",
        )

    def shape_faults(self) -> Rows:
        arguments = corpus.parse(
            ["--folder", str(self.folder), "--only", "shape-faults", "--backend", "onnxruntime"]
        )
        models = {name: fetch(name, self.folder) for name in arguments.models}
        with redirect_stdout(sys.stderr):
            rows = corpus.sweep_all(corpus.plan(models, arguments), 1)
        caught, planted = sum(row.caught_by_shape for row in rows), sum(len(row.shape_fates) for row in rows)
        yield "The corpus's shape faults caught, on the CPU", "12", f"{caught} of {planted}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(WITH_GPU + WITHOUT_GPU)}; by default, this machine's"
    )
    parser.add_argument("--folder", type=Path, default=Path("results/corpus"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    parts = arguments.parts or (WITH_GPU if shapesweep.doctor()["gpu"] else WITHOUT_GPU)
    if unknown := set(parts) - {*WITH_GPU, *WITHOUT_GPU}:
        parser.error(f"no part is called {min(unknown)}")
    print("| Measure, at default settings | Target | Measured |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(arguments.folder.absolute(), Path(scratch))
        for part in parts:
            for row in getattr(benchmark, part.replace("-", "_"))():
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
