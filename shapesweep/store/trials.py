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

    Shapes in `harmful` do the same in place of the first. All calls of `warm_up` were right, in that order.
    """

    calls: Calls
    harmful: Box
    warm_up: Calls = ()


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


# This and Probe are never changed. A journal holds so many of them that freezing would double the time to read it.
@dataclass(slots=True)
class Measurement:
    """One output against the reference.

    `error` is the relative L2 error of the worst batch row, and `peak` that row's worst element over
    its largest. `blind` says why a match would prove nothing. `kernels` names the worst kernel set.

    `noise` is the `error` that rounding alone gives, or None where that was not measured. `excess` is the error
    over what the noise allows, at its worst over the whole output and its slices, and `allowed` is that for the
    whole. `channel` names the slices that are beyond it, and `channel_error` is their relative error.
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
    ignores_mask: bool = False  # It is much nearer to what the model gives with nothing masked.
    noise: float | None = None
    excess: float = 0.0
    allowed: float | None = None
    channel: str = ""
    channel_error: float = 0.0
    spread: float = 0.0  # The worst relative error of any slice, be it noise or not.
    scale: float = 0.0  # How far the reference's values stand out from each other.
    jumpy: bool = False  # It follows a choice or a threshold, which rounding can tip.
    shared_with: str = ""  # A finer precision's trial that is as wrong. It is derived, never stored.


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
    `fault`.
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

    @property
    def contexts(self) -> list[list[Probe]]:
        """The probes that reached each context, in order."""
        made = (probe for probe in self.probes if probe.measurements or probe.failure)
        return [list(own) for _, own in itertools.groupby(made, lambda probe: probe.sequence)]

    @property
    def failures(self) -> list[Failure]:
        return [each for each in (self.failure, *(probe.failure for probe in self.probes)) if each]
