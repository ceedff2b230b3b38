"""How each kind of engine rounds."""

from __future__ import annotations

from dataclasses import dataclass

FULL = 20  # The bits of fp32 that survive another order of summing, and approximate functions.
HALF = 11
HALF_SUMS = HALF - 3  # A sum in fp16 that is rounded at every term loses three bits over a few hundred.
# The variance that each term adds to a sum in fp16, in roundings. A tensor core adds eight terms at a time, which
# gives 1/16. Gates allow several times the noise, and such a kernel is then at half the gate however long its sums.
GROWTH = 1 / 256
# A TF32 kernel may cut the low bits off its operands, which shrinks each by 3.5e-4 on average. Unlike rounding errors,
# these add up from layer to layer. With a third of that in the noise, such a kernel too is at half the gate.
CUT = 2.0**-13


@dataclass(frozen=True)
class Arithmetic:
    """The significant bits in the `weights`, other `operands` and `sums` of matrix products, and in other `results`.

    No value is taken to be more exact than `relative` of its size, or than `absolute`. `drift` is the error of a
    sigmoid, and `steps` says that operands are rounded to even steps. Without `convolutions`, those stay in TF32.
    `growth` is how fast the variance of a product grows with its number of terms, and `cut` the share that each
    of its operands loses.
    """

    weights: int
    operands: int
    sums: int = FULL
    results: int = FULL
    relative: float = 2.0**-13
    absolute: float = 1e-36
    drift: float = 2.0**-23
    steps: bool = False
    convolutions: bool = True
    growth: float = 0.0
    cut: float = 0.0


ARITHMETICS = {
    "fp32": Arithmetic(FULL, FULL, relative=2.0**-17),
    "tf32": Arithmetic(HALF, HALF, cut=CUT),
    "fp16": Arithmetic(HALF, HALF, HALF, HALF, 2.0**-12, 2.0**-23),
    "fp16-sums": Arithmetic(HALF, HALF, HALF_SUMS, HALF, 2.0**-12, 2.0**-23, growth=GROWTH),
    "fp16-any-sums": Arithmetic(HALF, HALF, HALF, HALF, 2.0**-12, 2.0**-23, growth=GROWTH),
    "bf16": Arithmetic(8, 8, 8),
    "int8": Arithmetic(6, FULL, steps=True),
    "fp8": Arithmetic(4, 4),
    "int8-matmul": Arithmetic(6, FULL, steps=True, convolutions=False),
    "fp8-matmul": Arithmetic(4, 4, convolutions=False),
}


def usual(precision: str, on_gpu: bool = True) -> str:
    """The arithmetic of a precision, on a backend that does not name its own."""
    if precision == "fp32":
        return "tf32" if on_gpu else "fp32"
    kind = precision.partition("-")[0]
    return "fp16-any-sums" if kind == "fp16" and on_gpu else kind
