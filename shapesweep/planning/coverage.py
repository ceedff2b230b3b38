"""Further shapes for an engine that may be recommended, mixed so that any prefix is a fair sample."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shapesweep.planning.scans import scan_sizes
from shapesweep.shapes.profiles import Box, Point, moved, volume
from shapesweep.shapes.rounds import round_shapes
from shapesweep.shapes.space import Space, as_points

_USUAL_SIDES = (224, 640, 512, 320, 256, 384, 416, 448, 480, 720, 768, 1024, 1080, 1280, 128, 64)
_ASPECTS = ((1, 1), (1, 2), (3, 4), (9, 16), (2, 1), (4, 3), (16, 9), (2, 3), (3, 2))  # Height to width.
_FEW = 16  # On an axis with no more sizes than this, every size is a round one.
_MOST_ROUND = 64
_SMALL = 8
_FIRST = 60  # A third of so many shapes are drawn uniformly, however slow those are.
DRAWS = 300


@dataclass
class Stream:
    """One kind of shapes. It gets a share of the time by its `weight`."""

    points: Iterator[Point]
    weight: float
    uniform: bool = False
    due: float = 0  # How many of its shapes are to be run wherever shapes are cheap.
    grouped: bool = False  # Its shapes come in runs that differ only in their batch.
    taken: int = 0
    timed: int = 0
    seconds: float = 0.0


class Mix:
    """Gives each shape of the box at most once, and in the end all of them. Safe to use from many threads.

    Streams share the time and not the count, so those of small shapes get far where small shapes are cheap.
    """

    def __init__(self, space: Space, box: Box, seed: int, done: Iterable[Point] = ()) -> None:
        rng, axes = np.random.default_rng(seed), box.varying
        self._seen, self._lock, self._only_due = set(done), threading.Lock(), False
        self._sizes = [{point[axis] for point in self._seen} for axis in range(space.width)]
        self._streams = [Stream(_uniform(space, box, seed), 3, uniform=True, due=DRAWS)]
        if axes and all(len(space.values(axis, box)) for axis in range(space.width)):
            served = itertools.tee(_served(space, box, rng))
            self._streams += [
                Stream(served[0], 2),
                Stream(_neighbours(space, box, served[1], rng), 1),
                Stream(_rounds(space, box), 5, due=math.inf, grouped=True),
                *(Stream(self._line(space, box, axis, rng), 4 / len(axes), due=math.inf) for axis in axes),
            ]

    def keep_to_due(self) -> None:
        with self._lock:
            self._streams = [each for each in self._streams if each.taken < each.due]
            self._only_due = True

    def _line(self, space: Space, box: Box, axis: int, rng: np.random.Generator) -> Iterator[Point]:
        """Each size of one axis that no shape has had yet, with the others small."""
        batch = space.signature.batch
        small = [space.values(n, box)[: 2 if n == batch else _SMALL] for n in range(space.width)]
        for size in scan_sizes(space.values(axis, box), box.middle[axis], rng):
            if size not in self._sizes[axis]:
                point = moved(tuple(int(rng.choice(each)) for each in small), axis, size)
                if (snapped := space.snap(point, box.with_axis(axis, size, size))) is not None:
                    yield snapped

    def __iter__(self) -> Mix:
        return self

    def __next__(self) -> tuple[Point, Stream]:
        with self._lock:
            while self._streams:
                stream, taken = self._streams[0], sum(each.taken for each in self._streams)
                if not (stream.uniform and 3 * stream.taken < taken < _FIRST):
                    stream = min(self._streams, key=self._spent)
                spent = self._only_due and stream.taken >= stream.due
                point = (
                    None if spent else next((each for each in stream.points if each not in self._seen), None)
                )
                if point is not None:
                    stream.taken += 1
                    self._seen.add(point)
                    for sizes, size in zip(self._sizes, point, strict=True):
                        sizes.add(size)
                    return point, stream
                self._streams.remove(stream)
        raise StopIteration

    def _spent(self, stream: Stream) -> float:
        """Shapes that were taken and not yet timed count at the stream's mean, or else at the slowest mean."""
        means = [
            each.seconds / each.timed for each in ([stream] if stream.timed else self._streams) if each.timed
        ]
        return stream.taken * max(means, default=1) / stream.weight

    def charge(self, stream: Stream, seconds: float) -> None:
        with self._lock:
            stream.timed += 1
            stream.seconds += seconds


def due_shapes(space: Space, box: Box) -> int:
    """About how many a Mix gives before it owes none."""
    return len(round_shapes(space, box)) + DRAWS + sum(len(space.values(axis, box)) for axis in box.varying)


def _uniform(space: Space, box: Box, seed: int) -> Iterator[Point]:
    """In ever larger lots, until one holds the whole space."""
    for lot in itertools.count():
        rows = space.sample(box, most := 256 * 4 ** min(lot, 5), seed + lot)
        yield from as_points(rows)
        if len(rows) < most:
            return


def _nearest(values: np.ndarray, sizes: Iterable[float]) -> list[int]:
    """The nearest of `values` to each size that lies within their range."""
    within = (size for size in sizes if values[0] <= size <= values[-1])
    return list(dict.fromkeys(int(values[np.abs(values - size).argmin()]) for size in within))


def _round_sizes(values: np.ndarray, rng: np.random.Generator) -> list[int]:
    """Powers of two, multiples of 32 and both ends, shuffled."""
    if len(values) <= _FEW:
        return rng.permutation(values).tolist()
    low, high = int(values[0]), int(values[-1])
    step = 32 if high - low >= 128 else 8
    multiples = rng.permutation(np.arange(-(-low // step), high // step + 1) * step)[:_MOST_ROUND]
    return rng.permutation(_nearest(values, [low, high, *multiples, *(2**n for n in range(31))])).tolist()


def _served(space: Space, box: Box, rng: np.random.Generator) -> Iterator[Point]:
    """What services send: small batches, round sizes, and images in the common aspect ratios."""
    values = [space.values(axis, box) for axis in range(space.width)]
    sizes = [_round_sizes(each, rng) for each in values]
    if (batch := space.signature.batch) is not None:
        sizes[batch] = _nearest(values[batch], (1, 2, 4, 8, 16, 32, 64)) or sizes[batch]
    sides = [axis for axis in space.signature.spatial if axis in box.varying][-2:]

    def anywhere() -> Point:
        return tuple(int(rng.choice(each)) for each in sizes)

    if len(sides) == 2:
        down, across = sides
        longest = max(box.max[down], box.max[across])
        for side in dict.fromkeys([*(n for n in _USUAL_SIDES if n <= longest), *sizes[across], *sizes[down]]):
            for aspect in _ASPECTS:
                height, width = (
                    _nearest(values[a], [side * n / max(aspect)]) for a, n in zip(sides, aspect, strict=True)
                )
                if (
                    height
                    and width
                    and space.accepts(point := moved(moved(anywhere(), down, height[0]), across, width[0]))
                ):
                    yield point
    yield from filter(space.accepts, (anywhere() for _ in range(8 * _MOST_ROUND)))


def _neighbours(space: Space, box: Box, points: Iterable[Point], rng: np.random.Generator) -> Iterator[Point]:
    """Each shape with one axis a step away, where kernels made for round sizes have a remainder."""
    for point in points:
        axis = int(rng.choice(box.varying))
        values = space.values(axis, box)
        index = int(np.searchsorted(values, point[axis])) + int(rng.choice((-1, 1)))
        if 0 <= index < len(values) and space.accepts(near := moved(point, axis, int(values[index]))):
            yield near


def _rounds(space: Space, box: Box) -> Iterator[Point]:
    """The cheapest first, and all batches of one size together, so that they can share the reference's rows."""
    batch = space.signature.batch

    def place(point: Point) -> tuple[int, Point, Point]:
        sizes = point if batch is None else moved(point, batch, 1)
        return volume(sizes), sizes, point

    yield from sorted(round_shapes(space, box), key=place)
