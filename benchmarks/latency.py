"""Times a kept engine with PyTorch's CUDA events, beside what --latency says. Needs a GPU and PyTorch."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import onnx
import tensorrt_rtx as trt
import torch

import shapesweep
from benchmarks.common import model

SHAPE = (8, 3, 1008, 1008)


def main(folder: Path) -> None:
    source = model("patch_embed", folder)
    options = {"precision": "fp32", "latency": True, "keep_engines": True, "progress": False}
    sweep = shapesweep.run(source, min=SHAPE, max=SHAPE, out=folder / "run", **options)
    (ours,), (kept,) = sweep.probes.itertuples(), sweep.trials.engine

    runtime = trt.Runtime(trt.Logger())
    engine = runtime.deserialize_cuda_engine((sweep.folder / kept).read_bytes())
    config = engine.create_runtime_config()
    config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    context = engine.create_execution_context(config)
    context.set_input_shape("image", SHAPE)
    image = torch.randn(SHAPE, device="cuda")
    output = torch.empty(tuple(context.get_tensor_shape("y")), device="cuda")
    context.set_tensor_address("image", image.data_ptr())
    context.set_tensor_address("y", output.data_ptr())
    torch.cuda.synchronize()
    stream, times = torch.cuda.Stream(), []
    for _ in range(320):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(stream)
        assert context.execute_async_v3(stream.cuda_stream)
        end.record(stream)
        end.synchronize()
        times.append(start.elapsed_time(end))

    weights = [torch.tensor(onnx.numpy_helper.to_array(each)) for each in onnx.load(source).graph.initializer]
    expected = torch.nn.functional.conv2d(image[:1].cpu(), *weights, stride=14)
    error = float((output[:1].cpu() - expected).norm() / expected.norm())
    least, median, most = np.percentile(times[20:], (0, 50, 100))
    print(
        f"{sweep.trials.gpu[0]}: --latency median {ours.latency_ms:.3f} ms, p95 {ours.latency_p95_ms:.3f} ms"
    )
    print(
        f"independent: median {median:.3f} ms, from {least:.3f} to {most:.3f} ms; kept engine's error {error:.1e}"
    )
    assert error < 1e-2 and least <= ours.latency_ms <= most


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
