"""A sweep as JUnit XML: a case for the sweep's own verdict, and one for each trial."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from shapesweep.analysis.findings import Findings
from shapesweep.errors import UsageError
from shapesweep.judge.gates import FAILING
from shapesweep.judge.trials import Trial
from shapesweep.reporting import rules, snippets, wording
from shapesweep.shapes import text
from shapesweep.store.files import write_text
from shapesweep.store.folders import check_junit

# XML 1.0 cannot hold these at all, not even as entities.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_SHAPES = 10


def write(findings: Findings, path: str | os.PathLike[str], strict: bool = False) -> None:
    """The `verdict` case fails when the run exits 1. An engine that was only built is skipped, not passed."""
    file = Path(path)
    check_junit(file)
    document = render(findings, strict)
    try:
        if file.exists() and not file.is_file():  # A pipe or a device is written to, not replaced.
            file.write_text(document, encoding="utf-8")
        else:
            write_text(file.resolve(), document)
    except OSError as error:
        raise UsageError(f"Cannot write the JUnit file {file}: {error.strerror}.") from None


def render(findings: Findings, strict: bool = False) -> str:
    model = Path(findings.plan.model).stem
    suites = defaultdict(list, {f"{model}.verdict": [_verdict(findings, strict)]})
    several_gpus = len({trial.attempt.gpu for trial in findings.trials} - {""}) > 1
    for trial in findings.trials:
        if trial.lane.unasked:
            continue
        parts = (
            model,
            trial.attempt.backend,
            trial.attempt.precision,
            trial.attempt.gpu if several_gpus else "",
        )
        suites[".".join(filter(None, parts))].append(_case(findings, trial))
    every = [case for cases in suites.values() for case in cases]
    root = Element("testsuites", _totals(every), name=f"shapesweep: {wording.title(findings)}")
    for name, cases in suites.items():
        for case in cases:
            case.set("classname", name)
        SubElement(root, "testsuite", _totals(cases), name=name).extend(cases)
    ElementTree.indent(root)
    body = _FORBIDDEN.sub(lambda found: ascii(found[0])[1:-1], ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{body}\n'


def _totals(cases: Sequence[Element]) -> dict[str, str]:
    return {
        "tests": str(len(cases)),
        "failures": str(sum(case.find("failure") is not None for case in cases)),
        "errors": "0",
        "skipped": str(sum(case.find("skipped") is not None for case in cases)),
        "time": f"{sum(float(case.attrib['time']) for case in cases):.3f}",
    }


def _verdict(findings: Findings, strict: bool) -> Element:
    name = "the whole envelope is verified" if strict else "a profile is usable"
    lines = [
        words
        for targets in wording.alike_targets(findings)
        for words in (
            f"{wording.label(findings, targets)}: {wording.answer(findings, targets[0])}",
            *wording.limits(findings, targets[0]),
        )
    ]
    lines += [*rules.sentences(findings), wording.unchecked(findings), *wording.undone(findings)]
    lines += [*(wording.failure(findings, group) for group in findings.groups), *findings.plan.notes]
    story = "\n".join(filter(None, lines))
    case = Element("testcase", name=name, time="0")
    if not (findings.wholly_verified if strict else findings.usable):
        message = "Not every shape is verified at every precision." if strict else "No profile is usable."
        SubElement(case, "failure", message=message, type="verdict").text = story
        return case
    if not any(each.verified for target in findings.safe.targets for each in target.profiles):
        SubElement(case, "skipped", message=wording.unchecked(findings) or "Accuracy was not checked.")
    SubElement(case, "system-out").text = story
    return case


def _case(findings: Findings, trial: Trial) -> Element:
    """Named by its profile, since a trial's id changes with the compiler and CI keeps history by name."""
    signature, attempt = findings.plan.signature, trial.attempt
    name = text.span_text(signature, *trial.profile.box, stored=True)
    if trial.profile.box.varying:
        name += f" (opt {text.sizes_text(signature, trial.profile.opt, stored=True)})"
    case = Element("testcase", name=name, time=f"{attempt.total_s or attempt.build_s or 0:.3f}")
    if trial.failed:
        shapes = [text.point_text(signature, point) for point in sorted(trial.points(*FAILING))[:_SHAPES]]
        facts = {
            "Trial": trial.id + (" (flaky)" if trial.flaky else ""),
            "Stage": trial.stage,
            "Signal": trial.signal,
            "Node": trial.node,
            "Message": trial.message,
            "Fails at": " ".join(shapes),
            "Log": f"logs/{trial.id}.log",
            "Repeat": snippets.repeat_command(findings.plan, trial),
        }
        message = f"{trial.status} ({trial.cause}): {trial.message}"
        failure = SubElement(case, "failure", message=message, type=trial.status)
        failure.text = "\n".join(f"{label}: {value}" for label, value in facts.items() if value)
    elif trial.status == "built":
        why = trial.lane.cannot_run or "no probe could be judged"
        SubElement(case, "skipped", message=f"Built, but accuracy was not checked: {why}")
    if trial.inconsistent:
        SubElement(case, "system-out").text = "\n".join(trial.inconsistent)
    return case
