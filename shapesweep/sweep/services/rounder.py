"""The reference run again with rounding, to measure the noise of a probe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto

from shapesweep.backends import ort
from shapesweep.backends.protocol import Refusal
from shapesweep.graphs import files, rounding
from shapesweep.judge import policy
from shapesweep.measure import noise
from shapesweep.measure.arithmetic import ARITHMETICS, FULL, HALF
from shapesweep.measure.matching import Expected
from shapesweep.measure.noise import Estimate
from shapesweep.store.sweeps import Yardstick
from shapesweep.sweep.services.sessions import reference_session

_DRAWS = 2
_SMALL, _DRAWS_IF_SMALL = 256, 6  # A small output has few elements to pool, so it needs more runs.
# By the type of an output, its least noise. The smallest error can tip a value by a step, which is 8 of these.
_STEPS: dict[int, float] = {
    TensorProto.BFLOAT16: 2.0**-10,
    TensorProto.FLOAT8E4M3FN: 2.0**-6,
    TensorProto.FLOAT8E5M2: 2.0**-5,
}

Arrays = Mapping[str, np.ndarray]
_Kind = tuple[bool, bool, tuple[str, ...]]  # The arguments of `rounding.rounded`.


class Rounder:
    """Loads its copy of the model on first use."""

    def __init__(self, model: Path, threads: int, memory: int | None = None) -> None:
        self._model, self._threads, self._memory = model, threads, memory
        self._sessions: dict[_Kind, ort.Session | None] = {}
        self._mixed = False
        self._types: dict[str, int] = {}

    def measure(
        self, feeds: Arrays, expected: Expected, others: Sequence[Arrays], yardstick: Yardstick
    ) -> dict[str, Estimate]:
        """Nothing if the model cannot be run with rounding. Its outputs are then held to fixed gates."""
        small = any(0 < each.size < _SMALL and each.dtype.kind == "f" for each in expected.outputs.values())
        if not (draws := list(self._runs(feeds, yardstick, _DRAWS_IF_SMALL if small else _DRAWS))):
            return {}
        least = {name: step for name, kind in self._types.items() if (step := _STEPS.get(kind))}
        found = noise.estimate(expected, draws, others, ARITHMETICS[yardstick.arithmetic], least)
        if not yardstick.tails:
            return found
        coarse = self._runs(feeds, yardstick, policy.TAIL_DRAWS, policy.TAIL_BITS)
        return noise.with_tails(found, expected, coarse, 2**policy.TAIL_BITS)

    def jumps(self, feeds: Arrays, expected: Expected, yardstick: Yardstick) -> dict[str, float]:
        """How far the outputs that follow a choice move, with rounding that is coarse enough to tip a near-tie."""
        return noise.jumps(expected, self._runs(feeds, yardstick, policy.TIE_DRAWS, policy.TIE_BITS))

    def _runs(self, feeds: Arrays, yardstick: Yardstick, count: int, fewer_bits: int = 0) -> Iterator[Arrays]:
        own = ARITHMETICS[yardstick.arithmetic]
        if (session := self._session((own.steps, own.convolutions, yardstick.kept))) is None:
            return
        # A model that is partly fp16 says itself what is rounded to that.
        own = replace(own, sums=FULL, results=FULL) if self._mixed else own
        bits = [each - fewer_bits for each in (own.weights, own.operands, own.sums, own.results, HALF)]
        with suppress(Refusal):
            for draw in range(count):
                yield session.run({**feeds, **rounding.settings(bits, own.drift, draw, own.growth, own.cut)})

    def _session(self, kind: _Kind) -> ort.Session | None:
        if kind not in self._sessions:
            try:
                model = rounding.rounded(files.load(self._model), *kind)
                self._mixed = rounding.has_halves(model)
                self._types = {each.name: each.type.tensor_type.elem_type for each in model.graph.output}
                self._sessions[kind] = reference_session(
                    model.SerializeToString(),
                    threads=self._threads,
                    memory=self._memory,
                    weights=self._model.parent,
                )
            except Refusal:
                self._sessions[kind] = None
        return self._sessions[kind]
