"""What a lane's trials show about the order of calls: harmful first shapes, and wrong numbers that did not repeat."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shapesweep.analysis.verdicts import Trial
from shapesweep.shapes.profiles import Box
from shapesweep.store.trials import Calls

MOST_BOXES = 6  # With more regions of harmful shapes than this, leaving them out is no cure.
_MOST_LEADS = 16


def harmful(trials: Iterable[Trial]) -> dict[Box, Trial]:
    """The regions of shapes that spoil a context, each with a trial that shows it. None lies inside another."""
    found = {trial.call_order.harmful: trial for trial in trials if trial.call_order}
    return {
        box: trial
        for box, trial in sorted(found.items(), key=lambda pair: pair[0])
        if not any(other != box and other.covers(box) for other in found)
    }


def leads(trials: Iterable[Trial]) -> dict[Calls, Trial]:
    """The sequences that ended in wrong numbers once, and not when they were run again. The shortest first."""
    found = {calls: trial for trial in trials for calls in trial.leads}
    return dict(sorted(found.items(), key=lambda pair: (len(pair[0]), pair[0]))[:_MOST_LEADS])


def held(box: Box, sequences: Iterable[Calls]) -> list[Calls]:
    return [calls for calls in sequences if all(box.holds(call.point) for call in calls)]


def unreplayed(trial: Trial, sequences: Iterable[Calls]) -> Sequence[Calls]:
    """Those that its profile holds, and that its engine has not been put through."""
    due = held(trial.profile.box, sequences)
    return [calls for calls in due if not any(own[: len(calls)] == calls for own in trial.sequences)]
