"""The folder for a vendor's bug report, around a model that is already in it."""

from __future__ import annotations

import json
import re
import shlex
import shutil
import sys
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shapesweep.backends.trt import flags
from shapesweep.judge import policy
from shapesweep.judge.gates import Gate
from shapesweep.measure import slices
from shapesweep.measure.noise import Estimate
from shapesweep.reporting.recipes import command_lines
from shapesweep.shapes import text
from shapesweep.shapes.axes import PLACEHOLDERS
from shapesweep.shapes.profiles import InputRange
from shapesweep.store.files import write_text
from shapesweep.store.sweeps import Lane, Tolerances

if TYPE_CHECKING:
    from shapesweep.backends.protocol import BuildOptions

MODEL, SCRIPT, BUILDER_SCRIPT = "model.onnx", "reproduce.py", "reproduce_builder.py"
FILES = (
    f"{MODEL}*",
    SCRIPT,
    BUILDER_SCRIPT,
    "slices.py",
    "case.json",
    "*.npz",
    "input-*.bin",
    "README.md",
    "environment.md",
)
_NEEDS = {
    "tensorrt": "tensorrt cuda-bindings",
    "tensorrt-rtx": "tensorrt-rtx cuda-bindings",
    "tvm": "apache-tvm onnx",
    "onnxruntime": "onnxruntime",
}

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    """What fails: a `stage`, or at `compare` the `outputs`, which are off.

    An output with a known `noise` is held to that, and any other to the `tolerance`.
    """

    lane: Lane
    options: BuildOptions
    ranges: Mapping[str, InputRange]
    stage: str
    feeds: Arrays
    expected: Arrays
    outputs: Sequence[str]
    tolerance: float
    batch: int
    noise: Mapping[str, Estimate] = field(default_factory=dict)
    before: Sequence[Arrays] = ()  # The inputs of the calls that come first on the same context.


def script_command(folder: Path) -> list[str]:
    return [sys.executable, str(folder.absolute() / SCRIPT)]


def write(case: Case, folder: Path) -> None:
    """The script and its data. Names from the model stay in `case.json`, and never become code."""
    lane, gate = case.lane, Gate(Tolerances(), case.lane.judged_as)
    parts = re.split(
        r"(?m)^# --- (\w+)\n", Path(__file__).with_name("reproducer_script.py").read_text("utf-8")
    )
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    write_text(folder / SCRIPT, parts[0] + sections.get(lane.backend.split("-")[0], "") + sections["all"])
    write_text(folder / "slices.py", Path(slices.__file__).read_text("utf-8"))
    if case.options.builder_script:
        shutil.copyfile(case.options.builder_script, folder / BUILDER_SCRIPT)
    deviations = {name: each.deviation for name, each in case.noise.items() if each.deviation is not None}
    earlier = {f"before-{index}.npz": feeds for index, feeds in enumerate(case.before)}
    settings = {
        "multiples": {name: gate.multiple(case.noise[name].noise) for name in deviations},
        "slice_multiple": policy.SLICE_GATE,
        "backend": lane.backend,
        "precision": lane.precision,
        "typing": lane.typing,
        "flags": asdict(flags.of(lane.backend, lane.version, lane.precision, lane.typing)),
        "options": {**asdict(case.options), "builder_script": case.options.builder_script and BUILDER_SCRIPT},
        "profile": {name: asdict(span) for name, span in case.ranges.items()},
        "stage": case.stage,
        "calls": [*earlier, "inputs.npz"],
        "outputs": list(case.outputs),
        "exact": [name for name in case.outputs if case.expected[name].dtype.kind in "biu"],
        "tolerance": case.tolerance,
        "batch": case.batch,
        "placeholders": ["", *sorted(PLACEHOLDERS)],
    }
    write_text(folder / "case.json", json.dumps(settings, indent=2) + "\n")
    for name, arrays in (
        ("inputs.npz", case.feeds),
        ("expected.npz", case.expected),
        ("noise.npz", deviations),
        *earlier.items(),
    ):
        # np.savez would take an input called `file` for its own argument.
        with zipfile.ZipFile(folder / name, "w", zipfile.ZIP_DEFLATED) as archive:
            for tensor, array in arrays.items():
                with archive.open(f"{tensor}.npy", "w", force_zip64=True) as file:
                    np.save(file, array, allow_pickle=False)
    if _runs(case) and lane.backend.startswith("tensorrt"):
        for index, array in enumerate(case.feeds.values()):
            array.tofile(folder / f"input-{index}.bin")


def _runs(case: Case) -> bool:
    return case.stage not in ("parse", "build", "load")


def commands(case: Case) -> dict[str, str]:
    """For TensorRT's own tools, to be run in the folder. For another backend they put the piece to TensorRT."""
    lane, options = case.lane, case.options
    rtx = lane.backend == "tensorrt-rtx"
    needed = flags.of(lane.backend, lane.version, lane.precision, lane.typing)
    chosen = {**asdict(options), "plugin": options.plugins, "architecture": None}
    trtexec = [
        "tensorrt_rtx" if rtx else "trtexec",
        f"--onnx={MODEL}",
        *command_lines.trtexec_shapes(case.ranges),
    ]
    polygraphy = ["POLYGRAPHY_USE_TENSORRT_RTX=1 polygraphy" if rtx else "polygraphy"]
    if _runs(case):
        names = {name: f"'{name}'" if ":" in name else name for name in case.feeds}
        shapes = [
            f"{names[name]}:{text.shape_text(case.feeds[name] if span.holds_values else case.feeds[name].shape)}"
            for name, span in case.ranges.items()
            if name in names and case.feeds[name].ndim
        ]
        if shapes:
            trtexec.append(f"--shapes={shlex.quote(','.join(shapes))}")
        if lane.backend.startswith("tensorrt") and names:
            loads = ",".join(f"{name}:input-{index}.bin" for index, name in enumerate(names.values()))
            trtexec += [f"--loadInputs={shlex.quote(loads)}", "--exportOutput=outputs.json"]
        polygraphy.append(f"run {MODEL} --trt --onnxrt --data-loader-script {SCRIPT}")
    else:
        if case.stage != "load":
            trtexec.append("--skipInference")
        polygraphy.append(f"convert {MODEL} --convert-to trt -o model.engine")
    trtexec += command_lines.trtexec_options(needed, chosen)
    polygraphy += command_lines.polygraphy_shapes(case.ranges, quoted=True)
    polygraphy += command_lines.polygraphy_options(needed, chosen, lane.backend == "tensorrt")
    return {"trtexec": " ".join(filter(None, trtexec)), "polygraphy": " ".join(filter(None, polygraphy))}


def _block(words: str) -> str:
    """Indented, since a name in the text could close a fence."""
    return "\n".join(f"    {line}" for line in words.strip().splitlines())


def describe(case: Case, folder: Path, summary: str, said: str, environment: Mapping[str, str]) -> None:
    """The Markdown. `said` is what the script printed."""
    lane = case.lane
    rows = [f"| {name} | {value.replace('|', '/')} |" for name, value in environment.items() if value]
    table = "\n".join(["| Component | Version |", "|---|---|", *rows])
    profile = [
        f"{name}: "
        + ", ".join(f"{end} {text.shape_text(getattr(span, end))}" for end in ("min", "opt", "max"))
        for name, span in case.ranges.items()
    ]
    calls = ({name: array.shape for name, array in feeds.items()} for feeds in (*case.before, case.feeds))
    shapes = ", then on the same context at ".join(map(text.shapes_text, calls))
    profile = profile or ["All shapes are static."]
    if _runs(case):
        profile.append(f"Run at {shapes}")
    less = f", without what `{BUILDER_SCRIPT}` sets" if case.options.builder_script else ""
    sections = [
        f"# {lane.backend} {lane.version} fails in {lane.precision}",
        _block(summary),
        "## Shapes",
        _block("\n".join(profile)),
        "## To reproduce",
        "In this folder. The script exits with 1 if the fault shows. `expected.npz` holds the outputs of ONNX "
        "Runtime with its optimisations off, for the model before any change of precision. `noise.npz` holds "
        "how far rounding alone moves each of them.",
        _block(f"pip install numpy {_NEEDS.get(lane.backend, lane.backend)}\npython {SCRIPT}"),
        "It printed:",
        _block(said or "Nothing."),
        f"The same case for TensorRT's tools{less}. Only the script was run:",
        _block("\n".join(commands(case).values())),
        "## Environment",
        table,
    ]
    write_text(folder / "README.md", "\n\n".join(sections) + "\n")
    write_text(folder / "environment.md", table + "\n")
