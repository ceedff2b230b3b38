"""What the reference alone can say before any build: which data to use, and what each precision does to the model."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto

from shapesweep.backends import ort
from shapesweep.backends.protocol import Refusal
from shapesweep.graphs import files, gauges, walking
from shapesweep.graphs.precisions import bf16, magnitudes, tidying
from shapesweep.inputs.data import Recipe
from shapesweep.inputs.info import ModelInfo
from shapesweep.judge import policy
from shapesweep.judge.gates import Gate, gravity
from shapesweep.measure import noise
from shapesweep.measure.metrics import broken, distance, needed
from shapesweep.shapes import cases
from shapesweep.store.sweeps import Cost, Rounding, Tolerances, Yardstick
from shapesweep.store.trials import Measurement, Noise
from shapesweep.sweep.services.reference import Reference, Run
from shapesweep.sweep.services.sessions import reference_session

# After roughly standard normal values, the other ranges in which models take their images.
_IMAGE_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
_SMALLEST_NORMAL = 2.0**-14
_TF32 = Yardstick("fp32", "tf32")

Question = tuple[Mapping[str, int], str]


class Assessor:
    """`questions` are the sizes and cases to look at. Those that the model cannot run are passed over."""

    def __init__(
        self, model: ModelInfo, recipe: Recipe, questions: Sequence[Question], threads: int, memory: int
    ) -> None:
        self._model, self._recipe, self._questions = model, recipe, questions
        self._threads, self._memory = threads, memory
        self._reference = Reference(model, recipe, False, threads, memory)

    def _runs(self, questions: Sequence[Question]) -> Iterator[Run]:
        for sizes, case in questions:
            with contextlib.suppress(Refusal):
                yield self._reference.run(sizes, case)

    def image_ranges(self, names: Sequence[str]) -> dict[str, tuple[float, float]]:
        """The first range for these inputs in which the most outputs respond. Nothing for the default."""
        best: dict[str, tuple[float, float]] = {}
        most, gate = -1, Gate(Tolerances(), "fp32")
        for span in (None, *_IMAGE_RANGES):
            ranges = dict.fromkeys(names, span) if span else {}
            self._reference.recipe = self._recipe.within(ranges)
            telling: set[str] = set()
            for run in self._runs(self._questions):
                found = self._reference.noise_of(run, _TF32)
                blind = {*run.expected.blind, *(name for name in found if gate.blindness(found[name].noise))}
                telling |= run.expected.outputs.keys() - blind
                if len(telling) == len(self._model.outputs):
                    return ranges
            if len(telling) > most:
                best, most = ranges, len(telling)
        return best

    def rows_independent(self, sizes: Mapping[str, int]) -> bool:
        """Whether each row of the outputs is the same alone, and in another place in a larger batch."""
        for case in map(cases.arranged, self._recipe.cases):
            pool = self._recipe.pool(sizes, case)
            assert pool is not None
            whole = self._reference.run(pool.sizes, pool.case)
            if any(each.shape[:1] != (cases.POOLED_ROWS,) for each in whole.expected.outputs.values()):
                return False
            for rows in (pool.rows, *((row,) for row in range(cases.POOLED_ROWS))):
                own = self._reference.outputs(replace(pool, rows=rows).of(whole.feeds))
                found = noise.compare(own, whole.expected.of_rows(rows), {})
                if any(each.blind or distance(each) > policy.REPEATABLE or each.nonfinite for each in found):
                    return False
        return True

    def distance_to(self, other: Path) -> float:
        """The largest relative error of another model's outputs against this one's."""
        session = reference_session(other, threads=self._threads, memory=self._memory)
        found = (
            noise.compare(session.run(run.feeds), run.expected, {}) for run in self._runs(self._questions)
        )
        return max((1.0 if broken(each) else each.error for own in found for each in own), default=0.0)

    def plainly_right(self, precision: str, rewritten: Path) -> bool:
        """Whether a rewritten model is within its precision's limit, which takes no noise to tell."""
        session = self._session(bf16.emulated(files.load(rewritten)).SerializeToString(), rewritten.parent)
        found = (
            noise.compare(session.run(run.feeds), run.expected, {}) for run in self._runs(self._questions[:2])
        )
        limit = policy.LIMITS[precision]
        return not any(
            broken(each) or needed(each) > limit or each.spread > policy.WILD for own in found for each in own
        )

    def beyond_half(self, more: Sequence[Question]) -> list[str]:
        """The labels of the nodes that touch a tensor near either end of fp16's range."""
        model = files.load(self._model.path)
        known = {walking.node_label(node) for node in walking.all_nodes(model.graph)}
        model, _ = tidying.tidy(model, ())
        magnitudes.soften_masks(model.graph)
        floats = {name for name, kind in tidying.element_types(model).items() if kind == TensorProto.FLOAT}
        peaks = self._peaks(model, floats, more)
        unfit = {
            name
            for name, peak in peaks.items()
            if peak and not _SMALLEST_NORMAL < peak < magnitudes.NEAR_LIMIT
        }
        names = magnitudes.touching(model.graph, unfit)
        # Making names unique has added underscores to some.
        found = (name if name in known else name.rstrip("_") for name in names)
        return [name for name in dict.fromkeys(found) if name in known]

    def idle_branches(self, more: Sequence[Question]) -> list[str]:
        """The branches of Ifs that no question takes."""
        model, _ = tidying.tidy(files.load(self._model.path), ())
        return self._unreached(model, gauges.add_branch_marks(model), more)

    def one_sided(self, more: Sequence[Question]) -> list[str]:
        """The comparisons of inputs with constants that come out one way only."""
        model, _ = tidying.tidy(files.load(self._model.path), ())
        return self._unreached(model, gauges.add_outcome_marks(model, self._model.comparisons), more)

    def _unreached(self, model: ModelProto, marks: Mapping[str, str], more: Sequence[Question]) -> list[str]:
        peaks = self._peaks(model, marks, more)
        return [words for name, words in marks.items() if peaks.get(name) == 0] if any(peaks.values()) else []

    def _peaks(self, model: ModelProto, wanted: Container[str], more: Sequence[Question]) -> dict[str, float]:
        tensors = gauges.add_gauges(model, wanted)
        session = self._session(model.SerializeToString(), self._model.path.parent)
        peaks = np.zeros(len(tensors))
        for sizes, case in (*self._questions, *more):
            with contextlib.suppress(Refusal):
                (found,) = session.run(self._recipe.feeds(sizes, case)).values()
                peaks = np.maximum(peaks, np.where(np.isfinite(found), found, 0))
        return dict(zip(tensors, peaks.tolist(), strict=True))

    def in_fp32(self) -> list[str]:
        """The labels of the nodes that compute in fp32, in a model that is otherwise fp16."""
        model, _ = tidying.tidy(files.load(self._model.path), ())
        types = tidying.element_types(model)
        nodes = (
            node
            for node in walking.all_nodes(model.graph)
            if node.op_type not in ("Cast", "If", "Loop", "Scan")
        )
        return [node.name for node in nodes if types.get(node.output[0]) == TensorProto.FLOAT]

    def rounding(self, yardstick: Yardstick, rewritten: Path | None) -> Rounding:
        """What rounding costs each output, and how the `rewritten` model fares on the reference."""
        session, unchecked = None, ""
        try:
            if rewritten:
                model = bf16.emulated(files.load(rewritten))
                session = self._session(model.SerializeToString(), rewritten.parent)
        except Refusal as refusal:
            unchecked = refusal.messages[0]
        gate, exact = Gate(Tolerances(), yardstick.precision), Gate(Tolerances(), "fp32")
        seen: dict[str, list[tuple[Noise, str]]] = {each.name: [] for each in self._model.outputs}
        most: dict[str, float] = {}
        converted: dict[str, list[Measurement]] = {}
        for run in self._runs(self._questions):
            found = self._reference.noise_of(run, yardstick)
            for name, each in found.items():
                blind = run.expected.blind.get(name) or gate.blindness(each.noise)
                seen[name].append((each.noise, blind))
                # Noise is this precision's doing if the output could be judged in fp32.
                if not blind or (
                    name not in run.expected.blind and each.exact and not exact.blindness(each.exact)
                ):
                    most[name] = max(most.get(name, 0), each.noise.error)
            try:
                got = session.run(run.feeds) if session else None
            except Refusal as refusal:
                got, unchecked = None, refusal.messages[0]
            measured = noise.compare(got, run.expected, found, policy.SLICE_GATE) if got else []
            if got and any(map(gate.needs_tails, measured)):
                found = self._reference.noise_of(run, replace(yardstick, tails=True))
                measured = noise.compare(got, run.expected, found, policy.SLICE_GATE)
            for one in measured:
                converted.setdefault(one.output, []).append(one)
        costs = tuple(_cost(name, own, most.get(name)) for name, own in seen.items() if own)
        return Rounding(costs, tuple(_telling(each, gate) for each in converted.values()), unchecked)

    def _session(self, model: bytes, weights: Path) -> ort.Session:
        return reference_session(model, threads=self._threads, memory=self._memory, weights=weights)


def _cost(name: str, seen: Sequence[tuple[Noise, str]], most: float | None) -> Cost:
    telling = [each for each, blind in seen if not blind]
    if not telling:
        return Cost(name, most, blind=seen[0][1])
    least = (min(getattr(each, field) for each in telling) for field in ("error", "peak", "spread"))
    return Cost(name, most, *least)


def _telling(measured: Sequence[Measurement], gate: Gate) -> Measurement:
    """The worst. Behind a choice that rounding can tip, the middle one, as one may be wrong by chance."""
    ranked = sorted(measured, key=lambda each: (bool(each.nonfinite), gravity(each, gate.rule(each))))
    return ranked[len(ranked) // 2 if ranked[-1].jumpy and not ranked[-1].nonfinite else -1]
