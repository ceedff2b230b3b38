"""The shapes at which an engine is run."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from shapesweep.planning.scans import alternate, scan_sizes
from shapesweep.shapes.profiles import Box, Point, Profile, moved
from shapesweep.shapes.space import Space, as_points, inside

_INTERIOR = 4
_MOST_AXES = 4
_TRACED_ON_AN_AXIS = 72


def standard(space: Space, profile: Profile, seed: int) -> list[Point]:
    """Opt, min and max as they are; then beside opt, mixed corners and the interior, by turns."""
    box, opt = profile.box, profile.opt
    axes = box.varying[:_MOST_AXES]
    above, below = [], []
    for axis in axes:
        line = space.line(opt, axis, box)
        above += [moved(opt, axis, size) for size in line[line > opt[axis]][:1].tolist()]
        below += [moved(opt, axis, size) for size in line[line < opt[axis]][-1:].tolist()]
    corners = [moved(near, axis, far[axis]) for near, far in (box, box[::-1]) for axis in axes]
    others = alternate(above, _interior(space, box, seed), into(space, box, corners), below)
    tops = [each.max for each in space.slabs(box)] or [box.max]
    return list(dict.fromkeys([opt, box.min, *tops, *others]))


def typical(space: Space) -> list[Point]:
    """Three shapes of a moderate cost, the same for every seed. The last has all but the batch at its largest."""
    signature, (_, high) = space.signature, space.box
    images = {dim for each in signature.inputs if len(each.dims) > 3 for dim in each.dims}

    def near(batch: int, side: int, length: int) -> Point:
        sizes = (side if axis in images else length for axis in signature.axes)
        return tuple(batch if index == signature.batch else size for index, size in enumerate(sizes))

    wanted = [near(2, 224, 48), near(3, 128, 24), near(1, max(high, default=1), max(high, default=1))]
    return [point for each in wanted if (point := space.snap(space.box.clamp(each))) is not None]


def _interior(space: Space, box: Box, seed: int) -> list[Point]:
    """Drawn from the whole envelope where it can be, so that trials share their reference runs."""
    pool = space.sample(most=64, seed=seed)
    points = as_points(pool[inside(pool, box)])
    if len(points) < 2 * _INTERIOR:
        points += as_points(space.sample(box, 32, seed))
    spatial = space.signature.spatial

    def plainness(point: Point) -> int:
        sizes = [point[axis] for axis in spatial]
        return sum(size % 2 == 0 for size in sizes) + len(sizes) - len(set(sizes))

    return list(dict.fromkeys([*sorted(points, key=plainness)[:2], *points]))[:_INTERIOR]


def into(space: Space, box: Box, points: Iterable[Point]) -> list[Point]:
    """The nearest shapes inside a box. A size that was wrong elsewhere is worth trying here."""
    snapped = (space.snap(point, box) for point in dict.fromkeys(map(box.clamp, points)))
    return list(dict.fromkeys(point for point in snapped if point is not None))


def tracing(space: Space, box: Box, passed: Mapping[Point, bool]) -> Iterator[Point]:
    """Walks each axis through the smallest failing shape until its pattern shows.

    `passed` is read as it grows: the caller adds each result before it takes the next shape.
    """
    wrong = [point for point, good in passed.items() if not good]
    if not wrong or len(wrong) == len(passed):
        return
    start = min(wrong, key=lambda point: (np.prod(np.array(point) + 1.0), point))

    def along(axis: int) -> Iterator[Point]:
        sizes = space.line(start, axis, box)
        scanned = scan_sizes(sizes, start[axis], np.random.default_rng(0))
        yield from (moved(start, axis, size) for size in scanned[:_TRACED_ON_AN_AXIS])
        line = [moved(start, axis, size) for size in sizes.tolist()]
        for _ in range(2 * len(line).bit_length()):
            known = [index for index, point in enumerate(line) if point in passed]
            gaps = [(a, b) for a, b in itertools.pairwise(known) if passed[line[a]] != passed[line[b]]]
            if not (open_gaps := [(a, b) for a, b in gaps if b - a > 1]) or len(gaps) > 2:
                return
            yield line[sum(open_gaps[0]) // 2]

    yield from alternate(*map(along, box.varying))
