"""Writes `guard.py` and `guard.hpp` from one list of clauses, which says what `check` says."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import Template
from typing import Any

from shapesweep.reporting.report import formulas
from shapesweep.shapes import cases, text
from shapesweep.shapes.profiles import Box, at_most
from shapesweep.shapes.rules import Condition, Demand, Envelope
from shapesweep.shapes.safe import SafeRanges
from shapesweep.shapes.serving import serving
from shapesweep.shipping.languages import CPP, PYTHON, Formula, Language


@dataclass(frozen=True)
class _Clause:
    """A shape for which `unless` is false gets this verdict. The `values` go between the pieces of the `reason`."""

    unless: Formula
    verdict: str
    reason: Sequence[str]
    values: Sequence[Formula] = ()


class _Guard:
    """Formulas are over all axes, in the order of `Signature.all_axes`."""

    def __init__(self, safe: SafeRanges, engines: Sequence[Mapping[str, Any]]) -> None:
        self._safe, self._engines, self._signature = safe, engines, safe.signature
        (self._target,) = safe.targets
        self._places = [safe.signature.all_axes.index(axis) for axis in safe.signature.axes]
        self._symbols = formulas.symbols(safe.signature.all_axes)
        self._flag_rules = {flags: rule for flags, rule in (safe.flag_rules or {}).items() if rule.confirmed}
        self._settings = list(filter(None, (*self._flag_rules, safe.fixed_flags)))
        self._rules = [
            (name, rule)
            for name, rule in (
                ("the model", safe.model_rule),
                (self._target.backend, self._target.builder_rule),
            )
            if rule
        ]

    def _all(self, parts: Sequence[Formula]) -> Formula:
        return ["and", *parts] if parts[1:] else parts[0] if parts else 1

    def _box(self, box: Box) -> Formula:
        return ["within", *box]

    def _envelope(self, envelope: Envelope) -> Formula:
        return self._all(
            [self._box(envelope.box), *(formulas.of(self._symbols, each) for each in envelope.conditions)]
        )

    def _broken(self, whose: str, condition: Condition, outside: Formula | None = None) -> _Clause:
        test = formulas.of(self._symbols, condition)
        unless = test if outside is None else ["or", outside, test]
        if not isinstance(condition, Demand):
            return _Clause(
                unless,
                "unsafe",
                [
                    f"{whose} rejects it: it takes only shapes where {text.labelled(self._signature, condition)}"
                ],
            )
        first, *rest = condition.needs.split("{}")
        values = [["step", test[1], side] for side in condition.sides]
        return _Clause(
            unless, "unsafe", [f"{whose} rejects it: {condition.node} needs {first}", *rest], values
        )

    def _ties(self) -> Iterator[_Clause]:
        tied = self._signature.sizes(self._symbols[axis] for axis in self._signature.axes)
        held = {
            tie: formulas.of_value(self._symbols[tie.axis] == tied[tie.axis]) for tie in self._signature.ties
        }
        for whose, rule in self._rules:
            yield from (self._broken(whose, each, self._all(list(held.values()))) for each in rule.ties)
        for tie in sorted(held, key=lambda each: not each.required):
            words = (
                ("unsafe", [f"the model needs {tie}"])
                if tie.required
                else ("unknown", [f"only shapes with {tie} were swept"])
            )
            yield _Clause(held[tie], *words)

    def _flags(self) -> Iterator[_Clause]:
        """After the axes comes a number for each setting: 1 if the request has it, -1 if another, or else 0."""
        has = {flags: ["axis", len(self._symbols) + n] for n, flags in enumerate(self._settings)}
        for flags, rule in self._flag_rules.items():
            other = ["<=", has[flags], 0]
            yield from (self._broken(f"with {flags}, the model", each, other) for each in rule.conditions)
        if flags := self._safe.fixed_flags:
            yield _Clause([">=", has[flags], 0], "unknown", [f"only {flags} was checked"])

    def _fixed(self, flags: str) -> tuple[tuple[str, tuple[float, ...]], ...]:
        return tuple(cases.fixed(flags, (tensor.name for tensor in self._signature.inputs)).items())

    def _clauses(self) -> Iterator[_Clause]:
        safe, target = self._safe, self._target
        outside = [safe.outside]
        corners = [
            corner
            for each in (safe.envelope, *(rule.domain for _, rule in self._rules))
            for corner in each.box
        ]
        hull = Box(*(tuple(map(pick, zip(*corners, strict=True))) for pick in (min, max)))
        yield _Clause(self._box(hull), "unknown", outside)
        for whose, rule in self._rules:
            elsewhere = None if rule.domain == Envelope(hull) else ["not", self._envelope(rule.domain)]
            yield from (self._broken(whose, each, elsewhere) for each in rule.conditions)
        if safe.envelope != Envelope(hull):
            yield _Clause(self._envelope(safe.envelope), "unknown", outside)
        held = ["or", 0, *(self._box(each.profile.box) for each in target.profiles)]
        for hazard in (each for each in target.hazards if each.box.varying):
            yield _Clause(["or", held, ["not", self._box(hazard.box)]], "unsafe", [hazard.reason])
        yield _Clause(held, "unknown", ["no profile that works was found to hold it"])
        for whose, rule in self._rules:
            if not rule.confirmed or not rule.domain.box.covers(safe.envelope.box):
                known = self._box(rule.domain.box) if rule.confirmed else 0
                yield _Clause(known, "unknown", [f"it is not known whether {whose} accepts it"])

    def _profiles(self) -> list[tuple[Any, ...]]:
        """For each: where it is, its verdict, reason and opt, the boxes that it vouches for, the holes in them, and
        the values that it was checked with.
        """
        where = {
            place: (each["path"], index)
            for each in self._engines
            for index, place in enumerate(each["places"])
        }
        rows = []
        for place, each in enumerate(self._target.profiles):
            tops = (
                [p for p in each.passed if not any(p != q and at_most(p, q) for q in each.passed)]
                if each.capped
                else []
            )
            boxes = (
                [Box(each.profile.min, top) for top in sorted(tops)]
                if each.verified and each.capped
                else [each.profile.box]
            )
            words = (
                "inside a verified profile"
                if each.verified
                else "inside a profile that built; accuracy was not checked"
            )
            words += f"; only with {each.values}" if each.values else ""
            verdict = "safe" if each.verified else "builds"
            holes = each.unchecked if each.verified else ()
            rows.append(
                (*where[place], verdict, words, each.profile.opt, boxes, holes, self._fixed(each.values))
            )
        return rows

    def _exceptions(self) -> list[tuple[Any, ...]]:
        """The shapes that were tried, and came out otherwise than the clauses would have it."""
        safe, target, scope = self._safe, self._target, dict[str, Any]()
        exec(self.source(PYTHON, []), scope)
        tried = (each for _, rule in self._rules for each in (*rule.accepted, *rule.rejected))
        failed = (each.box.min for each in target.hazards if not each.box.varying)
        rows = []
        for point in sorted({*tried, *failed, *itertools.chain(*(each.passed for each in target.profiles))}):
            found, place = safe.check_point(point, [target]), -1
            if found.usable:
                alone = (replace(target, profiles=(each,)) for each in target.profiles)
                places = [
                    n
                    for n, each in enumerate(alone)
                    if safe.check_point(point, [each]).verdict == found.verdict
                ]
                place = places[serving([target.profiles[n].profile for n in places], point) or 0]
            verdict, _, own = scope["_decide"](
                [self._signature.sizes(point)[axis] for axis in self._signature.all_axes]
            )
            if (verdict, own) != (found.verdict, place):
                rows.append((point, found.verdict, found.reason, place))
        return rows

    def source(self, language: Language, exceptions: Sequence[tuple[Any, ...]] | None = None) -> str:
        signature, axes = self._signature, self._signature.all_axes
        tied = signature.sizes(self._symbols[axis] for axis in signature.axes)
        inputs = [
            (t.name, [-1 - axes.index(d) if isinstance(d, str) else d for d in t.form])
            for t in signature.inputs
        ]
        periods = {axis: period for _, rule in self._rules for axis, period in rule.periods.items()}
        tables = {
            "axes": [signature.labels[axis] for axis in axes],
            "inputs": inputs,
            "free": self._places,
            "profiles": self._profiles(),
            "settings": list(map(self._fixed, self._settings)),
            "exceptions": self._exceptions() if exceptions is None else exceptions,
            "accepts_built": self._safe.accept_built,
        }
        python_only = {
            "engines": [
                {name: each[name] for name in ("path", "sha256", "weights")} for each in self._engines
            ],
            "shape_tensors": [each.name for each in signature.inputs if each.values],
            "batch": signature.batch,
            "caches": [signature.axes.index(axis) for axis in signature.caches],
            "periods": [periods.get(axis, 1) for axis in signature.axes],
        }
        file = Path(__file__).with_name("templates") / language.template
        return Template(file.read_text("utf-8")).substitute(
            {name: language.table(value) for name, value in tables.items()},
            **{name: PYTHON.table(value) for name, value in python_only.items()},
            tied=language.assignments(
                {axes.index(t.axis): formulas.of_value(tied[t.axis]) for t in signature.ties}
            ),
            ties=language.clauses([vars(each) for each in self._ties()]),
            flags=language.clauses([vars(each) for each in self._flags()]),
            clauses=language.clauses([vars(each) for each in self._clauses()]),
        )


def sources(safe: SafeRanges, engines: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """By file name. `safe` has one target, and each of `engines` holds the profiles at its `places`."""
    guard = _Guard(safe, engines)
    return {"guard.py": guard.source(PYTHON), "guard.hpp": guard.source(CPP)}
