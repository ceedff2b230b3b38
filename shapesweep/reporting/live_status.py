"""Each precision's verdict as soon as it is known, on stderr."""

from __future__ import annotations

import threading
from collections import Counter

from shapesweep.judge.trials import Trial, judge
from shapesweep.reporting.progress import Progress
from shapesweep.shapes import text
from shapesweep.shapes.axes import Signature
from shapesweep.shapes.profiles import Profile
from shapesweep.store.sweeps import Lane, Plan
from shapesweep.store.trials import Attempt

_MOST = 8  # Settled verdicts for one precision.


def builds(name: str, signature: Signature, profile: Profile) -> str:
    return f"{name}: builds{_span(signature, profile)} (provisional)"


def _span(signature: Signature, profile: Profile) -> str:
    return f" for {text.span_text(signature, *profile.box)}" if signature.axes else ""


class LiveStatus:
    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._plan, self._progress = plan, progress
        self._told: Counter[tuple[str, str]] = Counter()
        self._passed: set[str] = set()
        self._lock = threading.Lock()

    def name(self, backend: str, precision: str) -> str:
        several = len({lane.backend for lane in self._plan.lanes}) > 1
        return f"{precision} on {backend}" if several else precision

    def so_far(self, attempt: Attempt) -> None:
        """For an attempt that is still under way. Each status is told once for a precision."""
        trial, name = judge([attempt], self._plan), self.name(attempt.backend, attempt.precision)
        if trial.status == "built":
            self._tell(name, "built", 1, builds(name, self._plan.signature, trial.profile))
            return
        shapes = trial.points("verified" if trial.status == "verified" else trial.status)
        where = f" at {text.counted(len(shapes), 'shape')} so far" if shapes else ""
        self._tell(
            name,
            trial.status,
            1,
            f"{name}: {trial.status}{where}{_span(self._plan.signature, trial.profile)} (provisional)",
        )

    def settled(self, trial: Trial, confirmed: bool, fits: bool = True) -> None:
        name, span = (
            self.name(trial.attempt.backend, trial.attempt.precision),
            _span(self._plan.signature, trial.profile),
        )
        if trial.failed:
            words = f"{trial.status} ({trial.cause}){span}"
        elif not fits:
            words = f"takes {text.size_text(trial.memory or 0)}{span}, which is over --memory"
        elif trial.status == "built":
            words = f"builds{span}; accuracy was not checked"
        else:
            shapes = text.counted(len(trial.points("verified")), "shape")
            words = f"verified at {shapes}{span} ({'confirmed' if confirmed else 'provisional'})"
        self._tell(name, "settled", _MOST, f"{name}: {words}")
        if fits and not trial.failed:
            self._passed.add(name)

    def withdrawn(self, lane: Lane, reason: str) -> None:
        """For a precision with no safe profile, of which one was told as passing."""
        if (name := self.name(lane.backend, lane.precision)) in self._passed:
            self._tell(name, "withdrawn", 1, f"{name}: not safe after all, as {reason}")

    def _tell(self, name: str, kind: str, most: int, line: str) -> None:
        with self._lock:
            self._told[name, kind] += 1
            if self._told[name, kind] <= most:
                # The first build is told as soon as it is saved, which may be before its trial begins.
                (self._progress.tell_once if kind == "built" else self._progress.tell)(line)
