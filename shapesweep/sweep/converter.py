"""Writes the model in each precision, once."""

from __future__ import annotations

import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from shapesweep.errors import UsageError
from shapesweep.inputs import info
from shapesweep.inputs.data import Recipe
from shapesweep.isolation.host import Host
from shapesweep.isolation.workers import Failed
from shapesweep.measure.arithmetic import ARITHMETICS
from shapesweep.planning import probes
from shapesweep.shapes import cases
from shapesweep.shapes.space import Space
from shapesweep.store.sweeps import Lane
from shapesweep.store.trials import Failure
from shapesweep.sweep.services import Files

_CALIBRATION_DRAWS, _DRAWS_WHEN_SMALLEST = 3, 64


class Converter:
    """Writes under `folder`. Safe to use from many threads."""

    def __init__(self, host: Host, source: Path, recipe: Recipe, space: Space, folder: Path) -> None:
        self._host, self._source, self._space, self._folder = host, source, space, folder
        self._recipe = replace(recipe, seed=0)  # The file must not depend on --seed.
        self.ready = {"": source}  # The models that need no converting here, by `Lane.converted`.
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._unconvertible: dict[str, Failure] = {}

    def model(self, lane: Lane, log: Path | None = None) -> Path:
        """The model at the lane's precision, converted on first use. Raises Failed."""
        if lane.converted in self.ready:
            return self.ready[lane.converted]
        target = self._folder / lane.converted
        with self._locks[lane.converted]:
            if lane.converted in self._unconvertible:
                raise Failed(self._unconvertible[lane.converted], fatal=True)
            if not _is_whole(target):
                self._convert(lane, target, log)
            self.ready[lane.converted] = target
        return target

    def _calibration(self) -> list[tuple[Mapping[str, int], str]]:
        recipe, signature = self._recipe, self._space.signature
        sizes = [signature.sizes(point) for point in probes.typical(self._space)]
        counts = [(each, _CALIBRATION_DRAWS) for each in sizes]
        # A pooled feature varies most where there is least to pool, and a range that is too narrow would clip it.
        if (smallest := self._space.snap(self._space.box.min)) is not None:
            counts.append((signature.sizes(smallest), _DRAWS_WHEN_SMALLEST))
        calibration: list[tuple[Mapping[str, int], str]] = [
            (each, cases.redrawn(case, draw))
            for each, count in counts
            for case in recipe.cases
            for draw in range(count)
        ]
        for index, sample in enumerate(recipe.samples if sizes else ()):
            calibration.append(({**sizes[0], **signature.read(sample.shapes)}, f"{cases.SAMPLE}{index}"))
        return calibration

    def _convert(self, lane: Lane, target: Path, log: Path | None) -> None:
        # Written aside and moved in after its weights, so that it is never seen in part.
        partial = Path(tempfile.mkdtemp(dir=self._host.scratch))
        convolutions = ARITHMETICS[lane.yardstick.arithmetic].convolutions
        try:
            with self._host.worker(Files, log)() as worker:
                arguments = (self._source, partial / target.name, lane.precision, self._recipe)
                worker.service.convert(*arguments, self._calibration(), lane.kept_in_fp32, convolutions)
        except Failed as failed:
            failure = replace(failed.failure, stage="convert")
            if failure.how == "refused":
                self._unconvertible[lane.converted] = failure
            raise Failed(failure, fatal=True) from None
        self._host.watch.check()
        target.parent.mkdir(parents=True, exist_ok=True)
        for file in sorted(partial.iterdir(), key=lambda each: each.name == target.name):
            shutil.move(file, target.with_name(file.name))


def _is_whole(model: Path) -> bool:
    """The file or its weights may have been moved out to be deployed."""
    try:
        return bool(info.read(model))
    except UsageError:
        return False
