"""Points and profiles: sizes for a model's free axes, in the order of `Signature.axes`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

Point = tuple[int, ...]
Shape = tuple[int, ...]


def moved(point: Point, axis: int, size: int) -> Point:
    return (*point[:axis], size, *point[axis + 1 :])


def volume(point: Point) -> int:
    return math.prod(max(size, 1) for size in point)


def at_most(small: Point, large: Point) -> bool:
    return all(a <= b for a, b in zip(small, large, strict=True))


class Box(NamedTuple):
    """Every point between two corners, both included."""

    min: Point
    max: Point

    def holds(self, point: Point) -> bool:
        return at_most(self.min, point) and at_most(point, self.max)

    def covers(self, other: Box) -> bool:
        return self.holds(other.min) and self.holds(other.max)

    def meets(self, other: Box) -> bool:
        return at_most(self.min, other.max) and at_most(other.min, self.max)

    def clamp(self, point: Point) -> Point:
        return tuple(min(max(size, low), high) for size, low, high in zip(point, *self, strict=True))

    def with_axis(self, axis: int, low: int, high: int) -> Box:
        return Box(moved(self.min, axis, low), moved(self.max, axis, high))

    @property
    def size(self) -> int:
        """How many points it holds."""
        return math.prod(high - low + 1 for low, high in zip(*self, strict=True))

    @property
    def middle(self) -> Point:
        return tuple((low + high) // 2 for low, high in zip(*self, strict=True))

    @property
    def varying(self) -> list[int]:
        """The axes that are not pinned."""
        return [axis for axis, (low, high) in enumerate(zip(*self, strict=True)) if low < high]


@dataclass(frozen=True, order=True)
class Profile:
    min: Point
    opt: Point
    max: Point

    @property
    def box(self) -> Box:
        return Box(self.min, self.max)

    @property
    def points(self) -> tuple[Point, Point, Point]:
        return self.min, self.opt, self.max


@dataclass(frozen=True)
class InputRange:
    """A profile as a compiler sees it for one input. For a shape tensor the numbers are its values."""

    min: Shape
    opt: Shape
    max: Shape
    holds_values: bool = False
