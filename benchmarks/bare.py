"""TensorRT-RTX alone. Nothing of the sweep's runner or judge takes part. It needs a GPU.

`python -m benchmarks.bare SHIPPED MODEL` runs 30 random sequences of calls on a shipped engine, at shapes that its
guard serves, against the model as it was given. Each has a fresh context, set up as the manifest says, and begins at
a small shape. It is right if it is off by under 1%, or under ten times what rounding to TF32 does to the model on
the same inputs; but never by 4%, where spoiled contexts begin. The model has one image input and one output.
"""

from __future__ import annotations

import copy
import json
import multiprocessing
import runpy
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, repeat
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import shapesweep
from shapesweep.isolation.host import cores

GATE, ROUNDINGS, SPOILED = 0.01, 10, 0.04
COUNT, SECONDS = 30, 10
Shapes = Mapping[str, tuple[int, ...]]
Run = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


def pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn"))


class Context:
    """`kernels` is a runtime cache to start from."""

    def __init__(self, plan: bytes, strategy: str, kernels: bytes = b"") -> None:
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
        self.config.dynamic_shapes_kernel_specialization_strategy = getattr(strategies, strategy.upper())
        self.cache = self.config.create_runtime_cache()
        if kernels:
            self.cache.deserialize(kernels)
        self.config.set_runtime_cache(self.cache)
        self.context = self.engine.create_execution_context(self.config)

    def run(self, feeds: Mapping[str, np.ndarray], timed: int = 0) -> dict[str, np.ndarray]:
        """The outputs. `timed` more calls on the same buffers leave their median in `milliseconds`."""
        assert all(self.context.set_input_shape(name, array.shape) for name, array in feeds.items())
        outputs = {
            name: np.full(
                tuple(self.context.get_tensor_shape(name)),
                np.nan,
                self.trt.nptype(self.engine.get_tensor_dtype(name)),
            )
            for name in map(self.engine.get_tensor_name, range(self.engine.num_io_tensors))
            if name not in feeds
        }
        arrays, spans = {**feeds, **outputs}, []
        pointers = {name: self.cuda.cuMemAlloc(array.nbytes)[1] for name, array in arrays.items()}
        for name, array in arrays.items():
            self.cuda.cuMemcpyHtoDAsync(pointers[name], array.ctypes.data, array.nbytes, self.stream)
            self.context.set_tensor_address(name, int(pointers[name]))
        for _ in range(1 + timed):
            begun = time.perf_counter()
            assert self.context.execute_async_v3(int(self.stream))
            assert not int(self.cuda.cuStreamSynchronize(self.stream)[0])
            spans.append(time.perf_counter() - begun)
        self.milliseconds = 1e3 * statistics.median(spans)
        for name, array in outputs.items():
            self.cuda.cuMemcpyDtoH(array.ctypes.data, pointers[name], array.nbytes)
        for pointer in pointers.values():
            self.cuda.cuMemFree(pointer)
        return outputs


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
    context = Context(plan, "eager")
    return plan, bytes(context.cache.serialize())


def _on_cpu(model: str | bytes) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda feeds: {session.get_outputs()[0].name: session.run(None, feeds)[0]}


def worst_error(model: str, built: tuple[bytes, bytes], sequence: Sequence[Shapes], strategy: str) -> float:
    return _worst(model, Context(built[0], strategy, built[1]).run, sequence)


def rounding_error(model: str, sequence: Sequence[Shapes]) -> float:
    """With the operands of its ungrouped products rounded to TF32's 11 bits, by Veltkamp's splitting."""
    proto, nodes = onnx.load(model), []
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(2**13 + 1, np.float32), "splitter"))

    def add(kind: str, *inputs: str) -> str:
        nodes.append(onnx.helper.make_node(kind, inputs, [name := f"rounding {len(nodes)}"]))
        return name

    for node in map(copy.copy, proto.graph.node):
        grouped = any(each.name == "group" and each.i > 1 for each in node.attribute)
        for slot in (0, 1) if node.op_type in ("Conv", "MatMul", "Gemm") and not grouped else ():
            large = add("Mul", node.input[slot], "splitter")
            node.input[slot] = add("Sub", large, add("Sub", large, node.input[slot]))
        nodes.append(node)
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    return _worst(model, _on_cpu(proto.SerializeToString()), sequence)


def _worst(model: str, run: Run, sequence: Sequence[Shapes]) -> float:
    reference, errors = _on_cpu(model), []
    for shapes in sequence:
        feeds = {
            name: np.random.default_rng(shape).random(shape, np.float32) for name, shape in shapes.items()
        }
        ((output, expected),) = reference(feeds).items()
        errors.append(np.linalg.norm(run(feeds)[output] - expected) / np.linalg.norm(expected))
    return float(np.nan_to_num(np.max(errors), nan=np.inf))  # A NaN would fail every comparison.


def worst_errors(model: str, profile: Sequence[Shapes], sequences: Sequence[Sequence[Shapes]]) -> list[float]:
    with pool() as processes:
        built = processes.submit(build, model, profile).result()
        return list(
            processes.map(worst_error, repeat(model), repeat(built), sequences, cycle(("eager", "lazy")))
        )


def _first_profile(sweep: shapesweep.Sweep) -> tuple[list[Shapes], list[Any]]:
    """Its min, opt and max, and the sizes that each axis has in it."""
    (target,) = sweep.safe.select("fp32")
    profile, space = target.profiles[0].profile, sweep.findings.space(target)
    return list(map(sweep.safe.signature.shapes, profile.points)), [
        space.values(axis, profile.box).tolist() for axis in range(space.width)
    ]


def _sequences(folder: Path, count: int) -> list[list[Shapes]]:
    """On the first profile, and the same at every call."""
    manifest, rng = json.loads((folder / "manifest.json").read_bytes()), np.random.default_rng(1)
    engine, check = manifest["engines"][0], runpy.run_path(str(folder / "guard.py"))["check"]
    ends = engine["profiles"][0]["shapes"]
    ((name, low),) = ends["min"].items()

    def drawn(small: bool) -> Shapes:
        while True:
            high = np.minimum(ends["max"][name], np.add(low, 2 ** rng.integers(5) - 1 if small else 2**30))
            shapes = {name: tuple(rng.integers(low, high, endpoint=True).tolist())}
            if (decision := check(shapes)) and (decision.engine, decision.profile) == (engine["path"], 0):
                return shapes

    first = [manifest["warm_up"]] if manifest["warm_up"] else []
    return [[*first, drawn(True), drawn(False), drawn(False)] for _ in range(count)]


def on_shipped(folder: Path, model: str, count: int = COUNT) -> list[float]:
    """The worst relative error of each sequence."""
    manifest, sequences = json.loads((folder / "manifest.json").read_bytes()), _sequences(folder, count)
    built = (folder / manifest["engines"][0]["path"]).read_bytes(), b""
    with pool() as processes:
        strategy = repeat(manifest["specialization"])
        return list(processes.map(worst_error, repeat(model), repeat(built), sequences, strategy))


def _cost(
    built: tuple[bytes, bytes], shapes: Sequence[Shapes], types: Mapping[str, str]
) -> tuple[list[float], int]:
    from cuda.bindings import driver

    driver.cuInit(0)
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])[1])
    free = driver.cuMemGetInfo()[1]
    context, found = Context(built[0], "eager", built[1]), []
    taken = free - driver.cuMemGetInfo()[1]
    for each in shapes:
        context.run({name: np.ones(shape, types[name]) for name, shape in each.items()}, timed=200)
        found.append(context.milliseconds)
    return found, taken


def cost(
    model: str, profile: Sequence[Shapes], shapes: Sequence[Shapes], types: Mapping[str, str]
) -> tuple[list[float], int]:
    """The milliseconds of a call at each shape, and the bytes that the engine and a context take from the GPU."""
    with pool() as builder, pool() as runner:
        built = builder.submit(build, model, profile).result()
        builder.shutdown()
        return runner.submit(_cost, built, shapes, types).result()


def _rate(built: tuple[bytes, bytes], shapes: Sequence[Shapes], types: Mapping[str, str]) -> float:
    context, count = Context(built[0], "eager", built[1]), 0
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


def main(folder: Path, model: str) -> bool:
    errors = on_shipped(folder, model)
    with pool() as processes:
        roundings = list(processes.map(rounding_error, repeat(model), _sequences(folder, COUNT)))
    right = 0
    for error, rounding in zip(errors, roundings, strict=True):
        print(f"off by {error:.1e}, where rounding makes {rounding:.1e}")
        right += error < np.clip(ROUNDINGS * rounding, GATE, SPOILED)
    print(f"{right} of {COUNT} sequences are right. The worst error is {np.max(errors):.1e}.")
    return right == COUNT


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), sys.argv[2]))
