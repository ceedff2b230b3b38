"""Apache TVM through Relax, on `llvm` or `cuda`.

TVM has no profiles. One library compiled for symbolic shapes serves them all, or in static mode a
library is compiled for each shape when it is first run. An engine is a zip of a library and a manifest.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# With PyTorch installed, tvm-ffi 0.1 asks it for a GPU on import, which leaves forked workers without CUDA.
os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")

import numpy as np
import onnx
import tvm
from filelock import FileLock
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.support import cc

from shapesweep.backends import cuda
from shapesweep.backends.protocol import Backend, Built, Capabilities, Precision, Refusal, Task
from shapesweep.errors import MachineError, unknown
from shapesweep.shapes.axes import is_placeholder
from shapesweep.shapes.profiles import InputRange

_TARGETS = ("llvm", "cpu", "cuda")
_LIBRARY, _MANIFEST = "library.so", "manifest.json"

# What a static library is compiled for: each input's shape, or the values of a shape tensor.
Sizes = Mapping[str, list[int]]


@contextmanager
def _refusing() -> Iterator[None]:
    """TVM raises every kind of built-in exception, from Python and from C++ alike."""
    try:
        yield
    except (Refusal, MemoryError):
        raise
    except Exception as error:
        words = f"{type(error).__name__}: {str(error).strip()}"
        raise Refusal(words, poisoned="CUDA" in words) from error


def _device(task: Task) -> Any:
    return tvm.cuda(0) if task.options.target == "cuda" else tvm.cpu()


def _target(task: Task) -> Any:
    """Given a GPU target, the default pipeline also schedules the kernels."""
    if task.options.target == "cuda":
        return tvm.target.Target.from_device(tvm.cuda(0))
    return tvm.target.Target("llvm")


def _scratch() -> tempfile.TemporaryDirectory[str]:
    """A library stays loaded when its file is gone. Windows refuses to delete it."""
    return tempfile.TemporaryDirectory(prefix="shapesweep-", ignore_cleanup_errors=True)


def _name_dimensions(inputs: list[onnx.ValueInfoProto]) -> None:
    """TVM 0.27 takes all unnamed dimensions for one, -1 for a size, and a name like `a-b` for arithmetic."""
    names: dict[object, str] = {}
    for value in inputs:
        for position, dim in enumerate(value.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                shared = dim.dim_param and not is_placeholder(dim.dim_param)
                axis = dim.dim_param if shared else (value.name, position)
                dim.dim_param = names.setdefault(axis, f"axis{len(names)}")


class Network:
    """A model to compile. Trials share its symbolic library through the task's cache."""

    def __init__(self, path: Path, task: Task) -> None:
        self.path, self._task = path.absolute(), task
        self._model = onnx.load(path, format="protobuf")
        constants = {each.name for each in self._model.graph.initializer}
        inputs = [each for each in self._model.graph.input if each.name not in constants]
        _name_dimensions(inputs)
        self.inputs = {
            each.name: onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type).name
            for each in inputs
        }
        self.outputs = [each.name for each in self._model.graph.output]

    def imported(self, sizes: Sizes | None = None, by_value: tuple[str, ...] = ()) -> Any:
        """The Relax module: symbolic, or for `sizes`, with the inputs in `by_value` made constants."""
        initializers = self._model.graph.initializer
        count = len(initializers)
        ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in self._model.graph.input}
        try:
            for name in by_value:
                values = np.array((sizes or {})[name], self.inputs[name]).reshape([-1] * ranks[name])
                initializers.append(onnx.numpy_helper.from_array(values, name))
            return from_onnx(self._model, dict(sizes or {}))
        finally:
            del initializers[count:]

    @contextmanager
    def library(self, sizes: Sizes | None, by_value: tuple[str, ...]) -> Iterator[Path]:
        """The file of a compiled library, which may go when the block ends."""
        stat = self.path.stat()
        target = self._task.options.target
        identity = (str(self.path), stat.st_mtime_ns, stat.st_size, target, sizes, by_value)
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:24]
        with _scratch() as scratch:
            # Static libraries stay out of the cache: there is one for each shape, with all the weights.
            folder = self._task.cache if self._task.cache and sizes is None else Path(scratch)
            path, partial = folder / f"{digest}.so", folder / f"{digest}-partial.so"
            with _refusing(), FileLock(folder / f"{digest}.lock"):
                if not path.exists():
                    compiled = tvm.compile(self.imported(sizes, by_value), _target(self._task))
                    compiled.export_library(str(partial))
                    partial.replace(path)
            yield path


class TvmEngine:
    device_bytes: int | None = None

    def __init__(self, engine: Path, task: Task) -> None:
        self._task, self._device = task, _device(task)
        with zipfile.ZipFile(engine) as archive, _scratch() as scratch:
            self._manifest = json.loads(archive.read(_MANIFEST))
            self._module = tvm.runtime.load_module(archive.extract(_LIBRARY, scratch))
        self._sizes: Sizes | None = self._manifest["sizes"]
        self._network: Network | None = None

    def _ready(self, feeds: Mapping[str, np.ndarray], allocator: str) -> tuple[Any, list[Any]]:
        """The virtual machine that serves these feeds, and its arguments on the device."""
        inputs, by_value = self._manifest["inputs"], tuple(self._manifest["by_value"])
        sizes = {n: np.ravel(feeds[n]).tolist() if n in by_value else list(feeds[n].shape) for n in inputs}
        if self._sizes not in (None, sizes):
            self._network = self._network or Network(Path(self._manifest["model"]), self._task)
            with self._network.library(sizes, by_value) as library:
                self._module = tvm.runtime.load_module(str(library))
            self._sizes = sizes
        machine = relax.VirtualMachine(self._module, self._device, allocator)
        arrays = [np.asarray(feeds[n], dtype, order="C") for n, dtype in inputs.items() if n not in by_value]
        return machine, [tvm.runtime.tensor(each, self._device) for each in arrays]

    def infer(self, feeds: Mapping[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
        names = self._manifest["outputs"]
        with _refusing():
            # A pool would keep the buffers of every shape tried.
            machine, arguments = self._ready(feeds, "naive")
            result = machine["main"](*arguments)
            self._device.sync()
            values = [result] if len(names) == 1 else list(result)
            return {"": {name: _array(value) for name, value in zip(names, values, strict=True)}}

    def time(self, feeds: Mapping[str, np.ndarray], repeats: int) -> list[float]:
        """By the host's clock, until the device is idle."""
        times = []
        with _refusing():
            machine, arguments = self._ready(feeds, "pooled")
            for _ in range(repeats + 1):
                start = time.perf_counter()
                machine["main"](*arguments)
                self._device.sync()
                times.append((time.perf_counter() - start) * 1000)
        return times[1:]

    def close(self) -> None:
        del self._module


def _array(value: Any) -> np.ndarray:
    """An output computed from shapes comes back as a tuple or a number."""
    if isinstance(value, tvm.runtime.Tensor):
        return value.numpy()
    return np.array(value) if np.isscalar(value) else np.array(list(value), np.int64)


class Tvm:
    def __init__(self, task: Task) -> None:
        self._task = task
        os.environ.setdefault("TVM_NUM_THREADS", str(task.threads))

    def capabilities(self) -> Capabilities:
        asked = self._task.options.target or "llvm"
        if asked not in _TARGETS:
            raise unknown("target for tvm:", asked, _TARGETS)
        if not cc.get_cc():
            raise MachineError("TVM links its libraries with a C++ compiler. Install g++ or clang++.")
        gpu = driver = ""
        if asked == "cuda":
            try:
                gpu, driver = cuda.identify()
            except cuda.NoDevice as reason:
                raise MachineError(f"--target cuda needs a GPU, and {reason}.") from None
            if not tvm.cuda(0).exist:
                raise MachineError(
                    "TVM could not load its CUDA runtime. It needs the CUDA toolkit's libraries."
                )
        # Its untuned kernels use no tensor cores, and add up in the type of their operands.
        precisions = dict.fromkeys(("fp32", "fp32-strict"), Precision(arithmetic="fp32"))
        precisions["fp16"] = Precision(arithmetic="fp16-sums")
        target = "cuda" if gpu else "llvm"
        return Capabilities(
            tvm.__version__,
            precisions,
            target,
            gpu,
            driver,
            ignores_profiles=True,
            stateless=True,
            caches=True,
            options=("target", "shape_mode"),
        )

    def parse(self, model: Path) -> Network:
        with _refusing():
            network = Network(model, self._task)
            try:
                network.imported()
            except Exception as error:
                # Any other failure may go away with static shapes.
                missing = "operators are not supported" in str(error)
                if missing or self._task.options.shape_mode == "symbolic":
                    raise
        return network

    def check_shapes(self, network: Network, ranges: Mapping[str, InputRange]) -> None:
        """It has no limits that are cheaper to find than by compiling."""

    def build(self, network: Network, ranges: Mapping[str, InputRange], engine: Path) -> Built:
        mode, warnings = self._task.options.shape_mode, []
        if mode != "static":
            try:
                _write(engine, network, None, ())
                return Built(mode="symbolic")
            except Refusal as refusal:
                if mode == "symbolic" or refusal.poisoned:
                    raise
                warnings.append(f"TVM did not compile for symbolic shapes. {refusal}")
        sizes = {name: list(each.opt) for name, each in ranges.items()}
        _write(engine, network, sizes, tuple(name for name, each in ranges.items() if each.holds_values))
        warnings.append("Only the opt shapes were compiled. Each other shape compiles when it is run.")
        return Built(tuple(warnings), "static", standalone=False)

    def load(self, engine: Path) -> TvmEngine:
        with _refusing():
            return TvmEngine(engine, self._task)


def _write(engine: Path, network: Network, sizes: Sizes | None, by_value: tuple[str, ...]) -> None:
    manifest = {
        "model": str(network.path),
        "inputs": network.inputs,
        "outputs": network.outputs,
        "sizes": sizes,
        "by_value": by_value,
    }
    with network.library(sizes, by_value) as library, zipfile.ZipFile(engine, "w") as archive:
        archive.write(library, _LIBRARY)
        archive.writestr(_MANIFEST, json.dumps(manifest))


def backend(task: Task) -> Backend:
    return Tvm(task)
