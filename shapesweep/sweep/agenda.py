"""The calls that follow from a job."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shapesweep.backends.protocol import BuildOptions
from shapesweep.inputs.data import Recipe
from shapesweep.inputs.info import ModelInfo
from shapesweep.planning import probes, sequences
from shapesweep.planning.coverage import Mix
from shapesweep.planning.jobs import Job, Purpose
from shapesweep.shapes import cases
from shapesweep.shapes.profiles import Point, Profile
from shapesweep.shapes.space import Space
from shapesweep.store.sweeps import Plan
from shapesweep.store.trials import Call, Calls

_SUSPECTS = 8  # Shapes that failed elsewhere, tried in an ordinary attempt. A thorough one tries them all.
_TELLING = 3  # An ordinary attempt runs this many of the standard shapes, and the others if they are cheap.
_BUSIEST = 32  # Rows of the traffic that a thorough attempt runs.
_MOST_PARTS, _SHORTEST_PART = 8, 2  # Of calls that run in parallel. Each part costs a load.

_BUDGET, _LONG_BUDGET = 15.0, 120.0


@dataclass(frozen=True)
class Probing:
    """`count` fixes the number of shapes an engine gets. `budget` is the user's, for each kind of extra probing."""

    count: int | None = None
    budget: float | None = None
    latency: bool = False

    @property
    def seconds(self) -> float:
        return _BUDGET if self.budget is None else self.budget

    @property
    def longest(self) -> float:
        """For the round shapes, every size and the draws, where shapes are cheap."""
        return _LONG_BUDGET if self.budget is None else self.budget


@dataclass(frozen=True)
class Setup:
    """All that an attempt needs besides its job. It can be pickled and sent to another machine."""

    plan: Plan
    model: ModelInfo
    reference: ModelInfo
    recipe: Recipe
    options: BuildOptions = field(default_factory=BuildOptions)
    probing: Probing = field(default_factory=Probing)
    reference_on_gpu: bool = False
    keep_engines: bool = False
    caches: bool = True
    engine: Path | None = None  # For every job.
    patient: bool = False  # A build that reports progress is not killed.
    places: Mapping[Profile, Sequence[int]] = field(default_factory=dict)  # Of those that were given whole.

    def indices(self, job: Job) -> Sequence[int]:
        """Where its profile is in the engine. One that was built elsewhere may hold it several times."""
        return self.places.get(job.profile, (0,)) if self.engine else (job.index,)


@dataclass(frozen=True)
class Agenda:
    """The `sequences` of an attempt, each for a fresh context. Shapes that are `optional` may be left out."""

    sequences: tuple[Calls, ...] = ()
    optional: frozenset[Point] = frozenset()


def agenda(setup: Setup, space: Space, job: Job) -> Agenda:
    own = _own_agenda(setup, space, job)
    planned = {call for calls in own.sequences for call in calls if call.point not in own.optional}
    unplanned = Counter(job.owed) - Counter(planned)
    owed = tuple(unplanned.elements()) if job.thorough else tuple(unplanned)[:_SUSPECTS]
    lacking = max(len(setup.indices(job)) - len(own.sequences), 0)  # Contexts take the indices in turn.
    again = itertools.islice(itertools.cycle(own.sequences), lacking)
    return replace(own, sequences=(*own.sequences, *again, *_by_flags(owed, job)))


def _own_agenda(setup: Setup, space: Space, job: Job) -> Agenda:
    if job.lane.cannot_run or job.exactly == ():
        return Agenda()
    flags, seed = setup.recipe.cases_of(job.place), setup.recipe.seed
    order_matters = job.thorough and not job.lane.stateless
    if job.exactly and job.purpose == Purpose.CLEARING:
        whole = _by_flags(job.exactly, job)
        length = max(math.ceil(len(job.exactly) / _MOST_PARTS), _SHORTEST_PART)
        return Agenda(tuple(calls[n : n + length] for calls in whole for n in range(0, len(calls), length)))
    if job.exactly:
        points = list(dict.fromkeys(call.point for call in job.exactly))
        shuffled = sequences.covering(points[:3], (), flags, seed) if order_matters else []
        return Agenda((*_by_flags(job.exactly, job), *shuffled))
    standard, more = _shapes(setup, space, job)
    points, samples = list(dict.fromkeys([*standard, *more])), _samples(setup, job.profile)
    if order_matters:
        chosen = [] if setup.probing.count else sequences.first_shapes(space, job.profile, seed, job.harmful)
        return Agenda((*_by_flags(samples, job), *sequences.covering(points, chosen, flags, seed)))
    calls = (*(Call(point, flag) for point in points for flag in flags), *samples)
    dispensable = not (job.thorough or setup.probing.count or setup.probing.latency)
    return Agenda(
        _by_flags(calls, job), frozenset(set(standard[_TELLING:]) - set(more) if dispensable else ())
    )


def _by_flags(calls: Calls, job: Job) -> tuple[Calls, ...]:
    """Each setting of the flags has a context of its own.

    On TensorRT-RTX 1.6, running one branch of an If at a shape hides the other branch's wrong rows from then on.
    """
    by_flags: dict[str, list[Call]] = {}
    for call in calls:
        by_flags.setdefault("" if job.lane.stateless else cases.flags(call.case), []).append(call)
    return tuple(map(tuple, by_flags.values()))


def _shapes(setup: Setup, space: Space, job: Job) -> tuple[list[Point], list[Point]]:
    """The standard shapes; and those that failed elsewhere or that the traffic holds."""
    box, seed, count = job.profile.box, setup.recipe.seed, setup.probing.count
    standard = probes.standard(space, job.profile, seed)
    if count:
        standard += (
            point
            for point, _ in itertools.islice(Mix(space, box, seed, standard), max(count - len(standard), 0))
        )
    held = [point for point in job.suspects if box.holds(point)]
    spread = job.suspects[:: len(job.suspects) // (4 * _SUSPECTS) + 1]
    suspects = [*held, *([] if count else probes.into(space, box, spread))]
    served = space.held(setup.plan.requests, box) if job.thorough or setup.probing.latency else ()
    return standard[:count], [
        *(suspects if job.thorough else suspects[: 0 if count else _SUSPECTS]),
        *itertools.islice(served, _BUSIEST),
    ]


def _samples(setup: Setup, profile: Profile) -> Calls:
    signature, found = setup.plan.signature, []
    for index, sample in enumerate(setup.recipe.samples):
        own = signature.read(sample.shapes)
        point = signature.point({**signature.sizes(profile.opt), **own})
        if profile.box.holds(point) and own.items() <= signature.sizes(point).items():
            found.append(Call(point, f"{cases.SAMPLE}{index}"))
    return tuple(found)
