"""`report.html`: one file that works offline. Its words are HTML, and scripts add the charts and the table."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from pathlib import Path
from string import Template

from shapesweep.analysis.findings import Findings
from shapesweep.reporting import wording
from shapesweep.reporting.report import data, sections
from shapesweep.reporting.report.markup import escaped, tag

__all__ = ["NAME", "notebook", "render"]

NAME = "report.html"
_SCRIPTS = ("dom.js", "verdicts.js", "cells.js", "map.js", "plots.js", "table.js", "main.js")


def _asset(name: str) -> str:
    return (resources.files(__name__) / "assets" / name).read_text(encoding="utf-8")


def render(findings: Findings, folder: Path) -> str:
    """The whole page. `folder` is read for logs, and for what `explain` and `fix` left there."""
    ours = "\n".join(map(_asset, _SCRIPTS))
    script = f"/*\n{_asset('vendor/chart.LICENSE.md')}*/\n{_asset('vendor/chart.umd.min.js')}\n{ours}"
    payload = json.dumps(data.gather(findings), separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        title=escaped(f"{Path(findings.plan.model).name}: shapesweep report"),
        style=_asset("page.css"),
        summary=sections.summary(findings),
        failures=sections.failures(findings, folder),
        environment=sections.environment(findings),
        data=payload.replace("<", "\\u003c"),  # So that no name can end the element that holds it.
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def notebook(findings: Findings, folder: Path) -> str:
    """The summary as an HTML fragment, with no script and no style that could reach the page around it."""
    return tag(
        "div",
        sections.summary(findings, formats=("trtexec",)),
        tag("p", wording.evidence(findings)),
        tag("p", "The full report is ", tag("code", str(folder / NAME))),
    )
