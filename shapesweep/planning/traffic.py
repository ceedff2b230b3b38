"""Profiles that fit the shapes which a service gets."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from shapesweep.shapes.profiles import Box, Point, Profile, at_most, volume
from shapesweep.shapes.serving import distance, heaviest
from shapesweep.shapes.space import Space

_MOST_ROWS = 256
_WORTH_A_PROFILE = 0.05  # The share of the misfit that one more opt must take away.

Load = Mapping[Point, float]


def load(requests: Mapping[Point, int], space: Space) -> Load:
    """The work at each of the busiest shapes: requests times size. Each is padded to one that works, if need be."""
    work: Counter[Point] = Counter()
    for point in heaviest(requests, 4 * _MOST_ROWS):
        if at_most(point, space.box.max):
            low = space.box.clamp(point)
            if (padded := space.snap(low, Box(low, space.box.max))) is not None:
                work[padded] += requests[point] * volume(padded)
    return dict(work.most_common(_MOST_ROWS))


def opts(work: Load, most: int, chosen: Sequence[Point] = ()) -> list[Point]:
    """Adds, one by one, the shape that brings the most work nearest to an opt."""

    def misfit(centres: Sequence[Point]) -> float:
        return sum(amount * min(distance(point, each) for each in centres) for point, amount in work.items())

    found = list(chosen)
    while work and len(found) < most:
        best = min(work, key=lambda point: misfit([*found, point]))
        if found and misfit([*found, best]) >= (1 - _WORTH_A_PROFILE) * misfit(found):
            break
        found.append(best)
    return found


def tuned(profile: Profile, work: Load) -> Profile:
    """With its opt where its own share of the work is."""
    own = opts({point: amount for point, amount in work.items() if profile.box.holds(point)}, 1)
    return Profile(profile.min, own[0], profile.max) if own else profile


def proposals(cover: Sequence[Profile], work: Load, space: Space, most: int) -> list[Profile]:
    """The profiles of a safe `cover`, and narrow ones within them around the other busy shapes."""
    held = {point: amount for point, amount in work.items() if any(each.box.holds(point) for each in cover)}
    centres = opts(held, most, [each.opt for each in cover])
    clusters: dict[Point, list[Point]] = defaultdict(list)
    for point in held:
        clusters[min(centres, key=lambda each: distance(point, each))].append(point)
    narrow = []
    for centre in centres[len(cover) :]:
        within = next(each.box for each in cover if each.box.holds(centre))
        columns = list(zip(*filter(within.holds, clusters[centre]), strict=True))
        low, high = tuple(map(min, columns)), tuple(map(max, columns))
        narrow.append(
            Profile(low, centre, high)
            if space.accepts(low) and space.accepts(high)
            else Profile(within.min, centre, within.max)
        )
    return [*cover, *narrow]
