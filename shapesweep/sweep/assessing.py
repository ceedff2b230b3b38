"""Asks the reference, before any build, which data to use and what each precision does to the model.

The data here has a seed of its own, so that no verdict on a precision moves with --seed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from shapesweep.inputs.info import ModelInfo
from shapesweep.isolation import memory
from shapesweep.isolation.environment import environment
from shapesweep.isolation.host import Host
from shapesweep.isolation.workers import Failed, Worker
from shapesweep.planning import probes
from shapesweep.shapes import cases
from shapesweep.shapes.profiles import moved, volume
from shapesweep.shapes.space import Space
from shapesweep.store import ids
from shapesweep.store.sweeps import Lane, Rounding
from shapesweep.sweep.converter import Converter
from shapesweep.sweep.preparation import PreparedModel
from shapesweep.sweep.services import Assessor

CALIBRATED = ("int8", "fp8")
_MOST_SAMPLES = 8
_CONVERTER = 4  # Raise it when a change to the conversions makes files that were kept stale.

T = TypeVar("T")
Question = tuple[Mapping[str, int], str]
# Takes the type of an answer, its key, and what finds it out if it is not known yet.
Remember = Callable[[Any, str, Callable[[], Any]], Any]


class Assessment:
    """There is no `space` if the reference cannot load the model, and then nothing is asked. Close it when done.

    Unless some engine `runs`, no noise is measured.
    """

    def __init__(
        self,
        host: Host,
        prepared: PreparedModel,
        space: Space | None,
        plain_conversion: bool,
        folder: Path,
        remember: Remember,
        runs: bool,
    ) -> None:
        self._host, self._prepared, self._space = host, prepared, space
        self._folder, self._remember = folder, remember
        self._points = probes.typical(space) if space else []
        self._runs, self._plain_conversion = runs, plain_conversion
        self._salt = ids.of(
            prepared.digest, prepared.data_key, space and (space.signature, space.box), self._points
        )
        self._recipe = replace(prepared.recipe, seed=0, signature=(space or prepared.recipe).signature)
        self._worker: tuple[ModelInfo, Worker[Assessor]] | None = None
        self._answers: dict[str, Any] = {}
        self.ranges = self._image_ranges() if runs else {}
        if self.ranges:
            self._recipe = self._recipe.within(self.ranges)
            self.close()

    def _ask(self, model: ModelInfo, question: Callable[[Assessor], T]) -> T | None:
        """None if the reference gives no answer."""
        host, signature = self._host, self._recipe.signature
        questions = [
            (signature.sizes(point), cases.redrawn(case, draw))
            for draw, point in enumerate(self._points if self._runs else self._points[:2])
            for case in self._recipe.cases
        ]
        try:
            if self._worker is None or self._worker[0] is not model:
                self.close()
                worker = host.worker(Assessor)(
                    model, self._recipe, questions, host.cpus, memory.available() // 2
                )
                self._worker = model, worker
            return question(self._worker[1].service)
        except Failed:
            self.close()
            return None

    def _known(self, cls: Any, question: object, find: Callable[[], Any]) -> Any:
        name = ids.of(self._salt, question)
        if self._points and name not in self._answers:
            self._answers[name] = self._remember(cls, name, find)
        return self._answers.get(name)

    def _image_ranges(self) -> Mapping[str, tuple[float, ...]]:
        """For the images of which the user has said nothing: where their values must lie for outputs to respond."""
        recipe = self._recipe
        given = {
            *recipe.ranges,
            *recipe.values,
            *(name for sample in recipe.samples for name in sample.files),
        }
        images = [each for each in recipe.signature.inputs if recipe.roles[each.name].kind == "image"]
        names = [each.name for each in images if each.name not in given and "float" in each.dtype]
        find = partial(self._ask, self._prepared.reference, lambda it: it.image_ranges(names))
        return (names and self._known(dict[str, tuple[float, ...]], "ranges", find)) or {}

    def _extremes(self) -> list[Question]:
        """Sums grow with their length and branches turn on sizes, so both ends count, at the least batch."""
        assert self._space is not None
        space, signature = self._space, self._space.signature
        top = space.box.max if signature.batch is None else moved(space.box.max, signature.batch, 1)
        low, high = (signature.sizes(space.snap(end) or self._points[-1]) for end in (space.box.min, top))
        more: list[Question] = [(sizes, case) for sizes in (low, high) for case in self._recipe.cases]
        for index, sample in enumerate(self._recipe.samples[:_MOST_SAMPLES]):
            more.append(({**high, **signature.read(sample.shapes)}, f"{cases.SAMPLE}{index}"))
        return more

    def _names(self, what: str, question: Callable[[Assessor], list[str]]) -> tuple[str, ...]:
        return tuple(
            self._known(tuple[str, ...], what, partial(self._ask, self._prepared.model, question)) or ()
        )

    def idle_branches(self) -> tuple[str, ...]:
        branching = "If" in self._prepared.model.operators
        return self._names("idle", lambda it: it.idle_branches(self._extremes())) if branching else ()

    def one_sided(self) -> tuple[str, ...]:
        compares = self._prepared.model.comparisons
        return self._names("one-sided", lambda it: it.one_sided(self._extremes())) if compares else ()

    def rows_independent(self) -> bool:
        model, signature, space = self._prepared.reference, self._recipe.signature, self._space
        if not (space and self._points) or (batch := signature.batch) is None or model.selections:
            return False
        axis = signature.axes[batch]
        elsewhere = any(
            axis in signature.free(d for d in t.form[1:] if isinstance(d, str)) for t in signature.inputs
        )
        limited = any(axis in each.axes for rule in space.rules for each in rule.conditions)
        # A model may size its outputs by its longest row.
        if elsewhere or limited or any(role.kind == "length" for role in self._recipe.roles.values()):
            return False
        sizes = signature.sizes(moved(min(self._points, key=volume), batch, cases.POOLED_ROWS + 2))
        return bool(
            self._known(bool, "rows", partial(self._ask, model, lambda it: it.rows_independent(sizes)))
        )

    def moved(self) -> float | None:
        """How far the model is from --reference-model, if that is another."""
        prepared = self._prepared
        own = (prepared.unrewritten or prepared.model).path
        if own == prepared.reference.path:
            return None
        return self._known(
            float, "moved", partial(self._ask, prepared.reference, lambda it: it.distance_to(own))
        )

    def completed(self, lane: Lane) -> Lane:
        """With its nodes in fp32, and with a folder for its model that is named for all that the file depends on."""
        if lane.precision == "fp16" and self._prepared.model.native:
            lane = replace(lane, kept_in_fp32=self._names("in fp32", lambda it: it.in_fp32()))
        elif lane.precision == "fp16" and lane.converted and not self._plain_conversion:
            lane = replace(
                lane, kept_in_fp32=self._names("beyond half", lambda it: it.beyond_half(self._extremes()))
            )
        data = (self._salt, self.ranges, lane.arithmetic) if lane.precision in CALIBRATED else None
        libraries = [version for name, version in environment().items() if name.startswith("onnx")]
        name = ids.of(_CONVERTER, self._prepared.digest, libraries, data, lane.kept_in_fp32)
        return replace(lane, converted=lane.converted and f"models/{lane.precision}-{name}/model.onnx")

    def rounding(self, lane: Lane) -> Rounding | None:
        """None too if the model cannot be converted, which its trial will explain."""
        prepared = self._prepared

        def find() -> Rounding | None:
            assert self._space is not None
            converter = Converter(self._host, prepared.model.path, self._recipe, self._space, self._folder)
            try:
                built = converter.model(lane)
            except Failed:
                return None
            rewritten = built if lane.converted or prepared.unrewritten else None
            original = prepared.unrewritten or prepared.model
            if lane.cannot_run and (
                not rewritten or self._ask(original, lambda it: it.plainly_right(lane.judged_as, built))
            ):
                return Rounding()
            return self._ask(original, lambda it: it.rounding(lane.yardstick, rewritten))

        return self._known(Rounding, (lane.yardstick, lane.converted, bool(lane.cannot_run)), find)

    def close(self) -> None:
        if self._worker:
            self._worker[1].close()
        self._worker = None
