"""The summary on the terminal: one screen with the decision, or all that is known."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shapesweep.analysis.findings import Findings
from shapesweep.reporting import accuracy, coverage, decision, rules, snippets, wording
from shapesweep.reporting.terminal import WIDTH, columns, wrapped
from shapesweep.shapes.safe import Target
from shapesweep.shapes.text import counted, printable

_PROFILES = 4
_GROUPS = 4
_SCREEN = 20


def _answer(findings: Findings, targets: Sequence[Target]) -> list[str]:
    """Whether the envelope works, what to deploy, and what to avoid."""
    target, signature = targets[0], findings.plan.signature
    lines = [wrapped(f"{wording.label(findings, targets)}: {wording.answer(findings, target)}")]
    for index, each in enumerate(target.profiles[:_PROFILES] if signature.axes else ()):
        lines.append(f"  {'Deploy' if each.verified else 'Builds:'} {wording.profile_line(findings, each)}")
        flags = snippets.flags(signature, each.profile)
        if index == 0 or len(target.profiles) <= 2:
            lines.append(
                f"    {flags if len(flags) < 3 * WIDTH else '`shapesweep ranges` prints its flags.'}"
            )
    if len(target.profiles) > _PROFILES:
        lines.append(f"  and {len(target.profiles) - _PROFILES} more, which `shapesweep ranges` lists")
    return lines + [wrapped(words, "  ") for words in wording.limits(findings, target)]


def _strengths(findings: Findings) -> list[str]:
    """For the first profile of each answer, in the precision that was probed least."""
    lines = []
    for targets in (each for each in wording.alike_targets(findings) if each[0].profiles):
        weakest = min((one.profiles[0] for one in targets), key=lambda own: own.drawn)
        which = ", first profile" if len(targets[0].profiles) > 1 else ""
        lines += [
            f"{wording.label(findings, targets)}{which}: {words}"
            for words in [coverage.strength(weakest)]
            if words
        ]
    return lines


def _failures(findings: Findings) -> list[str]:
    lines, groups = [], decision.merged(findings)
    for group in groups[:_GROUPS]:
        lines.append(wrapped(wording.failure(findings, group)))
        lines.append(wrapped(f"trial {group.example.id}: {group.example.message}", "  ", lines=2))
    if len(groups) > _GROUPS:
        lines.append(f"And {counted(len(groups) - _GROUPS, 'more kind')} of failure, in trials.csv.")
    if any(group.example.failed and not group.example.blameless for group in findings.groups):
        lines.append("`shapesweep explain` names the node at fault, and `shapesweep fix` tries remedies.")
    return lines


def _found(findings: Findings) -> list[str]:
    groups = [each for each in decision.merged(findings) if each.example.failed or not findings.usable]
    lines = []
    for group in groups[:2]:
        lines.append(wrapped(f"Found in {wording.failure(findings, group)}", lines=3))
        if not group.example.call_order and group.example.message:
            lines.append(wrapped(group.example.message, "  ", lines=2))
    return lines + ([f"And {counted(len(groups) - 2, 'more kind')} of failure."] if len(groups) > 2 else [])


def render(findings: Findings, folder: Path) -> str:
    """What to deploy, what it costs and what to avoid. What does not fit the screen is left to `verbose`."""
    table = columns([decision.HEADER, *decision.table(findings)])
    chosen = findings.choice()[0]
    limits = wording.limits(findings, chosen or findings.safe.targets[0]) if findings.safe.targets else []
    needed = [wording.unchecked(findings), *rules.sentences(findings, brief=True)]
    needed = [*(wrapped(each, lines=3) for each in needed if each), *_found(findings)]
    needed += [
        wrapped(each, lines=3)
        for each in (
            *decision.not_cleared(findings),
            *decision.retrained(findings),
            *decision.memory(findings),
            *limits[:2],
        )
    ]
    needed += map(
        wrapped, [*decision.reason(findings), *decision.large_error(findings), *decision.strength(findings)]
    )
    wanted = [*decision.prices(findings), *wording.undone(findings), *wording.cautions(findings), *limits[2:]]
    title = wording.title(findings).replace(findings.plan.model, Path(findings.plan.model).name, 1)
    closing = [
        f"Next: {decision.next_step(findings, folder)}",
        f"Details: {folder / 'report.html'}, or shapesweep show {shlex.quote(str(folder))} --verbose",
    ]
    room = _SCREEN - len(table) - len(closing) - 4 - sum(each.count("\n") + 1 for each in needed)
    for words in (wrapped(each, lines=2) for each in wanted):
        if words.count("\n") < room:
            needed.append(words)
            room -= words.count("\n") + 1
    return printable("\n\n".join("\n".join(each) for each in ([title], table, needed, closing) if each))


def verbose(findings: Findings, folder: Path) -> str:
    answers = [line for targets in wording.alike_targets(findings) for line in _answer(findings, targets)]
    cautions = [*rules.sentences(findings), wording.unchecked(findings), *wording.undone(findings)]
    files = [
        f"{what}: {folder / name}"
        for name, what in wording.artefacts(findings).items()
        if (folder / name).exists()
    ]
    sections = [
        [
            *map(wrapped, filter(None, [wording.question(findings)])),
            *answers,
            *map(wrapped, filter(None, cautions)),
        ],
        [*_failures(findings), *map(wrapped, [*_strengths(findings), wording.evidence(findings)])],
        [
            wrapped(words, lines=3)
            for words in (
                *decision.retrained(findings),
                *decision.memory(findings),
                *decision.prices(findings),
                *wording.notes(findings),
            )
        ],
        list(map(wrapped, [f"Results for {wording.title(findings)} are in {folder}", *files[:4]])),
    ]
    return printable("\n\n".join("\n".join(section) for section in sections if section))


def as_data(findings: Findings, folder: Path) -> dict[str, Any]:
    from shapesweep.reporting import tables

    chosen, why = findings.choice()
    return {
        "model": findings.plan.model,
        "run": str(folder),
        "usable": findings.usable,
        "deploy": {"backend": chosen.backend, "precision": chosen.precision, "why": why} if chosen else None,
        "accuracy_checked": not wording.unchecked(findings),
        **snippets.as_data(findings.plan.signature, findings.safe.targets),
        "traffic": [
            {
                "backend": target.backend,
                "precision": target.precision,
                **vars(found),
            }
            for target, found in findings.served
        ],
        "rules": rules.sentences(findings),
        "failures": [
            {
                "summary": wording.failure(findings, group),
                "trials": [trial.id for trial in group.trials],
                "factors": {name: cured for t in group.trials for name, cured in t.factors.items()},
            }
            for group in findings.groups
        ],
        "notes": list(
            filter(None, (wording.unchecked(findings), *findings.plan.notes, *accuracy.notes(findings)))
        ),
        "undone": wording.undone(findings),
        "trials": [tables.trial_row(findings, trial) for trial in findings.trials],
    }
