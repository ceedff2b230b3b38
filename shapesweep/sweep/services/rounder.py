"""The reference run again with rounding, to measure the noise of a probe."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from onnx import TensorProto

from shapesweep.analysis import metrics, noise
from shapesweep.analysis.arithmetic import ARITHMETICS, FULL, GATES, HALF, HALF_SUMS
from shapesweep.analysis.matching import Expected
from shapesweep.analysis.noise import Noise
from shapesweep.backends import ort
from shapesweep.backends.protocol import Refusal
from shapesweep.graphs import files, rounding
from shapesweep.store.sweeps import Yardstick

_DRAWS, _COARSE_DRAWS = 2, 4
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
    ) -> dict[str, Noise]:
        """Nothing if the model cannot be run with rounding. Its outputs are then held to fixed gates."""
        own = ARITHMETICS[yardstick.arithmetic]
        if (session := self._session((own.steps, own.convolutions, yardstick.kept))) is None:
            return {}
        # A model that is partly fp16 says itself what is rounded to that.
        wide = replace(own, sums=FULL, results=FULL) if self._mixed else own
        bits = (wide.weights, wide.operands, wide.sums, wide.results, HALF)
        small = any(0 < each.size < _SMALL and each.dtype.kind == "f" for each in expected.outputs.values())

        def runs(bits: Sequence[int], count: int) -> list[Arrays]:
            return [session.run({**feeds, **rounding.settings(bits, own.drift, n)}) for n in range(count)]

        @cache
        def coarser() -> list[Arrays]:
            # Tensors that are already fp16 share one setting, so all of them lose a little less.
            sums = FULL if self._mixed else HALF_SUMS
            coarse = (wide.weights, wide.operands, sums, wide.results, HALF_SUMS + 1)
            try:
                return runs(coarse, _COARSE_DRAWS)
            except Refusal:
                return []

        try:
            draws = runs(bits, _DRAWS_IF_SMALL if small else _DRAWS)
        except Refusal:
            return {}
        found = noise.estimate(expected, draws, others, own, GATES[yardstick.precision], coarser)
        for name, each in found.items():
            if (step := _STEPS.get(self._types[name])) and each.deviation is not None:
                want = metrics.set_aside(expected.outputs[name], expected.outputs[name])[1]
                found[name] = replace(each, deviation=np.maximum(each.deviation, step * np.abs(want)))
        return found

    def _session(self, kind: _Kind) -> ort.Session | None:
        if kind not in self._sessions:
            try:
                model = rounding.rounded(files.load(self._model), *kind)
                self._mixed = rounding.has_halves(model)
                self._types = {each.name: each.type.tensor_type.elem_type for each in model.graph.output}
                self._sessions[kind] = ort.Session(
                    model.SerializeToString(),
                    threads=self._threads,
                    memory=self._memory,
                    weights=self._model.parent,
                )
            except Refusal:
                self._sessions[kind] = None
        return self._sessions[kind]
