"""The regression set: every failing sequence of a folder, and whether an engine has been cleared of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from shapesweep.judge import policy
from shapesweep.judge.evidence import Seen
from shapesweep.judge.gates import CHAOTIC, FAILING, Ruling
from shapesweep.judge.trials import Trial
from shapesweep.measure.metrics import RANDOM, WORST, distance
from shapesweep.shapes.profiles import Box, volume
from shapesweep.store.trials import Call, Calls, Measurement

# `masked`: it passed a replay that could not have shown the fault. `skipped`: the reference could not make the call.
Outcome = Literal["cleared", "owed", "masked", "skipped", "failed"]


@dataclass(frozen=True)
class Regression:
    """A call that failed in `trial`. If its `sequence` may have mattered, that must be replayed on a fresh context.

    One that came and went can pass by luck, so it must pass many `times`.
    """

    trial: Trial
    seen: Seen
    sequence: Calls = ()
    times: int = field(default=1, compare=False)  # Each profile shares them out in its own way.

    @property
    def call(self) -> Call:
        return self.seen.call

    def sequence_in(self, box: Box) -> Calls:
        """Nothing if a profile cannot take all of it. It still owes the last call."""
        return self.sequence if all(box.holds(each.point) for each in self.sequence) else ()


def of(trials: Iterable[Trial]) -> list[Regression]:
    found = []
    for trial in (each for each in trials if each.decision.witnesses):
        by_call = {each.call: each for each in reversed(trial.decision.witnesses)}
        times = policy.REPLAYS if trial.by_luck else 1
        found += [Regression(trial, each, times=times) for each in by_call.values()]
        if not trial.lane.stateless and not trial.decision.plain:
            found += [Regression(trial, by_call[calls[-1]], calls) for calls in trial.failing_sequences]
    return found


def replays(regression: Regression, trial: Trial) -> list[Seen]:
    sequence = regression.sequence_in(trial.profile.box)
    made = trial.evidence.of(regression.call)
    return [each for each in made if not sequence or not each.rulings or each.history == sequence]


def outcome(regression: Regression, trial: Trial) -> Outcome:
    """For a trial whose profile holds the failing shape."""
    made = replays(regression, trial)
    if not made:
        return "owed"
    if trial.shapes[regression.call.point] in FAILING:
        return "failed"
    if any(each.status in FAILING and not _is_only_rounding(regression, each) for each in made):
        return "masked"
    if any(each.status == "invalid" or (each.rulings and _shows(regression, each, trial)) for each in made):
        return "cleared" if len(made) >= regression.times else "owed"
    return "masked" if any(each.rulings for each in made) else "skipped"


def _is_only_rounding(regression: Regression, replay: Seen) -> bool:
    """Of a replay that fresh draws excused. Each output must be near its gate, and far nearer than where it failed."""
    before = {
        found.output: distance(found)
        for found, ruling in regression.seen.outputs
        if ruling.status == "inaccurate" and not found.nonfinite
    }
    return regression.times == 1 and all(
        ruling.rule == "near" and policy.CLEAR * distance(found) < before.get(found.output, WORST)
        for found, ruling in replay.outputs
        if ruling.status == "inaccurate"
    )


def _shows(regression: Regression, replay: Seen, trial: Trial) -> bool:
    """Whether a replay that did not fail could have shown the fault. Any can show a crash or a NaN."""
    now = {found.output: (found, ruling) for found, ruling in replay.outputs}

    def could(wrong: Measurement, was: Ruling) -> bool:
        found, ruling = now.get(wrong.output, (None, None))
        if found is None or ruling is None or wrong.nonfinite:
            return found is not None
        if ruling.blind in (CHAOTIC, RANDOM):
            return bool(wrong.wrong_shape) and wrong.output in trial.gate.sized
        limits = (each.gate.limit(wrong.output) or 0 for each in (trial, regression.trial))
        if was.rule in ("broken", "lost_mask") or next(limits) <= next(limits):
            return True
        measures = ("error", "peak", "spread")
        return any(policy.CLEAR * getattr(found, each) < getattr(wrong, each) for each in measures)

    return all(could(*pair) for pair in regression.seen.outputs if pair[1].status == "inaccurate")


def middling(calls: Sequence[Call]) -> Call:
    """The one of middle size, which stands for an ordinary request after a suspect first call."""
    return sorted(calls, key=lambda call: volume(call.point))[len(calls) // 2]
