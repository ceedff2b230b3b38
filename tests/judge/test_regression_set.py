"""No failure is forgotten: not across precisions, reruns, data or `ship`."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import shapesweep
from shapesweep.gallery.net import Net
from shapesweep.judge import policy
from tests.shipping.test_ship import decisions
from tests.support import save

pytestmark = pytest.mark.slow

FEW = ["--grid", "exact", "--probes", "3"]


@pytest.mark.parametrize("stateful", [{}, {"STATEFUL": "1"}])
def test_a_failure_in_one_precision_is_tried_in_the_other(folder, stateful):
    """fp16 is first swept at shapes that miss the fault."""
    folder.environment |= {"FAULT": "20 < x.shape[1] <= 30", **stateful}
    folder.run("--precision", "fp16", "--grid", "exact", "--probes", "2")
    assert folder.verdicts(25) == ["safe"]
    folder.run("--grid", "exact")
    folder.run("--precision", "fp16", "--grid", "exact", "--probes", "2")
    assert "safe" not in folder.verdicts(*range(21, 31)) and not folder.ship()["engines"]


def test_both_precisions_ship_only_what_is_right(folder):
    folder.environment["FAULT"] = "20 < x.shape[1] <= 30"
    folder.run("--precision", "fp32,fp16", "--max-builds", "40")
    assert folder.ship()["engines"]
    found = decisions("served", [{"x": [1, size, 16]} for size in range(1, 41)])
    assert [size for size, each in enumerate(found, 1) if not each["engine"]] == list(range(21, 31))


def test_a_rerun_keeps_what_the_traffic_found(folder):
    folder.environment["FAULT"] = "x.shape[1] == 777"
    Path("traffic.csv").write_text("n,count\n777,5\n")
    for flags, verdict in (([], "safe"), (["--traffic", "traffic.csv"], "unsafe"), ([], "unsafe")):
        result = folder.run(*FEW, *flags, most=2000)
        assert folder.verdicts(777) == [verdict]
    assert "earlier sweeps" in " ".join(str(result).split())


def test_what_ship_finds_reaches_check(folder):
    folder.environment["FAULT"] = "x.shape[1] == 17"
    folder.run(*FEW)
    assert folder.verdicts(17) == ["safe"] and folder.ship()["engines"]
    assert not folder.ship("--probe-budget", "30")["engines"]
    assert (
        folder.verdicts(17) == ["unsafe"] and folder.cli("check", "run", "--shape", "1x17x16").returncode == 1
    )
    folder.run(*FEW)
    assert folder.verdicts(17) == ["unsafe"]


def test_a_nan_on_one_draw_is_replayed_with_that_draw(folder):
    folder.environment |= {"FAULT": "x.max() > 50", "FACTOR": "nan"}
    folder.run(*FEW, "--range", "x=-60..60")
    result = folder.run(*FEW, "--seed", "5")
    assert "safe" not in folder.verdicts(40) and set(result.trials.cause) == {"nonfinite"}


def test_samples_that_failed_are_kept_for_later_sweeps(folder):
    folder.environment |= {"FAULT": "x[0, 0, 0] == 0.25", "FACTOR": "nan"}
    for name, first in (("fine", 0.5), ("bad", 0.25)):
        x = np.random.default_rng(0).standard_normal((1, 9, 16), np.float32)
        x[0, 0, 0] = first
        np.savez(name, x=x)
    folder.run(*FEW, "--inputs", "fine.npz")
    assert not Path("run/samples").exists()
    folder.run(*FEW, "--inputs", "bad.npz")
    Path("bad.npz").unlink()
    folder.run(*FEW)
    assert folder.verdicts(9) == ["unsafe"]


def test_a_failure_is_cleared_by_an_engine_that_passes_it(folder):
    folder.environment["FAULT"] = "x.shape[1] == 40 and opt[1] == 40"
    folder.run(*FEW)
    assert folder.verdicts(40) == ["unsafe"]
    (target,) = folder.run(*FEW, "--opt", "1x8x16").safe.targets
    assert folder.verdicts(40) == ["safe"] and not target.hazards


@pytest.mark.parametrize("stateful", [{}, {"STATEFUL": "1"}])
def test_a_fault_on_one_call_in_twenty_leaves_nothing_to_deploy(folder, stateful):
    folder.environment |= {"FAULT": "luck < 0.05", **stateful}
    result = folder.run(most=400)
    assert "intermittent" in set(result.trials.cause) and not result.ok


def test_a_fault_that_comes_by_luck_is_replayed_a_thousand_times(folder):
    folder.model(rows=8)
    folder.environment["FAULT"] = "luck < 0.1"
    assert "intermittent" in set(folder.run(most=None).trials.cause)
    folder.environment["FAULT"] = "False"
    (chosen,) = folder.run("--precision", "fp16", most=None).safe.select("fp16")[0].profiles
    assert chosen.calls >= 0.9 * policy.REPLAYS


def test_a_rerun_keeps_a_fault_of_the_data_at_every_shape(folder):
    folder.environment["FAULT"] = "x[0, 0, 0] > 0.9"
    folder.run("--grid", "exact", "--min", "1x21x16")
    assert set(folder.verdicts(21, 30, 40)) == {"unsafe"}
    folder.environment["FAULT"] = "False"  # As if the few draws of the rerun had all missed it.
    folder.run(*FEW, most=20)
    assert "safe" not in folder.verdicts(1, 10, 20)


def test_a_replay_with_another_flag_vouches_for_no_output(folder):
    g, (quiet, loud) = Net(), (Net(prefix="then_"), Net(prefix="else_"))
    flag, x = g.input("flag", [], onnx.TensorProto.BOOL), g.input("x", [1, "n", 16])
    quiet.output(quiet.Mul(x, quiet.const(0.0)), 3, "a")
    loud.output(loud.Sigmoid(x), 3, "b")
    g.output(g.If(flag, then_branch=quiet.graph(), else_branch=loud.graph()), 3)
    g.output(g.Tanh(x), 3, "second")
    save(g)
    folder.environment["FAULT"] = "x.size == 1 and not x.any()"
    flags = ["--grid", "exact", "--probes", "12", "--max", "x:1x40x16"]
    assert not folder.run(*flags, most=None).ok
    folder.environment["FAULT"] = "False"
    again = folder.run(*flags, "--precision", "fp16", "--value", "flag=1", most=None)
    assert again.safe.check("x:1x40x16", "fp16").verdict == "builds"
    assert "fp32 not cleared" in " ".join(str(again).split()) and "Not fp32: in trial" in str(again)


def test_a_mistaken_reference_is_not_held_against_the_engine(folder):
    g = Net()
    g.output(g.Sigmoid(g.dense(g.input("x", [1, "n", 16]), 16, 16)), 3)
    assert not folder.run(*FEW, "--reference-model", save(g, "other.onnx")).ok
    assert folder.run(*FEW).ok and folder.verdicts(1, 40) == ["safe", "safe"]


def test_ship_judges_by_the_gates_that_check_does(folder):
    folder.environment |= {"FAULT": "True", "FACTOR": "1.000002"}
    assert folder.run(*FEW).ok
    folder.cli("show", "run", "--tolerance", "1e-7")
    assert folder.verdicts(40) == ["unsafe"] and not folder.ship()["engines"]
    folder.cli("show", "run")
    assert folder.ship()["engines"]


def test_a_static_model_gets_a_hundred_calls(folder):
    folder.model(rows=8)
    assert folder.run(most=None).safe.targets[0].profiles[0].calls >= policy.LEAST_CALLS
    folder.environment["FAULT"] = "luck < 0.15"
    assert not folder.ship()["engines"] and folder.verdicts(8) == ["unsafe"]


def test_why_gives_the_rule_and_the_calls(folder):
    folder.environment["FAULT"] = "x.shape[1] == 5"
    folder.run("--max-builds", "8", most=12)
    asked = ["check", "run", "--why", "--shape", "1x5x16", "1x99x16", "--shape", "n=12"]
    wrong, outside, right = (
        each["why"][0] for each in json.loads(folder.cli(*asked, "--json").stdout)["shapes"]
    )
    assert [each["rule"] for each in (wrong, right, outside)] == ["failed", "matched", "outside"]
    assert wrong["calls"][0]["outputs"][0]["error"] == pytest.approx(0.5, rel=0.01)
    assert {each["status"] for each in right["calls"]} == {"verified"}
    assert "'y' has error 0.5" in folder.cli(*asked).stdout


@pytest.mark.parametrize("seed", range(3))
def test_no_mix_of_commands_makes_a_failed_call_safe(folder, seed):
    """The fault depends on the shape, the data, the precision and the profile, so some engines are free of it."""
    rng = random.Random(seed)
    bad = rng.sample(range(2, 30), 3)
    folder.environment["FAULT"] = (
        f"x.shape[1] == {bad[0]} or (x.shape[1] == {bad[1]} and precision == 'fp32' and opt[1] > 20)"
        f" or (x.shape[1] == {bad[2]} and x[0, 0, 0] > 0)"
    )
    Path("traffic.csv").write_text(f"n,count\n{bad[1]},5\n{bad[2]},1\n")
    choices = [
        [["--precision", each] for each in ("fp32", "fp16", "fp32,fp16")],
        [FEW, ["--grid", "exact"], ["--max-builds", "6", "--probes", "4"]],
        [
            [],
            ["--traffic", "traffic.csv"],
            ["--seed", "3"],
            ["--opt", "1x8x16"],
            ["--min", f"1x{bad[0] + 1}x16"],
        ],
    ]
    checked = 0
    for step in range(7):
        if step and rng.random() < 0.3:
            folder.ship(*rng.choice([[], ["--probe-budget", "2"]]))
        else:
            folder.run(*(flag for each in choices for flag in rng.choice(each)), most=30)
        findings, saved = shapesweep.load("run").findings, shapesweep.SafeRanges.load("run")
        calls = [seen for trial in (*findings.trials, *findings.earlier) for seen in trial.evidence.calls]
        for call in {seen.call for seen in calls if seen.status == "inaccurate"}:
            for target in saved.targets:
                checked += 1
                if verdict := saved.check((1, *call.point, 16), target.precision):
                    assert {each.status for each in findings.by_id[verdict.trial].evidence.of(call)} == {
                        "verified"
                    }
    assert checked


class TestAChangedModel:
    @pytest.mark.parametrize(
        "command", [["check", "run", "--shape", "1x3x16"], ["show", "run"], ["ranges", "run"]]
    )
    def test_it_gets_no_verdict(self, folder, command):
        folder.run(*FEW)
        folder.model(rows="m")
        done = folder.cli(*command, codes=[2])
        assert "has changed" in done.stderr and not done.stdout

    def test_nor_do_changed_weights(self, folder):
        onnx.save(
            onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="w", size_threshold=0
        )
        folder.run(*FEW)
        Path("w").write_bytes(Path("w").read_bytes()[::-1])
        for opened in (shapesweep.SafeRanges.load, lambda run: shapesweep.load(run).safe):
            with pytest.raises(shapesweep.UsageError, match="w has changed"):
                opened("run")

    def test_one_that_is_absent_is_named_by_its_digest(self, folder):
        digest = folder.run(*FEW).safe.digest
        shutil.move("run", "copy")
        Path("model.onnx").unlink()
        assert digest in folder.cli("check", "copy", "--shape", "1x3x16", codes=[0]).stderr


def test_a_failure_outlasts_the_split_of_an_axis(folder):
    g = Net()
    g.output(g.Tanh(g.input("x", [1, "n", "n"])), 3)
    save(g)
    folder.environment["FAULT"] = "x.shape[1] == 17"
    assert (
        folder.run("--max", "1x30x30", "--max-builds", "1", most=0).safe.check("1x17x17").verdict == "unsafe"
    )
    again = folder.run("--max", "1x30x40", "--grid", "exact", "--probes", "3", most=0)
    assert again.safe.check("1x17x17").verdict == "unsafe"


@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 4, 5, 6, 0], [3, 1, 2, 0, 4, 5, 6, 7]])
def test_a_stale_or_swapped_row_shows_at_one_round_shape(folder, rows):
    g = Net()
    g.output(g.Tanh(g.dense(g.input("x", ["batch", "n", 16]), 16, 16)), 3)
    save(g)
    folder.environment |= {"FAULT": "x.shape[:2] == (8, 64)", "FACTOR": "1", "ROWS": str(rows)}
    result = folder.run("--max", "8x96x16", "--max-builds", "1", "--probe-budget", "60", most=0)
    assert result.findings.plan.rows_independent and result.safe.check("8x64x16").verdict == "unsafe"
