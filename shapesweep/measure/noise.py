"""How far rounding alone moves each output, and how an engine's outputs compare with that."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shapesweep.measure import matching, metrics, slices
from shapesweep.measure.arithmetic import FULL, Arithmetic
from shapesweep.measure.matching import Arrays, Expected
from shapesweep.measure.metrics import RANDOM, needed
from shapesweep.shapes.text import listing
from shapesweep.store.trials import Measurement, Noise, Ratios

_POOLED = 32  # Samples of noise behind each pooled estimate.
_OBVIOUS = 100  # A made-up fault of this many times the noise is not looked at slice by slice, which is slow.


@dataclass(frozen=True)
class Estimate:
    """One output's noise at one call. Floats have a standard `deviation` for each element."""

    noise: Noise
    deviation: np.ndarray | None = None
    exact: Noise | None = None  # The same in fp32, if that was measured.

    def of_rows(self, rows: Sequence[int]) -> Estimate:
        return replace(self, deviation=None if self.deviation is None else self.deviation.take(rows, 0))

    def first(self, count: int) -> Estimate:
        """For only so many elements of the flattened output."""
        return replace(self, deviation=None if self.deviation is None else self.deviation.ravel()[:count])


def compare(
    got: Arrays,
    expected: Expected,
    known: Mapping[str, Estimate],
    notable: float = math.inf,
    atol: float = 0.0,
    floor: float = 0.0,
) -> list[Measurement]:
    """Measures each output, and holds it against its noise if that is `known`.

    Slices that are off by over `notable` times their noise are named. An element within `atol` of the reference counts
    as equal to it. Errors up to `floor` are too small for the format to hold, and add nothing to the spread.
    """
    near = {name: _within(array, expected.outputs.get(name), atol) for name, array in got.items()}
    results = []
    for name, (found, array) in matching.paired(near, expected).items():
        want = expected.outputs[name]
        found = replace(found, jumpy=name in expected.jumpy)
        own = known.get(name) if found.blind != RANDOM else None
        if array is not None and want.dtype.kind == "f" and found.blind != RANDOM:
            error, want = _difference(array, want)
            largest = found.max_abs if found.matched or not atol else _largest(got[name], want)
            found = replace(found, max_abs=largest, scale=_scale(want), spread=_spread(error, want, floor))
            if own and own.deviation is not None:
                worst = slices.excess(error, want, own.deviation, notable)
                # A score that should be masked out and is not has no difference to measure, only the `error` of 1.
                unmasked = found.error == 1 and metrics.set_aside(array, expected.outputs[name])[3]
                found = replace(
                    found,
                    over=Ratios(metrics.WORST if unmasked else worst.whole, worst.local),
                    channel=_channel(worst, want.shape, expected.batch),
                    channel_error=worst.error,
                )
        results.append(replace(found, noise=own.noise, exact=own.exact) if own else found)
    return results


def _within(got: np.ndarray, want: np.ndarray | None, atol: float) -> np.ndarray:
    if not atol or want is None or got.shape != want.shape or want.dtype.kind != "f":
        return got
    with np.errstate(all="ignore"):
        return np.where(np.abs(got.astype(want.dtype) - want) <= atol, want, got.astype(want.dtype))


def _largest(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.abs(_difference(got, want)[0]).max(initial=0))


def _difference(got: np.ndarray, want: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The error and the reference, with zeros for what is masked out or not finite."""
    got, want, _, _ = metrics.set_aside(np.atleast_1d(got), np.atleast_1d(want))
    with np.errstate(over="ignore"):
        return np.nan_to_num(got - want, copy=False), want


def _scale(want: np.ndarray) -> float:
    """How far the output's values stand out: from their mean, or from zero if they are few."""
    centre = want.mean(dtype=np.float64) if want.size >= metrics.SHORT_ROW else 0
    return float(max(want.max() - centre, centre - want.min()))


def _spread(error: np.ndarray, want: np.ndarray, floor: float) -> float:
    """The worst relative error of any slice. Probabilities are also sliced by their magnitude."""
    error = np.where(np.abs(error) <= floor, 0, error) if floor else error
    probable = want.min() >= 0 and want.max() <= 1
    octaves = slices.levels(want) if probable else None
    errors, sizes = (slices.sums(np.square(each, dtype=np.float64), octaves) for each in (error, want))
    pairs = zip(errors, sizes, strict=True)
    squares = [(own / np.maximum(np.maximum(size, own), 1e-300)).max() for (_, own), (_, size) in pairs]
    return math.sqrt(max(squares, default=0))


def _channel(worst: slices.Excess, shape: tuple[int, ...], batch: int) -> str:
    if worst.axis is None:
        return ""
    which, plural = listing(worst.indices, 6, "and", " to "), "s" if len(worst.indices) > 1 else ""
    if worst.axis == 0 and shape[0] == batch:
        return f"batch row{plural} {which}"
    what = "position" if len(shape) > 3 and worst.axis > 1 and shape[worst.axis] > 4 else "channel"
    return f"{what}{plural} {which} of axis {worst.axis}"


def _norm(array: np.ndarray) -> float:
    return math.sqrt(np.square(array, dtype=np.float64).sum())


def estimate(
    expected: Expected,
    draws: Sequence[Arrays],
    others: Sequence[Arrays],
    arithmetic: Arithmetic,
    least: Mapping[str, float] | None = None,
) -> dict[str, Estimate]:
    """`draws` are runs with rounding, and `others` are runs without it on other data.

    `least` is the relative noise of outputs whose own type is coarser than the arithmetic.
    """
    paired = [matching.paired(each, expected) for each in draws]
    measured = [{each.output: each for each in compare(draw, expected, {})} for draw in draws]
    found = {}
    for name, want in expected.outputs.items():
        whole = [each[name] for each in measured if not metrics.broken(each[name])]
        if not whole or expected.blind.get(name) == RANDOM:
            found[name] = Estimate(Noise(1.0))
            continue
        typical = sorted(whole, key=needed)[(len(whole) - 1) // 2]
        noise = Noise(typical.error, typical.peak, typical.spread, needed(typical))
        if want.dtype.kind != "f" or not want.size:
            found[name] = Estimate(noise)
            continue
        right = _difference(want, want)[1]
        errors = [_difference(array, want)[0] for each in paired if (array := each[name][1]) is not None]
        relative = max(arithmetic.relative, (least or {}).get(name, 0))
        deviation = _deviation(errors, right, replace(arithmetic, relative=relative))
        share = _norm(deviation) / (_norm(right) or 1)
        rivals = [_difference(each[name], want)[0] for each in others if _alike(each.get(name), want)]
        noise = replace(
            noise,
            share=share,
            # Ten times fp32's own noise is too little to hide a fault, so it need not be known well.
            correlation=_correlation(errors) if arithmetic.weights < FULL else 1.0,
            gain=share * 2.0**arithmetic.weights,
            headroom=_scale(right) / max(arithmetic.absolute, arithmetic.drift),
            faults=() if name in expected.fixed else _faults(right, rivals, deviation),
        )
        found[name] = Estimate(noise, deviation)
    return found


def with_tails(
    known: Mapping[str, Estimate], expected: Expected, draws: Iterable[Arrays], times: float
) -> dict[str, Estimate]:
    """`draws` round `times` as coarsely. An element that they move out of proportion has that much more noise."""
    squares: dict[str, Any] = defaultdict(float)
    counts: Counter[str] = Counter()
    for draw in draws:
        for name, (found, array) in matching.paired(draw, expected).items():
            if array is not None and known[name].deviation is not None and not metrics.broken(found):
                squares[name] += np.square(_difference(array, expected.outputs[name])[0], dtype=np.float64)
                counts[name] += 1
    wider = dict(known)
    for name in squares.keys() - expected.jumpy:
        own = known[name].deviation
        assert own is not None
        tails = (np.sqrt(squares[name] / counts[name]) / times).astype(own.dtype)
        wider[name] = replace(known[name], deviation=np.maximum(own, tails))
    return wider


def jumps(expected: Expected, draws: Iterable[Arrays]) -> dict[str, float]:
    """How far each output that follows a choice moves, at the most, in these runs with coarser rounding."""
    found = dict.fromkeys(expected.jumpy, 0.0)
    for each in (each for draw in draws for each in compare(draw, expected, {})):
        if each.output in found and not each.nonfinite:
            found[each.output] = max(found[each.output], metrics.distance(each))
    return found


def _correlation(errors: Sequence[np.ndarray]) -> float:
    """Near 0 for a noise of many independent parts, whose size two draws tell well. It is 1 if one part rules."""
    units = [each.astype(np.float64) / size for each in errors if (size := _norm(each))]
    squares = [np.vdot(one, other) ** 2 for one, other in itertools.combinations(units, 2)]
    return min(math.sqrt(np.mean(squares)), 1) if squares else 1


def _alike(other: np.ndarray | None, want: np.ndarray) -> bool:
    return other is not None and other.shape == want.shape


def _deviation(errors: Sequence[np.ndarray], want: np.ndarray, arithmetic: Arithmetic) -> np.ndarray:
    """Each element's own noise, or that of elements of like magnitude if that is more.

    A few draws say little about one element. They are pooled by their mean magnitude, which a noisy channel
    hardly moves where its values pass through those of a quiet one.
    """
    size = np.abs(want).astype(np.float64).ravel()
    own = np.sqrt(sum(np.square(each.ravel(), dtype=np.float64) for each in errors) / len(errors))
    octaves = slices.levels(want).ravel()
    if (live := octaves > 0).any():
        groups = _groups(np.bincount(octaves[live]), _POOLED // len(errors))[octaves]
        counts = np.bincount(groups[live])
        usual, scale = (np.bincount(groups[live], each[live]) / counts for each in (own, size))
        own = np.maximum(own, usual[groups] * np.maximum(size / scale[groups], 1))
    least = np.maximum(arithmetic.relative * size, arithmetic.absolute)
    return np.maximum(own, least).astype(want.dtype).reshape(want.shape)


def _groups(counts: np.ndarray, least: int) -> np.ndarray:
    """A group for each octave, from the top down, with sparse ones merged. Zeros join the lowest."""
    groups, group, held = np.zeros(len(counts), np.int64), 0, 0
    for octave in reversed(range(len(counts))):
        if held >= least and counts[: octave + 1].sum() >= least:
            group, held = group + 1, 0
        groups[octave] = group
        held += counts[octave]
    return groups


def _faults(want: np.ndarray, rivals: Sequence[np.ndarray], deviation: np.ndarray) -> tuple[Ratios, ...]:
    """How an engine would measure that halves the output, flattens it, or takes no notice of its input."""
    unit = _norm(deviation)

    def measured(error: np.ndarray) -> Ratios:
        whole = _norm(error) / unit
        return Ratios(whole, 0.0 if whole > _OBVIOUS else slices.excess(error, want, deviation).local)

    flattened = [measured(want - want.mean())] if want.size >= metrics.SHORT_ROW else []
    deaf = [max(map(measured, rivals), key=max)] if rivals else []
    return Ratios(_norm(want) / 2 / unit, 0.0), *flattened, *deaf
