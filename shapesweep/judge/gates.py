"""The ruling on one output of one call."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from shapesweep.judge import policy
from shapesweep.measure.metrics import EMPTY, PEAK_WEIGHT, RANDOM, broken, distance, needed
from shapesweep.store.statuses import Cause, Status
from shapesweep.store.sweeps import Cost, Lane, Plan, Tolerances
from shapesweep.store.trials import Failure, Measurement, Noise, Probe, Ratios

FAILING: tuple[Status, ...] = ("crashed", "timeout", "run_failed", "inaccurate")  # The gravest first.
PROBE_STATUSES = (*FAILING, "verified", "inconclusive", "ignored", "invalid", "skipped")  # Likewise.

# Why an output proves nothing. Journals hold these words.
CHAOTIC, FAINT, SATURATED = "chaotic", "unresponsive", "saturated"

OutputRule = Literal["ignored", "broken", "lost_mask", "no_power", "within", "near", "tie", "beyond"]


class Ruling(NamedTuple):
    """`excess` is the error over the `gate`, at its worst, and `noise` is the one that was used, if any.

    `blind` says why a match would prove nothing. `cause` is set if the output is `inaccurate`.
    """

    status: Status
    rule: OutputRule
    gate: float | None = None
    excess: float = 0.0
    noise: float | None = None
    blind: str = ""
    cause: Cause = ""

    @property
    def doubtful(self) -> bool:
        """A right engine is wrong like this now and then, so fresh draws of data decide."""
        return self.rule in ("near", "tie")

    @property
    def gravity(self) -> tuple[bool, bool, bool, bool, bool]:
        wrong = self.status == "inaccurate"
        certain = wrong and not self.doubtful
        return wrong, certain, self.cause not in ("", "precision"), self.rule == "broken", not self.blind


@dataclass(frozen=True)
class Gate:
    """The policy for one precision. `costs` are each output's noise at a few shapes, measured before the sweep.

    The shapes of the `sized` outputs do not depend on the data, so neither chance nor rounding excuses a wrong one.
    """

    tolerances: Tolerances
    precision: str
    costs: Mapping[str, Cost] = field(default_factory=dict)
    sized: tuple[str, ...] = ()

    @classmethod
    def of(cls, plan: Plan, lane: Lane) -> Gate:
        rounding = plan.rounding(lane)
        costs = {each.output: each for each in rounding.costs} if rounding else {}
        return cls(plan.tolerances, lane.judged_as, costs, plan.sized_outputs)

    @property
    def below_fp32(self) -> bool:
        return not self.precision.startswith("fp32")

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
        """The user's tolerance, or else the precision's limit. None for an output that is ignored."""
        if not self.judges(output):
            return None
        return policy.LIMITS[self.precision] if (own := self.tolerance(output)) is None else own

    def rule(self, found: Measurement) -> Ruling:
        # An output that is meant to be empty has no numbers to judge.
        placeholder = found.blind == EMPTY and found.output in self.sized and not found.wrong_shape
        if placeholder or (limit := self.limit(found.output)) is None:
            return Ruling("ignored", "ignored")
        by_noise = self.tolerance(found.output) is None
        blind, noise, gate, over_noise = self._noise_gate(found)
        if noise is None or not by_noise:
            # Where an output hardly responds, a difference within its noise may be any share of it.
            gate, excess = limit, 0.0 if blind and over_noise <= 1 else needed(found) / max(limit, 1e-300)
        elif self.below_fp32 and not blind:
            gate, excess = min(gate, limit), max(over_noise, found.error / limit)
        else:
            excess = over_noise

        def ruling(status: Status, rule: OutputRule, cause: Cause = "") -> Ruling:
            return Ruling(status, rule, gate, excess, noise, blind, cause)

        at_tie = by_noise and found.jump is not None and distance(found) <= policy.NEAR * found.jump
        if found.nonfinite:
            return ruling("inaccurate", "broken", "nonfinite")
        if found.wrong_shape and found.output in self.sized:
            return ruling("inaccurate", "broken", "wrong_shape")
        if blind in (CHAOTIC, RANDOM):
            return ruling("inconclusive", "no_power")
        if found.wrong_shape:
            return ruling("inaccurate", "tie" if at_tie else "broken", "wrong_shape")
        if _lost_mask(found) and limit <= policy.LIMITS[self.precision]:
            return ruling("inaccurate", "lost_mask", "mismatch")
        if excess <= 1 or (found.scale and found.max_abs <= self.tolerances.atol > 0):
            return ruling("inconclusive", "no_power") if blind else ruling("verified", "within")
        near = by_noise and noise is not None and excess <= policy.NEAR
        rule: OutputRule = "near" if near else "tie" if at_tie else "beyond"
        return ruling("inaccurate", rule, "precision" if over_noise <= 1 else "mismatch")

    def _noise_gate(self, found: Measurement) -> tuple[str, float | None, float, float]:
        """Why a match proves nothing, the noise, the error that it allows, and the worst error over what it allows."""
        limit, noise = policy.LIMITS[self.precision], found.noise
        blind = found.blind or ("within --atol" if 0 < found.scale <= self.tolerances.atol else "")
        if noise is None:
            if allowed := self._borrowed(found):
                return blind, self.costs[found.output].least_error, allowed, found.error / allowed
            # Without its noise, nothing tells a channel that is wrong from one that is only small.
            unknown = (
                "of unknown noise" if found.spread > policy.PLAIN_SHARE and needed(found) <= limit else ""
            )
            return blind or unknown, None, limit, float("inf")
        # An error above the limit is not excused by noise that is this precision's own doing.
        own_doing = found.error > limit and found.exact is not None and not self.blindness(found.exact)
        blind = blind or ("" if own_doing else self.blindness(noise))
        if noise.share is None:
            return blind, noise.error, *self._flips(found, noise)
        multiple = policy.GATE if blind else self.multiple(noise)
        # The cost of a swap among near-ties is in `peak`.
        swap = found.peak / max(PEAK_WEIGHT * limit, policy.GATE * noise.peak) if found.matched else 0.0
        return blind, noise.error, multiple * noise.share, max(_over(found.over, multiple), swap)

    def _flips(self, found: Measurement, noise: Noise) -> tuple[float, float]:
        """For integers: the share that may differ, and the error over that.

        In fp32, coarser runs tell how many can tip. One more may be chance, so up to the limit it is only doubtful.
        A narrower type also flips values by underflow, which no run here imitates.
        """
        limit = policy.LIMITS[self.precision]
        most = max(limit, policy.LEAST_GATE * noise.size) if found.jumpy else limit
        if found.jump is None or self.below_fp32:
            return most, needed(found) / most
        allowed = min(max(policy.GATE * noise.size, found.jump), most)
        return allowed, max(needed(found) / most, min(needed(found) / max(allowed, 1e-300), policy.NEAR))

    def multiple(self, noise: Noise) -> float:
        """How many times this noise is allowed over a whole output."""
        share = noise.share or 1e-300
        most = policy.TIGHT_GATE + noise.correlation * (policy.GATE - policy.TIGHT_GATE)
        usual = min(max(policy.LIMITS[self.precision] / share, policy.TIGHT_GATE), most)
        return min(usual, max(policy.WILD / share, policy.LEAST_GATE))

    def blindness(self, noise: Noise) -> str:
        """Why a check against this noise would miss a fault, if it would."""
        if noise.share is None:
            return CHAOTIC if max(noise.error, policy.LEAST_GATE * noise.size) > policy.WILD else ""
        if not noise.faults:  # The output depends on shapes alone.
            return ""
        multiple, amplified = self.multiple(noise), noise.gain > policy.AMPLIFIED
        if self.below_fp32:
            multiple = min(multiple, policy.LIMITS[self.precision] / (noise.share or 1e-300))
        if (
            not amplified
            and noise.share <= policy.COARSE
            and all(_over(f, multiple) > 1 for f in noise.faults)
        ):
            return ""
        wild = (amplified or noise.share > policy.WILD) and noise.headroom > policy.HEADROOM
        return CHAOTIC if wild else FAINT

    def _borrowed(self, found: Measurement) -> float | None:
        """The gate from the least noise at other shapes, if the output is plainly within it."""
        cost, limit = self.costs.get(found.output), policy.LIMITS[self.precision]
        if cost is None or cost.blind or broken(found):
            return None
        allowed = min(policy.TIGHT_GATE * cost.least_error, limit)
        plain = (
            found.error <= allowed
            and found.peak <= min(policy.TIGHT_GATE * cost.least_peak, PEAK_WEIGHT * limit)
            and found.spread <= min(policy.TIGHT_GATE * cost.least_spread, policy.PLAIN_SHARE)
            and found.max_abs <= policy.PLAIN_SHARE * found.scale
        )
        return max(allowed, 1e-300) if plain else None

    def needs_noise(self, found: Measurement) -> bool:
        """Whether the noise of this very call must be measured before it can be judged."""
        return found.noise is None and found.blind != RANDOM and not self._borrowed(found)

    def needs_tails(self, found: Measurement) -> bool:
        """Whether only a slice is beyond its noise, which a few runs tell poorly. After a choice, ties explain that."""
        if found.noise is None or found.jumpy or broken(found):
            return False
        return found.over.local > policy.SLICE_GATE and found.over.whole <= self.multiple(found.noise)

    def needs_margin(self, found: Measurement) -> bool:
        """Whether it matters if the reference is at a tie. A tolerance may be dropped later, so that is left aside."""
        if not found.jumpy or found.jump is not None or found.nonfinite:
            return False
        noise = found.noise
        if noise and noise.share is None and not self.below_fp32 and needed(found) > policy.GATE * noise.size:
            return True
        return replace(self, tolerances=Tolerances()).rule(found).rule in ("beyond", "broken")

    def output_status(self, found: Measurement) -> Status:
        return self.rule(found).status

    def within_noise(self, found: Measurement) -> bool:
        return not (broken(found) or _lost_mask(found)) and self._noise_gate(found)[3] <= 1

    def worst(self, measurements: tuple[Measurement, ...]) -> dict[str, tuple[Measurement, Ruling]]:
        """For each output, the set of kernels that did worst."""
        found: dict[str, tuple[Measurement, Ruling]] = {}
        for each in measurements:
            pair, had = (each, self.rule(each)), found.get(each.output)
            if had is None or gravity(*pair) > gravity(*had):
                found[each.output] = pair
        return found

    def probe_status(self, probe: Probe) -> Status:
        """Of this call alone. Fresh draws may yet excuse it."""
        if probe.failure:
            return failure_status(probe.failure)
        if probe.invalid or probe.skipped:
            return "invalid" if probe.invalid else "skipped"
        return min(
            map(self.output_status, probe.measurements), key=PROBE_STATUSES.index, default="inconclusive"
        )


def gravity(found: Measurement, ruling: Ruling) -> tuple[tuple[bool, ...], float]:
    return ruling.gravity, needed(found)


def _over(ratios: Ratios, multiple: float) -> float:
    return max(ratios.whole / multiple, ratios.local / policy.SLICE_GATE)


def _lost_mask(found: Measurement) -> bool:
    if found.unmasked is None:
        return False
    return found.error > policy.LEAST_LEAK and found.unmasked * policy.LOST_MASK < found.error


def _names(pattern: str, output: str) -> bool:
    return pattern == output or fnmatch.fnmatchcase(output, pattern)


def failure_status(failure: Failure) -> Status:
    if failure.how == "crashed" or failure.how == "timeout":
        return failure.how
    return "build_failed" if failure.stage in ("convert", "parse", "build") else "run_failed"
