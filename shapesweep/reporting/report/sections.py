"""The parts of the report that are words. They can be read where scripts do not run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shapesweep.analysis.findings import Findings, Group
from shapesweep.errors import UsageError
from shapesweep.reporting import coverage, decision, recipes, rules, snippets, wording
from shapesweep.reporting.report import attachments
from shapesweep.reporting.report.markup import Markup, fragment, tag
from shapesweep.shapes.safe import Target
from shapesweep.shapes.text import counted, sizes_text

_FORMATS = ("trtexec", "polygraphy", "onnxruntime", "python", "torch-tensorrt")
_PROFILES = 6
_HEADLINES = 4
_GROUPS = 50
_MESSAGE_LENGTH = 2000

Records = Mapping[str, Mapping[str, Any]]


def _code(text: str) -> Markup:
    return tag("div", tag("pre", text), class_="copyable")


def _facts(pairs: Iterable[tuple[str, str]]) -> Markup:
    return tag("dl", (fragment(tag("dt", name), tag("dd", value)) for name, value in pairs if value))


def _folded(label: str, *children: str | Iterable[str]) -> Markup:
    return tag("details", tag("summary", label), *children)


def summary(findings: Findings, formats: Sequence[str] = _FORMATS) -> Markup:
    """The answer, then what limits it."""
    cautions = filter(None, (wording.unchecked(findings), *wording.undone(findings)))
    groups = decision.merged(findings)
    head, *rows = (
        tag("tr", (tag("td" if n else "th", cell) for cell in row))
        for n, row in enumerate([decision.HEADER, *decision.table(findings)])
    )
    costs = (*decision.retrained(findings), *decision.memory(findings), *decision.prices(findings))
    limits = [tag("li", words) for words in rules.sentences(findings)]
    faults = [
        tag("li", wording.failure(findings, group), class_=group.example.status)
        for group in groups[:_HEADLINES]
    ]
    if len(groups) > _HEADLINES:
        faults.append(tag("li", f"And {counted(len(groups) - _HEADLINES, 'more kind')} of failure."))
    notes = wording.notes(findings)
    model = findings.plan.model
    return fragment(
        tag("h3", wording.title(findings).replace(model, Path(model).name, 1), class_="title"),
        tag("div", tag("table", head, rows, class_="decision"), class_="scroll"),
        (tag("p", words) for words in costs),
        (tag("p", tag("strong", words), class_="banner") for words in cautions),
        (_answer(findings, targets, formats) for targets in wording.alike_targets(findings)),
        [tag("ul", faults, limits, class_="findings")] if faults or limits else [],
        (tag("p", words, class_="note") for words in notes),
    )


def _answer(findings: Findings, targets: Sequence[Target], formats: Sequence[str]) -> Markup:
    target, signature = targets[0], findings.plan.signature
    state = "safe" if all(each.verified for each in target.profiles) else "builds"
    profiles = [
        tag(
            "li",
            tag("b", wording.profile_line(findings, each)),
            tag(
                "span",
                f" with opt at {sizes_text(signature, each.profile.opt)}. {coverage.strength(each)}",
                class_="note",
            ),
        )
        for each in (target.profiles if signature.axes else ())
    ]
    more = profiles[_PROFILES:]
    return tag(
        "div",
        tag("h4", f"{wording.label(findings, targets)}: {wording.answer(findings, target)}"),
        [tag("ul", profiles[:_PROFILES])] if profiles else [],
        [_folded(counted(len(more), "more profile"), tag("ul", more))] if more else [],
        (tag("p", words) for words in wording.limits(findings, target)),
        tag("div", _flags(findings, targets, formats) if target.profiles else (), class_="flags"),
        class_=f"answer {state if target.profiles else 'wrong'}",
    )


def _flags(findings: Findings, targets: Sequence[Target], formats: Sequence[str]) -> Iterator[Markup]:
    """Precisions that share their profiles can still differ in a flag, or in the file to build."""
    signature = findings.plan.signature
    for form in formats if signature.axes else ():
        texts: dict[str, list[Target]] = {}
        for target in targets:
            try:
                words = recipes.render(form, recipes.Build.of(findings.safe, target, Path()))
            except UsageError as problem:
                words = str(problem)
            texts.setdefault(words, []).append(target)
        blocks = (
            fragment(
                [tag("p", wording.label(findings, own), class_="note")] if len(texts) > 1 else [], _code(text)
            )
            for text, own in texts.items()
        )
        shown = {"open": ""} if form == formats[0] and len(targets[0].profiles) <= 2 else {}
        yield tag("details", tag("summary", form), blocks, **shown)
    for target in targets:
        if target.converted:
            words = f"For {target.precision}, build the converted model in the run folder: "
            yield tag("p", words, tag("code", target.converted), class_="note")


def failures(findings: Findings, folder: Path) -> Markup:
    explained, fixed = (attachments.left_by(name, folder, findings.by_id) for name in ("explain", "fix"))
    shown, rest = findings.groups[:_GROUPS], findings.groups[_GROUPS:]
    elsewhere = (explained.keys() | fixed.keys()) - {trial.id for group in shown for trial in group.trials}
    parts = [
        *(_group(findings, folder, index, group, explained, fixed) for index, group in enumerate(shown)),
        *([tag("p", f"And {counted(len(rest), 'more kind')} of failure, in the table.")] if rest else []),
        *_follow_ups(sorted(elsewhere), explained, fixed),
    ]
    return tag("section", tag("h2", "Failures"), parts, id="failures") if parts else fragment()


def _group(
    findings: Findings, folder: Path, index: int, group: Group, explained: Records, fixed: Records
) -> Markup:
    trial = group.example
    log = attachments.log_excerpt(folder, trial.id)
    return tag(
        "article",
        tag("h4", wording.failure(findings, group)),
        tag("div", class_="examples scroll", data_group=index),
        _facts(
            [
                ("Example", f"trial {trial.id}, at the {trial.stage} stage"),
                ("Node", trial.node),
                ("Message", trial.message[:_MESSAGE_LENGTH]),
                ("Repeat it", _code(snippets.repeat_command(findings.plan, trial))),
            ]
        ),
        [_folded(f"The end of logs/{trial.id}.log", tag("pre", log))] if log else [],
        _follow_ups((each.id for each in group.trials), explained, fixed),
        class_=trial.status,
    )


def _follow_ups(trials: Iterable[str], explained: Records, fixed: Records) -> Iterator[Markup]:
    for trial in trials:
        if record := explained.get(trial):
            command = _words(record.get("command"))
            yield _facts(
                [
                    ("explain", f"Trial {trial}: {_words(record.get('summary'))}"),
                    ("At fault", _words(record.get("nodes"))),
                    ("Reproducer", _words(record.get("reproducer"))),
                    ("Run it", command and _code(command)),
                ]
            )
        if record := fixed.get(trial):
            yield _facts(
                [
                    ("fix", f"Trial {trial}: {_words(record.get('summary'))}"),
                    ("Changes", _words(record.get("changes"))),
                    ("Fixed model", _words(record.get("model"))),
                ]
            )


def _words(value: Any) -> str:
    """Any JSON value, for reading."""
    if isinstance(value, list):
        return ", ".join(map(_words, value))
    if isinstance(value, dict):
        if {"name", "op"} <= value.keys():
            return f"{value['name']} ({value['op']})"
        return "; ".join(f"{key}: {_words(item)}" for key, item in value.items())
    return "" if value is None else str(value)


def environment(findings: Findings) -> Markup:
    plan = findings.plan
    lanes = [
        (
            f"{lane.precision} on {lane.backend}",
            ", ".join(
                filter(None, (lane.version, lane.target, lane.gpu, lane.driver and f"driver {lane.driver}"))
            )
            + f", {lane.typing}ly typed",
        )
        for lane in plan.lanes
    ]
    return fragment(
        tag("p", wording.evidence(findings)),
        _facts(
            [
                ("Model", plan.model),
                ("Digest", plan.digest),
                *(("Input", f"{each.name}: {each.dtype}, {each}") for each in plan.signature.inputs),
                ("Tied axes", "; ".join(map(str, plan.signature.ties))),
                ("Outputs", ", ".join(plan.outputs)),
                ("Options", "\n".join(f"{name} = {_words(value)}" for name, value in plan.options.items())),
                *lanes,
                *plan.environment.items(),
            ]
        ),
    )
