"""A fault that a finer precision shows plainly can hide under the gate of a coarser one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from shapesweep.analysis.arithmetic import GATES
from shapesweep.shapes.profiles import Point
from shapesweep.store.trials import Attempt, Measurement, Probe

if TYPE_CHECKING:
    from shapesweep.analysis.verdicts import Trial

_ALIKE = 1.5  # Two errors within this ratio are taken for the same.
_STANDS_OUT = 2  # Times the noise. A smaller error may be alike by chance.


class Mismatches:
    """Where the engines of a sweep were wrong, and by how much."""

    def __init__(self, trials: Iterable[Trial]) -> None:
        self._errors: dict[tuple[str, Point, str], list[tuple[Trial, Measurement]]] = defaultdict(list)
        for trial in (each for each in trials if each.cause == "mismatch"):
            for probe in (probe for probe, status in trial.probes if status == "inaccurate"):
                self._errors[trial.attempt.backend, probe.point, probe.case] += [
                    (trial, each)
                    for each in probe.measurements
                    if trial.gate.output_status(each) == "inaccurate"
                ]

    def marked(self, trial: Trial) -> list[Attempt] | None:
        """Its attempts, if it has another trial's fault. That is then blamed wherever the output's error stands out."""
        sources = {} if trial.failed or not self._errors else dict(self._sources(trial))

        def mark(probe: Probe) -> Probe:
            measurements = (
                replace(each, shared_with=sources.get(each.output, "")) if _stands_out(each) else each
                for each in probe.measurements
            )
            return replace(probe, measurements=tuple(measurements))

        return [replace(a, probes=tuple(map(mark, a.probes))) for a in trial.attempts] if sources else None

    def _sources(self, trial: Trial) -> Iterator[tuple[str, str]]:
        """Each output that is off by as much as in a finer precision on the same data, with that other trial."""
        for probe, _ in trial.probes:
            for other, wrong in self._errors.get((trial.attempt.backend, probe.point, probe.case), ()):
                finer = GATES[other.gate.precision] < GATES[trial.gate.precision]
                alike = any(_alike(each, wrong) and _stands_out(each) for each in probe.measurements)
                if finer and alike and trial.gate.tolerance(wrong.output) is None:
                    yield wrong.output, other.id


def _alike(found: Measurement, wrong: Measurement) -> bool:
    return found.output == wrong.output and wrong.error / _ALIKE < found.error < wrong.error * _ALIKE


def _stands_out(found: Measurement) -> bool:
    return found.noise is not None and not found.blind and found.error > _STANDS_OUT * found.noise
