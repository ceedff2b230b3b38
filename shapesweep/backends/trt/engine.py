"""Running a TensorRT engine."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shapesweep.backends.cuda import POISON, Device
from shapesweep.backends.protocol import Task
from shapesweep.backends.trt import plans
from shapesweep.backends.trt.library import Library

_WARM_UP = 10


class TensorRTEngine:
    def __init__(self, library: Library, path: Path, task: Task, device: Device) -> None:
        self._library, self._trt, self._device = library, library.trt, device
        self._cache_file = task.cache / "kernels" if task.cache and library.rtx else None
        self._held: list[Any] = []  # What TensorRT points at without owning it.
        self._by_data: set[str] = set()  # Outputs whose size has ever waited on the data.
        self._specialization = task.options.specialization
        self._configs: list[Any] = []
        self._cache: Any = None
        with library.listening():
            self._runtime, self._engine = _, engine = plans.deserialized(library, path, task.options)
            self.device_bytes: int | None = (
                engine.device_memory_size if library.before(10, 1) else engine.device_memory_size_v2
            )
            self._contexts = self._new_contexts()
        self._alive = {0: self._contexts}
        self._share_kernels()
        names = plans.tensor_names(engine)
        self._inputs = [
            name for name in names if engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT
        ]
        self._outputs = [name for name in names if name not in self._inputs]

    def _new_contexts(self) -> dict[str, Any]:
        contexts = (
            self._rtx_contexts() if self._library.rtx else {"": self._engine.create_execution_context()}
        )
        if None in contexts.values():
            raise self._library.refusal("The execution context could not be created.")
        return contexts

    def use(self, profile: int, context: int) -> None:
        with self._library.listening():
            self._contexts = self._alive[context] = self._alive.get(context) or self._new_contexts()
            for each in self._contexts.values():
                if each.active_optimization_profile != profile and not each.set_optimization_profile_async(
                    profile, self._device.stream
                ):
                    raise self._library.refusal(f"The context refused profile {profile}.")
            self._device.wait()

    def _rtx_contexts(self) -> dict[str, Any]:
        """By default RTX answers with a fallback kernel, then a specialised one. Both must be right."""
        strategies = self._trt.DynamicShapesKernelSpecializationStrategy
        contexts = {}
        for name in ("none", "eager") if self._specialization == "both" else (self._specialization,):
            config = self._engine.create_runtime_config()
            config.dynamic_shapes_kernel_specialization_strategy = getattr(strategies, name.upper())
            if self._cache is None:
                self._cache = config.create_runtime_cache()
                if self._cache_file and self._cache_file.exists():
                    self._cache.deserialize(self._cache_file.read_bytes())
            config.set_runtime_cache(self._cache)
            self._configs.append(config)
            contexts[name] = self._engine.create_execution_context(config)
        return contexts

    def infer(self, feeds: Mapping[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
        results = {}
        for kernels, context in self._contexts.items():
            with self._library.listening():
                readers = self._bind(context, feeds)
                self._enqueue(context)
                self._device.wait()
                results[kernels] = {name: read() for name, read in readers.items()}
        return results

    def time(self, feeds: Mapping[str, np.ndarray], repeats: int) -> list[float]:
        context = list(self._contexts.values())[-1]
        with self._library.listening():
            self._bind(context, feeds)
            return self._device.time(lambda: self._enqueue(context), _WARM_UP + repeats)[_WARM_UP:]

    def _enqueue(self, context: Any) -> None:
        if not context.execute_async_v3(self._device.stream):
            raise self._library.refusal("The engine did not run.", poisoned=True)

    def _bind(self, context: Any, feeds: Mapping[str, np.ndarray]) -> dict[str, Callable[[], np.ndarray]]:
        """Sets every shape and address. Returns what reads each output once the engine has run."""
        self._device.free()
        self._held.clear()
        for name in self._inputs:
            array = np.asarray(feeds[name], self._dtype(name), order="C")
            if not context.set_input_shape(name, array.shape):
                raise self._library.refusal(f"The engine refused the shape of '{name}'.")
            self._point(context, name, array, partial(self._device.upload, array))
        if unset := context.infer_shapes():
            raise self._library.refusal(f"The engine has no shape for {', '.join(unset)}.")
        return {name: self._output(context, name) for name in self._outputs}

    def _point(self, context: Any, name: str, array: np.ndarray, on_device: Callable[[], int]) -> int | None:
        """Gives a tensor its address, and returns it if that is on the device."""
        on_host = self._engine.get_tensor_location(name) == self._trt.TensorLocation.HOST
        address = array.ctypes.data if on_host else on_device()
        self._held.append(array)
        if not context.set_tensor_address(name, address):
            raise self._library.refusal(f"The engine refused the address of '{name}'.")
        return None if on_host else address

    def _output(self, context: Any, name: str) -> Callable[[], np.ndarray]:
        shape = tuple(context.get_tensor_shape(name))
        # After a run, a context may give that run's size for such an output as if it were known.
        if -1 in shape or name in self._by_data:
            self._by_data.add(name)
            return self._sized_by_data(context, name, shape)
        array = np.empty(shape, self._dtype(name))
        array.reshape(-1).view(np.uint8).fill(POISON)
        address = self._point(context, name, array, lambda: self._device.poisoned(array.nbytes))

        def read() -> np.ndarray:
            if address is not None:
                self._device.download(address, array)
            return array

        return read

    def _sized_by_data(self, context: Any, name: str, shape: tuple[int, ...]) -> Callable[[], np.ndarray]:
        trt, device = self._trt, self._device

        class Allocator(trt.IOutputAllocator):  # type: ignore[name-defined]
            def __init__(self) -> None:
                trt.IOutputAllocator.__init__(self)
                self.address = self.size = 0
                self.dims: tuple[int, ...] = (-1,)

            def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
                if size > self.size or not self.address:
                    self.address, self.size = device.poisoned(size), size
                return self.address

            def notify_shape(self, name: str, dims: Any) -> None:
                self.dims = tuple(dims)

        allocator = Allocator()
        self._held.append(allocator)
        context.set_output_allocator(name, allocator)
        if -1 not in shape:  # TensorRT might not ask, and the last call's buffer is gone.
            size = math.prod(shape) * np.dtype(self._dtype(name)).itemsize
            context.set_tensor_address(name, allocator.reallocate_output(name, 0, size, 0))

        def read() -> np.ndarray:
            dims = allocator.dims
            if min(dims, default=0) < 0:  # 10.16 can notify a size of -1.
                dims = tuple(context.get_tensor_shape(name))
            if min(dims, default=0) < 0:
                raise self._library.refusal(f"The engine ran, and never gave the size of '{name}': {dims}.")
            array = np.empty(dims, self._dtype(name))
            device.download(allocator.address, array)
            return array

        return read

    def _dtype(self, name: str) -> Any:
        """Booleans are read as bytes, so that POISON shows."""
        kind = plans.type_name(self._engine, name)
        if kind in np.sctypeDict:
            return np.uint8 if kind == "bool" else np.dtype(kind)
        import ml_dtypes  # It takes a second to import, and few engines need it.

        return getattr(ml_dtypes, kind)

    def _share_kernels(self) -> None:
        if self._cache_file and self._cache is not None:
            unfinished = self._cache_file.with_suffix(f".{os.getpid()}")
            unfinished.write_bytes(self._cache.serialize())
            unfinished.replace(self._cache_file)

    def close(self) -> None:
        self._share_kernels()
        self._contexts.clear()
        self._alive.clear()
        self._device.free()
        self._engine = None
