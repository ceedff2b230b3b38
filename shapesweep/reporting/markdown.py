"""The summary as Markdown, short enough for a CI job's page or a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from shapesweep.analysis.findings import Findings
from shapesweep.reporting import coverage, rules, snippets, wording
from shapesweep.shapes import text
from shapesweep.shapes.safe import Target
from shapesweep.shapes.text import counted, printable, sizes_text

_PROFILES = 10
_GROUPS = 10
_MESSAGE_LENGTH = 600
# Markup anywhere in a line, an underscore that is not inside a word, and a leading bullet.
_SPECIAL = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|^[-+]")


def _plain(words: str) -> str:
    """One line that renders as these very words."""
    line = _SPECIAL.sub(r"\\\g<0>", " ".join(printable(words).split()))
    return line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _fenced(code: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{printable(code)}\n{fence}"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_plain(line)}" for line in lines)


def _answer(findings: Findings, targets: Sequence[Target]) -> list[str]:
    target, signature = targets[0], findings.plan.signature
    blocks = [f"**{_plain(wording.label(findings, targets))}**: {_plain(wording.answer(findings, target))}"]
    if shown := target.profiles[:_PROFILES] if signature.axes else ():
        rows = [("Profile", "Opt", "Status", "Share of working shapes"), ("---",) * 4]
        rows += [
            (
                _plain(wording.profile_line(findings, each)),
                _plain(sizes_text(signature, each.profile.opt)),
                "verified" if each.verified else "built, not checked",
                text.percent(each.share),
            )
            for each in shown
        ]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        blocks.append(_fenced("\n".join(snippets.flags(signature, each.profile) for each in shown)))
    if len(target.profiles) > _PROFILES:
        blocks.append(f"And {len(target.profiles) - _PROFILES} more, which `shapesweep ranges` lists.")
    return [
        *blocks,
        *(_plain(coverage.strength(each)) for each in shown[:1]),
        *map(_plain, wording.limits(findings, target)),
    ]


def _failures(findings: Findings) -> list[str]:
    blocks = ["### Failures"] if findings.groups else []
    for group in findings.groups[:_GROUPS]:
        trial = group.example
        blocks.append(_plain(wording.failure(findings, group)))
        blocks.append(_fenced(f"trial {trial.id}: {trial.message[:_MESSAGE_LENGTH]}"))
        blocks.append(_fenced(snippets.repeat_command(findings.plan, trial), "sh"))
    if len(findings.groups) > _GROUPS:
        blocks.append(f"And {counted(len(findings.groups) - _GROUPS, 'more kind')} of failure.")
    return blocks


def render(findings: Findings, folder: Path) -> str:
    """GitHub-flavoured Markdown, in which names and messages stay text."""
    cautions = filter(None, (wording.unchecked(findings), *wording.undone(findings)))
    notes = wording.notes(findings)
    blocks = [
        f"## {_plain(wording.title(findings))}",
        *(f"> **{_plain(words)}**" for words in cautions),
        *(block for targets in wording.alike_targets(findings) for block in _answer(findings, targets)),
        _bullets(rules.sentences(findings)),
        *_failures(findings),
        "### Evidence",
        _bullets([*notes, wording.evidence(findings), f"The full report is {folder / 'report.html'}"]),
    ]
    return "\n\n".join(filter(None, blocks))
