"""TensorRT-RTX alone, on a sweep's first recommended fp32 profile. Nothing of the sweep's runner or judge takes part.

`python -m benchmarks.bare RUN` runs 30 random sequences of calls. Each has a fresh context, with the default lazy
kernels or with eager ones, and begins at a small shape. It needs a GPU, and a model with one image input.
"""

from __future__ import annotations

import multiprocessing
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from typing import Any

import numpy as np

import shapesweep
from shapesweep.isolation.host import cores

GATE = 0.01  # Right engines are under 1e-3, and spoiled ones above 0.04.
SECONDS = 10
Shapes = Mapping[str, tuple[int, ...]]


def pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn"))


class Context:
    """`kernels` is a runtime cache to start from."""

    def __init__(self, plan: bytes, eager: bool, kernels: bytes = b"") -> None:
        import tensorrt_rtx as trt
        from cuda.bindings import driver

        self.trt, self.cuda = trt, driver
        driver.cuInit(0)
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])[1])
        self.stream, self.runtime = driver.cuStreamCreate(0)[1], trt.Runtime(trt.Logger(trt.Logger.ERROR))
        self.engine = self.runtime.deserialize_cuda_engine(plan)
        self.config, strategies = (
            self.engine.create_runtime_config(),
            trt.DynamicShapesKernelSpecializationStrategy,
        )
        self.config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.EAGER if eager else strategies.LAZY
        )
        self.cache = self.config.create_runtime_cache()
        if kernels:
            self.cache.deserialize(kernels)
        self.config.set_runtime_cache(self.cache)
        self.context = self.engine.create_execution_context(self.config)

    def run(self, feeds: Mapping[str, np.ndarray]) -> np.ndarray:
        """The model's one output."""
        (result,) = {self.engine.get_tensor_name(n) for n in range(self.engine.num_io_tensors)} - feeds.keys()
        assert all(self.context.set_input_shape(name, array.shape) for name, array in feeds.items())
        arrays = {**feeds, result: np.full(tuple(self.context.get_tensor_shape(result)), np.nan, np.float32)}
        pointers = {name: self.cuda.cuMemAlloc(array.nbytes)[1] for name, array in arrays.items()}
        for name, array in arrays.items():
            self.cuda.cuMemcpyHtoDAsync(pointers[name], array.ctypes.data, array.nbytes, self.stream)
            self.context.set_tensor_address(name, int(pointers[name]))
        assert self.context.execute_async_v3(int(self.stream))
        self.cuda.cuMemcpyDtoHAsync(
            arrays[result].ctypes.data, pointers[result], arrays[result].nbytes, self.stream
        )
        assert not int(self.cuda.cuStreamSynchronize(self.stream)[0])
        for pointer in pointers.values():
            self.cuda.cuMemFree(pointer)
        return arrays[result]


def build(model: str, profile: Sequence[Shapes]) -> tuple[bytes, bytes]:
    """The engine, and the kernels that loading it compiles before any call."""
    import tensorrt_rtx as trt

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(model)
    config, shapes = builder.create_builder_config(), builder.create_optimization_profile()
    for name in profile[0]:
        shapes.set_shape(name, *(each[name] for each in profile))
    config.add_optimization_profile(shapes)
    plan = bytes(builder.build_serialized_network(network, config))
    context = Context(plan, eager=True)
    return plan, bytes(context.cache.serialize())


def worst_error(model: str, built: tuple[bytes, bytes], sequence: Sequence[Shapes], eager: bool) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    reference = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    context, errors = Context(built[0], eager, built[1]), []
    for shapes in sequence:
        feeds = {
            name: np.random.default_rng(shape).random(shape, np.float32) for name, shape in shapes.items()
        }
        (expected,) = reference.run(None, feeds)
        errors.append(np.linalg.norm(context.run(feeds) - expected) / np.linalg.norm(expected))
    return float(np.nan_to_num(np.max(errors), nan=np.inf))  # A NaN would fail every comparison.


def worst_errors(model: str, profile: Sequence[Shapes], sequences: Sequence[Sequence[Shapes]]) -> list[float]:
    with pool() as processes:
        built = processes.submit(build, model, profile).result()
        eager = (index % 2 == 0 for index in range(len(sequences)))
        return list(processes.map(worst_error, repeat(model), repeat(built), sequences, eager))


def _first_profile(sweep: shapesweep.Sweep) -> tuple[list[Shapes], list[Any]]:
    """Its min, opt and max, and the sizes that each axis has in it."""
    (target,) = sweep.safe.select("fp32")
    profile, space = target.profiles[0].profile, sweep.findings.space(target)
    return list(map(sweep.safe.signature.shapes, profile.points)), [
        space.values(axis, profile.box).tolist() for axis in range(space.width)
    ]


def on_recommendation(sweep: shapesweep.Sweep, count: int = 30) -> list[float]:
    """The worst relative error of each sequence."""
    (profile, sizes), rng = _first_profile(sweep), np.random.default_rng(1)

    def drawn(small: bool) -> Shapes:
        return sweep.safe.signature.shapes(
            tuple(int(rng.choice(each[: 2 ** rng.integers(5)] if small else each)) for each in sizes)
        )

    sequences = [[drawn(True), drawn(False), drawn(False)] for _ in range(count)]
    return worst_errors(sweep.findings.plan.source, profile, sequences)


def _rate(built: tuple[bytes, bytes], shapes: Sequence[Shapes], types: Mapping[str, str]) -> float:
    context, count = Context(built[0], True, built[1]), 0
    begun = time.monotonic()
    while count < len(shapes) and time.monotonic() < begun + SECONDS:
        context.run({name: np.ones(shape, types[name]) for name, shape in shapes[count].items()})
        count += 1
    return count / (time.monotonic() - begun)


def shapes_a_second(sweep: shapesweep.Sweep) -> float:
    """Of a process on every core, with eager kernels and no reference."""
    (profile, sizes), rng, signature = _first_profile(sweep), np.random.default_rng(1), sweep.safe.signature
    lots = [
        [signature.shapes(tuple(int(rng.choice(each)) for each in sizes)) for _ in range(250)]
        for _ in range(cores())
    ]
    with pool() as processes:
        built = processes.submit(build, sweep.findings.plan.source, profile).result()
        return sum(
            processes.map(
                _rate, repeat(built), lots, repeat({each.name: each.dtype for each in signature.inputs})
            )
        )


if __name__ == "__main__":
    found = on_recommendation(shapesweep.load(sys.argv[1]))
    right = sum(error < GATE for error in found)
    print(f"{right} of {len(found)} sequences are right. The worst error is {np.max(found):.1e}.")
    sys.exit(right < len(found))
