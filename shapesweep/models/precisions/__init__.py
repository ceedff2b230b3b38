"""Rewriting an fp32 model into another precision, as strongly typed builders require.

The parent process imports this package, so ONNX Runtime is imported only once a conversion starts.
"""

from shapesweep.models.precisions.conversion import PRECISIONS, convert
from shapesweep.models.precisions.errors import ConversionError
from shapesweep.models.precisions.held import held_precision

__all__ = ["PRECISIONS", "ConversionError", "convert", "held_precision"]
