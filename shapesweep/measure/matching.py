"""Compares all outputs of a probe, allowing for the near-ties that rounding may break either way.

A swap is never free. It costs the gap between the reference's own scores, over how far the pick stands out,
and that cost is held to the same gate as any other error.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from shapesweep.measure.metrics import MASKED, RANDOM, distance, measure, pixels
from shapesweep.store.trials import Measurement

_LOST_SHARE = 0.05  # Of the rows: how many may change places with runners-up at the cut.
_MOST_ROWS = 4096
_MOST_LEAD = 15  # Times the spread of the scores: ten standard deviations.

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Choice:
    """What the reference chose at a TopK, ArgMax or NMS, and by which scores (larger is better).

    The last dimension of `scores` and `chosen` is the one chosen along; `axis` is where it was.
    """

    op: str
    indices: Sequence[str]
    followers: Sequence[str]
    chosen: np.ndarray | None = None
    scores: np.ndarray | None = None
    axis: int = -1


@dataclass(frozen=True)
class Expected:
    """The reference's outputs at one probe, and what is known about them."""

    outputs: Arrays
    batch: int = 1
    choices: Sequence[Choice] = ()
    typical: Mapping[str, float] = field(default_factory=dict)
    blind: Mapping[str, str] = field(default_factory=dict)
    unmasked: Arrays = field(default_factory=dict)  # The outputs with every mask lifted.
    fixed: Sequence[str] = ()  # The outputs that depend on shapes alone.

    def of_rows(self, rows: Sequence[int]) -> Expected:
        outputs, unmasked = (
            {name: a.take(rows, 0) for name, a in each.items()} for each in (self.outputs, self.unmasked)
        )
        unmasked = {name: a for name, a in unmasked.items() if not np.array_equal(a, outputs[name])}
        return replace(self, outputs=outputs, unmasked=unmasked, batch=len(rows))

    @property
    def jumpy(self) -> set[str]:
        """The outputs that follow a choice or a threshold, which rounding can tip."""
        return {name for choice in self.choices for name in (*choice.indices, *choice.followers)}


def paired(got: Arrays, expected: Expected) -> dict[str, tuple[Measurement, np.ndarray | None]]:
    """Each output's measurement, and its values in the reference's order if they can be put so."""
    arrays = dict(got)
    rounded = {
        name
        for choice in expected.choices
        if choice.op.startswith(("Arg", "thr"))
        for name in choice.followers
    }
    labels = {
        name
        for choice in expected.choices
        if choice.op != "threshold"
        for name in (*choice.indices, *choice.followers)
    }

    def plainly(name: str, array: np.ndarray, want: np.ndarray) -> Measurement:
        if name not in labels and (image := pixels(name, array, want, expected.batch)):
            return image
        return measure(name, array, want, expected.batch, expected.typical.get(name, 0.0), name in rounded)

    results = {
        name: plainly(name, got[name], want) if name in got else Measurement(name, wrong_shape="missing")
        for name, want in expected.outputs.items()
    }
    for name, unmasked in expected.unmasked.items():
        if results[name].error:
            results[name] = replace(results[name], unmasked=plainly(name, got[name], unmasked).error)
    for choice in expected.choices:
        for name in choice.indices:
            if not results[name].wrong_shape and results[name].error and choice.scores is not None:
                gap = _index_gap(choice, got[name])
                results[name] = replace(results[name], error=0.0 if gap < 1 else 1.0, peak=gap, matched=True)
        names = [name for name in choice.followers if name in got]
        if aligned := _aligned(choice, {name: (got[name], expected.outputs[name]) for name in names}):
            pairs, gap = aligned
            after = {name: plainly(name, *pair) for name, pair in pairs.items()}
            after = {
                name: replace(each, peak=max(each.peak, gap), nonfinite=results[name].nonfinite, matched=True)
                for name, each in after.items()
            }
            if max(map(distance, after.values())) < max(distance(results[name]) for name in after):
                results.update(after)
                arrays.update((name, pair[0]) for name, pair in pairs.items())
    return {
        name: (
            _with_blindness(each, expected.blind.get(name, "")),
            None if each.wrong_shape or not arrays[name].size else arrays[name],
        )
        for name, each in results.items()
    }


def _with_blindness(measurement: Measurement, blind: str) -> Measurement:
    if blind == RANDOM:
        nonfinite, wrong_shape = measurement.nonfinite, measurement.wrong_shape
        return Measurement(measurement.output, nonfinite=nonfinite, wrong_shape=wrong_shape, blind=blind)
    return replace(measurement, blind=blind)


def _scales(choice: Choice) -> np.ndarray:
    """What a pick at random would cost, for each pick: its lead over the middle of its row, or the usual lead.

    Probabilities differ by ratios, so any lead counts. Among other scores a far greater one than their spread is an
    offset, which says nothing of the order of those that share it.
    """
    assert choice.scores is not None and choice.chosen is not None
    if not choice.chosen.size:
        return np.ones(choice.chosen.shape)
    scores = choice.scores.astype(np.float64)
    finite = np.isfinite(scores)
    unmasked = finite & (np.abs(scores) < MASKED)
    counted = np.where(unmasked if 10 * unmasked.sum() > finite.sum() else finite, scores, np.nan)
    apart = np.abs(counted - _middle(counted))
    leads, spread = np.take_along_axis(apart, choice.chosen.astype(np.int64), -1), _usual(apart) or 1.0
    probabilities = not ((counted < 0) | (counted > 100)).any()  # Or their sums, or percentages.
    return np.fmax(leads, _usual(leads) or spread).clip(0, np.inf if probabilities else _MOST_LEAD * spread)


def _usual(gaps: np.ndarray) -> float:
    """The median in the wider rows, which neither an outlier nor a tail of ties sets. 0 if all are ties."""
    rows = _middle(np.where(gaps > 0, gaps, np.nan))
    return float(np.quantile(rows[rows > 0], 0.9, method="lower")) if (rows > 0).any() else 0.0


def _middle(rows: np.ndarray) -> np.ndarray:
    """The lower median of what is not NaN."""
    rank = np.maximum((~np.isnan(rows)).sum(-1, keepdims=True) - 1, 0) // 2
    return np.take_along_axis(np.sort(rows), rank, -1)


def _index_gap(choice: Choice, got: np.ndarray) -> float:
    """How much worse, by the reference's scores, the engine's worst pick is than the right one."""
    assert choice.scores is not None and choice.chosen is not None
    laid_out = np.moveaxis(choice.chosen, -1, choice.axis).shape
    picks = np.moveaxis(got.reshape(laid_out), choice.axis, -1).astype(np.float64)
    if not ((picks >= 0) & (picks < choice.scores.shape[-1])).all() or (np.diff(np.sort(picks)) == 0).any():
        return 1.0
    theirs, ours = (np.take_along_axis(choice.scores, i.astype(np.int64), -1) for i in (picks, choice.chosen))
    gap = (np.abs(np.where(theirs == ours, 0, theirs - ours)) / _scales(choice)).max()
    return float(gap) if gap < 1 else 1.0


def _aligned(
    choice: Choice, pairs: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], float] | None:
    """The outputs that have a row for each pick, with the engine's rows in the reference's order."""
    if choice.chosen is None or choice.op.startswith("Arg"):
        return None
    if choice.scores is None:
        groups, count = 1, len(choice.chosen)
        tables = {n: table for n, p in pairs.items() if (table := _detections(*p, count))}
        kept = {n: pairs[n] for n in tables}
    else:
        count = choice.chosen.shape[-1]
        groups = choice.chosen.size // max(count, 1)
        kept = {
            n: p
            for n, p in pairs.items()
            if p[0].shape == p[1].shape and _has_rows(p[1].shape, groups, count)
        }
        tables = {n: tuple(a.reshape(groups, count, -1) for a in p) for n, p in kept.items()}
    if not 0 < count <= _MOST_ROWS or len({got.shape[1] for got, _ in tables.values()}) != 1:
        return None
    got_rows, want_rows = _features(list(tables.values()))
    if not np.isfinite(got_rows).all() or not np.isfinite(want_rows).all():
        return None
    ordered = {
        name: want.astype(np.result_type(got, want) if got.dtype.kind != "V" else want.dtype)
        for name, (got, want) in tables.items()
    }
    worst, scales = 0.0, np.ones((1, count)) if choice.scores is None else _scales(choice).reshape(-1, count)
    for group in range(groups):
        found = _match(got_rows[group], want_rows[group], *_standing(choice, group, count, scales[group]))
        if found is None:
            return None
        partners, gap = found
        worst = max(worst, gap)
        for name, (got, _) in tables.items():
            ordered[name][group, partners >= 0] = got[group, partners[partners >= 0]]
    return {name: (ordered[name].reshape(want.shape), want) for name, (_, want) in kept.items()}, worst


def _detections(got: np.ndarray, want: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Both as 1 x rows x columns, if `want` has a row for each pick, perhaps under a batch of 1."""
    if count not in want.shape or got.ndim != want.ndim:
        return ()
    axis = want.shape.index(count)
    rest = want.shape[axis + 1 :]
    if any(math.prod(a.shape[:axis]) != 1 for a in (got, want)) or got.shape[axis + 1 :] != rest:
        return ()
    return tuple(a.reshape(1, a.shape[axis], math.prod(rest)) for a in (got, want))


def _has_rows(shape: tuple[int, ...], groups: int, count: int) -> bool:
    return math.prod(shape) > 0 and any(
        math.prod(shape[:end]) == groups * count and shape[end - 1] in (count, groups * count)
        for end in range(1, len(shape) + 1)
    )


def _features(tables: Sequence[tuple[np.ndarray, ...]]) -> tuple[np.ndarray, np.ndarray]:
    """All outputs side by side, each scaled so that a row's distance is about its relative error."""
    sides: tuple[list[np.ndarray], list[np.ndarray]] = ([], [])
    for got, want in tables:
        wide = want.astype(np.float64)
        scale = 1.0 if want.dtype.kind in "biu" else float(np.sqrt(np.mean(wide**2) * want.shape[-1])) or 1.0
        sides[0].append(got.astype(np.float64) / scale)
        sides[1].append(wide / scale)
    return np.concatenate(sides[0], -1), np.concatenate(sides[1], -1)


def _standing(
    choice: Choice, group: int, count: int, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """What each pick costs in the place of each other, and when it is lost to a runner-up; and how many may go."""
    assert choice.chosen is not None
    if choice.scores is None:
        return np.zeros((count, count)), np.zeros(count), int(count * _LOST_SHARE)
    scores = choice.scores.reshape(-1, choice.scores.shape[-1])[group].astype(np.float64)
    picked = choice.chosen.reshape(-1, count)[group]
    scores = np.nan_to_num(scores, posinf=1e39, neginf=-1e39)
    moves = np.abs(scores[picked, None] - scores[picked]) / scales[:, None]
    lead = (scores[picked] - np.delete(scores, picked).max(initial=-math.inf)) / scales
    return np.minimum(moves, 1e9), lead, min(math.ceil(count * _LOST_SHARE), len(scores) - count)


def _match(
    got: np.ndarray, want: np.ndarray, moves: np.ndarray, lead: np.ndarray, spare: int
) -> tuple[np.ndarray, float] | None:
    """For each reference row its engine row, or -1 if it was lost at the cut; and what that all costs."""
    if abs(len(got) - len(want)) > spare:
        return None
    squares = (want**2).sum(1)[:, None] + (got**2).sum(1) - 2 * want @ got.T
    apart = np.sqrt(np.maximum(squares, 0))
    moved = moves[:, np.arange(len(got)) % len(want)]
    cost = apart + moved + 1e-9 * np.abs(np.arange(len(want))[:, None] - np.arange(len(got)))
    partners = np.full(len(want), -1)
    rows, columns = np.arange(len(want)), np.arange(len(got))
    while len(rows) and len(columns):  # Pairs that are each other's nearest, until none are left.
        open_costs = cost[np.ix_(rows, columns)]
        nearest = open_costs.argmin(1)
        mutual = open_costs.argmin(0)[nearest] == np.arange(len(rows))
        partners[rows[mutual]] = columns[nearest[mutual]]
        rows, columns = rows[~mutual], np.delete(columns, nearest[mutual])
    paired = np.flatnonzero(partners >= 0)
    gaps = np.zeros(len(want))
    gaps[paired] = moved[paired, partners[paired]]
    worst_first = paired[np.argsort(-apart[paired, partners[paired]])]
    for row in worst_first[: spare - abs(len(got) - len(want))]:
        if lead[row] < apart[row, partners[row]] and _plausible(got[partners[row]], want):
            partners[row], gaps[row] = -1, max(lead[row], gaps[row])
    return partners, float(gaps.max())


def _plausible(row: np.ndarray, others: np.ndarray) -> bool:
    """A runner-up looks like the other rows. Zeros or garbage in the last row do not."""
    return bool(row.any() and np.abs(row).max() <= 3 * np.abs(others).max())
