"""Which shapes the model and the builders accept, as sentences."""

from __future__ import annotations

import re
from collections.abc import Sequence

from shapesweep.analysis.findings import Findings
from shapesweep.shapes import text
from shapesweep.shapes.axes import Signature
from shapesweep.shapes.rules import Envelope, Rule, Sum
from shapesweep.shapes.safe import SafeRanges, Target
from shapesweep.shapes.space import Space
from shapesweep.shapes.text import joined, percent


def sentences(findings: Findings, brief: bool = False) -> list[str]:
    """If `brief`, only those that limit the shapes."""
    plan = findings.plan
    lines = []
    if (rule := findings.safe.model_rule) and plan.signature.axes:
        everything = Space(plan.signature, plan.envelope)
        share = everything.narrowed(rule).count() / (everything.count() or 1)
        words = _rule(plan.signature, "The model", rule, "accepts every shape in the envelope")
        if not brief:
            lines.append(
                words
                + (f" That is {percent(share)} of the envelope." if rule.confirmed and share < 1 else "")
            )
        elif share < 1:
            lines.append(words)
        space = Space(plan.signature, rule.domain, [rule])
        if false := _falsely_dynamic(space, rule):
            names = joined([plan.signature.labels[axis] for axis in false])
            least = {c.axes for c in rule.stated if isinstance(c, Sum) and c.test == ">="}
            doubt = ", unless sizes above --max work" if any((axis,) in least for axis in false) else ""
            lines.append(f"{names} {'is' if len(false) == 1 else 'are'} falsely dynamic{doubt}.")
    for flags, rule in (plan.flag_rules or {}).items():
        lines.append(
            _rule(plan.signature, f"With {flags}, the model", rule, "accepts every shape in the envelope")
        )
    for backend, rule in plan.builder_rules.items():
        if rule.conditions or rule.ties or rule.rejected or not rule.confirmed:
            stricter = " is stricter than the model, and" if rule.confirmed else ""
            lines.append(_rule(plan.signature, f"The builder ({backend}){stricter}", rule, ""))
    if plan.signature.axes:
        lines += [
            f"The builder ({backend}) was not asked which shapes it accepts, so only min, opt and max are known."
            for backend in {t.backend: None for t in findings.safe.targets if t.builder_rule and t.profiles}
            if backend not in plan.builder_rules
        ]
    return [each for each in lines if not (brief and each.endswith("every shape in the envelope."))]


def holes(safe: SafeRanges, targets: Sequence[Target]) -> list[str]:
    """What a profile's flags cannot say: that not every shape between its min and its max is known to work."""
    boxes = [each.profile.box for target in targets for each in target.profiles if each.profile.box.varying]
    whole = Space(safe.signature, Envelope(safe.envelope.box))
    rules = {"The model": safe.model_rule}
    rules.update((f"The builder ({t.backend})", t.builder_rule) for t in targets if t.profiles)
    swept = [*safe.signature.ties, *safe.envelope.conditions]
    lines = [f"The sweep kept to shapes where {'; '.join(map(str, swept))}."] if swept and boxes else []
    for whose, rule in rules.items():
        if rule and any(whole.narrowed(rule).count(box) < whole.count(box) for box in boxes):
            lines.append(_rule(safe.signature, whose, rule, "was not asked about every shape"))
    closing = "So not every shape in these ranges is known to work. `shapesweep check` tells which are."
    return [*lines, closing] if lines else []


def _rule(signature: Signature, whose: str, rule: Rule, if_free: str) -> str:
    tested = len(rule.accepted) + len(rule.rejected)
    if not rule.accepted and rule.rejected and not rule.derived:
        which = f"all {tested} shapes" if tested > 1 else "the one shape"
        return f"{whose} rejects {which} tested. It says: {rule.example}"
    if not rule.confirmed:
        return (
            f"{whose} fits no rule that could be confirmed. It accepts {len(rule.accepted)} of {tested} "
            "shapes tested; the rest are unknown. Running again tries more."
        )
    if not (stated := [*rule.stated, *(each for each in rule.ties if isinstance(each, Sum))]):
        return f"{whose} {if_free}."
    return f"{whose} accepts only shapes where {text.labelled(signature, '; '.join(map(str, stated)))}."


def _falsely_dynamic(space: Space, rule: Rule) -> list[str]:
    """Axes that an equality leaves no real freedom."""
    fixed = [c for c in rule.stated if re.search(r" is exactly \d+$", str(c))]
    stuck = {axis for condition in fixed for axis in condition.axes}
    low, high = space.box
    return [
        a
        for i, a in enumerate(space.signature.axes)
        if a in stuck
        or (len(space.values(i)) == 1 and low[i] < high[i] and any(a in c.axes for c in rule.stated))
    ]
