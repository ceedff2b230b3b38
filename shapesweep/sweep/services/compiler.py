"""A backend in a worker. Each method is one stage of a trial."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from shapesweep import backends
from shapesweep.backends import cuda
from shapesweep.backends.protocol import (
    Built,
    Capabilities,
    Contents,
    Engine,
    JoiningBackend,
    JointEngine,
    Refusal,
    Task,
)
from shapesweep.errors import ForeignEngine, NotInstalled
from shapesweep.inputs.data import Pool
from shapesweep.judge import policy
from shapesweep.measure import noise
from shapesweep.measure.latency import latency
from shapesweep.shapes.profiles import InputRange
from shapesweep.store.sweeps import Yardstick
from shapesweep.store.trials import Measurement
from shapesweep.sweep.services import stored


class _Feeds(dict[str, np.ndarray]):
    def __missing__(self, name: str) -> np.ndarray:
        raise ForeignEngine(f"The engine was built from another model: it takes an input called '{name}'.")


class Compiler:
    def __init__(self, name: str, task: Task) -> None:
        try:
            self._backend = backends.create(name, task)
        except (ImportError, OSError) as error:
            raise NotInstalled(f"The {name} backend cannot be imported: {error}.") from None
        self._cache = task.cache
        self._network: Any = None
        self._engine: Engine | None = None
        self._results: Mapping[str, Mapping[str, np.ndarray]] = {}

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

    def build_joint(self, profiles: Sequence[Mapping[str, InputRange]], engine: Path) -> Built:
        return cast(JoiningBackend, self._backend).build_joint(self._network, profiles, engine)

    def contents(self, engine: Path) -> Contents:
        return cast(JoiningBackend, self._backend).contents(engine)

    def use(self, profile: int, context: int) -> None:
        cast(JointEngine, self._loaded).use(profile, context)

    def load(self, engine: Path, first_load: Path | None = None) -> int | None:
        """A fresh context, in place of any before it. The cache is put back to `first_load`, or is kept as that."""
        if self._engine:
            self._engine.close()
        self._engine = None
        if first_load and self._cache and first_load.exists():
            shutil.rmtree(self._cache)
            shutil.copytree(first_load, self._cache)
        self._engine = self._backend.load(engine)
        if first_load and self._cache and not first_load.exists():
            with suppress(OSError):
                shutil.copytree(self._cache, Path(f"{self._cache}-first")).rename(first_load)
        return self._engine.device_bytes

    def release_context(self, folder: Path) -> None:
        """Copies the cache to `folder` then, with all that the context has compiled."""
        self._loaded.close()
        self._engine = None
        if self._cache:
            shutil.copytree(self._cache, folder, dirs_exist_ok=True)

    @property
    def _loaded(self) -> Engine:
        assert self._engine is not None
        return self._engine

    def infer(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The outputs themselves, from the last set of kernels."""
        return dict(list(self._loaded.infer(feeds).values())[-1])

    def probe(self, reference: Path, pool: Pool | None = None) -> None:
        """Runs the engine on a stored run's inputs, and keeps the outputs for `measure`."""
        self._results = {}
        feeds = stored.read(reference)[0]
        self._results = self._loaded.infer(_Feeds(pool.of(feeds) if pool else feeds))
        if not self._results:
            raise Refusal("The engine gave no outputs.")

    def measure(
        self,
        reference: Path,
        yardstick: Yardstick | None,
        atol: float = 0.0,
        floor: float = 0.0,
        rows: Sequence[int] = (),
    ) -> tuple[Measurement, ...]:
        """Each output of each set of kernels. With a `yardstick`, against its stored noise.

        With `rows`, the engine got those rows of the stored batch.
        """
        _, expected = stored.read(reference)
        known = stored.read_noise(reference, yardstick) if yardstick else {}
        if rows:
            expected, known = (
                expected.of_rows(rows),
                {name: each.of_rows(rows) for name, each in known.items()},
            )
        return tuple(
            replace(each, kernels=kernels)
            for kernels, outputs in self._results.items()
            for each in noise.compare(outputs, expected, known, policy.SLICE_GATE, atol, floor)
        )

    def time(self, reference: Path) -> tuple[float, float]:
        """The median and the 95th percentile, in milliseconds."""
        feeds, _ = stored.read(reference)
        return latency(lambda count: self._loaded.time(feeds, count))

    def release(self) -> None:
        """Destructors can crash too, and in a service they would."""
        if self._engine:
            self._engine.close()
        self._engine = self._network = None
        del self._backend
