"""How far an output is from the reference, on a scale that its magnitude does not affect."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from shapesweep.shapes.text import shape_text
from shapesweep.store.trials import Measurement

SHORT_ROW = 8  # Fewer numbers than this can all be near zero by chance.
_FAINT_ROW = 0.01  # A row is never judged on a scale under this share of the whole output's.
MASKED = 9e3  # Scores that a model has masked out sit at -10000 or beyond.
_VARIATION = 900  # They lie this close together, though a mask was added to different scores.
_FILLS = (1e4, 65504.0)  # What converters to fp16 clamp a mask to.
_INFINITE = 1e30
WORST = 1e9
PEAK_WEIGHT = 2  # One element may be off by this many tolerances, of its row's largest.
RANDOM = "not repeatable"  # Why an output proves nothing, if two runs of the reference differ.
EMPTY = "empty"
_LEVELS = 32


def needed(found: Measurement) -> float:
    """The least tolerance that would pass its numbers."""
    return max(found.error, found.peak / PEAK_WEIGHT, found.channel_error)


def broken(found: Measurement) -> bool:
    """Whatever the model. A random output's shape may be random too, which is the gate's to know."""
    return bool(found.nonfinite or (found.wrong_shape and found.blind != RANDOM))


def distance(found: Measurement) -> float:
    return WORST if found.wrong_shape else needed(found)


def blindness(reference: np.ndarray) -> str:
    """Why matching this output would prove nothing, if it would not."""
    if not reference.size:
        return EMPTY
    if reference.dtype.kind == "f" and (np.isnan(reference).any() or not np.isfinite(reference).any()):
        return "non-finite"
    return "constant" if reference.size >= SHORT_ROW and reference.min() == reference.max() else ""


def measure(
    name: str, got: np.ndarray, want: np.ndarray, batch: int = 1, typical: float = 0.0, rounded: bool = False
) -> Measurement:
    """`typical` is the output's usual magnitude, the scale for short rows and for zeros.

    Integers must match exactly, unless they are `rounded` from floats: then a few may flip.
    """
    if got.shape != want.shape:
        return Measurement(name, wrong_shape=f"{shape_text(got.shape)} instead of {shape_text(want.shape)}")
    if not want.size:
        return Measurement(name)
    axis = want.shape.index(batch) if batch > 1 and batch in want.shape else None
    rows = [
        a.reshape(1, -1) if axis is None else np.moveaxis(a, axis, 0).reshape(batch, -1) for a in (got, want)
    ]
    if want.dtype.kind in "biu":
        return _integers(name, rows[0], rows[1], rounded)
    typical = typical if np.isfinite(typical) else 0.0
    return replace(_floats(name, rows[0], rows[1], typical), top1=_top1(name, got, want))


def pixels(name: str, got: np.ndarray, want: np.ndarray, batch: int = 1) -> Measurement | None:
    """Bytes that span many levels are quantities, where rounding moves many by one. None for other outputs."""
    if want.dtype.name not in ("uint8", "int8") or got.shape != want.shape or not want.size:
        return None
    ours, theirs = want.astype(np.float32), got.astype(np.float32)
    if np.ptp(ours) < _LEVELS:
        return None
    beyond_a_step = measure(name, np.where(np.abs(theirs - ours) <= 1, ours, theirs), ours, batch)
    return replace(measure(name, theirs, ours, batch), peak=beyond_a_step.peak, top1=None)


def _integers(name: str, got: np.ndarray, want: np.ndarray, rounded: bool) -> Measurement:
    wrong = got != want
    largest = float(np.nan_to_num(np.abs(got.astype(np.float64) - want).max()))
    if not rounded or not wrong.any():
        return Measurement(name, float(wrong.any()), max_abs=largest)
    share = float(wrong.mean(axis=1).max())
    # A mask that is nearly all background differs little from one that is nothing else.
    values, counts = np.unique(want, return_counts=True)
    rare = want != values[counts.argmax()]
    lost = (wrong & rare).sum(axis=1)
    lost_share = lost / np.maximum(rare.sum(axis=1), 1)
    share = max(share, float(lost_share[(lost >= SHORT_ROW) & (lost_share > 0.5)].max(initial=0)))
    # Buffers start with every bit set, and rounding does not explain that value.
    blank = 255 if got.dtype == np.uint8 else -1
    unwritten = 0 if blank in values.tolist() else int((got.astype(np.float64) == blank).sum())
    # Many different values show their range, and no flip gives over twice the largest. A few labels show none.
    reach, right = (float(np.nan_to_num(np.abs(a.astype(np.float64)).max())) for a in (got, want))
    beyond = max(reach / right - 2, 0.0) if len(values) >= _LEVELS else 0.0
    return Measurement(name, share, beyond, largest, nonfinite=unwritten)


def _floats(name: str, got: np.ndarray, want: np.ndarray, typical: float) -> Measurement:
    got, want, broken, unmasked = set_aside(got, want)
    kind, peak = want.dtype.type, max(float(want.max()), -float(want.min()))
    unit = peak or typical or 1.0
    with np.errstate(all="ignore"):
        want, got = want / kind(unit), np.clip(got / kind(unit), -WORST, WORST)
    difference = got - want
    width = want.shape[1]
    size, gap = (np.sqrt(_dots(each, each) / width) for each in (want, difference))
    floor = _FAINT_ROW * float(np.sqrt(np.mean(size**2))) if peak else 1.0
    if width < SHORT_ROW:
        floor = max(floor, typical / unit, float(np.sqrt(np.mean(size**2))))
    worst = np.abs(difference, out=difference).max(axis=1)
    norms = float(np.sqrt(_dots(got, got).sum() * _dots(want, want).sum()))
    return Measurement(
        name,
        error=max(float((gap / np.maximum(size, floor)).max()), float(unmasked)),
        peak=float((worst / np.maximum(np.abs(want).max(axis=1), floor)).max()),
        max_abs=float(worst.max()) * unit,
        cosine=float(_dots(got, want).sum()) / norms if norms else None,
        nonfinite=broken,
    )


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b, dtype=np.float64)


def set_aside(got: np.ndarray, want: np.ndarray) -> tuple[np.ndarray, np.ndarray, int, bool]:
    """Takes out what would drown the rest. Also counts non-finite values, and says if a mask was lost.

    Scores at "minus infinity" need only be that in both, since every precision has its own.
    """
    kind = np.float64 if want.dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        got, want = got.astype(kind, copy=False), want.astype(kind, copy=False)
    magnitude = np.abs(want)
    if magnitude.max(initial=0) < MASKED and np.isfinite(got).all():
        return got, want, 0, False
    masked = magnitude > _INFINITE
    large, rest = (magnitude >= MASKED) & ~masked, magnitude[magnitude < MASKED]
    # A fill value stands far from everything else, and hardly varies.
    apart = large.any() and rest.size and rest.max() < MASKED / 20
    lost = masked & ~((np.abs(got) >= MASKED) & (np.sign(got) == np.sign(want)))
    if apart and np.ptp(magnitude[large]) < _VARIATION and (want[large] < 0).all():
        lost |= large & (got > -MASKED / 2)
        got, want = _shrunk(got, want, large, float(np.sqrt(np.mean(rest**2))) or 1.0)
    broken = ~np.isfinite(got) & ~masked & ~np.isnan(want)
    aside = masked | broken | np.isnan(want)
    return np.where(aside, 0, got), np.where(aside, 0, want), int(broken.sum()), bool(lost.any())


def _shrunk(
    got: np.ndarray, want: np.ndarray, large: np.ndarray, size: float
) -> tuple[np.ndarray, np.ndarray]:
    """With the `large` values scaled to `size`. They may be masked scores or real data, so they are still compared.

    Another precision's fill in their place counts as equal.
    """
    filled = (got < -_INFINITE) & (want < _VARIATION - max(_FILLS))
    for fill in _FILLS:
        filled |= (np.abs(got + fill) < _VARIATION) & (np.abs(want + fill) >= _VARIATION)
    scale = np.where(large, size / np.abs(want, where=large, out=np.ones_like(want)), 1).astype(want.dtype)
    return np.where(large & filled, want, got) * scale, want * scale


def _top1(name: str, got: np.ndarray, want: np.ndarray) -> float | None:
    """The share of positions that pick the same class, for outputs that look like logits."""
    named = any(word in name.lower() for word in ("logit", "prob", "score", "class"))
    axis = 1 if want.ndim == 4 else -1
    if want.ndim < 2 or want.shape[axis] < 2 or not (named or want.ndim == 2):
        return None
    return float((got.astype(np.float32, copy=False).argmax(axis) == want.argmax(axis)).mean())
