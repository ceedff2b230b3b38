"""Each precision's verdict as soon as it is known, on stderr."""

from __future__ import annotations

import threading
from collections import Counter

from shapesweep.analysis import verdicts
from shapesweep.analysis.arithmetic import GATES
from shapesweep.analysis.verdicts import Trial
from shapesweep.reporting.progress import Progress
from shapesweep.shapes import text
from shapesweep.shapes.axes import Signature
from shapesweep.shapes.profiles import Profile
from shapesweep.store.sweeps import Plan
from shapesweep.store.trials import Attempt

_MOST = 8  # Settled verdicts for one precision.


def builds(name: str, signature: Signature, profile: Profile) -> str:
    return f"{name}: builds{_span(signature, profile)} (provisional)"


def _span(signature: Signature, profile: Profile) -> str:
    return f" for {text.span_text(signature, *profile.box)}" if signature.axes else ""


class Bulletins:
    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._plan, self._progress = plan, progress
        self._told: Counter[tuple[str, str]] = Counter()
        self._ever_right: dict[
            tuple[str, str], bool
        ] = {}  # By backend and the precision that it is judged as.
        self._lock = threading.Lock()

    def name(self, backend: str, precision: str) -> str:
        several = len({lane.backend for lane in self._plan.lanes}) > 1
        return f"{precision} on {backend}" if several else precision

    def so_far(self, attempt: Attempt) -> None:
        """For an attempt that is still under way. Each status is told once for a precision."""
        trial, name = verdicts.judge([attempt], self._plan), self.name(attempt.backend, attempt.precision)
        self._note(trial)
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

    def settled(self, trial: Trial, confirmed: bool) -> None:
        name, span = (
            self.name(trial.attempt.backend, trial.attempt.precision),
            _span(self._plan.signature, trial.profile),
        )
        self._note(trial)
        if trial.failed:
            words = f"{trial.status} ({trial.cause}){span}"
        elif trial.status == "built":
            words = f"builds{span}; accuracy was not checked"
        else:
            shapes = text.counted(len(trial.points("verified")), "shape")
            standing = self._doubt(trial) or ("confirmed" if confirmed else "provisional")
            words = f"verified at {shapes}{span} ({standing})"
        self._tell(name, "settled", _MOST, f"{name}: {words}")

    def _note(self, trial: Trial) -> None:
        key, right = (trial.attempt.backend, trial.gate.precision), bool(trial.points("verified"))
        if right or trial.cause == "mismatch":
            with self._lock:
                self._ever_right[key] = right or self._ever_right.get(key, False)

    def _doubt(self, trial: Trial) -> str:
        """The summary may count a finer precision's fault against this one."""
        with self._lock:
            wrong = [key for key, right in self._ever_right.items() if not right]
        for backend, precision in wrong:
            if backend == trial.attempt.backend and GATES[precision] < GATES[trial.gate.precision]:
                return f"provisional, as rounding may hide the fault that {precision} shows"
        return ""

    def _tell(self, name: str, kind: str, most: int, line: str) -> None:
        with self._lock:
            self._told[name, kind] += 1
            if self._told[name, kind] <= most:
                self._progress.tell(line)
