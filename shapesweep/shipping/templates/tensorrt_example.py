"""Serves requests on the engines in this folder, behind the guard. It needs numpy, cuda-bindings and TensorRT."""

from __future__ import annotations

import ctypes
import importlib
import json
from pathlib import Path
from typing import Any

import guard
import numpy as np
from cuda.bindings import driver as cuda

HERE = Path(__file__).resolve().parent
MANIFEST = json.loads((HERE / "manifest.json").read_bytes())
trt: Any = importlib.import_module(MANIFEST["backend"].replace("-", "_"))
# A context's own memory is that of the largest profile. From TensorRT 10.1, ours share one block instead.
SHARED = hasattr(trt.ICudaEngine, "get_device_memory_size_for_profile_v2")
Arrays = dict[str, np.ndarray]


def call(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise RuntimeError(f"CUDA: {result[0].name}")
    return result[1] if len(result) > 1 else None


def need(result: Any) -> Any:
    if not result:
        raise RuntimeError("TensorRT refused. Its log says why.")
    return result


def decide(feeds: Arrays) -> guard.Decision:
    """Only you know how to pad your data and crop the results, so a shape that needs it is refused here."""
    decision = guard.check(feeds)
    if not decision:
        pad = f" Pad to: {decision.pad_to}." if decision.pad_to else ""
        split = f" Split into: {decision.split}." if decision.split else ""
        raise ValueError(f"{decision.verdict}: {decision.reason}.{pad}{split}")
    return decision


def zeros(shapes: dict[str, list[int]], values: dict[str, list[float]]) -> Arrays:
    """But for the `values` that a profile fixes. For a shape tensor, `shapes` holds its values."""
    return {
        each["name"]: np.reshape(shapes[each["name"]], each["shape"]).astype(each["dtype"])
        if each["holds_shape"]
        else np.resize(values.get(each["name"], 0), shapes[each["name"]]).astype(each["dtype"])
        for each in MANIFEST["inputs"]
    }


class Server:
    """It keeps a context for each profile, and serves one request at a time."""

    def __init__(self) -> None:
        call(cuda.cuInit(0))
        call(cuda.cuCtxSetCurrent(call(cuda.cuDevicePrimaryCtxRetain(call(cuda.cuDeviceGet(0))))))
        self.stream, self.logger = call(cuda.cuStreamCreate(0)), trt.Logger(trt.Logger.WARNING)
        for plugin in MANIFEST["build_options"].get("plugin", ()):
            opened = ctypes.CDLL(plugin, mode=ctypes.RTLD_GLOBAL)
            if hasattr(opened, "getCreators") or hasattr(opened, "getPluginCreators"):
                trt.get_plugin_registry().load_library(plugin)
        trt.init_libnvinfer_plugins(self.logger, "")
        self.runtime, self.engines, self.contexts = trt.Runtime(self.logger), {}, {}
        self.configs: list[Any] = []
        self.buffers: dict[str, tuple[int, Any]] = {}
        for each in MANIFEST["engines"]:
            guard.check_engine(file := HERE / each["path"])
            engine = self.engines[each["path"]] = need(
                self.runtime.deserialize_cuda_engine(file.read_bytes())
            )
            for index in range(len(each["profiles"])):
                context = self.contexts[each["path"], index] = need(self.new_context(engine))
                need(context.set_optimization_profile_async(index, int(self.stream)))
                ends, first = each["profiles"][index]["shapes"], MANIFEST["warm_up"]
                if first and all(
                    np.array_equal(np.clip(first[n], ends["min"][n], ends["max"][n]), first[n]) for n in first
                ):
                    self.run(each["path"], index, zeros(first, each["profiles"][index]["values"]))

    def new_context(self, engine: Any) -> Any:
        """On TensorRT-RTX, with a kind of kernels that was checked."""
        if not SHARED:
            return engine.create_execution_context()
        ours = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not (kernels := MANIFEST["specialization"]):
            return engine.create_execution_context(ours)
        self.configs.append(config := engine.create_runtime_config())
        config.set_execution_context_allocation_strategy(ours)
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = getattr(strategies, kernels.upper())
        return engine.create_execution_context(config)

    def buffer(self, name: str, size: int) -> int:
        had, pointer = self.buffers.get(name, (-1, None))
        if had < size:
            if pointer:
                call(cuda.cuMemFree(pointer))
            self.buffers[name] = size, call(cuda.cuMemAlloc(max(size, 1)))
        return int(self.buffers[name][1])

    def infer(self, feeds: Arrays) -> Arrays:
        decision = decide(feeds)
        return self.run(decision.engine, decision.profile, feeds)

    def run(self, path: str, profile: int, feeds: Arrays) -> Arrays:
        """A barrier is an output that only stops a fusion. It needs a buffer, and is not returned."""
        engine, context = self.engines[path], self.contexts[path, profile]
        if SHARED:
            size = engine.get_device_memory_size_for_profile_v2(profile)
            context.set_device_memory(self.buffer("", size), size)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        types = {name: trt.nptype(engine.get_tensor_dtype(name)) for name in names}
        inputs = {name: np.asarray(feeds[name], types[name], order="C") for name in names if name in feeds}
        for name, array in inputs.items():
            need(context.set_input_shape(name, array.shape))
            on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
            address = array.ctypes.data if on_host else self.buffer(name, array.nbytes)
            if not on_host:
                call(cuda.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.stream))
            need(context.set_tensor_address(name, address))
        shapes = {name: tuple(context.get_tensor_shape(name)) for name in names if name not in feeds}
        if any(-1 in shape for shape in shapes.values()):
            raise RuntimeError("An output is sized by its data. Give it a trt.IOutputAllocator.")
        outputs = {name: np.empty(shape, types[name]) for name, shape in shapes.items()}
        for name, array in outputs.items():
            need(context.set_tensor_address(name, self.buffer(name, array.nbytes)))
        need(context.execute_async_v3(int(self.stream)))
        outputs = {name: array for name, array in outputs.items() if name not in MANIFEST["barriers"]}
        for name, array in outputs.items():
            call(cuda.cuMemcpyDtoHAsync(array.ctypes.data, self.buffer(name, 0), array.nbytes, self.stream))
        call(cuda.cuStreamSynchronize(self.stream))
        return outputs


def main() -> None:
    """Serves zeros, at a shape of the first profile."""
    profile = MANIFEST["engines"][0]["profiles"][0]
    feeds = zeros(profile["shapes"]["opt"], profile["values"])
    try:
        server = Server()
    except RuntimeError as error:
        raise SystemExit(
            f"Cannot load the engines, which need a GPU that they were built for. {error}"
        ) from None
    for name, array in server.infer(feeds).items():
        print(name, array.shape, array.dtype)


if __name__ == "__main__":
    main()
