"""What broke and what was mended between two runs. A is the baseline, and B is judged against it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shapesweep.analysis.findings import Findings
from shapesweep.analysis.pairing import LaneResults, Outcome, Shapes, built, shared_outcomes
from shapesweep.judge.gates import FAILING
from shapesweep.judge.trials import Trial
from shapesweep.shapes.text import counted

GROWTH = 2  # An error has grown when it rises by this factor, to beyond what right engines have.

REGRESSIONS = (
    "stopped_building",
    "started_failing",
    "shape_failed",
    "error_grew",
    "range_shrank",
    "unchecked",
    "precision_lost",
)


@dataclass(frozen=True)
class Change:
    """`subject` is a profile or a shape. A change to a range stands for `count` shapes, and names one."""

    kind: str
    precision: str
    backend_a: str
    backend_b: str
    subject: str
    message: str
    count: int = 1


@dataclass(frozen=True)
class Row:
    """A shape that both runs put through an engine. An error is None where there is no finite one."""

    precision: str
    backend_a: str
    backend_b: str
    shape: str
    status_a: str
    status_b: str
    error_a: float | None
    error_b: float | None
    change: str = ""


@dataclass
class Differences:
    """`not_compared` is what A showed and B says nothing about. `compared` counts what both speak of."""

    changes: list[Change] = field(default_factory=list)
    shapes: list[Row] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    environment: dict[str, tuple[str, str]] = field(default_factory=dict)
    compared: dict[str, int] = field(default_factory=lambda: {"profiles": 0, "shapes": 0, "verdicts": 0})


def between(pairs: Sequence[tuple[LaneResults, LaneResults]]) -> Differences:
    found = Differences()
    for a, b in pairs:
        _Pair(a, b, found).compare()
        ours, theirs = _environment(a), _environment(b)
        for name in {**ours, **theirs}:
            values = (ours.get(name, ""), theirs.get(name, ""))
            if values[0] != values[1]:
                taken = found.environment.get(name, values) != values
                found.environment[f"{name} ({label(a, b)})" if taken else name] = values
    return found


def lane_text(precision: str, *backends: str) -> str:
    return f"{precision} on {' against '.join(dict.fromkeys(backends))}"


def label(a: LaneResults, b: LaneResults) -> str:
    return lane_text(a.lane.precision, a.lane.backend, b.lane.backend)


def _environment(side: LaneResults) -> dict[str, str]:
    plan, lane = side.findings.plan, side.lane
    swept = ("min", "opt", "max", "dim", "precision", "backend", "target", "grid", "like")
    return {
        "backend": lane.backend,
        "version": lane.version,
        "target": lane.target,
        "gpu": side.target.gpu,
        "driver": lane.driver,
        "typing": lane.typing,
        "mode": ", ".join(sorted({trial.attempt.mode for trial in side.trials} - {""})),
        "model digest": plan.digest[:12],
        **plan.environment,
        **{f"--{name.replace('_', '-')}": _plain(v) for name, v in plan.options.items() if name not in swept},
    }


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={_plain(item)}".removeprefix("=") for name, item in value.items())
    return ",".join(map(_plain, value)) if isinstance(value, (list, tuple)) else str(value)


def lost_precision(side: LaneResults, other: Findings) -> Change | None:
    """A precision that worked in A, and that B asked for but its backend does not have."""
    said = (other.plan.not_swept or {}).get(side.lane.precision)
    if said is None or not side.target.profiles:
        return None
    backends = (side.lane.backend, other.plan.lanes[0].backend)
    return Change("precision_lost", side.lane.precision, *backends, "every profile", said.rstrip("."))


def _why(trial: Trial) -> str:
    return f"trial {trial.id} is {trial.status}{' (flaky)' if trial.flaky else ''}: {trial.message}"


def _grew(before: Outcome, after: Outcome) -> tuple[str, float, float] | None:
    """The output that grew the most, if any left the noise."""
    grown = [
        (name, before.errors[name], error)
        for name, error in after.errors.items()
        if name in before.errors and error > max(GROWTH * before.errors[name], after.limits[name])
    ]
    return max(grown, key=lambda each: each[2], default=None)


def _shape_change(before: Outcome, after: Outcome) -> tuple[str, str]:
    if before.status not in FAILING and after.status in FAILING:
        return "shape_failed", f"was {before.status}, and is {after.status}"
    if before.status in FAILING and after.status == "verified":
        return "shape_mended", f"was {before.status}, and is verified"
    if grown := _grew(before, after):
        return "error_grew", f"the error of '{grown[0]}' grew from {grown[1]:.1e} to {grown[2]:.1e}"
    if fallen := _grew(after, before):
        return "error_fell", f"the error of '{fallen[0]}' fell from {fallen[2]:.1e} to {fallen[1]:.1e}"
    return "", ""


class _Pair:
    def __init__(self, a: LaneResults, b: LaneResults, found: Differences) -> None:
        self._a, self._b, self._found = a, b, found
        self._names = (a.lane.precision, a.lane.backend, b.lane.backend)

    def compare(self) -> None:
        self._profiles()
        self._shapes()
        self._ranges()

    def _change(self, kind: str, subject: str, message: str, count: int = 1) -> None:
        self._found.changes.append(Change(kind, *self._names, subject, message, count))

    def _leave(self, words: str) -> None:
        self._found.not_compared.append(f"{label(self._a, self._b)}: {words}")

    def _profiles(self) -> None:
        ours, theirs = self._a.by_profile, self._b.by_profile
        shared = [profile for profile in ours if profile in theirs]
        self._found.compared["profiles"] += len(shared)
        for profile in shared:
            if change := self._profile_change(ours[profile], theirs[profile]):
                self._change(change[0], self._a.profile_text(profile), change[1])
        if missing := len(ours) - len(shared):
            self._leave(
                f"B did not try {missing} of A's {counted(len(ours), 'profile')}. `run --like` repeats them."
            )
        if failed := [trial for profile, trial in theirs.items() if profile not in ours and trial.failed]:
            words = f"{counted(len(failed), 'profile')} that A did not try failed in B; {_why(failed[0])}"
            self._leave(words)

    def _profile_change(self, before: Trial, after: Trial) -> tuple[str, str] | None:
        if built(before) and not built(after):
            return "stopped_building", _why(after)
        if built(after) and not built(before):
            return "started_building", f"but {_why(after)}" if after.failed else f"in A, {_why(before)}"
        ran = before.status == "verified" or before.points("inconclusive", "ignored")
        if after.failed and not before.failed and ran:
            return "started_failing", _why(after)
        if after.failed and not before.failed:
            self._leave(f"a profile that never ran in A fails in B; {_why(after)}")
        # A failure is mended only if B passed at the very shapes where A failed.
        passed = set(map(self._b.shapes, after.points("verified")))
        if (
            before.failed
            and passed
            and not after.failed
            and passed >= set(map(self._a.shapes, before.points(*FAILING)))
        ):
            return "stopped_failing", f"in A, {_why(before)}"
        return None

    def _shapes(self) -> None:
        gravest_first = ("shape_failed", "error_grew", "shape_mended", "error_fell", "")
        shared = shared_outcomes(self._a, self._b)
        for shapes, pairs in sorted(shared.items()):
            judged = [(*_shape_change(*pair), *pair) for pair in pairs]
            kind, words, before, after = min(
                judged,
                key=lambda each: (gravest_first.index(each[0]), -max(each[2].gravity, each[3].gravity)),
            )
            subject = self._a.text(shapes)
            self._found.shapes.append(
                Row(*self._names, subject, before.status, after.status, before.error, after.error, kind)
            )
            if kind:
                self._change(kind, subject, words)
        self._found.compared["shapes"] += len(shared)
        ran = {shapes for shapes, _ in self._a.outcomes}
        if missing := len(ran - shared.keys()):
            self._leave(f"B did not run {missing} of the {counted(len(ran), 'shape')} that A ran.")
        elif not ran:
            who = "A ran no engine" if self._b.outcomes else "neither run ran an engine"
            self._found.notes.append(f"{label(self._a, self._b)}: {who}, so accuracy was not compared.")

    def _ranges(self) -> None:
        groups: dict[str, list[tuple[Shapes, str]]] = defaultdict(list)
        asked = sorted({*self._a.candidates(), *self._b.candidates()})
        for shapes in asked:
            for kind, words in self._range_change(shapes):
                groups[kind].append((shapes, words))
        for kind, members in groups.items():
            shapes, words = members[0]
            share = f"{len(members)} of the {counted(len(asked), 'shape')} looked at"
            if kind:
                self._change(kind, self._a.text(shapes), f"{words} ({share})", len(members))
            else:
                self._leave(
                    f"{share} work in A and have no verdict in B, such as {self._a.text(shapes)}: {words}."
                )

    def _range_change(self, shapes: Shapes) -> Iterator[tuple[str, str]]:
        """The kind is empty for a shape that B leaves open."""
        before, after = self._a.verdict(shapes), self._b.verdict(shapes)
        fits = None not in (self._a.point(shapes), self._b.point(shapes))
        if fits and "unknown" not in (before.verdict, after.verdict):
            self._found.compared["verdicts"] += 1
        words = f"was {before.verdict}, and is {after.verdict}"
        if before.usable and not after.usable:
            lost = after.verdict == "unsafe" or self._b.failed_at(shapes)
            yield ("range_shrank", f"{words}: {after.reason}") if lost else ("", after.reason)
        elif after.usable and not before.usable and (before.verdict == "unsafe" or self._a.failed_at(shapes)):
            if self._a.disproved_by(after, shapes):
                yield "range_grew", words
        elif (before.verdict, after.verdict) == ("safe", "builds"):
            yield (
                "unchecked",
                f"was safe, and now only builds: {self._b.lane.cannot_run or after.reason}".rstrip("."),
            )
        elif (before.verdict, after.verdict) == ("builds", "safe"):
            yield "checked", "only built, and is now safe"
