"""Is the fault in the engine, or in the application around it?"""

from __future__ import annotations

import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from shapesweep.comparison import Application
from shapesweep.comparison.blame import blame
from shapesweep.comparison.engines import Scene, check_engine
from shapesweep.comparison.results import EngineCheck, Search, Suspect
from shapesweep.errors import MachineError, UsageError
from shapesweep.inputs import info
from shapesweep.inputs.samples import Pixels
from shapesweep.isolation.host import Host, cores
from shapesweep.isolation.workers import Failed
from shapesweep.judge import causes
from shapesweep.judge.gates import FAILING, Gate
from shapesweep.judge.policy import LIMITS
from shapesweep.options import Options, check_outputs, read
from shapesweep.options.read import PathLike
from shapesweep.reporting.terminal import wrapped
from shapesweep.shapes import text
from shapesweep.store.trials import Measurement

_SECONDS = 120.0
_MEASURED = ("output", "error", "peak", "max_abs", "cosine", "nonfinite", "channel")


@dataclass(frozen=True, repr=False)
class Comparison:
    """`verdict` is `match`, `application`, `engine` or `unknown`. Printing it gives the summary."""

    verdict: str
    reason: str
    suspects: tuple[Suspect, ...]
    outputs: tuple[Measurement, ...]
    engines: tuple[EngineCheck, ...]
    gate: Gate
    slips_tried: int
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return self.verdict == "match"

    def document(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "verdict": self.verdict,
            "reason": self.reason,
            "suspects": list(map(vars, self.suspects)),
            "precision": self.gate.precision,
            "outputs": list(map(self._output_data, self.outputs)),
            "engines": list(map(vars, self.engines)),
            "slips_tried": self.slips_tried,
            "notes": list(self.notes),
        }

    def _output_data(self, found: Measurement) -> dict[str, Any]:
        ruling = self.gate.rule(found)
        measured = {name: getattr(found, name) for name in _MEASURED}
        return {"status": ruling.status, "tolerance": ruling.gate, "noise": ruling.noise, **measured}

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self.reason}"]
        lines += [
            f"  {'or ' if index else ''}{each.tensor}: {each.description} (reproduced to {each.error:.1e})"
            for index, each in enumerate(self.suspects)
        ]
        lines += ["", f"Against the reference, judged as {self.gate.precision}:"]
        for each in self.outputs:
            broken = each.wrong_shape or (each.nonfinite and f"{each.nonfinite:,} values are NaN or infinite")
            found = str(broken or f"error {each.error:.1e}, largest difference {each.max_abs:.2g}")
            ruling = self.gate.rule(each)
            if ruling.noise is not None:
                found += f", noise {ruling.noise:.1e}"
            if each.channel:
                found += f", off in {each.channel}"
            lines.append(f"  {each.output}: {ruling.status} ({found})")
        if self.notes:
            lines += ["", *self.notes]
        return "\n".join(wrapped(line, hanging="    ") for line in lines)

    __repr__ = __str__


def compare(
    model: PathLike,
    *,
    inputs: Any,
    outputs: Any,
    engine: PathLike | None = None,
    shape: text.ShapeLike | None = None,
    partial: bool = False,
    **options: Any,
) -> Comparison:
    """Judges the `outputs` that an application got from the `inputs` that it meant: files, or `NAME=FILE`.

    The other keywords are those of `run`: precision, tolerance, atol, ignore_output, backend, target, plugin,
    mean, std, timeout and time_budget. Raises UsageError for files that do not fit the model.
    """
    chosen = Options.of({"model": model, **options})
    if len(chosen.precision) > 1 or len(chosen.backend) > 1:
        raise UsageError("compare takes one --precision and one --backend: the application's.")
    if engine is not None and not Path(engine).is_file():
        raise UsageError(f"The engine file {engine} does not exist.")
    model_info = info.read(chosen.model)
    check_outputs(chosen.tolerances, [each.name for each in model_info.outputs])
    sizes = model_info.signature.read(text.resolve(shape, model_info.signature)) if shape else {}
    stated = options.get("mean") is not None or options.get("std") is not None
    given, got = ([os.fspath(each) for each in read.many(files)] for files in (inputs, outputs))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        host = stack.enter_context(closing(Host(scratch, chosen.stage_seconds)))
        try:
            memory = psutil.virtual_memory().available // 2
            worker = stack.enter_context(
                host.worker(Application)(model_info, host.scratch, chosen.atol, cores(), memory)
            )
            pixels = Pixels(chosen.mean, chosen.std) if stated else None
            sizes, stored = worker.service.feed(given, pixels, sizes)
            notes = worker.service.read(got, partial)
        except Failed as failed:
            said = causes.diagnose(failed.failure).message
            raise UsageError(f"The reference cannot run {chosen.model} on these inputs: {said}") from None
        scene = Scene(host, chosen, model_info, worker, model_info.signature.point(sizes), stored)
        try:
            return _judge(scene, Path(engine).absolute() if engine else None, notes)
        except Failed as failed:
            raise MachineError(f"The reference failed while input mistakes were tried. {failed}") from None


def _judge(scene: Scene, engine: Path | None, notes: list[str]) -> Comparison:
    options, patience = scene.options, scene.application.patience
    stated = next(iter(options.precision), scene.model.native)
    gate = Gate(options.tolerances, stated or "fp32")
    measured = scene.measure(gate.precision)
    statuses = {gate.output_status(each) for each in measured}
    if not statuses & {"verified", "inaccurate"}:
        why = "; ".join(f"'{each.output}' is {each.blind or 'ignored'}" for each in measured)
        raise UsageError(
            f"A match would prove nothing, as in the reference {why}. Use another input or output."
        )
    matches = "inaccurate" not in statuses
    seconds = options.time_budget or _SECONDS
    search: Search = scene.application.within(seconds + patience).search(gate, seconds)
    engines = []
    if engine or not (matches or search.suspects):
        engines.append(check_engine(scene, gate.precision, engine))
        if not engine and not stated and engines[0].status == "verified":
            engines.append(check_engine(scene, "fp16", None))
    # With no precision stated, the rounding of a right fp16 engine must not be taken for a fault.
    half = Gate(options.tolerances, "fp16")
    errors = [each.error for each in engines if each.status == "inaccurate"]
    doubted = (errors or not matches) and all(e is not None and e <= LIMITS["fp16"] for e in errors)
    unsure = doubted and not stated and not search.suspects
    if unsure and "inaccurate" not in map(half.output_status, scene.measure("fp16")):
        notes.append(
            "The difference is within what fp16 rounding gives. If the engine is fp16, give --precision fp16."
        )
    verdict, reason = blame(matches, search, engines)
    if verdict == "match":
        hidden = scene.application.service.invisible(gate)
        notes += [f"This input would look the same if {words}. Try a colour photograph." for words in hidden]
    notes += _caveats(verdict, search, engines)
    return Comparison(
        verdict, reason, search.suspects, tuple(measured), tuple(engines), gate, search.tried, tuple(notes)
    )


def _caveats(verdict: str, search: Search, engines: list[EngineCheck]) -> list[str]:
    notes = []
    if search.cut_short:
        notes.append(f"Not every mistake was tried: {search.cut_short} after {search.tried}.")
    for each in engines:
        if each.given and each.status == "not_run" and verdict != "unknown":
            notes.append(f"The engine was not run: {each.message.rstrip('.')}.")
        elif each.given and each.status == "verified" and (search.suspects or verdict == "match"):
            notes.append(f"The engine is right on this input, with an error of {each.error:.1e}.")
        elif each.status in FAILING and verdict == "application":
            notes.append(
                f"An engine built in {each.precision} is wrong here, in another way. "
                f"If yours is {each.precision}, say so with --precision."
            )
    if verdict == "application" and not search.suspects and not engines[0].given:
        notes.append(
            "The application's own engine may still be wrong, if it was built otherwise. Give it as --engine."
        )
    return notes
