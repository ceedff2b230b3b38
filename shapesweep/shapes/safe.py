"""The answer of a sweep, as kept in `safe.json`. A service can load it with the standard library alone."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from shapesweep.errors import UsageError, unknown
from shapesweep.shapes import codec, padding, text
from shapesweep.shapes.axes import Misfit, Signature, Tensor
from shapesweep.shapes.profiles import Box, Point, Profile, at_most
from shapesweep.shapes.rules import Condition, Demand, Envelope, Rule

FORMAT = 2
Answer = Literal["safe", "builds", "unknown", "unsafe"]  # From best to worst.
VERDICTS = get_args(Answer)


@dataclass(frozen=True)
class Verdict:
    """True when the shape is `safe`; or when it `builds`, if that was `accepted`.

    `tested` says that this very shape was tried, so the verdict is no inference. For a shape that is
    not usable, `nearest` is the smallest usable one that it can be padded to. `rule` names what decided, and
    `trial` is where it was seen.
    """

    verdict: Answer
    tested: bool
    reason: str
    shape: str = ""
    nearest: str | None = None
    rule: str = ""
    trial: str = ""
    accepted: bool = False

    def __bool__(self) -> bool:
        return self.verdict == "safe" or (self.verdict == "builds" and self.accepted)

    @property
    def usable(self) -> bool:
        """Nothing is known against it."""
        return self.verdict in ("safe", "builds")


@dataclass(frozen=True)
class SafeProfile:
    """`passed` holds the shapes at which its engine matched. `capped` means larger ones could not be run.

    It `held` that many shapes, and `drawn` of those passed were drawn uniformly. In the regions that are
    `unchecked`, some output could not be judged.
    """

    profile: Profile
    trial: str
    verified: bool
    share: float
    passed: frozenset[Point] = frozenset()
    capped: bool = False
    held: int = 0
    drawn: int = 0
    unchecked: tuple[Box, ...] = ()
    calls: int = 0
    error: float | None = None  # The worst relative error among the calls that passed.
    timings: tuple[tuple[float, ...], ...] = ()  # A point's sizes, then its median and 95th percentile in ms.
    memory: int | None = None  # The bytes of the weights, one context, and the inputs and outputs.
    rounds: tuple[int, ...] = (0, 0)  # How many of its round shapes were run, and how many it has.
    sizes_left: int | None = None  # The sizes of single axes that were never run.
    values: str = ""  # The inputs that its --profile fixed.

    @property
    def whole(self) -> bool:
        """It vouches for every shape that it holds."""
        return self.verified and not self.capped and not self.unchecked

    def doubt(self, point: Point) -> str:
        """Why its verified engine says nothing about a shape that it holds."""
        if self.capped and not any(at_most(point, other) for other in self.passed):
            return "shapes this large could not be checked against the reference"
        if any(box.holds(point) for box in self.unchecked):
            return "an output could not be judged at such shapes"
        return ""


@dataclass(frozen=True)
class WarmUp:
    """A profile that some first calls spoil. After a first call at `point`, it was right at `shapes` shapes."""

    profile: Profile
    trial: str
    point: Point
    shapes: int


@dataclass(frozen=True)
class Hazard:
    """Shapes at which everything that was tried failed. It has a `cause` if the numbers were wrong."""

    box: Box
    reason: str
    cause: str = ""
    trial: str = ""


@dataclass(frozen=True)
class Target:
    """One backend, precision and GPU model. `coverage` is the share of working shapes in its profiles."""

    backend: str
    precision: str
    gpu: str
    profiles: tuple[SafeProfile, ...]
    coverage: float
    builder_rule: Rule | None = None
    hazards: tuple[Hazard, ...] = ()
    version: str = ""
    typing: str = "strong"
    converted: str = ""  # The rewritten model that was built, relative to the run folder.
    kept_in_fp32: tuple[str, ...] = ()  # Its nodes whose values fp16 can barely hold.
    provisional: tuple[SafeProfile, ...] = ()  # Right so far, but not confirmed. They make no shape safe.
    warm_ups: tuple[WarmUp, ...] = ()
    unasked: bool = False  # It counts in `check` only where its precision is named.

    @cached_property
    def _failed(self) -> dict[Point, Hazard]:
        return {each.box.min: each for each in self.hazards if each.box.min == each.box.max}


@dataclass(frozen=True)
class SafeRanges:
    model: str
    signature: Signature
    envelope: Envelope
    model_rule: Rule | None
    targets: tuple[Target, ...]
    flag_rules: Mapping[str, Rule] | None = None  # By setting of the flags, where the shapes depend on it.
    digest: str = ""  # The SHA-256 of the model and its external weights.
    tolerances: Mapping[str, Any] | None = None  # The user's gates that it was judged by.
    source: str = ""  # The absolute path of the model that was built.
    build: Mapping[str, Any] | None = None  # The options of `run` that bear on an engine.
    outputs: tuple[Tensor, ...] = ()
    files: Mapping[str, str] | None = None  # The SHA-256 of each file of the model.
    accept_built: bool = False
    fixed_flags: str = ""  # No other setting of these flags was checked.

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> SafeRanges:
        """From a `safe.json`, or the run folder that holds one. Refuses if the model has changed."""
        file = Path(path, "safe.json") if Path(path).is_dir() else Path(path)
        try:
            data = json.loads(file.read_bytes())
            if data["format"] <= FORMAT:
                return codec.decode(cls, data if data["format"] > 1 else _from_format_1(data)).unchanged()
        except UsageError:
            raise
        except OSError as error:
            raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UsageError(f"{file} is not a safe.json of ours. `shapesweep show` rewrites it.") from None
        raise UsageError(f"{file} has format {data['format']}. Upgrade shapesweep to read it.")

    def unchanged(self) -> SafeRanges:
        """Itself, unless a file of the model has changed. One that is absent is passed over."""
        for path, digest in (self.files or {}).items():
            if os.path.isfile(path) and sha256(path) != digest:
                raise UsageError(
                    f"{path} has changed since it was swept, so it has no verdict. Sweep it again."
                )
        return self

    @property
    def absent(self) -> bool:
        """Whether the model could not be compared with the one that was swept."""
        return not (self.files and all(map(os.path.isfile, self.files)))

    @property
    def outside(self) -> str:
        """The reason that a shape beyond the envelope is given."""
        conditions = (text.labelled(self.signature, each) for each in self.envelope.conditions)
        swept = "; ".join([text.span_text(self.signature, *self.envelope.box), *conditions])
        return f"it is outside the envelope that was swept: {swept}"

    def to_json(self) -> str:
        data = codec.encode(self)
        for target, entry in zip(self.targets, data["targets"], strict=True):
            for each, record in zip(target.profiles, entry["profiles"], strict=True):
                record.update(text.profile_texts(self.signature, each.profile))
        return json.dumps({"format": FORMAT, "axes": self.signature.axes, **data})

    def select(self, precision: str | None = None, backend: str | None = None) -> list[Target]:
        chosen = list(self.targets)
        for what, wanted in (("backend", backend), ("precision", precision)):
            known = dict.fromkeys(getattr(target, what) for target in chosen)
            if wanted is not None and wanted not in known:
                raise unknown(f"{what} for this run:", wanted, known)
            chosen = [target for target in chosen if wanted in (None, getattr(target, what))]
        return chosen

    def check(
        self,
        shapes: text.ShapeLike,
        precision: str | None = None,
        backend: str | None = None,
        accept_built: bool = False,
    ) -> Verdict:
        """The worst verdict over the precisions and backends swept, unless one is named."""
        targets = [each for each in self.select(precision, backend) if precision or not each.unasked]
        try:
            sizes = text.sizes_of(shapes, self.signature)
        except Misfit as problem:
            return Verdict("unsafe", False, str(problem), str(shapes), rule="model")
        by_axis = text.by_axis(shapes, self.signature)
        asked = (
            ",".join(f"{self.signature.labels[axis]}={size}" for axis, size in sizes.items())
            if by_axis
            else text.shapes_text(text.resolve(shapes, self.signature))
        )
        if missing := [self.signature.labels[axis] for axis in self.signature.axes if axis not in sizes]:
            raise UsageError(f"The shape '{asked}' gives no size for axis '{missing[0]}'.")
        point = self.signature.point(sizes)
        verdict = self._untied(sizes, targets)
        if verdict is None:
            verdict = self._qualified(self.check_point(point, targets), point, targets)
        padded = None if verdict.usable else self.padded(point, sizes, targets)
        nearest = None if padded is None else text.point_text(self.signature, padded)
        accepted = accept_built or self.accept_built
        return replace(verdict, shape=asked, nearest=nearest, accepted=accepted)

    def check_point(self, point: Point, targets: Sequence[Target]) -> Verdict:
        sizes = self.signature.sizes(point)
        verdicts = [(self._judge(point, sizes, target), target) for target in targets]
        if not verdicts:
            return Verdict("unknown", False, "the run has no results yet", rule="no_profile")
        worst, target = max(verdicts, key=lambda pair: (VERDICTS.index(pair[0].verdict), not pair[0].tested))
        if all(verdict.verdict == worst.verdict for verdict, _ in verdicts):
            return worst
        barred = {each.precision for verdict, each in verdicts if not verdict.usable}
        usable = sorted({each.precision for verdict, each in verdicts if verdict.verdict == "safe"} - barred)
        others = f"; --precision {usable[0]} passes it" if barred and usable else ""
        return replace(worst, reason=f"{target.precision} on {target.backend}: {worst.reason}{others}")

    def _qualified(self, verdict: Verdict, point: Point, targets: Sequence[Target]) -> Verdict:
        """Adds to a usable verdict's reason what the caller must know all the same."""
        reasons, sizes = [verdict.reason], self.signature.sizes(point)
        taken = {flags: rule.accepts(point, sizes) for flags, rule in (self.flag_rules or {}).items()}
        held = (each for target in targets for each in target.profiles if each.trial == verdict.trial)
        if values := ",".join(filter(None, (self.fixed_flags, next((each.values for each in held), "")))):
            reasons.append(f"only with {values}")
        elif not all(taken.values()):
            reasons.append(
                f"only with {text.joined([flags for flags in taken if taken[flags]], 'or') or 'some flags'}"
            )
        return replace(verdict, reason="; ".join(reasons)) if verdict.usable else verdict

    def _rejection(self, whose: str, broken: Condition | None, sizes: Mapping[str, int]) -> str:
        if isinstance(broken, Demand):
            return f"{whose} rejects it: {broken.complaint(sizes)}"
        return f"{whose} rejects it" + (
            f": it takes only shapes where {text.labelled(self.signature, broken)}" if broken else ""
        )

    def _untied(self, given: Mapping[str, int], targets: Sequence[Target]) -> Verdict | None:
        expected = self.signature.sizes(self.signature.point(given))
        sizes = {**expected, **given}
        if not (ties := [tie for tie in self.signature.ties if sizes[tie.axis] != expected[tie.axis]]):
            return None
        rules = [("the model", self.model_rule), *((each.backend, each.builder_rule) for each in targets)]
        for whose, rule in rules:
            if broken := next((each for each in (rule.ties if rule else ()) if not each.holds(sizes)), None):
                which = "model" if rule is self.model_rule else "builder"
                return Verdict("unsafe", False, self._rejection(whose, broken, sizes), rule=which)
        if required := next((tie for tie in ties if tie.required), None):
            return Verdict("unsafe", False, f"the model needs {required}", rule="model")
        return Verdict("unknown", False, f"only shapes with {ties[0]} were swept", rule="outside")

    def _judge(self, point: Point, sizes: Mapping[str, int], target: Target) -> Verdict:
        holders = [each for each in target.profiles if each.profile.box.holds(point)]
        if ran := next((each for each in holders if point in each.passed), None):
            return Verdict(
                "safe",
                True,
                f"the engine of trial {ran.trial} matched the reference here",
                rule="matched",
                trial=ran.trial,
            )
        doubt = ""
        for whose, rule in (("the model", self.model_rule), (target.backend, target.builder_rule)):
            accepted = True if rule is None else rule.accepts(point, sizes)
            if rule is not None and accepted is False:
                reason = self._rejection(whose, rule.broken(sizes), sizes)
                return Verdict(
                    "unsafe",
                    rule.tested(point),
                    reason,
                    rule="model" if rule is self.model_rule else "builder",
                )
            if accepted is None:
                doubt = doubt or f"it is not known whether {whose} accepts it"
        if hazard := target._failed.get(point):
            return Verdict("unsafe", True, hazard.reason, rule="failed", trial=hazard.trial)
        if not self.envelope.holds(point, sizes):
            return Verdict("unknown", False, self.outside, rule="outside")
        if not holders:
            if hazard := next((each for each in target.hazards if each.box.holds(point)), None):
                return Verdict("unsafe", False, hazard.reason, rule="hazard", trial=hazard.trial)
            if early := next((each for each in target.provisional if each.profile.box.holds(point)), None):
                reason = f"the profile of trial {early.trial} is provisional: run the sweep again"
                return Verdict("unknown", False, reason, rule="provisional", trial=early.trial)
            return Verdict("unknown", False, "no profile that works was found to hold it", rule="no_profile")
        if doubt:
            return Verdict("unknown", False, doubt, rule="no_rule")
        best = min(holders, key=lambda each: (not each.verified, bool(each.doubt(point))))
        if best.verified and (doubt := best.doubt(point)):
            return Verdict("unknown", False, doubt, rule="unchecked", trial=best.trial)
        if best.verified:
            reason = f"inferred: inside the verified profile of trial {best.trial}"
            return Verdict("safe", False, reason, rule="inferred", trial=best.trial)
        asked = target.builder_rule is not None and target.builder_rule.tested(point)
        reason = f"inside the profile of trial {best.trial}, which built; accuracy was not checked"
        return Verdict(
            "builds", asked or point in best.profile.points, reason, rule="built", trial=best.trial
        )

    def padded(self, point: Point, given: Mapping[str, int], targets: Sequence[Target]) -> Point | None:
        """The smallest usable point that holds the `given` sizes."""
        rules = [self.model_rule, *(target.builder_rule for target in targets)]
        conditions = [*self.envelope.conditions]
        conditions += [each for rule in rules if rule and rule.confirmed for each in rule.conditions]

        def will_do(candidate: Point) -> bool:
            sizes = self.signature.sizes(candidate)
            large_enough = all(sizes[axis] >= size for axis, size in given.items())
            return large_enough and self.check_point(candidate, targets).usable

        profiles = [(each.profile.box, each.passed) for each in targets[0].profiles] if targets else []
        return padding.smallest(self.signature, point, profiles, conditions, will_do)


def sha256(path: str | os.PathLike[str]) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _from_format_1(data: dict[str, Any]) -> dict[str, Any]:
    """Its failures stand. Its profiles were never held to the regression set, so they are provisional."""
    for target in data["targets"]:
        target.update(
            provisional=[*target["profiles"], *target.get("provisional", ())], profiles=[], coverage=0
        )
    return data
