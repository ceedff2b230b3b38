"""The shapes of an envelope that a set of rules accepts: counting, sampling and boxing them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shapesweep.shapes.axes import Signature
from shapesweep.shapes.profiles import Box, Point, moved
from shapesweep.shapes.rules import Condition, Envelope, Listed, Period, Rule, Sum

_ENUMERATED = 250_000
_CORNERS = 64
_POOL = 2048


def satisfies(condition: Condition, sizes: dict[str, np.ndarray]) -> np.ndarray:
    """`condition.holds` for columns of sizes."""
    if isinstance(condition, Period):
        column = sizes[condition.axis]
        in_step = np.isin(column % condition.period, list(condition.residues))
        return np.asarray(in_step | np.isin(column, list(condition.also)))
    if isinstance(condition, Listed):
        return np.asarray(np.isin(sizes[condition.axis], list(condition.sizes)) == condition.allowed)
    return np.broadcast_to(condition.holds(sizes), np.shape(next(iter(sizes.values()), 0)))


def as_rows(points: Iterable[Point], width: int) -> np.ndarray:
    listed = list(points)
    return np.array(listed, np.int64).reshape(len(listed), width)


def as_points(rows: np.ndarray) -> list[Point]:
    return list(map(tuple, rows.tolist()))


def inside(rows: np.ndarray, box: Box) -> np.ndarray:
    return np.asarray(((rows >= box.min) & (rows <= box.max)).all(axis=1))


def combinations(columns: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A column each, with a row for every way of picking from them. numpy's own stop at 32 or 64 dimensions."""
    counts = list(map(len, columns))
    return [
        np.tile(np.repeat(each, math.prod(counts[n + 1 :])), math.prod(counts[:n]))
        for n, each in enumerate(columns)
    ]


def subtract(box: Box, hole: Box) -> list[Box]:
    """Boxes that together hold what `box` holds and `hole` does not."""
    if not box.meets(hole):
        return [box]
    parts = []
    for axis in range(len(box.min)):
        low, high = max(box.min[axis], hole.min[axis]), min(box.max[axis], hole.max[axis])
        if box.min[axis] < low:
            parts.append(box.with_axis(axis, box.min[axis], low - 1))
        if high < box.max[axis]:
            parts.append(box.with_axis(axis, high + 1, box.max[axis]))
        box = box.with_axis(axis, low, high)
    return parts


def limits(signature: Signature, envelope: Envelope, rules: Iterable[Rule | None]) -> list[Sum]:
    """The upper bounds on a sum of axes, as on a decoder's tokens. No box fits one, so a guard holds it."""
    stated = (*envelope.conditions, *(each for rule in rules if rule for each in rule.stated))
    bounds = (each for each in stated if isinstance(each, Sum) and each.test == "<=" and not each.minus)
    return [each for each in bounds if len(signature.free(each.plus)) > 1]


class Space:
    """Under a rule that was not confirmed, only the shapes that it was seen to accept are in the space."""

    def __init__(self, signature: Signature, envelope: Envelope, rules: Iterable[Rule | None] = ()) -> None:
        self.signature, self.envelope, self.box = signature, envelope, envelope.box
        self.rules = [rule for rule in rules if rule is not None]
        self.width = len(signature.axes)
        conditions = [*envelope.conditions, *(c for r in self.rules if r.confirmed for c in r.conditions)]
        self._joint = [c for c in conditions if len(c.axes) != 1 or c.axes[0] not in signature.axes]
        self.limits = limits(signature, envelope, self.rules)
        self._values = []
        for axis, low, high in zip(signature.axes, *self.box, strict=True):
            own = [each for each in conditions if each.axes == (axis,)]
            values = _candidates(low, high, own)
            for condition in own:
                values = values[satisfies(condition, {axis: values})]
            self._values.append(values)
        listed = [rule.accepted for rule in self.rules if not rule.confirmed]
        self._only = frozenset.intersection(*listed) if listed else None
        seen = as_rows(sorted({point for rule in self.rules for point in rule.accepted}), self.width)
        self._witnesses = seen[self.mask(seen)]

    def narrowed(self, rule: Rule | None) -> Space:
        return Space(self.signature, self.envelope, [*self.rules, rule])

    def within(self, box: Box) -> Space:
        return Space(self.signature, Envelope(box, self.envelope.conditions), self.rules)

    def values(self, axis: int, box: Box | None = None) -> np.ndarray:
        """The sizes that an axis can have, in order, leaving aside what ties it to others."""
        low, high = box or self.box
        values = self._values[axis]
        return values[np.searchsorted(values, low[axis]) : np.searchsorted(values, high[axis], "right")]

    def mask(self, rows: np.ndarray) -> np.ndarray:
        good = self._jointly(rows)
        for axis, values in enumerate(self._values):
            good &= (
                values.take(np.searchsorted(values, rows[:, axis]), mode="clip") == rows[:, axis]
                if len(values)
                else False
            )
        return good

    def _jointly(self, rows: np.ndarray) -> np.ndarray:
        good = np.ones(len(rows), bool)
        sizes = self.signature.sizes(rows.T)
        for condition in self._joint:
            good &= satisfies(condition, sizes)
        if self._only is not None:
            good &= np.array([point in self._only for point in as_points(rows)], bool)
        return good

    def accepts(self, point: Point) -> bool:
        return bool(self.mask(as_rows([point], self.width))[0])

    def held(self, points: Iterable[Point], box: Box) -> Iterator[Point]:
        """Those of the points that are in the space, and inside the box."""
        return (point for point in points if box.holds(point) and self.accepts(point))

    def uncovered(self, region: Box, boxes: Iterable[Box]) -> list[Box]:
        """The parts of a region that hold shapes of the space, and lie in none of the boxes."""
        left = [region]
        for box in boxes:
            left = [part for each in left for part in subtract(each, box)]
        return [box for box in left if self.count(box)]

    def line(self, point: Point, axis: int, box: Box | None = None) -> np.ndarray:
        """The sizes that one axis can have while the others stay as in `point`."""
        values = self.values(axis, box)
        rows = np.tile(np.array(point, np.int64), (len(values), 1))
        rows[:, axis] = values
        return values[self.mask(rows)]

    def _drawn(self, box: Box, most: int, seed: int) -> tuple[np.ndarray, int]:
        """All combinations of the axes' sizes, or `most` at random; and how many there are."""
        columns = [self.values(axis, box) for axis in range(self.width)]
        total = math.prod(map(len, columns))
        if not self.width:
            return np.zeros((1, 0), np.int64), 1
        if total <= most:
            return np.stack(combinations(columns), -1), total
        rng = np.random.default_rng(seed)
        return np.stack([rng.choice(column, most) for column in columns], -1), total

    @property
    def periods(self) -> dict[str, int]:
        return {axis: period for rule in self.rules for axis, period in rule.periods.items()}

    def count(self, box: Box | None = None) -> float:
        """Exact, but for very large boxes under a condition on several axes."""
        box = box or self.box
        if self._only is not None:
            return int(inside(self._witnesses, box).sum())
        if not self._joint:
            return math.prod(len(self.values(axis, box)) for axis in range(self.width))
        rows, total = self._drawn(box, _ENUMERATED, 0)
        estimate = int(self._jointly(rows).sum()) * total / max(len(rows), 1)
        return max(estimate, int(inside(self._witnesses, box).sum()))

    def sample(self, box: Box | None = None, most: int = _POOL, seed: int = 0) -> np.ndarray:
        """Distinct points in random order: all of them, if there are no more than `most`."""
        box = box or self.box
        rows = self._witnesses[inside(self._witnesses, box)]
        if self._only is None:
            drawn, _ = self._drawn(box, _ENUMERATED if self._joint else 2 * most, seed)
            drawn = drawn[self._jointly(drawn)]
            rows = drawn if len(drawn) >= most else np.concatenate([drawn, rows])
        picked = rows[np.random.default_rng(seed).permutation(len(rows))[: 2 * most]]
        return as_rows(list(dict.fromkeys(as_points(picked)))[:most], self.width)

    def snap(self, point: Point, box: Box | None = None) -> Point | None:
        """The nearest point of the space inside a box, if there is any."""
        columns = [self.values(axis, box) for axis in range(self.width)]
        if not all(map(len, columns)):
            return None
        near = tuple(int(c[np.abs(c - size).argmin()]) for c, size in zip(columns, point, strict=True))
        if self.accepts(near):
            return near
        rows = self.sample(box)
        if not len(rows):
            return None
        best: Point = tuple(rows[(np.log((rows + 1) / (np.array(point) + 1)) ** 2).sum(1).argmin()].tolist())
        for axis in range(self.width):
            line = self.line(best, axis, box)
            best = moved(best, axis, int(line[np.abs(line - point[axis]).argmin()]))
        return best

    def neighbours(self, others: Iterable[Box], box: Box) -> list[Point]:
        """The points in `box` that are nearest to the corners of the `others`."""
        found = (self.snap(box.clamp(corner), box) for each in others for corner in each)
        return list(dict.fromkeys(each for each in found if each is not None))

    def boxes(self, box: Box | None = None, most: int = 16) -> list[Box]:
        """Few boxes that cover the space inside `box`, the largest first. Their corners are in it, or `overhang`."""
        columns = [self.values(axis, box) for axis in range(self.width)]
        if not all(map(len, columns)):
            return []
        tight = Box(tuple(int(c[0]) for c in columns), tuple(int(c[-1]) for c in columns))
        if self.accepts(tight.min) and self.accepts(tight.max):
            return [tight]
        if slabs := self.slabs(tight):
            return [Box(tight.min, tuple(map(max, tight.min, *(each.max for each in slabs))))]
        pool = self.sample(tight)
        if not len(pool):
            return []
        lows, highs = self._corners(pool, tight, -1), self._corners(pool, tight, 1)
        above = np.array([(pool >= low).all(1) for low in lows], np.float32)
        below = np.array([(pool <= high).all(1) for high in highs], np.float32)
        chosen: list[Box] = []
        left = np.ones(len(pool), np.float32)
        while len(chosen) < most and (gains := (above * left) @ below.T).max() >= max(1, len(pool) / 400):
            low, high = divmod(int(gains.argmax()), len(highs))
            chosen.append(Box(lows[low], highs[high]))
            left *= 1 - above[low] * below[high]
        return chosen or [Box(point, point) for point in as_points(pool[:1])]

    def overhangs(self, point: Point) -> bool:
        sizes = self.signature.sizes(point)
        return not all(each.holds(sizes) for each in self.limits)

    def slabs(self, box: Box) -> list[Box]:
        """Where the top of a box overhangs: for each axis of the sum, all its sizes with the others at their least."""
        sizes = self.signature.sizes(box.max)
        summed = self.signature.free(
            axis for each in self.limits if not each.holds(sizes) for axis in each.plus
        )
        axes = [n for n, axis in enumerate(self.signature.axes) if axis in summed]
        corner = tuple(box.min[n] if n in axes else size for n, size in enumerate(box.max))
        if not axes or not self.accepts(box.min) or not self.accepts(corner):
            return []
        ends = (moved(corner, axis, int(self.line(corner, axis, box)[-1])) for axis in axes)
        return [Box(box.min, end) for end in dict.fromkeys(ends)]

    def _corners(self, pool: np.ndarray, box: Box, sign: int) -> Sequence[Point]:
        """Points that no axis can take further down (-1) or up (1)."""
        end = box.max if sign > 0 else box.min
        if self.accepts(end):
            return [end]
        ranked = sign * pool
        outermost = [
            row for row, rank in zip(pool, ranked, strict=True) if (ranked >= rank).all(1).sum() == 1
        ]
        corners = set()
        for index, row in enumerate(outermost[:_CORNERS]):
            for direction in (1, -1):
                point: Point = tuple(row.tolist())
                for step in range(self.width):
                    axis = (index + direction * step) % self.width
                    point = moved(point, axis, int(self.line(point, axis, box)[-1 if sign > 0 else 0]))
                corners.add(point)
        return sorted(corners)


def _candidates(low: int, high: int, conditions: Sequence[Condition]) -> np.ndarray:
    """The sizes from low to high, without spelling out those that a step or a list rules out."""
    for each in conditions:
        if isinstance(each, Listed) and each.allowed:
            return np.array(sorted(size for size in each.sizes if low <= size <= high), np.int64)
        if isinstance(each, Period) and len(each.residues) == 1 and not each.also:
            return np.arange(low + (min(each.residues) - low) % each.period, high + 1, each.period)
    return np.arange(low, high + 1, dtype=np.int64)
