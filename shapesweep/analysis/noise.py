"""The judge: how far rounding alone moves each output, and how an engine's outputs compare with that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shapesweep.analysis import matching, metrics, slices
from shapesweep.analysis.arithmetic import FULL, Arithmetic
from shapesweep.analysis.gates import CHAOTIC, FAINT, RANDOM, needed
from shapesweep.analysis.matching import Arrays, Expected
from shapesweep.shapes.text import listing
from shapesweep.store.trials import Measurement

_TIGHT_MULTIPLE, _LEAST_MULTIPLE = 6.0, 3.0
_POOLED = 32  # Samples of noise behind each pooled estimate.
_FEW = 256  # A noise that fewer elements carry than this may come from near-ties.
_WILD = 0.3  # Noise above this share of an output leaves nothing to compare with.
_COARSE = 0.2  # Above this share, a match proves nothing.
_AMPLIFIED = 1e4  # A model that magnifies one rounding this many times is chaotic, however fine the format.


@dataclass(frozen=True)
class Noise:
    """One output's noise at one probe. `typical` is a run with rounding, measured as if it were an engine.

    Floats have a standard `deviation` for each element, of which `multiple` is allowed over the whole output.
    `blind` says why the check would miss a fault. `coarse` is the deviation under coarser rounding, if measured.
    """

    typical: Measurement
    deviation: np.ndarray | None = None
    multiple: float = slices.MULTIPLE
    blind: str = ""
    coarse: np.ndarray | None = None

    def first(self, count: int) -> Noise:
        """For only so many elements of the flattened output."""
        deviation, coarse = (
            None if each is None else each.ravel()[:count] for each in (self.deviation, self.coarse)
        )
        return replace(self, deviation=deviation, coarse=coarse)


def compare(
    got: Arrays,
    expected: Expected,
    noise: Mapping[str, Noise],
    gate: float,
    atol: float = 0.0,
    floor: float = 0.0,
) -> list[Measurement]:
    """Measures each output, and weighs it if its `noise` is known. `gate` is the precision's fixed one.

    An element within `atol` of the reference counts as equal to it. Errors up to `floor` are too small for the
    format to hold, and add nothing to the spread.
    """
    near = {name: _within(array, expected.outputs.get(name), atol) for name, array in got.items()}
    jumpy = {name for choice in expected.choices for name in (*choice.indices, *choice.followers)}
    results = []
    for name, (found, array) in matching.paired(near, expected).items():
        want = expected.outputs[name]
        found = replace(found, jumpy=name in jumpy)
        if array is not None and want.dtype.kind == "f" and found.blind != RANDOM:
            error, want = _difference(array, want)
            largest = found.max_abs if found.matched or not atol else _largest(got[name], want)
            found = replace(found, max_abs=largest, scale=_scale(want), spread=_spread(error, want, floor))
            if name in noise:
                found = _weighed(found, error, want, noise[name], gate, expected.batch)
        elif name in noise and found.blind != RANDOM:
            found = _counted(found, noise[name], gate)
        results.append(found)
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


def _weighed(
    found: Measurement, error: np.ndarray, want: np.ndarray, noise: Noise, gate: float, batch: int
) -> Measurement:
    if noise.deviation is None:
        return _counted(found, noise, gate)
    worst = slices.excess(error, want, noise.deviation, noise.multiple, noise.coarse)
    size = _norm(want)
    # Near-ties and masks are judged by other means, which `peak` and `error` carry.
    other = found.peak / max(2 * gate, slices.MULTIPLE * noise.typical.peak) if found.matched else 0.0
    lost_mask = found.error / gate if found.error == 1 and not error.any() else 0.0
    return replace(
        found,
        noise=noise.typical.error,
        allowed=noise.multiple * _norm(noise.deviation) / size if size else None,
        excess=max(worst.ratio, other, lost_mask),
        channel=_channel(worst, want.shape, batch),
        channel_error=worst.error,
        blind=found.blind or noise.blind,
    )


def _counted(found: Measurement, noise: Noise, gate: float) -> Measurement:
    """For integers, where one flip more or less is chance, and for an output of another shape."""
    allowed = max(gate, _LEAST_MULTIPLE * needed(noise.typical)) if found.jumpy else gate
    blind = found.blind or noise.blind
    return replace(
        found, noise=noise.typical.error, allowed=allowed, excess=needed(found) / allowed, blind=blind
    )


def _channel(worst: slices.Excess, shape: tuple[int, ...], batch: int) -> str:
    if worst.axis is None:
        return ""
    which, plural = listing(worst.indices, 6, "and", " to "), "s" * (len(worst.indices) > 1)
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
    gate: float,
    coarser: Callable[[], Sequence[Arrays]] = tuple,
) -> dict[str, Noise]:
    """`draws` are runs with rounding, and `others` are runs without it on other data.

    `coarser` gives runs that sum in fp16, for an `arithmetic` that may.
    """
    paired = [matching.paired(each, expected) for each in draws]
    measured = [{each.output: each for each in compare(draw, expected, {}, gate)} for draw in draws]
    found = {}
    for name, want in expected.outputs.items():
        whole = [each[name] for each in measured if not each[name].wrong_shape and not each[name].nonfinite]
        if not whole or expected.blind.get(name) == RANDOM:
            found[name] = Noise(Measurement(name, error=1.0), blind=CHAOTIC)
            continue
        typical = sorted(whole, key=needed)[(len(whole) - 1) // 2]
        arrays = [array for each in paired if (array := each[name][1]) is not None]
        if want.dtype.kind != "f" or not want.size:
            found[name] = Noise(typical, blind=CHAOTIC if typical.error > _WILD else "")
            continue
        right = _difference(want, want)[1]
        errors = [_difference(each, want)[0] for each in arrays]
        deviation = _deviation(errors, right, arithmetic)
        share = _norm(deviation) / (_norm(right) or 1)
        # Ten times fp32's own noise is too little to hide a fault, so a tighter gate would gain nothing.
        doubt = _correlation(errors) if arithmetic.weights < FULL else 1
        noise = Noise(typical, deviation, _multiple(share, doubt, gate))
        if arithmetic.any_sums and _carriers(deviation) < _FEW:
            runs = (matching.paired(each, expected)[name][1] for each in coarser())
            if larger := [_difference(each, want)[0] for each in runs if each is not None]:
                noise = replace(noise, coarse=_deviation(larger, right, arithmetic))
        rivals = [_difference(each[name], want)[0] for each in others if _alike(each.get(name), want)]
        amplified = share > _AMPLIFIED * 2.0**-arithmetic.weights
        if name not in expected.fixed and (
            amplified or share > _COARSE or not _has_power(right, rivals, noise)
        ):
            wild = (amplified or share > _WILD) and _scale(right) > 1e4 * max(
                arithmetic.absolute, arithmetic.drift
            )
            noise = replace(noise, multiple=slices.MULTIPLE, blind=CHAOTIC if wild else FAINT)
        found[name] = noise
    return found


def _carriers(deviation: np.ndarray) -> float:
    """How many elements carry the noise: all of them if they are equally noisy."""
    variance = np.square(deviation / deviation.max(), dtype=np.float64)
    return float(variance.sum() ** 2 / np.square(variance).sum())


def _multiple(share: float, doubt: float, gate: float) -> float:
    """Of a noise that is this share of the output. Ten times a large one would let anything through.

    `doubt` runs from 0 for a noise whose size is well known, to 1.
    """
    most = _TIGHT_MULTIPLE + doubt * (slices.MULTIPLE - _TIGHT_MULTIPLE)
    usual = min(max(gate / share, _TIGHT_MULTIPLE), most)
    return min(usual, max(_WILD / share, _LEAST_MULTIPLE))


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


def _has_power(want: np.ndarray, rivals: Sequence[np.ndarray], noise: Noise) -> bool:
    """Whether the judge notices an engine that halves the output, flattens it, or takes no notice of its input."""

    def noticed(error: np.ndarray) -> bool:
        assert noise.deviation is not None
        return _norm(error) > noise.multiple * _norm(noise.deviation)

    def noticed_anywhere(error: np.ndarray) -> bool:
        assert noise.deviation is not None
        return (
            noticed(error)
            or slices.excess(error, want, noise.deviation, noise.multiple, noise.coarse).ratio > 1
        )

    flattened = want.size < metrics.SHORT_ROW or noticed_anywhere(want - want.mean())
    return noticed(want / 2) and flattened and (not rivals or any(map(noticed_anywhere, rivals)))
