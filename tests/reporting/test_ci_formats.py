"""JUnit XML and the Markdown summary."""

import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from shapesweep import UsageError
from shapesweep.analysis.findings import Findings
from shapesweep.reporting import junit, markdown
from shapesweep.store.trials import Failure
from tests.reporting.test_report import HOSTILE, attempt, history, mixed_history
from tests.support import cli, cli_json, sweep

pytestmark = pytest.mark.slow


def cases(findings, strict=False):
    """Each case's name and how it ended, once the totals are seen to add up."""
    junit.write(findings, "out/junit.xml", strict)
    root = ElementTree.parse("out/junit.xml").getroot()
    for suite in (root, *root):
        counts = [len(suite.findall(f".//{kind}")) for kind in ("testcase", "failure", "skipped")]
        assert [int(suite.get(total)) for total in ("tests", "failures", "skipped")] == counts
    return {
        case.get("name"): next((each.tag for each in case if each.tag != "system-out"), "passed")
        for case in root.iter("testcase")
    }


def test_a_trial_passes_only_if_it_was_verified():
    attempts = [
        attempt((1,), (4,), right=[(1,), (4,)]),
        attempt((1,), (8,), right=[(1,)], wrong=[(8,)]),
        attempt((5,), (5,)),
        attempt((6,), (6,), failure=Failure("build", "crashed", signal="SIGSEGV")),
    ]
    findings = Findings(history({"n": (1, 8)}, attempts))
    assert cases(findings) == {
        "a profile is usable": "passed",
        "n 1..4 (opt n=4)": "passed",
        "n 1..8 (opt n=8)": "failure",
        "n 5": "skipped",
        "n 6": "failure",
    }
    assert cases(findings, strict=True)["the whole envelope is verified"] == "failure"
    document = Path("out/junit.xml").read_text()
    assert "Fails at: x:8" in document and "SIGSEGV" in document and "shapesweep run model.onnx" in document


def test_the_verdict_follows_the_exit_code():
    whole = Findings(history({"n": (1, 2)}, [attempt((1,), (2,), right=[(1,), (2,)])]))
    assert cases(whole, strict=True)["the whole envelope is verified"] == "passed"
    built = Findings(history({"n": (1, 2)}, [attempt((1,), (2,))], cannot_run="no GPU"))
    assert set(cases(built).values()) == {"skipped"}
    assert cases(built, strict=True)["the whole envelope is verified"] == "failure"
    assert cases(Findings(history({"n": (1, 2)}, []))) == {"a profile is usable": "failure"}


def test_the_xml_is_valid_whatever_the_names_hold():
    name = f'{HOSTILE}]]>&"\x00\x1b\udcff\uffff'
    made = history({name: (1, 2)}, [attempt((1,), (2,), failure=Failure("build", "refused", (name,)))], name)
    made.plan = replace(made.plan, model=f"{name}.onnx")
    assert any(case.startswith(f'{HOSTILE}]]>&"\\x00\\x1b\\udcff') for case in cases(Findings(made)))


def test_a_path_that_cannot_be_written_is_a_usage_error():
    Path("folder").mkdir()
    with pytest.raises(UsageError, match="folder is a folder"):
        junit.write(Findings(mixed_history()), "folder")


def test_only_xml_is_replaced():
    Path("model.onnx").write_text("weights")
    with pytest.raises(UsageError, match="not XML"):
        junit.write(Findings(mixed_history()), "model.onnx")
    assert Path("model.onnx").read_text() == "weights"
    for _ in range(2):
        junit.write(Findings(mixed_history()), "report")


def test_markdown_keeps_names_as_text():
    name = f"{HOSTILE}|[a](b)*c*"
    failure = Failure("build", "refused", (f"``` {name}",))
    attempts = [attempt((1,), (2,), right=[(1,), (2,)]), attempt((1,), (4,), failure=failure)]
    page = markdown.render(Findings(history({name: (1, 4)}, attempts, name)), Path("run"))
    assert "````text\ntrial" in page
    prose = re.sub(r"(?ms)^(`{3,})\w+\n.*?\n\1$", "", page)
    assert "<" not in prose
    assert r"| &lt;img src=x onerror=alert(1)&gt;\|\[a\](b)\*c\* 1..2 |" in prose


def test_show_writes_both_for_a_real_run(model):
    done = sweep(model("unet_concat"), min="1x4x8x8", max="1x4x16x16", grid="exact", build_only=True)
    shown = cli("show", done.folder, "--format", "markdown", "--junit", "reports/junit.xml")
    assert shown.returncode == 0
    assert shown.stdout.startswith("## ") and "> **Accuracy was not checked" in shown.stdout
    assert "| n 1, h 8..16, w 8..16 | n=1 h=16 w=16 | built, not checked | 100% |" in shown.stdout
    assert ElementTree.parse("reports/junit.xml").getroot().get("skipped") == "2"
    code, refusal = cli_json("show", done.folder, "--format", "html")
    assert code == 2 and "markdown" in refusal["error"]
