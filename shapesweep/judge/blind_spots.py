"""Where an engine was run and nothing was proved. Each output needs its own evidence."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shapesweep.judge import policy
from shapesweep.judge.evidence import Evidence
from shapesweep.shapes import cases
from shapesweep.shapes.profiles import Box, Point


class BlindSpot(NamedTuple):
    """Nothing in `box` was judged for `output`, which is all that lies between two sizes of `axis` that were.

    With no axis it is a corner, beyond every shape that was. `first` and `last` are its outermost shapes that were run.
    """

    output: str
    axis: int | None
    box: Box
    first: Point
    last: Point


def find(evidence: Evidence) -> tuple[tuple[str, ...], tuple[BlindSpot, ...]]:
    """The outputs that were hardly ever judged, and the regions in which one of the others was not."""
    if not any(ruling.blind for seen in evidence.calls for ruling in seen.rulings):
        return (), ()
    # One setting of the flags cannot vouch for another, nor can a sample, whose setting is not known.
    synthetic = [seen for seen in evidence.calls if not seen.call.case.startswith(cases.SAMPLE)]
    flagged = all(cases.flags(seen.call.case) for seen in synthetic)
    told: dict[tuple[str, str], dict[Point, bool]] = defaultdict(dict)
    for seen in synthetic if synthetic and flagged else evidence.calls:
        for found, ruling in seen.outputs:
            if ruling.status != "ignored":
                own = told[found.output, cases.flags(seen.call.case)]
                own[seen.call.point] = own.get(seen.call.point) or ruling.status != "inconclusive"
    seldom = (name for (name, _), own in told.items() if sum(own.values()) < policy.LEAST_JUDGED * len(own))
    unproven, box = tuple(dict.fromkeys(seldom)), evidence.profile.box
    spots = {
        spot.box: spot
        for (name, _), own in told.items()
        if name not in unproven and not all(own.values())
        for spot in itertools.chain(
            *(_along(name, own, box, axis) for axis in box.varying), _corners(name, own, box)
        )
    }
    return unproven, tuple(
        spot for own, spot in spots.items() if not any(o != own and o.covers(own) for o in spots)
    )


def _corners(output: str, judged: dict[Point, bool], box: Box) -> Iterator[BlindSpot]:
    """Where several axes are large together, or small."""
    good = np.array([point for point in judged if judged[point]])
    for sign, end in ((1, box.max), (-1, box.min)) if box.varying[1:] else ():
        beyond = [p for p in judged if not judged[p] and not (sign * good >= sign * np.array(p)).all(1).any()]
        rows = sign * np.array(beyond)
        for point, row in zip(beyond, rows, strict=True) if len(beyond) >= policy.BLIND_RUN else ():
            if (rows <= row).all(1).sum() == 1:
                yield BlindSpot(output, None, Box(*sorted((point, end))), point, point)


def _along(output: str, judged: dict[Point, bool], box: Box, axis: int) -> list[BlindSpot]:
    good = sorted({point[axis] for point in judged if judged[point]})
    blind = sorted((point for point in judged if not judged[point]), key=lambda point: point[axis])
    found = []
    for below, above in itertools.pairwise([box.min[axis] - 1, *good, box.max[axis] + 1]):
        run = [point for point in blind if below < point[axis] < above] if above - below > 1 else []
        # At an end of the axis there is no judged shape beyond it to infer from.
        at_end = below < box.min[axis] or above > box.max[axis]
        if len(run) >= (1 if at_end else policy.BLIND_RUN):
            found.append(BlindSpot(output, axis, box.with_axis(axis, below + 1, above - 1), run[0], run[-1]))
    return found
