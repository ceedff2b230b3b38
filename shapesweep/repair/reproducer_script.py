"""Builds model.onnx and makes the calls that case.json lists, then compares the last results with expected.npz.

`python reproduce.py` exits with 1 if the fault shows, and with 0 if it does not.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
MODEL = str(HERE / "model.onnx")

Arrays = dict[str, np.ndarray]
HELD: list[object] = []  # What must not be destroyed before the verdict is out.


def arrays(name: str) -> Arrays:
    with np.load(HERE / name) as archive:
        return {key: archive[key] for key in archive.files}


def load_data() -> Iterator[Arrays]:
    """The inputs, in the form that Polygraphy's --data-loader-script takes."""
    yield from map(arrays, json.loads((HERE / "case.json").read_text(encoding="utf-8"))["calls"])


@contextmanager
def stage(case: dict[str, Any], name: str) -> Iterator[None]:
    """Reports what is raised as the fault. Ends the script if this stage is the one that should have failed."""
    print(f"{name} ...", flush=True)
    try:
        yield
    except Exception as error:
        print(f"FAILED ({name})\n{type(error).__name__}: {error}", flush=True)
        sys.exit(1)
    if name == case["stage"]:
        print("PASSED")
        sys.exit(0)


def is_wrong(case: dict[str, Any], name: str, got: np.ndarray, want: np.ndarray) -> bool:
    """By what rounding can explain. Where that is not known, by the relative error of each row of the batch."""
    if got.shape != want.shape or not want.size:
        print(f"{name}: shape {got.shape}, expected {want.shape}")
        return got.shape != want.shape
    batch, limit = case["batch"], case["tolerance"]
    beyond = beyond_noise(case, name, got, want) if name in case["multiples"] else None
    axis = want.shape.index(batch) if batch > 1 and batch in want.shape else None
    got, want = (
        (a.reshape(1, -1) if axis is None else np.moveaxis(a, axis, 0).reshape(batch, -1)).astype(np.float64)
        for a in (got, want)
    )
    judged = np.abs(want) < 1e30
    broken = (judged & ~np.isfinite(got)).sum(axis=1)
    got, want = (np.where(judged & np.isfinite(got), a, 0) for a in (got, want))
    sizes = np.linalg.norm(want, axis=1)
    floor = 0.01 * np.sqrt(np.mean(sizes**2)) or 1.0
    errors = np.linalg.norm(got - want, axis=1) / np.maximum(sizes, floor)
    peaks = np.abs(got - want).max(axis=1) / np.maximum(
        np.abs(want).max(axis=1), floor / want.shape[1] ** 0.5
    )
    wrong = (broken > 0) | (errors > limit) | (peaks > 2 * limit)
    if name in case["exact"]:
        wrong = (got != want).any(axis=1)
    print(
        f"{name}: relative error {errors.max():.3g} (tolerance {limit:.3g}), {broken.sum()} values that are NaN, "
        f"infinite or never written, wrong rows {np.flatnonzero(wrong).tolist()} of {len(wrong)}"
    )
    return bool(wrong.any() if beyond is None else beyond or broken.any())


def beyond_noise(case: dict[str, Any], name: str, got: np.ndarray, want: np.ndarray) -> bool:
    judged = (np.abs(want) < 1e30) & np.isfinite(got)
    got, want = (np.where(judged, each, 0).astype(np.float64) for each in (got, want))
    local = case["slice_multiple"]
    worst = importlib.import_module("slices").excess(got - want, want, arrays("noise.npz")[name], local)
    ratio = max(worst.whole / case["multiples"][name], worst.local / local)
    where = "" if worst.axis is None else f", at {list(worst.indices[:16])} of axis {worst.axis}"
    print(f"{name}: {ratio:.3g} times what rounding can explain{where}")
    return bool(ratio > 1)


# --- tensorrt
def run_tensorrt(case: dict[str, Any]) -> dict[str, Arrays]:
    import ctypes
    import runpy

    trt: Any = importlib.import_module(case["backend"].replace("-", "_"))
    rtx, options = case["backend"].endswith("rtx"), case["options"]
    print(trt.__name__, trt.__version__)
    errors: list[str] = []

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)

    def need(result: Any) -> Any:
        if result is None or result is False:
            raise RuntimeError("\n".join(errors) or "TensorRT gave no reason.")
        return result

    logger = Logger()
    for plugin in options["plugins"]:
        opened = ctypes.CDLL(plugin, mode=ctypes.RTLD_GLOBAL)
        if hasattr(opened, "getCreators") or hasattr(opened, "getPluginCreators"):
            trt.get_plugin_registry().load_library(plugin)
    trt.init_libnvinfer_plugins(logger, "")
    builder, flags = trt.Builder(logger), case["flags"]
    network = builder.create_network(
        sum(1 << int(getattr(trt.NetworkDefinitionCreationFlag, name)) for name in flags["network"])
    )
    parser = trt.OnnxParser(network, logger)
    with stage(case, "parse"):
        if not parser.parse_from_file(MODEL):
            problems = map(parser.get_error, range(parser.num_errors))
            raise RuntimeError("\n".join([*(f"{p.code().name}: {p.desc()}" for p in problems), *errors]))

    config = builder.create_builder_config()
    for name in flags["on"]:
        config.set_flag(getattr(trt.BuilderFlag, name))
    for name in flags["off"]:
        config.clear_flag(getattr(trt.BuilderFlag, name))
    if options["workspace"] is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options["workspace"])
    if options["optimization_level"] is not None:
        config.builder_optimization_level = options["optimization_level"]
    if rtx and options["architecture"]:
        names = [n.upper().replace("_", "").replace(".", "") for n in options["architecture"].split(",")]
        config.num_compute_capabilities = len(names)
        for index, name in enumerate(names):
            config.set_compute_capability(
                getattr(trt.ComputeCapability, ("SM" if name.isdigit() else "") + name), index
            )
    with stage(case, "build"):
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            span = case["profile"].get(tensor.name)
            if span and not span["holds_values"]:
                profile.set_shape(tensor.name, span["min"], span["opt"], span["max"])
            elif span and tensor.is_shape_tensor:
                profile.set_shape_input(tensor.name, span["min"], span["opt"], span["max"])
        config.add_optimization_profile(profile)
        if options["builder_script"]:
            runpy.run_path(str(HERE / options["builder_script"]))["configure"](network, config)
        plan = need(builder.build_serialized_network(network, config))

    try:
        cuda: Any = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        cuda = importlib.import_module("cuda.cuda")

    def call(result: tuple[Any, ...]) -> Any:
        if int(result[0]):
            raise RuntimeError(f"CUDA error {int(result[0])} ({result[0].name})")
        return result[1] if len(result) > 1 else None

    call(cuda.cuInit(0))
    call(cuda.cuCtxSetCurrent(call(cuda.cuDevicePrimaryCtxRetain(call(cuda.cuDeviceGet(0))))))
    stream = call(cuda.cuStreamCreate(0))

    def allocate(size: int) -> int:
        """Full of 0xFF, which reads as NaN, so that output which is never written shows."""
        pointer = call(cuda.cuMemAlloc(max(size, 1)))
        call(cuda.cuMemsetD8Async(pointer, 0xFF, max(size, 1), stream))
        return int(pointer)

    class Allocator(trt.IOutputAllocator):
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.address, self.shape = 0, (-1,)

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            self.address = allocate(size)
            return self.address

        def notify_shape(self, name: str, dims: Any) -> None:
            self.shape = tuple(dims)

    with stage(case, "load"):
        runtime = trt.Runtime(logger)
        engine = need(runtime.deserialize_cuda_engine(bytes(plan)))
        contexts: dict[str, Any] = {} if rtx else {"": need(engine.create_execution_context())}
        # RTX answers with a fallback kernel at first, and with a specialised one later.
        kernels = ["none", "eager"] if options["specialization"] == "both" else [options["specialization"]]
        settings = {name: engine.create_runtime_config() for name in kernels if rtx}
        for name, setting in settings.items():
            strategy = getattr(trt.DynamicShapesKernelSpecializationStrategy, name.upper())
            setting.dynamic_shapes_kernel_specialization_strategy = strategy
            contexts[name] = need(engine.create_execution_context(setting))

    def dtype(name: str) -> Any:
        kind = engine.get_tensor_dtype(name).name
        if kind in ("BF16", "FP8"):
            return getattr(
                importlib.import_module("ml_dtypes"), "bfloat16" if kind == "BF16" else "float8_e4m3fn"
            )
        return {"FLOAT": "float32", "HALF": "float16", "BOOL": "uint8"}.get(kind, kind.lower())

    def bind(context: Any, name: str, array: np.ndarray) -> int | None:
        """Gives a tensor its address, and returns it if that is on the device."""
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        address = array.ctypes.data if on_host else allocate(array.nbytes)
        need(context.set_tensor_address(name, address))
        return None if on_host else address

    sized_by_data: set[str] = set()

    def infer(context: Any, given: Arrays) -> Arrays:
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        fed = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        feeds = {name: np.asarray(given[name], dtype(name), order="C") for name in fed}
        for name, array in feeds.items():
            need(context.set_input_shape(name, array.shape))
            if (address := bind(context, name, array)) is not None and array.nbytes:
                call(cuda.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, stream))
        call(cuda.cuStreamSynchronize(stream))
        try:
            need(not context.infer_shapes())
        except RuntimeError:
            need(None)
        outputs, addresses, allocators = {}, {}, {}
        for name in (name for name in names if name not in fed):
            shape = tuple(context.get_tensor_shape(name))
            if -1 in shape or name in sized_by_data:
                sized_by_data.add(name)
                allocators[name] = Allocator()
                context.set_output_allocator(name, allocators[name])
            else:
                outputs[name] = np.zeros(shape, dtype(name))
                addresses[name] = bind(context, name, outputs[name])
        need(context.execute_async_v3(int(stream)))
        call(cuda.cuStreamSynchronize(stream))
        for name, allocator in allocators.items():
            shape = tuple(context.get_tensor_shape(name)) if -1 in allocator.shape else allocator.shape
            if -1 in shape:
                raise RuntimeError(f"The engine ran, and never gave the size of '{name}': {shape}.")
            outputs[name], addresses[name] = np.zeros(shape, dtype(name)), allocator.address
        for name, array in outputs.items():
            if addresses[name] is not None and array.nbytes:
                call(cuda.cuMemcpyDtoHAsync(array.ctypes.data, addresses[name], array.nbytes, stream))
        call(cuda.cuStreamSynchronize(stream))
        return outputs

    with stage(case, "probe"):
        results = {
            name: [infer(context, given) for given in load_data()][-1] for name, context in contexts.items()
        }
    HELD.extend([logger, runtime, engine, settings, contexts])
    return results


# --- tvm
def run_tvm(case: dict[str, Any]) -> dict[str, Arrays]:
    onnx, tvm, relax, frontend = map(
        importlib.import_module, ("onnx", "tvm", "tvm.relax", "tvm.relax.frontend.onnx")
    )
    print("tvm", tvm.__version__)
    on_gpu, mode = case["options"]["target"] == "cuda", case["options"]["shape_mode"]
    device = tvm.cuda(0) if on_gpu else tvm.cpu()
    target = tvm.target.Target.from_device(device) if on_gpu else tvm.target.Target("llvm")
    by_value = [name for name, span in case["profile"].items() if span["holds_values"]]

    def imported(sizes: dict[str, Any] | None) -> Any:
        """Symbolic, or static for these sizes. TVM takes all unnamed dimensions for one, so they get names."""
        model, names = onnx.load(MODEL), dict[object, str]()
        for value in model.graph.input:
            dims = value.type.tensor_type.shape.dim
            for position, dim in enumerate(dims):
                if not dim.HasField("dim_value") or dim.dim_value < 0:
                    axis = (
                        dim.dim_param if dim.dim_param not in case["placeholders"] else (value.name, position)
                    )
                    dim.dim_param = names.setdefault(axis, f"axis{len(names)}")
            if sizes and value.name in by_value:
                kind = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
                values = np.array(sizes[value.name], kind).reshape([-1] * len(dims))
                model.graph.initializer.append(onnx.numpy_helper.from_array(values, value.name))
        return frontend.from_onnx(model, sizes or {})

    if case["stage"] == "parse":
        with stage(case, "parse"):
            imported(None)
    with stage(case, "build"):
        try:
            library = None if mode == "static" else tvm.compile(imported(None), target)
        except Exception:
            if mode == "symbolic":
                raise
            library = None
        if library is None and case["stage"] == "build":
            tvm.compile(imported({name: span["opt"] for name, span in case["profile"].items()}), target)
    with stage(case, "probe"):
        graph, given = onnx.load(MODEL).graph, arrays("inputs.npz")
        feeds = {value.name: given[value.name] for value in graph.input if value.name in given}
        if library is None:
            sizes = {n: a.ravel().tolist() if n in by_value else list(a.shape) for n, a in feeds.items()}
            library = tvm.compile(imported(sizes), target)
            feeds = {name: array for name, array in feeds.items() if name not in by_value}
        machine = relax.VirtualMachine(library, device)
        result = machine["main"](*(tvm.runtime.tensor(array, device) for array in feeds.values()))
        values = [result] if len(graph.output) == 1 else list(result)
        outputs = [each.numpy() if hasattr(each, "numpy") else np.array(each) for each in values]
    return {"": {value.name: array for value, array in zip(graph.output, outputs, strict=True)}}


# --- onnxruntime
def run_onnxruntime(case: dict[str, Any]) -> dict[str, Arrays]:
    ort: Any = importlib.import_module("onnxruntime")
    print("onnxruntime", ort.__version__)
    providers: list[Any] = ["CPUExecutionProvider"]
    if case["options"]["target"] == "cuda":
        getattr(ort, "preload_dlls", lambda: None)()
        providers.insert(0, ("CUDAExecutionProvider", {"use_tf32": int(case["precision"] != "fp32-strict")}))
    with stage(case, "parse"):
        session = ort.InferenceSession(MODEL, providers=providers)
    with stage(case, "probe"):
        for given in load_data():
            outputs = session.run(None, {each.name: given[each.name] for each in session.get_inputs()})
    return {"": {each.name: array for each, array in zip(session.get_outputs(), outputs, strict=True)}}


# --- all
def main() -> None:
    case = json.loads((HERE / "case.json").read_text(encoding="utf-8"))
    wrong = False
    for kernels, outputs in globals()[f"run_{case['backend'].split('-')[0]}"](case).items():
        print(f"compare{f' (kernel specialisation: {kernels})' if kernels else ''} ...")
        expected = arrays("expected.npz")
        for name in case["outputs"]:
            wrong |= is_wrong(case, name, outputs[name], expected[name])
    print("FAILED (compare)" if wrong else "PASSED", flush=True)
    while HELD and case["stage"] == "release":
        HELD.pop()
    os._exit(int(wrong))


if __name__ == "__main__":
    main()
