"""A backend in a worker. Each method is one stage of a trial."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shapesweep import backends
from shapesweep.analysis import matching
from shapesweep.analysis.verdicts import needed
from shapesweep.backends import cuda
from shapesweep.backends.protocol import Built, Capabilities, Engine, Refusal, Task
from shapesweep.errors import MachineError
from shapesweep.records.trials import Measurement
from shapesweep.running.services import stored
from shapesweep.shapes.profiles import InputRange

_TIMED_RUNS = 100
_TIMED_MS = 1000


class Compiler:
    def __init__(self, name: str, task: Task) -> None:
        try:
            self._backend = backends.create(name, task)
        except (ImportError, OSError) as error:
            raise MachineError(f"The {name} backend cannot be imported: {error}.") from None
        self._network: Any = None
        self._engines: dict[str, Engine] = {}

    def capabilities(self) -> Capabilities:
        return self._backend.capabilities()

    def parse(self, model: Path) -> None:
        self._network = self._backend.parse(model)

    def check_shapes(self, ranges: Mapping[str, InputRange]) -> None:
        self._backend.check_shapes(self._network, ranges)

    def build(self, ranges: Mapping[str, InputRange], engine: Path) -> Built:
        return self._backend.build(self._network, ranges, engine)

    def free_memory(self) -> int:
        return cuda.Device().free_memory()

    def load(self, engine: Path, copy: str = "") -> int | None:
        """Copies of an engine share no state. The methods below run the one that they name."""
        self._engines[copy] = self._backend.load(engine)
        return self._engines[copy].device_bytes

    def infer(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The outputs themselves, from the last set of kernels."""
        return dict(list(self._engines[""].infer(feeds).values())[-1])

    def probe(self, reference: Path, copy: str = "") -> tuple[Measurement, ...]:
        """Each output's worst measurement over the engine's sets of kernels."""
        feeds, expected = stored.read(reference)
        results = self._engines[copy].infer(feeds)
        if not results:
            raise Refusal("The engine gave no outputs.")
        measured = [
            [replace(each, kernels=kernels) for each in matching.compare(outputs, expected)]
            for kernels, outputs in results.items()
        ]
        return tuple(
            max(
                rivals,
                key=lambda each: (bool(each.nonfinite or each.wrong_shape), each.ignores_mask, needed(each)),
            )
            for rivals in zip(*measured, strict=True)
        )

    def time(self, reference: Path, copy: str = "") -> tuple[float, float]:
        """The median and the 95th percentile, in milliseconds."""
        feeds, _ = stored.read(reference)
        first = statistics.median(self._engines[copy].time(feeds, 3))
        times = self._engines[copy].time(feeds, int(min(max(_TIMED_MS / max(first, 1e-3), 10), _TIMED_RUNS)))
        return statistics.median(times), float(np.percentile(times, 95))

    def release(self) -> None:
        """Destructors can crash too, and in a service they would."""
        while self._engines:
            self._engines.popitem()[1].close()
        self._network = None
        del self._backend
