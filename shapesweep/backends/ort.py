"""ONNX Runtime sessions, for the reference and for the `onnxruntime` backend."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

# 1.32 opens a telemetry database on import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from shapesweep.backends.cuda import Device, NoDevice
from shapesweep.backends.protocol import Refusal
from shapesweep.errors import MachineError

VERSION: str = ort.__version__
_CUDA = "CUDAExecutionProvider"
_GPU_FAULT = re.compile(r"\bCU(DA|DNN|BLAS|FFT|RAND)\w* (failure|error|Frontend)")
# The types that ONNX Runtime does not exchange with numpy.
_NARROW = {
    "bfloat16": ml_dtypes.bfloat16,
    "float8e4m3fn": ml_dtypes.float8_e4m3fn,
    "float8e5m2": ml_dtypes.float8_e5m2,
}
_DTYPES: dict[str, Any] = {"float": "float32", "double": "float64", **_NARROW}


class Session:
    """`expose` names inner tensors to return as well. Beyond `memory` bytes of tensors, a run is refused;
    with `cuda`, beyond half of the GPU's free memory.

    `weights` is the folder of the external weights of a model that is given as bytes. Outputs in bf16 or fp8
    are returned as fp32.
    """

    def __init__(
        self,
        model: Path | bytes,
        *,
        cuda: bool = False,
        optimise: bool = False,
        tf32: bool = False,
        threads: int = 1,
        memory: int | None = None,
        expose: Sequence[str] = (),
        weights: Path | None = None,
    ) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            # The order of the file. The default goes depth first.
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = 4
        if memory and not cuda:
            self._limit(options, memory)
        if expose:
            if isinstance(model, Path):
                weights, model = model.parent, model.read_bytes()
            # Protobuf merges messages that are laid end to end.
            more = ModelProto(graph=GraphProto(output=[ValueInfoProto(name=name) for name in expose]))
            model += more.SerializeToString()
        if weights and isinstance(model, bytes):
            model, weights = _behind_links(model, weights)
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(weights))
        providers = _cuda_providers(tf32, capped=bool(memory)) if cuda else ["CPUExecutionProvider"]
        try:
            self._session = ort.InferenceSession(
                str(model) if isinstance(model, Path) else model, options, providers, enable_fallback=False
            )
        except Exception as error:  # Its exceptions share no base class.
            raise Refusal(str(error).strip()) from error
        # With a library missing it logs a line and carries on with the CPU.
        if cuda and _CUDA not in self._session.get_providers():
            raise MachineError(
                "ONNX Runtime could not start its CUDA provider. It needs a GPU, and the CUDA and cuDNN "
                "libraries of its release: pip install 'onnxruntime-gpu[cuda,cudnn]'."
            )
        self._types = {each.name: _element(each.type) for each in self._session.get_inputs()}
        outputs = self._session.get_outputs()
        self._names = [each.name for each in outputs]
        self._narrow = _NARROW.keys() & {*self._types.values(), *(_element(each.type) for each in outputs)}

    def _limit(self, options: Any, memory: int) -> None:
        """A capped arena refuses a huge tensor at once, where the host would swap or kill us."""
        where = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
        ort.create_and_register_allocator(where, ort.OrtArenaCfg({"max_mem": memory}))
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        options.enable_mem_pattern = False

    def run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
        cast = {n: np.asarray(feeds[n], _DTYPES.get(t, t), order="C") for n, t in self._types.items()}
        try:
            if self._narrow:
                values = {name: _value(array, self._types[name]) for name, array in cast.items()}
                results = map(_array, self._session.run_with_ort_values(None, values, self._run_options))
            else:
                results = self._session.run(None, cast, self._run_options)
            return dict(zip(self._names, results, strict=True))
        except Exception as error:
            raise Refusal(str(error).strip(), poisoned=bool(_GPU_FAULT.search(str(error)))) from error


def _element(kind: str) -> str:
    return kind[len("tensor(") : -1]


def _value(array: np.ndarray, element: str) -> Any:
    if element not in _NARROW:
        return ort.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(f"u{array.itemsize}")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, TensorProto.DataType.Value(element.upper()))


def _array(value: Any) -> np.ndarray:
    if (dtype := _NARROW.get(_element(value.data_type()))) is None:
        return value.numpy().copy()
    array = np.empty(value.shape(), dtype)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array.astype(np.float32)


def _behind_links(data: bytes, folder: Path) -> tuple[bytes, Path]:
    """Weights may be links that lead beside the model's real file, as in the Hugging Face cache.

    ONNX Runtime allows that only for a model given by path, so one given as bytes is pointed there.
    """
    homes = {each.resolve().parent for each in folder.glob("*.onnx") if each.is_symlink()}
    if not homes:
        return data, folder
    model = ModelProto.FromString(data)
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    tensors = (*model.graph.initializer, *_held(nodes))
    entries = [entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"]
    real = {entry.value: (folder / entry.value).resolve() for entry in entries}
    for home in homes:
        if all(file.is_relative_to(home) for file in real.values()):
            for entry in entries:
                entry.value = real[entry.value].relative_to(home).as_posix()
            return model.SerializeToString(), home
    return data, folder


def _held(nodes: Sequence[NodeProto]) -> Iterator[TensorProto]:
    for attribute in (each for node in nodes for each in node.attribute):
        yield from (attribute.t, *attribute.g.initializer, *_held(attribute.g.node))


def _cuda_providers(tf32: bool, capped: bool) -> list[Any]:
    if _CUDA not in ort.get_available_providers():
        raise MachineError("This ONNX Runtime has no CUDA provider. Install onnxruntime-gpu in its place.")
    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    try:  # Its arena never shrinks, and the engines need room too.
        cap = {"gpu_mem_limit": Device().free_memory() // 2} if capped else {}
    except NoDevice as reason:
        raise MachineError(f"ONNX Runtime's CUDA provider needs a GPU, and {reason}.") from None
    return [(_CUDA, {"use_tf32": int(tf32), **cap}), "CPUExecutionProvider"]
