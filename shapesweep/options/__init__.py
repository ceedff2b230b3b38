"""The options of a sweep, from flags, keywords or a spec file. All three are checked here, alike."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from shapesweep import backends
from shapesweep.backends.protocol import BuildOptions
from shapesweep.errors import UsageError, unknown
from shapesweep.judge.policy import LIMITS
from shapesweep.options import read
from shapesweep.shapes import text
from shapesweep.store import ids
from shapesweep.store.sweeps import Plan, Tolerances

# What an option is about. A `local` one has no bearing on results.
Kind = Literal["shapes", "data", "build", "probing", "budget", "serving", "local"]
Text, Texts = str | None, list[str] | None


@dataclass(frozen=True)
class About:
    """All that is said of an option. `typed` is what a command line parses it as; one without `help` has no flag."""

    kind: Kind
    reader: read.Reader
    typed: Any = Text
    help: str = ""
    metavar: str = "NAME"
    flags: tuple[str, ...] = ()
    path: bool = False  # It is relative to the spec file that gives it.


def _option(default: Any, *about: Any, **more: Any) -> Any:
    metadata = {"about": About(*about, **more)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def _shapes(end: str, help: str) -> Any:
    flags = (f"--{end}", f"--{end}Shapes", f"--trt-{end}-shapes")
    return _option((), "shapes", read.shapes, Texts, help, "SHAPE", flags)


def _count(
    kind: Kind, help: str, least: int = 1, most: float = math.inf, default: int | None = None, **more: Any
) -> Any:
    return _option(default, kind, read.number(int, least, most), int | None, help, "N", **more)


def _seconds(kind: Kind, default: float | None, help: str, above: bool = True) -> Any:
    return _option(default, kind, read.number(float, 0, above=above), float | None, help, "SECONDS")


def _choice(kind: Kind, what: str, known: tuple[str, ...], help: str) -> Any:
    """The first of `known` is the default."""
    return _option(known[0], kind, read.one_of(what, *known), Text, help)


def _size(kind: Kind, help: str) -> Any:
    return _option(None, kind, read.size, Text, help, "SIZE")


def _switch(kind: Kind, help: str) -> Any:
    return _option(False, kind, read.switch, bool, help)


def _path(kind: Kind, reader: read.Reader, help: str, metavar: str = "FILE") -> Any:
    return _option(None, kind, reader, Path | None, help, metavar, path=True)


@dataclass(frozen=True)
class Options:
    """The one list of options, which the commands take their flags from. Make one with `Options.of`."""

    model: Path = _path("local", read.path, "")
    min: tuple[text.ShapeLike, ...] = _shapes("min", "The smallest shape. Default: the smallest that works.")
    opt: tuple[text.ShapeLike, ...] = _shapes("opt", "The shape to tune for. Default: the largest.")
    max: tuple[text.ShapeLike, ...] = _shapes(
        "max", "The largest shape: 8x3x704x704, name:8x128,other:8x128 or batch=8,seq=128."
    )
    profile: tuple[Mapping[str, text.ShapeLike], ...] = _option(
        (),
        "shapes",
        read.profiles,
        Texts,
        "Begins a whole profile, as for trtexec: --profile=0 --min .. --opt .. --max ..",
        "N",
    )
    dim: tuple[str, ...] = _option(
        (),
        "shapes",
        read.dims,
        Texts,
        "One axis: batch=1..8, height=512..704:32, batch=1,2,4 or total=past+seq.",
        "AXIS=SIZES",
    )
    precision: tuple[str, ...] = _option(
        (), "shapes", read.some_of("precision", *LIMITS), Texts, f"{', '.join(LIMITS)}. Default: fp32,fp16."
    )
    backend: tuple[str, ...] = _option(
        ("auto",),
        "build",
        read.some_of("backend", "auto", *backends.names()),
        Texts,
        "auto (default), tensorrt, tensorrt-rtx, onnxruntime or tvm.",
    )
    grid: str = _choice(
        "shapes",
        "grid",
        ("auto", "exact", "full"),
        "Which profiles to try: auto (default; a covering set and search), exact (only as given) or full.",
    )
    levels: int | None = _count("shapes", "Sizes on each axis of a full grid. Default: 3.")
    like: Path | None = _path("budget", read.existing, "Repeat the trials and probes of another run.", "RUN")
    out: Path | None = _path("local", read.path, "The run folder. Default: results/<model name>.", "DIR")
    max_builds: int | None = _count("budget", "Trials for each precision. Default: 64 for the auto grid.")
    time_budget: float | None = _seconds("budget", None, "Seconds for the whole command.")
    rule_budget: float = _seconds("probing", 120.0, "Seconds to sample for a shape rule. Default: 120.")
    probe_budget: float | None = _seconds(
        "probing",
        None,
        "Seconds of extra probes on an engine. Default: 15, or up to 120 where shapes are cheap.",
        above=False,
    )
    probes: int | None = _count("probing", "Probe each engine at just this many shapes.")
    timeout: float | None = _seconds(
        "probing", None, "Seconds for one stage of one trial. Default: 900 with no progress."
    )
    jobs: int | None = _count(
        "local",
        "Workers at once. Default: one per core, or one per GPU on mainline TensorRT.",
        most=256,
        flags=("--jobs", "-j"),
    )
    devices: tuple[int, ...] = _option((), "local", read.indices, Text, "GPUs to use, such as 0,1.", "GPUS")
    ray: str | None = _option(None, "local", str, Text, "Run the trials on this Ray cluster.", "ADDRESS")
    inputs: tuple[Path, ...] = _option(
        (),
        "data",
        read.paths,
        Texts,
        "Real samples: .npy, .npz, images, JSON, a script or a folder.",
        "PATH",
        path=True,
    )
    mean: tuple[float, ...] = _option(
        (0.0,),
        "data",
        read.floats,
        Text,
        "Subtracted from images scaled to 0..1, such as 0.485,0.456,0.406.",
        "NUMBERS",
    )
    std: tuple[float, ...] = _option(
        (1.0,), "data", read.deviations, Text, "Divides images after --mean.", "NUMBERS"
    )
    range: Mapping[str, tuple[float, float]] = _option(
        {}, "data", read.ranges, Texts, "Where an input's values lie.", "NAME=LOW..HIGH"
    )
    value: Mapping[str, tuple[float, ...]] = _option(
        {}, "data", read.values, Texts, "A fixed value for an input.", "NAME=VALUE"
    )
    seed: int = _count("data", "For input data and probe shapes. Default: 0.", 0, 2**32, 0)
    tolerance: Mapping[str, float] = _option(
        {},
        "data",
        read.tolerances,
        Texts,
        "A relative error to allow, in place of the noise gate: 0.02, or OUTPUT=0.02.",
        "ERROR",
    )
    atol: float = _option(
        0.0,
        "data",
        read.number(float, 0),
        float | None,
        "An absolute difference that counts as none.",
        "NUMBER",
    )
    ignore_output: tuple[str, ...] = _option((), "data", read.texts, Texts, "An output not to judge.")
    reference: str = _choice(
        "probing", "reference", ("cpu", "cuda"), "Where the reference runs: cpu (default) or cuda."
    )
    reference_model: Path | None = _path(
        "data", lambda value: read.path(value).absolute(), "The ONNX file to compare with, if not MODEL."
    )
    rewrite: tuple[str, ...] = _option(
        (),
        "build",
        read.words,
        Texts,
        "Rewrite first: grid-sample, patch-conv, output-padding, ceil-pool, separate-axes, squeeze-axes, early-cast.",
    )
    plain_conversion: bool = _switch("data", "Do not keep nodes with large values in fp32.")
    plugin: tuple[Path, ...] = _option(
        (), "build", read.files, Texts, "A TensorRT plugin library to load.", "PATH", path=True
    )
    builder_script: Path | None = _path(
        "build", read.file, "A Python file whose configure(network, config) is called before each build."
    )
    target: str | None = _option(
        None, "build", str, Text, "llvm or cuda for tvm; cpu or cuda for onnxruntime."
    )
    workspace: int | None = _size("build", "The builder's workspace, such as 512M or 4G.")
    optimization_level: int | None = _count("build", "The builder's optimization level, 0 to 5.", 0, 5)
    architecture: str | None = _option(
        None,
        "build",
        lambda value: ",".join(read.words(value)),
        Text,
        "RTX: what to build for, such as sm89,sm120 or current.",
    )
    specialization: str = _choice(
        "build",
        "specialization",
        ("both", "eager", "none"),
        "RTX: which kernels to check: both (default), eager or none.",
    )
    shape_mode: str = _choice(
        "build",
        "shape mode",
        ("auto", "symbolic", "static"),
        "TVM: compile for symbolic or static shapes. Default: auto.",
    )
    warm_up: tuple[text.ShapeLike, ...] = _option(
        (), "build", read.shapes, Texts, "A shape to run first on every context.", "SHAPE"
    )
    memory: int | None = _size("serving", "The GPU memory that one served engine may take, such as 8G.")
    latency: bool = _switch("serving", "Time every engine at each planned probe.")
    traffic: Path | None = _path("serving", read.existing, "The shapes that you serve, as CSV or JSON Lines.")
    max_profiles: int = _count(
        "serving", "With --traffic, the most profiles to recommend. Default: 4.", default=4
    )
    keep_engines: bool = _switch("serving", "Save the very engines that were verified.")
    cache: bool = _option(
        True, "local", read.switch, bool, "Share no compiler cache between trials.", flags=("--no-cache",)
    )
    build_only: bool = _switch("probing", "Run no engine.")
    dry_run: bool = _switch("local", "Print the plan and build nothing.")
    strict: bool = _switch("local", "Exit 1 unless every shape in the envelope is verified.")
    junit: Path | None = _path("local", read.path, "Also write the results as JUnit XML.")
    engine: Path | None = _path("budget", read.file, "")
    allow_host_code: bool = _switch("local", "")
    # Seconds for the rest of the default grid, once the answer is confirmed.
    grid_seconds: float = _seconds("local", 180.0, "", above=False)
    progress: bool = _option(True, "local", read.switch)
    # Derived, and no option: --grid exact learns no shape rule from the builder, but --profile alone does.
    asks_builder: bool = True

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> Options:
        """Later layers win, and None leaves an option alone. Each axis of `dim` is an option of its own."""
        values: dict[str, Any] = {}
        for name, value in (item for layer in map(_displacing, layers) for item in layer.items()):
            if name not in ABOUT:
                raise unknown("option", name, ABOUT)
            if value is None:
                continue
            found = read.option(name, ABOUT[name].reader, value)
            values[name] = values.get(name, ()) + found if name == "dim" else found
        if "model" not in values:
            raise UsageError("No model was given. Name an ONNX file, or a --spec that has a `model`.")
        if values.get("profile") and any(values.get(end) for end in ("min", "opt", "max")):
            raise UsageError("Give each --min, --opt and --max after a --profile, or give no --profile.")
        asks_builder = values.get("grid") != "exact"
        if values.get("profile"):
            values.setdefault("grid", "exact")
        return cls(**values, asks_builder=asks_builder)

    @property
    def stage_seconds(self) -> float:
        return self.timeout or 900.0

    @property
    def folder(self) -> Path:
        return self.out or Path("results", self.model.stem)

    @property
    def tolerances(self) -> Tolerances:
        by_output = {name: limit for name, limit in self.tolerance.items() if name}
        return Tolerances(self.tolerance.get(""), by_output or None, self.ignore_output, self.atol)

    @property
    def build(self) -> BuildOptions:
        values: dict[str, Any] = {each.name: getattr(self, each.name, None) for each in fields(BuildOptions)}
        values.update(
            plugins=tuple(map(str, self.plugin)),
            builder_script=self.builder_script and str(self.builder_script),
            refit_from=self.engine and str(self.model.absolute()),
        )
        return BuildOptions(**values)

    @property
    def build_files(self) -> tuple[Path, ...]:
        return (*self.plugin, *filter(None, [self.builder_script, self.engine]))

    @property
    def build_id(self) -> str:
        values = (
            self.target,
            self.workspace,
            self.optimization_level,
            self.architecture,
            self.specialization,
        )
        return ids.of(*values, self.shape_mode, _plain(self.warm_up), ids.of_files(self.build_files))

    def repeatable(self) -> dict[str, Any]:
        """The options that bear on results and are not at their default, as JSON values that `of` reads."""
        chosen = {}
        for name, about in ABOUT.items():
            value = getattr(self, name)
            # The class holds each default, but for the tables, which are empty.
            if about.kind != "local" and value != getattr(Options, name, {}):
                chosen[name] = f"{value}B" if about.reader is read.size else _plain(value)
        return chosen


ABOUT: dict[str, About] = {each.name: each.metadata["about"] for each in fields(Options) if each.metadata}


def _displacing(layer: Mapping[str, Any]) -> Mapping[str, Any]:
    """Shapes replace the whole profiles of earlier layers, and whole profiles replace their shapes."""
    ends = dict.fromkeys(("min", "opt", "max"), ())
    given = {name: value for name, value in layer.items() if value is not None or name not in ABOUT}
    if "profile" in given:
        return {**ends, **given}
    return {"profile": (), **given} if ends.keys() & given.keys() else given


def of_kinds(given: Mapping[str, Any], *kinds: Kind) -> dict[str, Any]:
    return {name: value for name, value in given.items() if ABOUT[name].kind in kinds}


def repeating(plan: Plan, *kinds: Kind) -> dict[str, Any]:
    """A sweep's options of these kinds. Whole profiles imply `--grid exact`, but only typing it spares the builder."""
    found = of_kinds(plan.options, *kinds)
    asked = any(rule.confirmed or rule.accepted for rule in plan.builder_rules.values())
    if asked and found.get("grid") == "exact":
        del found["grid"]
    return found


def _plain(value: Any) -> Any:
    """As JSON values. An array stands for its shape."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if len(getattr(value, "shape", ())):
        return list(value.shape)
    if isinstance(value, Path):
        return str(value)
    return value.item() if hasattr(value, "item") else value


def check_outputs(tolerances: Tolerances, outputs: Sequence[str]) -> None:
    for name in (*(tolerances.outputs or ()), *tolerances.ignored):
        if name not in outputs and not any(fnmatch.fnmatchcase(output, name) for output in outputs):
            raise unknown("output", name, outputs)
