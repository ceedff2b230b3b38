"""The profiles that a sweep starts with."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from shapesweep.errors import UsageError
from shapesweep.shapes.profiles import Box, Point, Profile, at_most, moved
from shapesweep.shapes.request import Request
from shapesweep.shapes.space import Space

MAX_TRIALS = 10_000
DEFAULT_LEVELS = 3
_MOST_PINNED = 6


def check_size(mode: str, request: Request, space: Space, levels: int | None, lanes: int) -> None:
    """Refuses a plan that is too large, by arithmetic alone."""
    if mode == "full":
        counts = [len(each) for each in _levels(request, space, space.box, levels)]
        profiles = math.prod(math.comb(count + 2, 3) for count in counts)
    else:
        alternatives = math.prod(max(len(each), 1) for each in (request.mins, request.opts, request.maxes))
        alternatives = len(request.maxes) if request.whole else alternatives
        profiles = alternatives * (math.prod(map(len, _lists(request).values())) if mode == "exact" else 1)
    if profiles * lanes > MAX_TRIALS:
        raise UsageError(
            f"This plan has {profiles * lanes:,} trials, and {MAX_TRIALS:,} is the most. "
            "Lower --levels, pin an axis with --dim, or use --grid auto."
        )


def plan(
    mode: str, request: Request, space: Space, levels: int | None = None, whole: bool = True
) -> list[Profile]:
    """If nothing in the envelope is accepted, the profile as given is built, so that its failure is seen.

    Unless it is `whole`, the default grid is only what the user gave.
    """
    asked = given(request, space.box, pin_lists=mode == "exact")
    if not any(request.opts) and not request.whole:
        asked = [
            replace(p, opt=space.snap(p.opt, p.box) or p.opt) if space.overhangs(p.opt) else p for p in asked
        ]
    if mode == "exact" or not (boxes := space.boxes()):
        return asked
    if mode == "full":
        return _full(request, space, levels) or _snapped(space, asked)
    asked = _snapped(space, asked) or _snapped(space, [Profile(boxes[0].min, asked[0].opt, boxes[0].max)])
    rest = around(space, Profile(boxes[0].min, boxes[0].clamp(asked[0].opt), boxes[0].max))
    return list(dict.fromkeys([*asked, *rest])) if whole else asked


def assumed_minimum(request: Request, space: Space) -> Point:
    """The least sizes that leave most of the space inside one box, raised to a multiple of the model's period."""
    boxes, low = space.boxes(), space.box.min
    if not boxes:
        return low
    assumed = [space.signature.axes.index(axis) for axis in request.assumed]
    widest = max(map(space.count, boxes))
    best = min(
        (b for b in boxes if space.count(b) >= 0.8 * widest), key=lambda b: max(b.min[i] for i in assumed)
    )
    periods = space.periods
    corner = best.min
    for index, axis in zip(assumed, request.assumed, strict=True):
        rounded = moved(corner, index, corner[index] + -corner[index] % periods.get(axis, 1))
        corner = rounded if space.accepts(rounded) else corner
        low = moved(low, index, min([corner[index], *(each[axis] for each in request.opts if axis in each)]))
    return low


def _lists(request: Request) -> dict[int, Sequence[int]]:
    sizes = (request.dims.get(axis, range(0)) for axis in request.signature.axes)
    return {index: each for index, each in enumerate(sizes) if not isinstance(each, range)}


def given(request: Request, box: Box, pin_lists: bool) -> list[Profile]:
    """Every combination of the user's minimums, opts and maximums. Opt defaults to the maximum."""
    if profiles := list(places(request, box, pin_lists)):
        return profiles
    raise UsageError("No combination of the given --min, --opt and --max has min <= opt <= max.")


def places(request: Request, box: Box, pin_lists: bool) -> dict[Profile, list[int]]:
    """Each with the numbers of the combinations that give it. Those of whole profiles are their places."""
    axes = request.signature.axes
    lists = _lists(request) if pin_lists else {}

    def filled(sizes: dict[str, int], default: Point, overridden: Iterable[str]) -> Point:
        kept = {axis: size for axis, size in sizes.items() if axis not in overridden}
        return box.clamp(tuple(kept.get(axis, size) for axis, size in zip(axes, default, strict=True)))

    found: dict[Profile, list[int]] = {}
    ends = [each or ({},) for each in (request.mins, request.opts, request.maxes)]
    combinations = zip(*ends, strict=True) if request.whole else itertools.product(*ends)
    for place, (mins, opts, maxes) in enumerate(combinations):
        low, high = filled(mins, box.min, request.dims), filled(maxes, box.max, request.dims)
        for pins in itertools.product(*lists.values()):
            points = [low, filled(opts, high, ()), high]
            for axis, size in zip(lists, pins, strict=True):
                points = [moved(point, axis, size) for point in points]
            if at_most(points[0], points[1]) and at_most(points[1], points[2]):
                found.setdefault(Profile(*points), []).append(place)
    return found


def _covering(space: Space, whole: Box, opt: Point) -> list[Profile]:
    """The prices; opt moved about; each axis pinned; the spatial axes pinned together; halves; static shapes."""
    signature = space.signature
    low, high = whole
    opt = whole.clamp(opt)

    def pinned(axes: Iterable[int], at: Point) -> Box:
        box = whole
        for axis in axes:
            box = box.with_axis(axis, at[axis], at[axis])
        return box

    small = pinned(signature.spatial, low)
    middle = pinned(signature.spatial or range(space.width), whole.middle)
    boxes = [pinned([axis], opt) for axis in whole.varying[:_MOST_PINNED]]
    boxes += [small, pinned(signature.spatial, opt), Box(low, middle.max), Box(middle.min, high)]
    boxes += [Box(low, low), Box(high, high)]
    moves = [Profile(low, point, high) for point in (high, low, small.max)]
    return [
        *pricing(space, Profile(low, opt, high)),
        *moves,
        *(Profile(box.min, box.max, box.max) for box in boxes),
    ]


def pricing(space: Space, asked: Profile) -> list[Profile]:
    """The rows that tell what the range costs: a static engine at opt, and the range with its opt in the middle."""
    middle = timed_shapes(space, asked)[-2:][0]
    return [Profile(asked.opt, asked.opt, asked.opt), Profile(asked.min, middle, asked.max)]


def timed_shapes(space: Space, profile: Profile) -> list[Point]:
    """A small one, a middling one at the least batch, and opt."""
    box, batch = profile.box, space.signature.batch
    middle = tuple(size if size < 64 else size - size % 32 for size in box.middle)
    wanted = [box.min, middle if batch is None else moved(middle, batch, box.min[batch])]
    found = (
        point for each in wanted if (point := space.snap(each, box)) is not None and point != profile.opt
    )
    return [*dict.fromkeys(found), profile.opt]


def around(space: Space, asked: Profile) -> list[Profile]:
    """The other rows of the default grid, in the order of what each teaches."""
    if slabs := space.slabs(asked.box):
        return [Profile(each.min, each.max, each.max) for each in slabs]
    return _snapped(space, _covering(space, asked.box, asked.opt))


def _snapped(space: Space, profiles: Iterable[Profile]) -> list[Profile]:
    snapped = []
    for profile in profiles:
        for box in space.boxes(profile.box, most=1):
            snapped.append(Profile(box.min, space.snap(profile.opt, box) or box.max, box.max))
    return list(dict.fromkeys(snapped))


def _levels(request: Request, space: Space, box: Box, levels: int | None) -> list[list[int]]:
    """Evenly spaced sizes of each axis. Without --levels, a listed axis has all of its own."""
    chosen = []
    for axis in range(space.width):
        values = space.values(axis, box)
        count = levels or (len(values) if axis in _lists(request) else DEFAULT_LEVELS)
        spots = np.linspace(len(values) - 1, 0, min(count, len(values))).astype(int)
        chosen.append(sorted(set(values[spots].tolist())))
    return chosen


def _full(request: Request, space: Space, levels: int | None) -> list[Profile]:
    sizes = _levels(request, space, space.boxes()[0], levels)
    triples = [itertools.combinations_with_replacement(each, 3) for each in sizes]
    profiles = [
        Profile(*(tuple(t[end] for t in picks) for end in range(3))) for picks in itertools.product(*triples)
    ]
    accepted = {point for point in itertools.product(*sizes) if space.accepts(point)}
    kept = [profile for profile in profiles if accepted.issuperset(profile.points)]
    # The widest first, so that a budget cuts the least useful.
    return sorted(kept, key=lambda profile: -profile.box.size)
