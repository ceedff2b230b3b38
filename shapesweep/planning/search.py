"""Covers a space with few profiles that work, where the one that spans it does not.

From a profile that works, each axis is widened as far as it goes; what is left over is treated alike.
Nothing is assumed to be monotonic: a guess only chooses the next build, and only built profiles count.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Protocol

from shapesweep.shapes.profiles import Box, Point, Profile, at_most
from shapesweep.shapes.space import Space, subtract

_SPARE = 16  # Builds that explaining a failure leaves for covering the space.


class Trials(Protocol):
    def evaluate(self, profiles: Sequence[Profile], likely: bool = False) -> list[bool]:
        """Whether each works. One that is known costs nothing. Raises when the budget is spent.

        Those that are `likely` to be recommended are confirmed at once.
        """

    def working(self) -> list[Profile]: ...

    def harmful(self) -> list[Box]:
        """Shapes that no profile may hold."""

    def remaining(self) -> int:
        """How many more profiles may be built."""


def cover(space: Space, trials: Trials, hints: Sequence[Point] = ()) -> None:
    """`hints` are shapes to start from in a region whose corners and middle all fail."""
    _Search(space, trials, hints).run()


class _Search:
    def __init__(self, space: Space, trials: Trials, hints: Sequence[Point]) -> None:
        self._space, self._trials, self._hints = space, trials, hints

    def run(self) -> None:
        space = self._space
        # Each region comes with the axes that had to be pinned in the region that it was cut from.
        regions: list[tuple[Box, tuple[int, ...]]] = [(box, ()) for box in space.boxes()]
        while regions:
            regions.sort(key=lambda entry: space.count(entry[0]))
            region, pinned_before = regions.pop()
            if self._covered(region):
                continue
            if slabs := space.slabs(
                region
            ):  # Only whole sides of a triangle are of use: prefill, and decoding.
                regions += [(box, ()) for box in slabs]
                continue
            if harmful := next(filter(region.meets, self._trials.harmful()), None):
                boxes = [box for part in _beside(region, harmful) for box in space.boxes(part, most=1)]
                wanted = [Profile(box.min, box.max, box.max) for box in boxes if not self._covered(box)]
                self._trials.evaluate(wanted, likely=True)
                regions += [(box, ()) for box in boxes]
                continue
            if (found := self._widest(region)) is None:
                continue
            pinned = tuple(axis for axis in region.varying if axis not in found.box.varying)
            if pinned and set(pinned) <= set(pinned_before):
                self._pin_each(region, found, pinned)
                continue
            for part in subtract(region, found.box):
                regions += [(box, pinned) for box in space.boxes(part, most=3)]
        if len(wholes := space.boxes()) == 1 and not space.overhangs(wholes[0].max):
            self._tell_apart(wholes[0])

    def _tell_apart(self, whole: Box) -> None:
        """A working profile that is narrow on several axes does not say which of them matter."""
        working = self._trials.working()
        for profile in working:
            narrow = [
                a for a in whole.varying if (profile.min[a], profile.max[a]) != (whole.min[a], whole.max[a])
            ]
            held = any(p.box != profile.box and p.box.covers(profile.box) for p in working)
            if len(narrow) > 1 and not held and self._trials.remaining() > len(narrow) + _SPARE:
                for axis in narrow:
                    wider = _stretched(profile, axis, whole.min[axis], whole.max[axis])
                    profile = wider if self._works(wider) else profile

    def _covered(self, region: Box) -> bool:
        boxes = sorted((each.box for each in self._trials.working()), key=lambda box: -box.size)
        return not self._space.uncovered(region, boxes)

    def _works(self, profile: Profile) -> bool:
        return all(map(self._space.accepts, profile.points)) and self._trials.evaluate([profile])[0]

    def _widest(self, region: Box) -> Profile | None:
        low, high = region
        for opt in (high, low):
            if self._works(whole := Profile(low, opt, high)):
                return whole
        best = self._seed(region)
        if best is None:
            return None
        axes = sorted(region.varying, key=lambda axis: -len(self._space.values(axis, region)))
        for axis in axes:
            if self._works(wider := _stretched(best, axis, low[axis], high[axis])):
                best = wider
        for axis in axes:
            best = self._push(self._push(best, axis, region, up=True), axis, region, up=False)
        return best

    def _seed(self, region: Box) -> Profile | None:
        """The largest working profile in a region: one that is known, or else a static shape."""
        known = [
            p for p in self._trials.working() if at_most(region.min, p.min) and at_most(p.max, region.max)
        ]
        if known:
            return max(known, key=lambda each: (self._space.count(each.box), each.opt))
        hinted = itertools.islice(filter(region.holds, self._hints), 2)
        starts = (region.max, region.min, region.middle, *hinted)
        points = (self._space.snap(point, region) for point in starts)
        return next(filter(self._works, (Profile(p, p, p) for p in points if p is not None)), None)

    def _push(self, profile: Profile, axis: int, region: Box, up: bool) -> Profile:
        """Moves one end of one axis outwards, in about log2(n) + 4 builds for n sizes."""
        values = self._space.values(axis, region)
        low, high = profile.min[axis], profile.max[axis]
        beyond: list[int] = (values[values > high] if up else values[values < low][::-1]).tolist()

        def reaching(index: int) -> Profile:
            return _stretched(profile, axis, *((low, beyond[index]) if up else (beyond[index], high)))

        if not beyond:
            return profile
        # A failure may hang on the very size at the end, so try its neighbour and a round size too.
        last = len(beyond) - 1
        roundest = max(range(max(last - 32, 0), last + 1), key=lambda i: (beyond[i] & -beyond[i], i))
        good, bad = -1, len(beyond)
        for index in sorted({last, max(last - 1, 0), roundest} if last > 8 else {last}, reverse=True):
            if self._works(reaching(index)):
                good = index
                break
            bad = index
        if good < 0 and low == high and bad > 0:
            good, bad = (0, bad) if self._works(reaching(0)) else (-1, 0)
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if self._works(reaching(middle)) else (good, middle)
        return profile if good < 0 else reaching(good)

    def _pin_each(self, region: Box, like: Profile, axes: Sequence[int]) -> None:
        """These axes take one profile a size. That is worth doing only if all of them can be built."""
        sizes = [self._space.values(axis, region).tolist() for axis in axes]
        if math.prod(map(len, sizes)) > self._trials.remaining():
            return
        profiles = []
        for pins in itertools.product(*sizes):
            profile = like
            for axis, size in zip(axes, pins, strict=True):
                profile = _stretched(profile, axis, size, size)
            profiles.append(profile)
        self._trials.evaluate([each for each in profiles if all(map(self._space.accepts, each.points))])


def _beside(region: Box, hole: Box) -> list[Box]:
    """The largest boxes in a region that miss the hole. They overlap, as each makes a better profile so."""
    sides = [
        region.with_axis(axis, low, high)
        for axis in range(len(region.min))
        for low, high in ((region.min[axis], hole.min[axis] - 1), (hole.max[axis] + 1, region.max[axis]))
    ]
    return [box for box in sides if at_most(*box)]


def _stretched(profile: Profile, axis: int, low: int, high: int) -> Profile:
    """With another range on one axis. An opt that was at an end stays at that end."""
    box = profile.box.with_axis(axis, low, high)
    opt = list(box.clamp(profile.opt))
    if profile.opt[axis] in (profile.min[axis], profile.max[axis]):
        opt[axis] = high if profile.opt[axis] == profile.max[axis] else low
    return Profile(box.min, tuple(opt), box.max)
