"""A fault that a finer precision shows at every shape can hide under the gate of a coarser one.

Such a fault counts against all engines of the coarser precision or against none, so it leaves nothing to search for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from shapesweep.analysis.arithmetic import GATES
from shapesweep.shapes.profiles import Point
from shapesweep.store.trials import Attempt, Measurement, Probe

if TYPE_CHECKING:
    from shapesweep.analysis.verdicts import Trial

_ALIKE = 1.5  # Two errors within this ratio are taken for the same.
_STANDS_OUT = 2  # Times the noise. A smaller error may be alike by chance.


class _Output(NamedTuple):
    backend: str
    precision: str
    name: str


_Seen = dict[tuple[Point, str], Measurement]


class SharedFaults:
    """The outputs that are mostly off by as much as in a finer precision, where they are always wrong."""

    def __init__(self, trials: Iterable[Trial]) -> None:
        seen: dict[_Output, _Seen] = defaultdict(dict)
        blamed: dict[_Output, Trial] = {}
        right: set[_Output] = set()
        limits: dict[_Output, float] = {}
        for trial in trials:
            for probe, each in ((p, found) for p, _ in trial.probes for found in p.measurements):
                key = _Output(trial.attempt.backend, trial.attempt.precision, each.output)
                seen[key][probe.point, probe.case], limits[key] = each, GATES[trial.gate.precision]
                status = trial.gate.output_status(each)
                if status == "verified":
                    right.add(key)
                elif status == "inaccurate" and trial.cause == "mismatch":
                    blamed.setdefault(key, trial)
        self._sources = {
            coarse: trial.id
            for fine, trial in blamed.items()
            if fine not in right and trial.gate.tolerance(fine.name) is None
            for coarse in right
            if (coarse.backend, coarse.name) == (fine.backend, fine.name)
            and limits[fine] < limits[coarse]
            and _mostly_alike(seen[coarse], seen[fine])
        }

    def marked(self, trial: Trial) -> list[Attempt] | None:
        """Its attempts, if it passed only because rounding hides another trial's fault."""
        lane = trial.attempt.backend, trial.attempt.precision
        sources = {key.name: source for key, source in self._sources.items() if key[:2] == lane}
        if trial.failed or not sources:
            return None
        return [replace(a, probes=tuple(_marked(each, sources) for each in a.probes)) for a in trial.attempts]


def _marked(probe: Probe, sources: Mapping[str, str]) -> Probe:
    measurements = (replace(each, shared_with=sources.get(each.output, "")) for each in probe.measurements)
    return replace(probe, measurements=tuple(measurements))


def _mostly_alike(coarse: _Seen, fine: _Seen) -> bool:
    alike = [
        found.noise is not None
        and found.error > _STANDS_OUT * found.noise
        and fine[call].error / _ALIKE < found.error < fine[call].error * _ALIKE
        for call, found in coarse.items()
        if call in fine and not found.blind
    ]
    return 2 * sum(alike) > len(alike)
