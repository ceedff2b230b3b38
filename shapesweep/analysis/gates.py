"""From a measurement to its status, by the model's noise or by the user's tolerance."""

from __future__ import annotations

import fnmatch
from dataclasses import dataclass, replace

from shapesweep.analysis.arithmetic import GATES
from shapesweep.store.statuses import Status
from shapesweep.store.sweeps import Cost, Tolerances
from shapesweep.store.trials import Failure, Measurement, Probe

PEAK_ALLOWANCE = 2  # One element may be off by this many gates, of its row's largest.
FAILING: tuple[Status, ...] = (
    "crashed",
    "timeout",
    "run_failed",
    "inaccurate",
)  # Of a probe, the gravest first.
PROBE_ORDER = (*FAILING, "verified", "inconclusive", "ignored", "invalid", "skipped")

# Why an output proves nothing. Journals hold these words.
RANDOM, CHAOTIC, FAINT, SATURATED = "not repeatable", "chaotic", "unresponsive", "saturated"

_BORROWED = 6  # Times the least noise at other shapes: what passes without measuring the noise again.
_BORROWED_SPREAD = 0.05
MARGINAL = 3  # Times the gate: the most that a right engine is off by chance.


def needed(measurement: Measurement) -> float:
    """The least tolerance that would pass its numbers."""
    return max(measurement.error, measurement.peak / PEAK_ALLOWANCE, measurement.channel_error)


def broken(measurement: Measurement) -> bool:
    return bool(measurement.nonfinite or measurement.wrong_shape)


def borrowed(found: Measurement, cost: Cost | None, gate: float) -> Measurement | None:
    """Weighed by the noise at other shapes, if that plainly passes it. Otherwise its own noise is needed."""
    if found.blind == RANDOM:
        return found
    if cost is None or cost.blind or broken(found):
        return None
    allowed = min(_BORROWED * cost.least_error, gate)
    limits = (
        (found.error, allowed),
        (found.peak, min(_BORROWED * cost.least_peak, PEAK_ALLOWANCE * gate)),
        (found.spread, min(_BORROWED * cost.least_spread, _BORROWED_SPREAD)),
        (found.max_abs, found.scale / 20),
    )
    if any(value > limit for value, limit in limits):
        return None
    return replace(
        found, noise=cost.least_error, allowed=allowed, excess=found.error and found.error / allowed
    )


def unweighed(found: Measurement) -> Measurement:
    """Without its noise, nothing tells a channel that is wrong from one that is only small."""
    doubtful = found.noise is None and found.spread > _BORROWED_SPREAD and not found.blind
    return replace(found, blind="of unknown noise") if doubtful else found


@dataclass(frozen=True)
class Gate:
    tolerances: Tolerances
    precision: str

    def judges(self, output: str) -> bool:
        ignored = self.tolerances.ignored
        return not ignored or not any(_names(pattern, output) for pattern in ignored)

    def tolerance(self, output: str) -> float | None:
        """The user's, if one was given."""
        if not (own := self.tolerances.outputs):
            return self.tolerances.default
        matches = (own[pattern] for pattern in own if _names(pattern, output))
        return own.get(output, next(matches, self.tolerances.default))

    def limit(self, output: str) -> float | None:
        """The user's tolerance, or else the precision's fixed gate. None for an output that is ignored."""
        if not self.judges(output):
            return None
        return GATES[self.precision] if (own := self.tolerance(output)) is None else own

    def allowed(self, measurement: Measurement) -> float | None:
        """The relative error that would pass over the whole output."""
        return measurement.allowed if self._by_noise(measurement) else self.limit(measurement.output)

    def _by_noise(self, measurement: Measurement) -> bool:
        name = measurement.output
        return measurement.noise is not None and self.judges(name) and self.tolerance(name) is None

    def output_status(self, measurement: Measurement) -> Status:
        limit = self.limit(measurement.output)
        if limit is None:
            return "ignored"
        if self._is_wrong(measurement, limit):
            return "inaccurate"
        return "inconclusive" if self.blindness(measurement) else "verified"

    def _is_wrong(self, found: Measurement, limit: float) -> bool:
        if found.blind == CHAOTIC:
            return bool(found.nonfinite)
        if broken(found) or (found.ignores_mask and limit <= GATES[self.precision]):
            return True
        if found.scale and found.max_abs <= self.tolerances.atol > 0:
            return False
        if self._by_noise(found):
            return found.excess > 1 or bool(found.shared_with)
        # Where an output hardly responds, a difference within its noise may be any share of it.
        return needed(found) > limit and not (found.blind and within_noise(found))

    def blindness(self, measurement: Measurement) -> str:
        """Why a match proves nothing, if it does not."""
        return measurement.blind or ("within --atol" if 0 < measurement.scale <= self.tolerances.atol else "")

    def probe_status(self, probe: Probe) -> Status:
        if probe.failure:
            return failure_status(probe.failure)
        if probe.invalid or probe.skipped:
            return "invalid" if probe.invalid else "skipped"
        return min(map(self.output_status, probe.measurements), key=PROBE_ORDER.index, default="inconclusive")

    def may_be_chance(self, probe: Probe) -> bool:
        """Whether a right engine is wrong like this now and then: barely, or behind a choice that rounding tips."""
        wrong = [each for each in probe.measurements if self.output_status(each) == "inaccurate"]
        return bool(wrong) and all(
            self._by_noise(each)
            and not (each.nonfinite or each.ignores_mask or each.shared_with)
            and (each.jumpy or (each.excess <= MARGINAL and not each.wrong_shape))
            for each in wrong
        )


def within_noise(measurement: Measurement) -> bool:
    plain = not (broken(measurement) or measurement.ignores_mask or measurement.shared_with)
    return plain and measurement.noise is not None and measurement.excess <= 1


def _names(pattern: str, output: str) -> bool:
    return pattern == output or fnmatch.fnmatchcase(output, pattern)


def failure_status(failure: Failure) -> Status:
    if failure.how == "crashed" or failure.how == "timeout":
        return failure.how
    return "build_failed" if failure.stage in ("convert", "parse", "build") else "run_failed"
