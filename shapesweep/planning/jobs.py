"""What a worker is told to do, and what the planner knows when it chooses."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path

from shapesweep.judge.standing import Standing
from shapesweep.judge.trials import Trial
from shapesweep.shapes.profiles import Box, Point, Profile
from shapesweep.shapes.space import Space
from shapesweep.store import ids
from shapesweep.store.sweeps import Lane
from shapesweep.store.trials import Attempt, Calls


class Purpose(IntEnum):
    """Why a job is done. The greater goes first."""

    ROW = 0
    SEARCH = 1
    SIZING = 2
    HELP = 3  # Further processes that probe an engine.
    EXPERIMENT = 4
    RETRY = 5
    CLEARING = 6  # Calls that failed elsewhere since this engine was confirmed.
    CONFIRMATION = 7
    ASKED = 8


@dataclass(frozen=True)
class Job:
    """One attempt at a `trial`. `exactly` replaces the choice of probes, and each of `replays` is run just as it is.

    `suspects` are shapes that failed on other engines, and `owed` the very calls that did. Shapes in `harmful` spoiled
    them as a first call. With `reuses`, the trial's engine is not built again if it is still at hand.
    """

    trial: str
    lane: Lane
    profile: Profile
    purpose: Purpose = Purpose.ROW
    thorough: bool = False
    cached: bool = False
    suspects: tuple[Point, ...] = ()
    owed: Calls = ()
    exactly: Calls | None = None
    replays: tuple[Calls, ...] = ()
    harmful: tuple[Box, ...] = ()
    timed: tuple[Point, ...] = ()
    place: int = 0  # Among the profiles that were given whole.
    engine: Path | None = None  # One that is built already, whose profile at `index` is this one.
    index: int = 0
    reuses: bool = False
    experiment: str = ""
    specialization: str = ""  # In place of the option's.

    @property
    def key(self) -> tuple[str, str]:
        return self.trial, self.experiment

    def with_debts(self, standing: Standing) -> Job:
        """With the part of the regression set that its profile can take. An ordinary attempt gets no sequences."""
        calls, sequences = standing.debts(self.profile, self.place)
        replays = sequences if self.thorough else ()
        return replace(
            self, suspects=standing.suspects, owed=calls, replays=replays, harmful=tuple(standing.avoided)
        )


@dataclass(frozen=True)
class Limits:
    """`builds` is for each lane. The grid's `seconds` count from the last answer, and None is no limit."""

    mode: str = "auto"
    builds: int = 64
    seconds: float | None = None
    profiles: int = 4
    caches: bool = True
    keeps_engines: bool = False
    own_timeout: bool = False  # The user set it, so a time-out is a failure like any other.
    own_opt: bool = False
    workers: int = 1  # Jobs that may run side by side.


@dataclass(frozen=True)
class Track:
    """One lane of a sweep as it stands. `given` are its first profiles, and `exactly` the calls that some repeat.

    `made` counts this sweep's jobs by key and purpose, and `lost` are the trials whose kept engine is gone.
    `suspect_starts` has, by trial, the first shapes that may have spoiled a context. It is known before the trial ends.
    """

    standing: Standing
    space: Space
    given: Sequence[Profile]
    salt: str = ""
    exactly: Mapping[Profile, Calls] = field(default_factory=dict)
    made: Counter[tuple[tuple[str, str], Purpose]] = field(default_factory=Counter)
    lost: Collection[str] = ()
    places: Mapping[Profile, Sequence[int]] = field(default_factory=dict)
    suspect_starts: Mapping[str, Collection[Point]] = field(default_factory=dict)

    @property
    def lane(self) -> Lane:
        return self.standing.lane

    def place(self, profile: Profile) -> int | None:
        """Among the profiles that were given whole."""
        return self.places[profile][0] if profile in self.places else None

    def id(self, profile: Profile) -> str:
        return ids.of(self.salt, profile, self.exactly.get(profile), self.place(profile))


@dataclass(frozen=True)
class Costs:
    """Seconds, as measured: a build, a load, a new shape on an engine, a reference run, and a confirmation's probes."""

    build: float = 0.0
    load: float = 0.0
    shape: float = 0.0
    reference: float = 0.0
    confirmation: float = 0.0

    @classmethod
    def of(cls, trials: Iterable[Trial]) -> Costs:
        attempts = [attempt for trial in trials for attempt in trial.attempts][-32:]

        def usual(seconds: Iterable[float | None]) -> float:
            return statistics.median([each for each in seconds if each is not None] or [0.0])

        def probing(each: Attempt) -> float | None:
            return each.total_s - (each.build_s or 0) if each.total_s and each.thorough else None

        parts = (
            usual(getattr(each, name) for each in attempts)
            for name in ("build_s", "load_s", "shape_s", "reference_s")
        )
        build, load, shape, reference = parts
        return cls(build, load, shape, reference, usual(map(probing, attempts)))

    def left(self, waiting: float, running: Sequence[tuple[Job, float]], workers: int) -> float | None:
        """Until the end, from the seconds of work that is `waiting` and those that each running job has had.

        None if one has taken longer than such jobs did, as its end cannot be told.
        """
        own = [self.seconds(job) - had for job, had in running]
        if any(job.thorough and seconds < 0 for (job, _), seconds in zip(running, own, strict=True)):
            return None
        return max([(waiting + sum(max(each, 0) for each in own)) / workers, *own])

    def seconds(self, job: Job) -> float:
        # A shape that comes again on a context has its kernels and its reference already.
        new = sum(len({call.point for call in calls}) for calls in (job.exactly or (), *job.replays)) or 3
        probing = self.confirmation if job.thorough else self.load + new * (self.shape + self.reference)
        return (0 if job.reuses else self.build) + probing
