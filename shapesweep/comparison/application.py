"""An application's output in a worker: judged against the reference, and against what each mistake would give."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shapesweep.backends.protocol import Refusal
from shapesweep.comparison import dumps, input_mistakes, intended_inputs
from shapesweep.comparison.input_mistakes import Mistake, Pipeline
from shapesweep.comparison.output_mistakes import misreads
from shapesweep.comparison.results import Search, Suspect
from shapesweep.errors import UsageError
from shapesweep.inputs.data import Recipe, Sample
from shapesweep.inputs.info import ModelInfo
from shapesweep.inputs.samples import Pixels, savable
from shapesweep.judge import policy
from shapesweep.judge.gates import Gate
from shapesweep.measure import metrics, noise
from shapesweep.measure.matching import Expected
from shapesweep.measure.metrics import broken, needed
from shapesweep.measure.noise import Estimate
from shapesweep.shapes.cases import SAMPLE
from shapesweep.store.sweeps import Tolerances, Yardstick
from shapesweep.store.trials import Measurement
from shapesweep.sweep.services import stored
from shapesweep.sweep.services.reference import Reference, Run

# A mistake must come this many times closer to the application's output than the right answer does.
_CLOSER = 3
_CLOSER_WITHIN_GATE = 10
_EXACT = 1e-5  # Errors under this are all alike.
_COARSE = 0.2  # Of an output's usual size: digits cut off above this leave too little to compare.

Arrays = dict[str, np.ndarray]
Candidate = tuple[Mapping[str, Pipeline], Sequence[Mistake]]  # Mistakes, made alike in each of these inputs.


class Application:
    """Call `feed`, `read` and `use`, then the others."""

    def __init__(self, model: ModelInfo, folder: Path, atol: float, threads: int, memory: int) -> None:
        self._model, self._folder, self._atol = model, folder, atol
        self._files = {t.name: folder / f"input-{i}.npy" for i, t in enumerate(model.signature.inputs)}
        self._recipe = Recipe(model.signature, model.roles, samples=(Sample(self._files, {}),))
        self._reference = Reference(model, self._recipe, False, threads, memory)

    def feed(
        self, inputs: Sequence[str], pixels: Pixels | None, sizes: Mapping[str, int]
    ) -> tuple[dict[str, int], Path]:
        """Runs the reference on the input that was meant. Returns its axes' sizes, and the stored run."""
        signature = self._model.signature
        self._feeds, from_image = intended_inputs.read(
            inputs, self._recipe, pixels or Pixels(), sizes, self._folder
        )
        self._pixels = pixels or (Pixels() if from_image else None)
        self._sizes = signature.read(
            {
                n: tuple(map(int, a.ravel())) if signature.input(n).values else a.shape
                for n, a in self._feeds.items()
            }
        )
        for axis, size in sizes.items():
            if self._sizes[axis] != size:
                raise UsageError(f"--shape has {axis}={size}, but --inputs has {self._sizes[axis]}.")
        self._right = self._run(self._feeds, "right")
        return self._sizes, self._folder / "right"

    def use(self, yardstick: Yardstick) -> None:
        """Judges by this noise from now on, and stores it beside the right outputs."""
        self._yardstick = yardstick
        self._save(self._feeds)
        self._reference.add_noise(self._sizes, f"{SAMPLE}0", self._folder / "right", yardstick)
        self._noise = stored.read_noise(self._folder / "right", yardstick)

    def measure(self) -> list[Measurement]:
        """The application's outputs against the right ones."""
        return self.with_margins(self._measure(self._right, self._noise))

    def with_margins(self, measured: Sequence[Measurement]) -> list[Measurement]:
        """With how far coarser rounding moves the outputs that follow a choice, where that matters."""
        if not any(map(Gate(Tolerances(), self._yardstick.precision).needs_margin, measured)):
            return list(measured)
        jumps = self._reference.jumps(self._folder / "right", self._yardstick)
        return [replace(each, jump=jumps.get(each.output)) for each in measured]

    def read(self, outputs: Sequence[str], partial: bool) -> list[str]:
        """Takes the application's outputs. Returns what the user should know about them."""
        right = self._right.outputs
        ragged = {n for c in self._right.choices if c.scores is None for n in (*c.indices, *c.followers)}
        self._dumps = dumps.read_outputs(outputs, right, ragged, partial)
        notes = [dump.note for dump in self._dumps.values() if dump.note]
        for name, dump in self._dumps.items():
            want = right[name].ravel()[: dump.values.size].astype(np.float64)
            size = float(np.sqrt(np.mean(want**2))) if want.size else 0
            if right[name].dtype.kind == "f" and 0 < _COARSE * size < dump.step:
                raise UsageError(
                    f"'{name}' is printed to the nearest {dump.step:g}, and its values are about {size:.1g}. "
                    "Print more digits, as with %.9g."
                )
            if dump.partial:
                notes.append(
                    f"Only the first {dump.values.size:,} of the {right[name].size:,} values of '{name}' were compared."
                )
        if absent := [name for name in right if name not in self._dumps]:
            notes.append(f"Not given, so not compared: {', '.join(absent)}.")
        return notes

    def search(self, gate: Gate, seconds: float) -> Search:
        """The simplest mistakes that reproduce the output. Within the gate, the common ones are still tried."""
        measured = self.measure()
        wrong = not _passes(measured, gate)
        bound = _gap(measured, gate) / (_CLOSER if wrong else _CLOSER_WITHIN_GATE)
        if bound < _EXACT and not wrong:
            return Search()
        deadline, tried, seen = time.monotonic() + seconds, 0, {_digest(self._feeds)}
        found = self._misread(gate) if wrong else []
        for candidates in (self._singles(), self._pairs()):
            for ways, mistakes in candidates:
                if time.monotonic() > deadline:
                    return Search(_best(found), tried, f"--time-budget {seconds:g} ran out")
                if (wrong or mistakes[0].common) and (expected := self._mistaken(ways, mistakes, seen)):
                    tried += 1
                    measured = self._measure(expected)
                    if _gap(measured, gate) <= bound:  # Only a likely one is worth its own noise.
                        run = Run(self._sizes, f"{SAMPLE}0", *stored.read(self._folder / "mistaken"))
                        measured = self._measure(expected, self._reference.noise_of(run, self._yardstick))
                    telling = any(gate.output_status(m) == "verified" for m in measured)
                    if telling and _passes(measured, gate) and (error := _gap(measured, gate)) <= bound:
                        words = "; and ".join(each.words for each in mistakes)
                        found.append(Suspect(tuple(m.kind for m in mistakes), ", ".join(ways), words, error))
            if found or not wrong:
                break
        return Search(_best(found), tried)

    def invisible(self, gate: Gate) -> list[str]:
        """The mistakes of channels or layout that this input cannot show, as a grey image cannot show BGR."""
        gap, hidden = _gap(self.measure(), gate), {}
        for name, way in self._pipelines():
            for mistake in input_mistakes.singles(way):
                if mistake.common and mistake.kind in ("bgr", "layout") and mistake.kind not in hidden:
                    expected = self._mistaken({name: way}, [mistake], set())
                    same = expected and _gap(self._measure(expected), gate) <= gap + _EXACT
                    hidden[mistake.kind] = mistake.words if same and way.channels > 1 else ""
        return list(filter(None, hidden.values()))

    def feeds(self) -> Arrays:
        return self._feeds

    def files(self) -> dict[str, Path]:
        """The input that was meant, as a .npy file for each."""
        return self._save(self._feeds)

    def reproduces(self, outputs: Arrays, gate: Gate) -> bool:
        """Whether an engine's outputs are the application's, NaN for NaN."""
        for name, dump in self._dumps.items():
            if name not in outputs or (not dump.partial and outputs[name].shape != dump.values.shape):
                return False
            theirs = outputs[name].ravel()[: dump.values.size].astype(np.float64)
            if not np.array_equal(np.isfinite(theirs), np.isfinite(dump.values).ravel()):
                return False
        wide = {n: a.astype(np.float32) if a.dtype.kind == "V" else a for n, a in outputs.items()}
        return _passes(self._measure(Expected(wide, self._right.batch, typical=self._right.typical)), gate)

    def _save(self, feeds: Arrays) -> dict[str, Path]:
        for name, array in feeds.items():
            np.save(self._files[name], savable(array))
        return self._files

    def _run(self, feeds: Arrays, name: str) -> Expected:
        self._save(feeds)
        self._reference.produce(self._sizes, f"{SAMPLE}0", self._folder / name)
        return stored.read(self._folder / name)[1]

    def _measure(self, expected: Expected, known: Mapping[str, Estimate] | None = None) -> list[Measurement]:
        known, wanted, got = dict(known or {}), dict(expected.outputs), {}
        blind = dict(expected.blind)
        for name, dump in self._dumps.items():
            if dump.partial:
                wanted[name] = want = wanted[name].ravel()[: dump.values.size]
                blind[name] = blind.get(name) or metrics.blindness(want)
                if name in known:
                    known[name] = known[name].first(want.size)
            got[name] = dump.nearest_to(wanted[name])
        if any(dump.partial for dump in self._dumps.values()):
            expected = Expected(wanted, typical=expected.typical, blind=blind)
        found = noise.compare(got, expected, known, policy.SLICE_GATE, self._atol)
        return [each for each in found if each.output in got]

    def _pipelines(self) -> Iterator[tuple[str, Pipeline]]:
        """Each input that holds data, once for each way in which it may have been made."""
        for name, array in self._feeds.items():
            role = self._model.roles[name]
            if role.kind == "shape" or not array.size:
                continue
            ways = []
            if role.kind == "image" and array.ndim == 4:
                ways = input_mistakes.pipelines(array, role.axes[0] == 1, self._pixels)
            for way in ways or [Pipeline(array)]:
                yield name, way

    def _singles(self) -> Iterator[Candidate]:
        for name, way in self._pipelines():
            for mistake in input_mistakes.singles(way):
                yield {name: way}, [mistake]
        # One wrong typedef spoils every input of that type.
        data = {n: a for n, a in self._feeds.items() if self._model.roles[n].kind != "shape"}
        for dtype in dict.fromkeys(array.dtype for array in data.values()):
            alike = {name: Pipeline(array) for name, array in data.items() if array.dtype == dtype}
            if len(alike) > 1:
                for mistake in input_mistakes.singles(next(iter(alike.values()))):
                    yield alike, [mistake]

    def _pairs(self) -> Iterator[Candidate]:
        for name, way in self._pipelines():
            for pair in input_mistakes.pairs(way):
                yield {name: way}, pair

    def _mistaken(
        self, ways: Mapping[str, Pipeline], mistakes: Sequence[Mistake], seen: set[bytes]
    ) -> Expected | None:
        """The reference's outputs after these mistakes. None for inputs that were `seen`, or that it rejects."""
        with np.errstate(all="ignore"):
            feeds = self._feeds | {name: way.mistaken(mistakes) for name, way in ways.items()}
            if (digest := _digest(feeds)) in seen:
                return None
            seen.add(digest)
            try:
                return self._run(feeds, "mistaken")
            except Refusal:
                return None

    def _misread(self, gate: Gate) -> list[Suspect]:
        """A mistake in reading counts only if it accounts for every output that is wrong."""
        wrong = [m for m in self.measure() if gate.output_status(m) == "inaccurate"]
        errors: dict[tuple[str, str], list[float]] = {}
        for before in wrong:
            name = before.output
            with np.errstate(all="ignore"):
                for each in misreads(self._dumps[name].values.ravel(), self._right.outputs[name]):
                    got = replace(self._dumps[name], values=each.got).nearest_to(each.want)
                    after = metrics.measure(name, got, each.want)
                    telling = not metrics.blindness(each.want) and each.want.any()
                    if telling and _passes([after], gate) and needed(after) <= _gap([before], gate) / _CLOSER:
                        errors.setdefault((each.kind, each.words), []).append(needed(after))
        names = ", ".join(each.output for each in wrong)
        return [
            Suspect((kind,), names, words, max(own))
            for (kind, words), own in errors.items()
            if len(own) == len(wrong)
        ]


def _digest(feeds: Arrays) -> bytes:
    return hashlib.sha256(b"".join(array.tobytes() for array in feeds.values())).digest()


def _passes(measured: Sequence[Measurement], gate: Gate) -> bool:
    return all(gate.output_status(each) != "inaccurate" for each in measured)


def _gap(measured: Sequence[Measurement], gate: Gate) -> float:
    judged = [each for each in measured if gate.limit(each.output) is not None]
    return max((math.inf if broken(m) else needed(m) for m in judged), default=0.0)


def _best(found: Sequence[Suspect]) -> tuple[Suspect, ...]:
    """The closest, and those of other kinds that the output does not tell from it."""
    ranked = sorted(found, key=lambda each: max(each.error, _EXACT))
    kinds: dict[frozenset[str], Suspect] = {}
    for each in ranked:
        if each.error <= max(2 * ranked[0].error, _EXACT):
            kinds.setdefault(frozenset(each.slips), each)
    return tuple(kinds.values())
