"""Raw measurements. No verdict is stored, so a new tolerance needs no rebuild."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shapesweep.shapes.profiles import Box, Point, Profile
from shapesweep.store.statuses import Ending, How, Stage


class Call(NamedTuple):
    """One shape, with one case of input data."""

    point: Point
    case: str


Calls = tuple[Call, ...]


@dataclass(frozen=True)
class CallOrder:
    """The fewest `calls` on a fresh context that end in wrong numbers, which other orders do not give.

    Shapes in `harmful` do the same in place of the first. No call of `warm_up` failed, in that order.
    """

    calls: Calls
    harmful: Box
    warm_up: Calls = ()
    known: bool = False  # Another trial had shown its first shape to be harmful.


class Timing(NamedTuple):
    """Warm runs at one shape: their median and their 95th percentile, in milliseconds."""

    point: Point
    median: float
    p95: float


@dataclass(frozen=True)
class Acceptance:
    """The model runs at a shape, perhaps with only some flags (`partly`).

    `contradictions` says, by output, how it breaks its declared shape. One that loses the batch is a `rejection`.
    """

    contradictions: Mapping[str, str] = field(default_factory=dict)
    partly: bool = False
    rejection: str = ""


@dataclass(frozen=True)
class Failure:
    """`how` is `memory` when we ended a process that outgrew the host."""

    stage: Stage
    how: How
    messages: tuple[str, ...] = ()
    signal: str = ""


class Ratios(NamedTuple):
    """An error over its noise: in the `whole` output, and in the slice where that is worst."""

    whole: float = 0.0
    local: float = 0.0


@dataclass(frozen=True)
class Noise:
    """What rounding alone does to one output at one call. The first four are of a run with rounding, as if an engine.

    For floats, `share` is the noise over the output. `correlation` is near 0 if its draws are independent, `gain` is
    how many times the model magnifies one rounding, and `headroom` is the output's range in the format's smallest
    steps. `faults` are how some plainly wrong engines would measure.
    """

    error: float
    peak: float = 0.0
    spread: float = 0.0
    size: float = 0.0
    share: float | None = None
    correlation: float = 1.0
    gain: float = 0.0
    headroom: float = 0.0
    faults: tuple[Ratios, ...] = ()


# This and Probe are never changed. A journal holds so many of them that freezing would double the time to read it.
@dataclass(slots=True)
class Measurement:
    """One output of one set of `kernels`, against the reference.

    `error` is the relative L2 error of the worst batch row, and `peak` that row's worst element over its largest.
    `blind` says why the reference's own values would make a match prove nothing.

    `noise` is None unless it was measured at this very call. `over` is then the error over it, `channel` names the
    slices that are far beyond theirs, and `channel_error` is their relative error.
    """

    output: str
    error: float = 0.0
    peak: float = 0.0
    max_abs: float = 0.0
    cosine: float | None = None
    nonfinite: int = 0
    wrong_shape: str = ""
    blind: str = ""
    top1: float | None = None
    matched: bool = False
    kernels: str = ""
    unmasked: float | None = None  # The error against what the model gives with nothing masked.
    noise: Noise | None = None
    exact: Noise | None = None  # The noise in fp32, where that of a coarser precision hides faults.
    over: Ratios = Ratios()
    channel: str = ""
    channel_error: float = 0.0
    spread: float = 0.0  # The worst relative error of any slice, be it noise or not.
    scale: float = 0.0  # How far the reference's values stand out from each other.
    jumpy: bool = False  # It follows a choice or a threshold, which rounding can tip.
    jump: float | None = None  # How far the reference moves under rounding that can tip a near-tie.


@dataclass(slots=True)
class Probe:
    """One shape, with one `case` of input data.

    It has measurements, or a failure, or was not run: the model rejects it (`invalid`) or it was
    `skipped`, each with the reason. Those of one `sequence` ran on one context, in the attempt's order.
    """

    point: Point
    case: str = ""
    measurements: tuple[Measurement, ...] = ()
    failure: Failure | None = None
    invalid: str = ""
    skipped: str = ""
    latency_ms: float | None = None
    latency_p95_ms: float | None = None
    sequence: int = 0
    uniform: bool = False  # Its shape was drawn at random from all that the profile holds.


@dataclass(frozen=True)
class Attempt:
    """One build of a trial and what was run on it. A retry or a confirmation is another attempt.

    `thorough` means that it was meant to confirm the profile, and `cached` that it shared a compiler cache with
    other trials. Probing `ended` with the space `exhausted`, the `budget` spent or all shapes `listed` run; or at a
    `fault`. One that has only `begun` is a build that was saved at once, which the whole attempt then replaces.

    An `experiment` replays the trial's failure with the one thing changed that it names. It decides no status.
    """

    trial: str
    backend: str
    precision: str
    profile: Profile
    failure: Failure | None = None
    warnings: tuple[str, ...] = ()
    probes: tuple[Probe, ...] = ()
    build_s: float | None = None
    total_s: float | None = None
    engine_bytes: int | None = None
    device_bytes: int | None = None
    mode: str = ""
    gpu: str = ""
    host: str = ""
    thorough: bool = False
    cached: bool = False
    engine: str = ""
    ended: Ending = ""
    call_order: CallOrder | None = None
    place: int = 0  # Among the profiles that were given whole.
    shipped: bool = False  # `ship` made it.
    joint: bool = False  # Its engine held other profiles too, or its contexts took turns.
    experiment: str = ""
    weights_bytes: int | None = None
    overhead_bytes: int = 0
    timings: tuple[Timing, ...] = ()
    load_s: float | None = None
    shape_s: float | None = None  # What a new shape took the engine, and the reference, as medians.
    reference_s: float | None = None

    @property
    def contexts(self) -> list[list[Probe]]:
        """The probes that reached each context, in order."""
        made = (probe for probe in self.probes if probe.measurements or probe.failure)
        return [list(own) for _, own in itertools.groupby(made, lambda probe: probe.sequence)]

    @property
    def failures(self) -> list[Failure]:
        return [each for each in (self.failure, *(probe.failure for probe in self.probes)) if each]
