"""Mainline TensorRT 8.6, 10 and 11."""

import tensorrt

from shapesweep.backends.protocol import Backend, Task
from shapesweep.backends.trt.builder import TensorRT


def backend(task: Task) -> Backend:
    return TensorRT(tensorrt, task)
