"""TensorRT-RTX, which builds without a GPU."""

import tensorrt_rtx

from shapesweep.backends.protocol import Backend, Task
from shapesweep.backends.trt.builder import TensorRT


def backend(task: Task) -> Backend:
    return TensorRT(tensorrt_rtx, task)
