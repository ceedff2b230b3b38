"""Parsing and building with TensorRT."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from shapesweep.backends import cuda
from shapesweep.backends.protocol import Built, Capabilities, Contents, Precision, Refusal, Task
from shapesweep.backends.trt import flags
from shapesweep.backends.trt.engine import TensorRTEngine
from shapesweep.backends.trt.library import Library
from shapesweep.backends.trt.plans import contents_of
from shapesweep.backends.trt.script import BuilderScript
from shapesweep.errors import MachineError, unknown
from shapesweep.shapes.profiles import InputRange

_WEAK_ONLY = "only mainline TensorRT 8 and 10 have the FP16 builder flag"
_WEAK = "this is the original model with the FP16 flag, as `trtexec --fp16` builds it"
_LEAST_CAPABILITY = {"bf16": (8, 0), "fp8": (8, 9)}
# Weights come from CUDA's memory pool, which grows in steps. Kernels and the runtime's own buffers take 14 to 19 MiB.
_POOL_STEP, _RUNTIME = 32 * 2**20, 18 * 2**20


class TensorRT:
    def __init__(self, trt: Any, task: Task) -> None:
        self._trt = trt
        self._task = task
        self._library = Library(trt, task.options.plugins)
        self._script = BuilderScript(path) if (path := task.options.builder_script) else None
        self._builder: Any = None
        self._parser: Any = None  # It owns the network's weights, so it must outlive the build.
        name = "tensorrt-rtx" if self._library.rtx else "tensorrt"
        typing = self._precisions()[task.precision].typing
        self._flags = flags.of(name, self._library.version, task.precision, typing)

    def capabilities(self) -> Capabilities:
        library = self._library
        try:
            (gpu, driver), no_gpu = cuda.identify(), ""
        except cuda.NoDevice as reason:
            gpu, driver, no_gpu = "", "", str(reason)
        if no_gpu and not library.rtx:
            raise MachineError(
                f"TensorRT {library.version} needs a GPU to build, and {no_gpu}. "
                "--backend tensorrt-rtx builds without one."
            )
        if library.rtx:
            self._architectures()
        own: tuple[str, ...] = ("architecture", "specialization") if library.rtx else ()
        own += ("allow_host_code", "refit_from")
        precisions = self._precisions()
        if not no_gpu and not (library.rtx and self._task.options.architecture):
            capability = cuda.compute_capability()
            for name, least in _LEAST_CAPABILITY.items():
                if precisions[name].typing and capability < least:
                    note = f"it needs compute capability {least[0]}.{least[1]}, which the {gpu} lacks"
                    precisions[name] = Precision(None, note)
        return Capabilities(
            library.version,
            precisions,
            gpu=gpu,
            driver=driver,
            cannot_run=no_gpu,
            builds_on_gpu=not library.rtx,
            has_limits=True,
            joins_names=True,
            joins_profiles=True,
            caches=not no_gpu,
            options=("workspace", "optimization_level", "plugins", "builder_script", *own),
            also_default=("fp16-weak",) if library.before(11) and not library.before(10) else (),
        )

    def _precisions(self) -> dict[str, Precision]:
        library = self._library
        table = dict.fromkeys(("fp32", "fp32-strict", "fp16", "bf16", "int8", "fp8"), Precision())
        table["fp16-weak"] = Precision(None, _WEAK_ONLY)
        if library.rtx:
            note = "TensorRT-RTX ignores the flag that turns TF32 off, so this is judged as fp32"
            table["fp32-strict"] = Precision(note=note, judged_as="fp32", arithmetic="tf32")
            # 1.6 builds fp8 convolutions that give garbage, and asserts on int8 ones.
            note = "convolutions stay in fp32, as this TensorRT-RTX has it only for matrix products"
            table["fp8"] = Precision(note=note, arithmetic="fp8-matmul")
            if library.release < (1, 7):
                table["int8"] = Precision(note=note, arithmetic="int8-matmul")
        if library.before(11):
            table.update(dict.fromkeys(("fp32", "fp32-strict"), Precision("weak")))
            table["fp16-weak"] = Precision("weak", _WEAK)
            note = "this is the model in fp16, built with `--stronglyTyped`; `trtexec --fp16` is fp16-weak"
            table["fp16"] = Precision(note=note)
        if library.before(10):
            note = "TensorRT 8 has no strong typing, so this is `--fp16 --precisionConstraints=obey`"
            table["fp16"] = Precision("weak", note)
            table.update(dict.fromkeys(("bf16", "fp8"), Precision(None, "it needs TensorRT 10 or later")))
        table["fp32"] = replace(table["fp32"], arithmetic="tf32")  # Also where there is no GPU to build on.
        return table

    def _architectures(self) -> list[Any]:
        known = {name.lower(): each for name, each in self._trt.ComputeCapability.__members__.items()}
        del known["none"]
        chosen = []
        for word in filter(None, (self._task.options.architecture or "").split(",")):
            name = word.strip().lower().replace("_", "").replace(".", "")
            name = f"sm{name}" if name.isdigit() else name
            if name not in known:
                raise unknown("architecture", word, known)
            chosen.append(known[name])
        return chosen

    def parse(self, model: Path) -> Any:
        trt, library = self._trt, self._library
        with library.listening():
            self._builder = trt.Builder(library.logger)
            bits = (
                1 << int(getattr(trt.NetworkDefinitionCreationFlag, name)) for name in self._flags.network
            )
            network = self._builder.create_network(sum(bits))
            self._parser = parser = trt.OnnxParser(network, library.logger)
            if parser.parse_from_file(str(model)):
                return network
            problems = [self._parser_error(parser.get_error(index)) for index in range(parser.num_errors)]
        raise Refusal(*(problems or library.errors or ["The parser refused the model."]))

    def _parser_error(self, error: Any) -> str:
        if self._library.before(10) or not error.node_name():
            return f"{error.code().name}: {error.desc()}"
        return f"{error.code().name}: node {error.node_name()} ({error.node_operator()}): {error.desc()}"

    def _config(self, network: Any, *profiles: Mapping[str, InputRange], shared: bool = False) -> Any:
        trt, options = self._trt, self._task.options
        config = self._builder.create_builder_config()
        for name in self._flags.on:
            config.set_flag(getattr(trt.BuilderFlag, name))
        for name in self._flags.off:
            config.clear_flag(getattr(trt.BuilderFlag, name))
        if shared and self._library.before(10):  # Later releases always let two contexts use one profile.
            config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
        if options.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
        if options.optimization_level is not None:
            config.builder_optimization_level = options.optimization_level
        if self._library.rtx and (architectures := self._architectures()):
            config.num_compute_capabilities = len(architectures)
            for index, architecture in enumerate(architectures):
                config.set_compute_capability(architecture, index)
        for ranges in profiles:
            profile = self._builder.create_optimization_profile()
            for tensor, span in _inputs(network, ranges):
                if not span.holds_values:
                    profile.set_shape(tensor.name, span.min, span.opt, span.max)
                elif tensor.is_shape_tensor:
                    profile.set_shape_input(tensor.name, span.min, span.opt, span.max)
            if config.add_optimization_profile(profile) < 0:
                raise self._library.refusal("The optimization profile is invalid.")
        if self._script:
            self._script.configure(network, config)
        return config

    def check_shapes(self, network: Any, ranges: Mapping[str, InputRange]) -> None:
        self._library.quiet = True
        if self._library.before(10):
            return self._infer_shapes(network, ranges)
        try:
            self._start_build(network, ranges)
        except Refusal as refusal:
            if "kOPT" in str(refusal):
                raise
            # The range failed before opt was looked at. Pinned, nothing else can be in the way.
            pinned = {name: InputRange(s.opt, s.opt, s.opt, s.holds_values) for name, s in ranges.items()}
            self._start_build(network, pinned)

    def _start_build(self, network: Any, ranges: Mapping[str, InputRange]) -> None:
        """Builds until the shape checks are over, which is when the builder turns to timing."""
        phases: list[str] = []

        def unchecked(phase: str) -> bool:
            phases.append(phase)
            return not any(each.startswith("Timing") for each in phases)

        with self._library.listening():
            config = self._config(network, ranges)
            config.progress_monitor = monitor = self._monitor(unchecked)
            if self._builder.build_serialized_network(network, config) is None and unchecked(""):
                raise self._library.refusal("The builder gave no reason.")
            del monitor  # The config does not keep it alive.

    def _monitor(self, goes_on: Callable[[str], bool]) -> Any:
        """Tells `goes_on` the phase at each step, and cancels the build once that says no."""
        trt = self._trt

        class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined]
            def __init__(self) -> None:
                trt.IProgressMonitor.__init__(self)

            def phase_start(self, name: str, parent: str | None, steps: int) -> None:
                goes_on(name)

            def phase_finish(self, name: str) -> None:
                pass

            def step_complete(self, name: str, step: int) -> bool:
                return goes_on(name)

        return Monitor()

    def _infer_shapes(self, network: Any, ranges: Mapping[str, InputRange]) -> None:
        """8.6 cannot cancel a build, so ask the network's shape inference, which sees most faults."""
        with self._library.listening():
            for tensor, span in _inputs(network, ranges):
                if not span.holds_values:
                    tensor.shape = span.opt
            for index in range(network.num_outputs):
                len(network.get_output(index).shape)

    def build(self, network: Any, ranges: Mapping[str, InputRange], engine: Path) -> Built:
        return self._build(network, [ranges], engine, shared=False)

    def build_joint(self, network: Any, profiles: Sequence[Mapping[str, InputRange]], engine: Path) -> Built:
        return self._build(network, profiles, engine, shared=True)

    def _build(
        self, network: Any, profiles: Sequence[Mapping[str, InputRange]], engine: Path, shared: bool
    ) -> Built:
        def advanced(phase: str) -> bool:
            engine.with_suffix(".progress").touch()
            return True

        library = self._library
        timings = self._task.cache / "timings" if self._task.cache and not library.rtx else None
        with library.listening():
            config = self._config(network, *profiles, shared=shared)
            if timings:
                with FileLock(f"{timings}.lock"):
                    cache = config.create_timing_cache(timings.read_bytes() if timings.exists() else b"")
                config.set_timing_cache(cache, False)
            if not library.before(10):
                config.progress_monitor = _monitor = self._monitor(advanced)
            plan = self._builder.build_serialized_network(network, config)
            if plan is None:
                raise library.refusal("The builder gave no reason.")
            if timings:
                with FileLock(f"{timings}.lock"):
                    if timings.exists():
                        cache.combine(config.create_timing_cache(timings.read_bytes()), False)
                    # A worker killed in mid-write must not leave half a cache for later builds.
                    partial = timings.with_suffix(".partial")
                    partial.write_bytes(cache.serialize())
                    partial.replace(timings)
        engine.write_bytes(plan)
        memory = library.memory
        return Built(
            tuple(library.warnings),
            weights_bytes=memory.get("Weights"),
            context_bytes=memory.get("Activation"),
            overhead_bytes=-(memory.get("Weights") or 1) % _POOL_STEP + _RUNTIME,
        )

    def contents(self, engine: Path) -> Contents:
        return contents_of(self._library, engine, self._task.options)

    def load(self, engine: Path) -> TensorRTEngine:
        return TensorRTEngine(self._library, engine, self._task, cuda.Device())


def _inputs(network: Any, ranges: Mapping[str, InputRange]) -> list[tuple[Any, InputRange]]:
    tensors = (network.get_input(index) for index in range(network.num_inputs))
    return [(tensor, ranges[tensor.name]) for tensor in tensors if tensor.name in ranges]
