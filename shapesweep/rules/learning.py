"""Learns by asking what no graph tells: scan each axis, fit a rule, try to refute it, repeat."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from shapesweep.planning.scans import alternate, scan_sizes
from shapesweep.rules import fitting
from shapesweep.shapes.profiles import Point, moved, volume
from shapesweep.shapes.rules import Condition, Envelope, Listed, Period, Product, Rule, Sum
from shapesweep.shapes.space import Space, as_points, as_rows, satisfies

# Whether each point is accepted; None where that could not be found out.
Oracle = Callable[[Sequence[Point]], Sequence[bool | None]]

_ROUND_SIZES = (32, 64, 128, 224, 96, 256, 160, 192, 320, 384, 448, 512, 640, 1024, 56, 112, 336, 518, 16, 8)
_CHUNK = 16
_SCANNED = 104  # On each axis. They hold enough sizes in a row to show a period of 32 repeat.
_SCREENED, _SECOND_RUN = 40, 34
_MOST_SCANNED = 4096
_CHALLENGES, _LEAST_FRESH, _MOST_FRESH = 96, 32, 600
_ROUNDS = 40
_MISFITS = 8  # Finding that nothing fits is the slowest outcome of a fit.


class _OutOfTime(Exception):
    pass


class Learner:
    """The questions depend on the answers alone. `budget` is seconds, and only stops them.

    A rule that is not confirmed by then speaks only for the shapes tested. `known` answers are not asked for again.
    """

    def __init__(
        self,
        space: Space,
        oracle: Oracle,
        budget: float,
        known: Mapping[Point, bool | None] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._space, self._oracle, self._known = space, oracle, dict(known or {})
        self._deadline, self._clock = clock() + budget, clock
        self._rng = np.random.default_rng(0)
        self.answers: dict[Point, bool | None] = {}

    def learn(self, hints: Sequence[Point] = (), screen: bool = False, scan: float = 0) -> Rule:
        """`hints` are all tested. With `screen`, there is no more to learn if those and a few others are accepted.

        Up to `scan` seconds of the budget then go on the sizes that were never tried, as any may be a lone hole.
        """
        try:
            self._ask(filter(self._space.accepts, hints))
            conditions = () if screen and self._screen() else self._conditions(hints)
            until = min(self._clock() + scan, self._deadline) if scan else 0
            while until and conditions is not None and self._finds_hole(conditions, until):
                conditions = self._conditions(hints)
            return self._rule(conditions)
        except _OutOfTime:
            self.answers = self._known
            return self._rule(None)

    def _conditions(self, hints: Sequence[Point]) -> tuple[Condition, ...] | None:
        if (anchor := self._anchor(hints)) is None:
            return None
        self._ask(alternate(*(self._line(anchor, axis)[:_SCANNED] for axis in range(self._space.width))))
        self._ask(self._corners(self._space))
        misfits = 0
        for _ in range(_ROUNDS):
            conditions = fitting.fit(self._space.signature.axes, self._rows(True), self._rows(False))
            if conditions is None:
                # Shapes that differ from a good one on a single axis may yet show what is going on.
                misfits += 1
                if misfits > _MISFITS or not self._ask(self._neighbours(), _LEAST_FRESH):
                    return None
                continue
            guess = self._space.narrowed(self._rule(conditions))
            challenges = itertools.chain(
                self._exceptions(guess, conditions, anchor), self._challenges(guess, conditions)
            )
            asked = self._ask(challenges, _CHALLENGES, guess.accepts)
            if all(self.answers[point] in (None, guess.accepts(point)) for point in asked):
                if not (untried := self._untried(guess, conditions, anchor)):
                    return conditions
                if not self._ask(filter(self._space.accepts, untried)):
                    return None
        return None

    def _finds_hole(self, conditions: Sequence[Condition], until: float) -> bool:
        """The smallest shapes first."""
        guess, good = self._space.narrowed(self._rule(tuple(conditions))), self._rows(True)
        anchor = min(as_points(good), key=volume)
        untried = (
            np.setdiff1d(guess.values(axis), good[:, axis])[:_MOST_SCANNED] for axis in range(guess.width)
        )
        points = (moved(anchor, axis, size) for axis, sizes in enumerate(untried) for size in sizes.tolist())
        timely = itertools.takewhile(
            lambda _: self._clock() < until, sorted(filter(guess.accepts, points), key=volume)
        )
        before = len(self._rows(False))
        with suppress(_OutOfTime):
            self._ask(timely, expected=guess.accepts)
        return len(self._rows(False)) > before

    def _screen(self) -> bool:
        """Shapes that vary on all axes at once. Their run of neighbours meets any period up to its length."""
        space, (low, high) = self._space, self._space.box
        columns = [space.values(axis)[:_SCREENED].tolist() or [0] for axis in range(space.width)]
        batch = space.signature.batch
        columns = [sizes[:3] if axis == batch else sizes for axis, sizes in enumerate(columns)]
        run = (tuple(s[(step + 7 * n) % len(s)] for n, s in enumerate(columns)) for step in range(_SCREENED))
        top = space.snap(high if batch is None else moved(high, batch, low[batch]))
        drawn = self._cheap_first(space.sample(most=_MOST_FRESH))[:_CHUNK]
        self._ask(filter(space.accepts, [*run, *drawn, *filter(None, [top])]), expected=lambda point: True)
        return bool(self.answers) and False not in self.answers.values() and True in self.answers.values()

    def anchor(self, hints: Sequence[Point] = ()) -> Point | None:
        """A small accepted shape, if one is found in time."""
        try:
            return self._anchor(hints)
        except _OutOfTime:
            return None

    def _anchor(self, hints: Sequence[Point]) -> Point | None:
        for point in self._anchors(hints):
            self._ask([point])
            if self.answers[point]:
                return point
        return next((point for point, said in self.answers.items() if said), None)

    def _anchors(self, hints: Sequence[Point]) -> Iterator[Point]:
        space, batch = self._space, self._space.signature.batch
        low, high = space.box

        def single(point: Point) -> Point:
            return point if batch is None else moved(point, batch, max(low[batch], 1))

        def squares(sizes: Iterable[int]) -> Iterator[Point]:
            return (single(space.box.clamp((size,) * space.width)) for size in sizes)

        every = range(min(low, default=0), min(max(high, default=0), min(low, default=0) + 1024) + 1)
        likely = [*squares(_ROUND_SIZES), *map(single, hints), single(high), *hints, high, low]
        likely += [space.box.clamp((size,) * space.width) for size in _ROUND_SIZES[:3]]
        yield from (point for each in likely if (point := space.snap(each)) is not None)
        yield from filter(space.accepts, squares(every))
        yield from alternate(*(self._line(single(high), axis)[:256] for axis in range(space.width)))
        yield from as_points(space.sample(most=1024))

    def _ask(
        self, points: Iterable[Point], most: int = 10**6, expected: Callable[[Point], bool] | None = None
    ) -> list[Point]:
        """Asks about new points, and stops soon after an answer that was not `expected`."""
        fresh, asked = (point for point in points if point not in self.answers), list[Point]()
        while chunk := list(dict.fromkeys(itertools.islice(fresh, min(_CHUNK, most - len(asked))))):
            if new := [point for point in chunk if point not in self._known]:
                if self._clock() > self._deadline:
                    raise _OutOfTime
                self._known.update(zip(new, self._oracle(new), strict=True))
            self.answers.update((point, self._known[point]) for point in chunk)
            asked += chunk
            if expected and any(self.answers[point] not in (None, expected(point)) for point in chunk):
                break
        return asked

    def _rows(self, answer: bool) -> np.ndarray:
        return as_rows((point for point, said in self.answers.items() if said is answer), self._space.width)

    def _rule(self, conditions: tuple[Condition, ...] | None) -> Rule:
        accepted, rejected = (frozenset(as_points(self._rows(answer))) for answer in (True, False))
        return Rule(self._domain(), conditions or (), conditions is not None, accepted, rejected)

    def _domain(self) -> Envelope:
        """The envelope, short of the sizes that were too large to get any answer: a limit may lie there."""
        envelope = self._space.envelope
        decided = [point for point, said in self.answers.items() if said is not None]
        box = envelope.box
        for axis in range(self._space.width) if 0 < len(decided) < len(self.answers) else ():
            reached = max(point[axis] for point in decided)
            if any(point[axis] > reached for point in self.answers):
                box = box.with_axis(axis, box.min[axis], min(reached, box.max[axis]))
        return replace(envelope, box=box)

    def _line(self, point: Point, axis: int) -> list[Point]:
        sizes = scan_sizes(self._space.line(point, axis), point[axis], self._rng)
        again = [size + _SECOND_RUN for size in sizes[2 : 2 + _SECOND_RUN]]
        sizes = list(
            dict.fromkeys([*sizes[: 2 + _SECOND_RUN], *filter(set(sizes).__contains__, again), *sizes])
        )
        return [moved(point, axis, size) for size in sizes[:_MOST_SCANNED]]

    def _corners(self, space: Space) -> list[Point]:
        corners = itertools.islice(itertools.product(*zip(*space.box, strict=True)), 16)
        return [point for each in (*corners, space.box.max) if (point := space.snap(each)) is not None]

    def _untried(self, guess: Space, conditions: Sequence[Condition], anchor: Point) -> list[Point]:
        """Holes without a pattern say nothing about other sizes, so each needs an answer of its own."""
        good, bad = self._rows(True), self._rows(False)
        points = []
        for axis in (guess.signature.axes.index(c.axis) for c in conditions if isinstance(c, Listed)):
            refused = np.setdiff1d(bad[:, axis], guess.values(axis))
            sizes = np.setdiff1d(self._space.values(axis), np.concatenate([good[:, axis], refused]))
            points += [moved(anchor, axis, size) for size in sizes[:_MOST_SCANNED].tolist()]
        return points

    def _exceptions(self, guess: Space, conditions: Sequence[Condition], anchor: Point) -> list[Point]:
        """Where some small sizes work off their period, the others among and just above them may too."""
        points: list[Point] = []
        for each in (c for c in conditions if isinstance(c, Period) and c.also):
            axis = guess.signature.axes.index(each.axis)
            sizes = np.setdiff1d(self._space.line(anchor, axis), guess.values(axis))
            points += (moved(anchor, axis, n) for n in sizes[sizes <= 2 * max(each.also)].tolist())
        return [point for point in points if point not in self.answers]

    def _cheap_first(self, rows: np.ndarray) -> list[Point]:
        """Shuffled, with small shapes likely to come early."""
        cost = np.log(rows + 1.0).sum(axis=1) + 2 * np.log(self._rng.random(len(rows)))
        return as_points(rows[np.argsort(cost)])

    def _neighbours(self) -> Iterator[Point]:
        """The anchor with each size that was only ever rejected, which blames that size or clears it."""
        good, bad = self._rows(True), self._rows(False)
        anchor = as_points(good[:1])[0]
        mixed = (
            moved(anchor, axis, size)
            for axis in range(len(anchor))
            for size in np.setdiff1d(bad[:, axis], good[:, axis]).tolist()
        )
        return filter(self._space.accepts, mixed)

    def _challenges(self, guess: Space, conditions: Sequence[Condition]) -> Iterator[Point]:
        """Fresh shapes on both sides of the rule, wherever it is most likely to be wrong."""
        seed = int(self._rng.integers(2**31))
        inside = self._cheap_first(guess.sample(most=_MOST_FRESH, seed=seed))
        anywhere = self._space.sample(most=512, seed=seed)
        outside = self._cheap_first(anywhere[~guess.mask(anywhere)])
        corners = self._corners(guess)
        # Drawn from the whole space, these lie away from the lines that the rule was fitted on.
        streams = [inside[::2], inside[1::2], outside[:100], self._edges(guess, conditions, corners + inside)]
        streams += [self._unseen(guess, axis, inside[:8] + corners) for axis in range(guess.width)]
        fresh = [(point for point in stream if point not in self.answers) for stream in streams]
        first = (corners, self._just_beyond(conditions, seed))
        return itertools.chain(*first, alternate(*fresh))

    def _just_beyond(self, conditions: Sequence[Condition], seed: int) -> Iterator[Point]:
        """The shapes that miss a limit on several axes by least. A round limit is met by few, mostly square."""
        limits = [c for c in conditions if isinstance(c, Sum | Product) and len(c.axes) > 1 and c.test != "%"]
        if not limits:
            return
        space = self._space
        rows = space.sample(most=2048, seed=seed)
        squares, spatial = rows.copy(), space.signature.spatial
        squares[:, spatial] = rows[:, spatial[:1]]
        rows = np.concatenate([squares[space.mask(squares)], rows])
        sizes = space.signature.sizes(rows.T)
        for limit in limits:
            others = [satisfies(each, sizes) for each in conditions if each is not limit]
            beyond = np.logical_and.reduce([~limit.holds(sizes), *others])
            _, nearest = np.unique(np.abs(limit.value(sizes) - limit.number)[beyond], return_index=True)
            yield from as_points(rows[beyond][nearest[:2]])

    def _edges(self, guess: Space, conditions: Sequence[Condition], starts: list[Point]) -> Iterator[Point]:
        """Along lines through accepted shapes: the last size inside each limit, and sizes beyond it."""
        regular = tuple(each for each in conditions if isinstance(each, Period | Listed))
        unlimited = self._space.narrowed(self._rule(regular))
        joint = any(len(each.axes) > 1 for each in conditions)
        for start, axis in itertools.product(starts[: 200 if joint else 12], range(guess.width)):
            sizes = unlimited.line(start, axis)
            good = np.isin(sizes, guess.line(start, axis))
            for edge in np.flatnonzero(good[1:] != good[:-1])[:4].tolist():
                last, away = (edge, 1) if good[edge] else (edge + 1, -1)
                leap = 2 ** int(self._rng.integers(1, len(sizes).bit_length() + 1))
                steps = (0, 1, leap) if joint else (0, *(2**n for n in range(len(sizes).bit_length())))
                spots = (last + away * step for step in steps)
                yield from (moved(start, axis, int(sizes[spot])) for spot in spots if 0 <= spot < len(sizes))

    def _unseen(self, guess: Space, axis: int, partners: list[Point]) -> Iterator[Point]:
        """Sizes with no answer of their own: allowed but never accepted, or ruled out but never asked."""
        good, bad = self._rows(True)[:, axis], self._rows(False)[:, axis]
        allowed = np.setdiff1d(guess.values(axis), good)
        ruled_out = np.setdiff1d(self._space.values(axis), np.concatenate([guess.values(axis), bad]))
        for size in alternate(
            *(self._rng.permutation(each)[:_MOST_FRESH].tolist() for each in (allowed, ruled_out))
        ):
            points = [point for each in partners if self._space.accepts(point := moved(each, axis, size))]
            yield from itertools.islice(itertools.chain(filter(guess.accepts, points), points), 1)
