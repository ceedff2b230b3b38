"""The reference in a worker: ONNX Runtime on the original model, with graph optimisation off."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shapesweep.backends.protocol import Refusal
from shapesweep.graphs import risks
from shapesweep.graphs.selections import Selection
from shapesweep.inputs.data import Recipe
from shapesweep.inputs.info import ModelInfo
from shapesweep.judge import causes, policy
from shapesweep.judge.gates import SATURATED, Gate
from shapesweep.measure import metrics
from shapesweep.measure.matching import Choice, Expected
from shapesweep.measure.metrics import RANDOM
from shapesweep.measure.noise import Estimate
from shapesweep.shapes import cases
from shapesweep.shapes.text import shape_text
from shapesweep.store.sweeps import Tolerances, Yardstick
from shapesweep.store.trials import Acceptance
from shapesweep.sweep.services import stored
from shapesweep.sweep.services.rounder import Rounder
from shapesweep.sweep.services.sessions import reference_session

_RANDOM = {*risks.RANDOM, "Dropout"}
_REPEATS = 2
_FP32 = Yardstick("fp32", "fp32")

Sizes = Mapping[str, int]
Arrays = dict[str, np.ndarray]


@dataclass
class Run:
    """The reference at one probe. `others` are its outputs on other data, once those were needed."""

    sizes: Sizes
    case: str
    feeds: Arrays
    expected: Expected
    others: list[Arrays] | None = None


class Reference:
    def __init__(self, model: ModelInfo, recipe: Recipe, cuda: bool, threads: int, memory: int) -> None:
        self._model, self.recipe, self._memory = model, recipe, memory
        self._names = [each.name for each in model.outputs]
        inner = {name for each in model.selections for name in (each.scores, each.chosen) if name}
        inner -= {*self._names, *(each.name for each in model.signature.inputs)}
        self._session = reference_session(
            model.path, cuda=cuda, threads=threads, memory=memory, expose=sorted(inner)
        )
        self._random: dict[str, set[str]] = {}  # By setting of the flags.
        self._rounder = Rounder(model.path, threads, memory)

    def accepts(self, sizes: Sizes, flags: str | None = None, batched: Sequence[str] = ()) -> Acceptance:
        """Refuses unless it runs with these `flags`, or without them with some setting of its flags.

        A run counts only if each output in `batched` has a row for each row of the batch, or is an empty placeholder.
        """
        kept, lost, refusals = [], [], []
        for case in self.recipe.cases if flags is None else [flags]:
            try:
                results = self._session.run(self._feeds(sizes, case, quick=True))
            except Refusal as refusal:
                if refusal.poisoned or causes.classify(str(refusal)) == "out_of_memory":
                    raise
                refusals.append(refusal)
                continue
            broken = self._contradictions(sizes, results)
            rows = {name: len(results[name]) for name in batched if name in broken and results[name].ndim}
            wrong = [(name, count) for name, count in rows.items() if count != self._batch(sizes)]
            lost += [
                f"{broken[name]}: the batch is {'folded away' if n == 1 else 'baked in'}"
                for name, n in wrong[:1]
            ]
            if not wrong:
                kept.append(broken)
        if not (kept or lost):
            raise refusals[0]
        contradictions = {name: words for each in kept for name, words in each.items()}
        return Acceptance(contradictions, bool(kept and (refusals or lost)), "" if kept else lost[0])

    def produce(self, sizes: Sizes, case: str, file: Path) -> int:
        """Stores the inputs and all that is needed to measure the outputs. Returns the bytes taken."""
        run = self.run(sizes, case)
        return stored.write(file, run.feeds, run.expected)

    def add_noise(self, sizes: Sizes, case: str, file: Path, yardstick: Yardstick) -> int:
        """Adds to what `produce` stored. Returns the bytes taken."""
        found = self.noise_of(Run(sizes, case, *stored.read(file)), yardstick)
        return stored.write_noise(file, yardstick, found)

    def jumps(self, file: Path, yardstick: Yardstick) -> dict[str, float]:
        """Of a run that `produce` stored."""
        return self._rounder.jumps(*stored.read(file), yardstick)

    def outputs(self, feeds: Arrays) -> Arrays:
        return self._session.run(feeds)

    def run(self, sizes: Sizes, case: str) -> Run:
        feeds = self._feeds(sizes, case)
        results = self._session.run(feeds)
        outputs = {name: results[name] for name in self._names if isinstance(results[name], np.ndarray)}
        blind = {name: words for name, array in outputs.items() if (words := self._blindness(name, array))}
        blind |= dict.fromkeys(self._random_outputs(feeds, outputs, cases.flags(case)), RANDOM)
        choices = [choice_made(each, {**feeds, **results}) for each in self._model.selections]
        typical = self._typical(sizes, case, outputs, blind)
        unmasked = self._unmasked(feeds, {name: a for name, a in outputs.items() if name not in blind})
        fixed = self._model.fixed
        return Run(
            sizes,
            case,
            feeds,
            Expected(outputs, self._batch(sizes), choices, typical, blind, unmasked, fixed),
        )

    def noise_of(self, run: Run, yardstick: Yardstick) -> dict[str, Estimate]:
        """Where a coarse precision's noise hides faults, that of fp32 tells whether the model is to blame."""
        if run.others is None:
            short = any(each.size < metrics.SHORT_ROW for each in run.expected.outputs.values())
            run.others = self._on_other_data(run, 3 if short else 1)
        found = self._rounder.measure(run.feeds, run.expected, run.others, yardstick)
        gate = Gate(Tolerances(), yardstick.precision)
        if gate.below_fp32 and (
            blind := {name for name, each in found.items() if gate.blindness(each.noise)}
        ):
            exact = self._rounder.measure(run.feeds, run.expected, run.others, _FP32)
            found |= {name: replace(found[name], exact=exact[name].noise) for name in blind & exact.keys()}
        return found

    def _on_other_data(self, run: Run, count: int) -> list[Arrays]:
        """Wholly synthetic, as one sample would only come again. Nothing if the user has fixed every input."""
        own, data = cases.source(run.case)
        recipe, (case, draw) = (
            replace(self.recipe.others.get(data, self.recipe), samples=()),
            cases.split(own),
        )
        case = recipe.cases[0] if case.startswith(cases.SAMPLE) else case
        found = []
        for step in range(1, count + 1):
            feeds = recipe.feeds(run.sizes, cases.redrawn(case, draw + step))
            if not all(np.array_equal(feeds[name], array) for name, array in run.feeds.items()):
                with contextlib.suppress(Refusal):
                    found.append(self._session.run(feeds))
        return found

    def _blindness(self, name: str, array: np.ndarray) -> str:
        words = metrics.blindness(array)
        if name in self._model.fixed:
            return "" if words == "constant" else words
        # An engine that never fires, or always does, would match it.
        stuck = (
            name in self._model.sigmoids
            and not words
            and not policy.FIRING < array.max() >= array.min() < 1 - policy.FIRING
        )
        return SATURATED if stuck else words

    def _random_outputs(self, feeds: Arrays, outputs: Arrays, flags: str) -> set[str]:
        """Two runs may agree by chance, so an output that was once seen to differ stays random."""
        first = flags not in self._random
        known = self._random.setdefault(flags, set())
        for _ in range(_REPEATS if _RANDOM & self._model.operators.keys() else first):
            again = self._session.run(feeds) if outputs.keys() - known else {}
            found = (metrics.measure(name, again[name], outputs[name]) for name in outputs.keys() - known)
            known.update(
                [each.output for each in found if each.wrong_shape or each.error > policy.REPEATABLE]
            )
        return known

    def _unmasked(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        """Short outputs are left out, as noise could land on theirs by chance."""
        long = [
            name for name, a in outputs.items() if a.dtype.kind == "f" and a.size >= 4 * metrics.SHORT_ROW
        ]
        lifted = self.recipe.unmasked(feeds) if long else None
        try:
            results = self._session.run(lifted) if lifted else outputs
        except Refusal:
            return {}
        alike = [name for name in long if results[name].shape == outputs[name].shape]
        return {name: results[name] for name in alike if not np.array_equal(results[name], outputs[name])}

    def _batch(self, sizes: Sizes) -> int:
        signature = self.recipe.signature
        if signature.batch is not None:
            return sizes[signature.axes[signature.batch]]
        return next((each.shape(sizes)[0] for each in signature.inputs if len(each.dims) > 1), 1)

    def _feeds(self, sizes: Sizes, case: str, quick: bool = False) -> Arrays:
        needed = sum(8 * math.prod(each.shape(sizes)) for each in self.recipe.signature.inputs)
        if needed > self._memory:
            raise Refusal(f"Out of memory: making the inputs alone takes {needed / 2**30:.1f} GiB.")
        return self.recipe.feeds(sizes, case, quick)

    def _contradictions(self, sizes: Sizes, results: Arrays) -> dict[str, str]:
        found = {}
        for each in self._model.outputs:
            shape = getattr(results[each.name], "shape", None)
            declared = [sizes.get(dim) if isinstance(dim, str) else dim for dim in each.dims]
            if shape is None or not declared or 0 in shape[:1]:
                continue
            if len(shape) != len(declared) or any(
                d not in (None, n) for d, n in zip(declared, shape, strict=True)
            ):
                at = " ".join(f"{axis}={size}" for axis, size in sizes.items())
                words = " x ".join(str(dim or "?") for dim in each.dims)
                found[each.name] = (
                    f"output '{each.name}' contradicts its declared shape {words}: it is {shape_text(shape)} at {at}"
                )
        return found

    def _typical(self, sizes: Sizes, case: str, outputs: Arrays, blind: dict[str, str]) -> dict[str, float]:
        """Runs other data to find the usual size of short outputs, and whether they ever change."""
        rows = max(self._batch(sizes), 1)
        short = [
            n
            for n, a in outputs.items()
            if a.dtype.kind == "f" and 0 < a.size < metrics.SHORT_ROW * rows and n not in self._model.fixed
        ]
        if not short:
            return {}
        try:
            others = [self._session.run(self._feeds(sizes, cases.redrawn(case, draw))) for draw in (4, 5, 6)]
        except Refusal:
            return {}
        typical = {}
        for name in short:
            values = np.concatenate([each[name].ravel() for each in (outputs, *others)]).astype(np.float64)
            if words := metrics.blindness(np.resize(values, max(len(values), metrics.SHORT_ROW))):
                if words == "constant" and not self.recipe.samples:
                    blind.setdefault(name, words)
            elif np.isfinite(values).all():
                typical[name] = float(np.sqrt(np.mean(values**2)))
        return typical


def choice_made(selection: Selection, results: Arrays) -> Choice:
    chosen, scores = results.get(selection.chosen), results.get(selection.scores)
    if chosen is not None and scores is not None:
        if chosen.ndim < scores.ndim:
            chosen = np.expand_dims(chosen, selection.axis)
        chosen, scores = (np.moveaxis(each, selection.axis, -1) for each in (chosen, scores))
        scores = scores.astype(np.float32) * (1 if selection.largest else -1)
    return Choice(selection.op, selection.indices, selection.followers, chosen, scores, selection.axis)
