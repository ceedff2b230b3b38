"""The commands as a user types them. They run in this process, and their workers are real."""

import csv
import importlib.util
import json
import os
import signal
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pandas as pd
import pytest

import shapesweep
from tests.cli.support import CPU, SMALL, network
from tests.models.cases import CASES, Net
from tests.support import ENVIRONMENT, cli, save, sweep

pytestmark = pytest.mark.slow

needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs TensorRT-RTX")


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A run in two precisions, of a model that takes even sizes only."""
    folder = tmp_path_factory.mktemp("swept")
    path = save(CASES["deconv_residual"](), folder / "model.onnx")
    options = {"min": "1x3x8x8", "max": "2x3x32x32", "precision": "fp32,fp16", "max_builds": 1}
    return sweep(path, **options, backend="onnxruntime", probe_budget=0, out=folder / "run").folder


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("missing.onnx --max 1x3x8x8", "missing.onnx"),
        ("empty.onnx --max 1x3x8x8", "is empty"),
        ("cut.onnx --max 1x3x8x8", "truncated"),
        ("notes.onnx --max 1x3x8x8", "not an ONNX"),
        ("pointer.onnx --max 1x3x8x8", "LFS"),
        ("bare.onnx --max 1x3x8x8", "weights.bin"),
        ("--max 1x3x8x8", "No model"),
        ("model.onnx", "--max"),
        ("model.onnx --max 3x8x8", "rank 4"),
        ("model.onnx --max xx:1x3x8x8", "Did you mean 'x'"),
        ("model.onnx --max 1x4x8x8", "is fixed at 3"),
        ("model.onnx --max 1x8x16x3", "in another order, as in 1x3x8x16"),
        ("model.onnx --min 4x3x8x8 --max 1x3x8x8", "above its maximum"),
        ("model.onnx --max 9x3x99x99 --grid full --levels 9", "10,000"),
        ("model.onnx --max 1x3x8x8 --out model.onnx/run", "output folder"),
        ("model.onnx --max 1x3x8x8 --junit model.onnx/junit.xml", "--junit"),
        ("model.onnx --max 1x3x8x8 --dim h=__import__", "__import__"),
        ("model.onnx --max 1x3x8x8 --precision fp61", "Unknown precision"),
        ("model.onnx --maxShapes=x:1x3x8x8 --fp16", "--precision fp16. "),
        ("model.onnx --max 1x3x8x8 --bf16 --int8", "--precision bf16,int8."),
        ("static.onnx --max 8x3x8x8", "export the model again with that axis dynamic"),
        ("model.onnx --max 1x3x8x8 --jobs 0", "--jobs"),
        ("model.onnx --max 1x3x8x8 --tolerance 0,02", "decimal point"),
        ("model.onnx --max 1x3x8x8 --tolerance yy=0.1", "Did you mean 'y'"),
        ("model.onnx --max 1x3x8x8 --plugin missing.so", "does not exist"),
        ("model.onnx --max 1x3x8x8 --plugin .", "takes a file"),
        ("model.onnx --max 1x3x8x8 --traffic notes.onnx", "needs a header"),
        ("--spec misspelt.toml", "Did you mean 'precision'"),
        ("--spec notes.onnx", "not valid TOML"),
    ],
)
def test_bad_input_gets_one_message_before_any_work(typed, arguments, words):
    whole = Path("model.onnx").read_bytes()
    static = Net()
    static.output(static.Relu(static.input("x", [1, 3, 8, 8])), 4)
    save(static, "static.onnx")
    Path("empty.onnx").touch()
    Path("cut.onnx").write_bytes(whole[: len(whole) // 2])
    Path("notes.onnx").write_text("Some notes on the model.\n")
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    Path("misspelt.toml").write_text('model = "model.onnx"\nprecison = "fp32"\n')
    onnx.save(CASES["external_data"](), "bare.onnx")
    Path("weights.bin").unlink()
    done = typed(f"run {arguments}")
    assert (done.code, done.out, done.err.count("Error: ")) == (2, "", 1)
    assert done.err.startswith("Error: ") and words in done.err
    assert not Path("results").exists()


@pytest.mark.parametrize("line", ["run missing.onnx", "run --jobs many", "show nowhere", "check nowhere"])
def test_a_refusal_is_json_too(typed, line):
    done = typed(f"{line} --json")
    assert (done.code, done.data["exit_code"]) == (2, 2)
    assert done.data["error"] in done.err


@needs_rtx
def test_a_file_that_is_no_plugin_is_refused(typed):
    Path("plugin.so").write_text("not a library")
    done = typed("run model.onnx --max 1x3x8x8 --backend tensorrt-rtx --plugin plugin.so")
    assert done.code == 2 and "Cannot load the plugin library" in done.err


def test_the_command_prints_results_on_stdout_and_progress_on_stderr():
    done = cli("run", save(network()), *SMALL.split(), "--strict", "--junit", "ci/junit.xml", "--json")
    assert (done.returncode, json.loads(done.stdout)["trials"][0]["status"]) == (0, "verified")
    assert "1 of 1 trials done" in done.stderr
    made = {"journal.jsonl", "safe.json", "report.html", "logs"}
    made |= {f"{table}.{suffix}" for table in ("trials", "probes") for suffix in ("csv", "parquet")}
    assert {each.name for each in Path("results/model").glob("[!.]*")} == made
    cases = list(ElementTree.parse("ci/junit.xml").iter("testcase"))
    assert [case.find("failure") for case in cases] == [None, None]


def test_strict_fails_what_was_only_built(typed):
    plain = typed(f"run model.onnx {SMALL} --build-only")
    assert plain.code == 0 and "accuracy was not checked" in " ".join(plain.out.lower().split())
    assert typed(f"run model.onnx {SMALL} --build-only --strict").code == 1


def test_a_dry_run_starts_with_the_given_profile_and_writes_nothing(typed):
    shapes = "--minShapes=x:1x3x8x8 --trt-opt-shapes x:[2, 3, 16, 16] --max 4X3X32X32"
    trials = typed(f"run model.onnx {shapes} --dry-run --json").data["trials"]
    assert trials[0] == {"precision": "fp32", "min": "x:1x3x8x8", "opt": "x:2x3x16x16", "max": "x:4x3x32x32"}
    assert 8 <= sum(each["precision"] == "fp16" for each in trials) <= 16
    assert [each.name for each in Path().iterdir()] == ["model.onnx"]


def test_a_spec_from_windows_has_paths_beside_it_and_yields_to_flags(typed):
    Path("specs").mkdir()
    lines = ["model = '..\\model.onnx'", "precision = ['fp16']", "grid = 'exact'", "[dim]", "n = '1..2'"]
    lines += ["h = '8..32:8'", "w = 8"]
    Path("specs/sweep.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))

    def planned(flags):
        (trial,) = typed(f"run --spec specs/sweep.toml {flags} --dry-run --json").data["trials"]
        return trial["precision"], trial["min"], trial["max"]

    assert planned("") == ("fp16", "x:1x3x8x8", "x:2x3x32x8")
    assert planned("--precision fp32 --dim n=3") == ("fp32", "x:3x3x8x8", "x:3x3x32x8")
    assert planned("--max 4x3x16x8") == ("fp16", "x:1x3x8x8", "x:4x3x16x8")


def test_a_new_tolerance_judges_again_without_building(typed):
    save(network(gain=1.05), "off.onnx")
    first = typed(f"run off.onnx --reference-model model.onnx {SMALL} --json")
    assert (first.code, first.data["trials"][0]["status"]) == (1, "inaccurate")
    assert first.data["trials"][0]["tolerance_needed"] == pytest.approx(0.05, rel=0.1)
    journal = Path("results/off/journal.jsonl").read_bytes()
    assert typed("show results/off --tolerance y=0.1").code == 0
    assert list(pd.read_csv("results/off/trials.csv").status) == ["verified"]
    assert typed("show results/off").code == 1
    assert typed("show results/off --ignore-output y --json").data["trials"][0]["status"] != "verified"
    assert Path("results/off/journal.jsonl").read_bytes() == journal


def test_ranges_prints_only_what_can_be_pasted(typed, swept):
    def pasted(form):
        return typed(f"ranges {swept} --precision fp32 --format {form}").out.strip()

    low, high = "input:1x3x8x8", "input:2x3x32x32"
    assert pasted("trtexec") == f"--minShapes={low} --optShapes={high} --maxShapes={high}"
    assert pasted("polygraphy").startswith("--trt-min-shapes input:[1,3,8,8] --trt-opt-shapes input:[2,")
    assert json.loads(pasted("onnxruntime"))["trt_profile_max_shapes"] == high
    assert "min_shape=(1, 3, 8, 8)" in pasted("torch-tensorrt")
    assert 'set_shape("input", (1, 3, 8, 8), (2, 3, 32, 32), (2, 3, 32, 32))' in pasted("python")
    assert [each["min"] for each in json.loads(pasted("json"))["profiles"]] == [low]
    tested = typed(f"ranges {swept}/safe.json --precision fp16 --format trtexec").err
    assert Path(tested.splitlines()[0].split(" is ")[1].removesuffix(".")).is_file()
    assert [typed(f"ranges {swept} {flag}").code for flag in ("--format xml", "--precision int8")] == [2, 2]


def test_torch_tensorrt_gets_every_input_with_its_type(typed):
    g = Net()
    ids, bias = g.input("ids", ["n"], onnx.TensorProto.INT64), g.input("bias", [4])
    g.output(g.Add(g.Gather(g.weight(9, 4), ids), bias), 2)
    typed(f"run {save(g)} --dim n=1..4 --precision fp32 {CPU}")
    assert typed("ranges results/model --format torch-tensorrt").out.strip() == (
        '[torch_tensorrt.Input(min_shape=(1,), opt_shape=(4,), max_shape=(4,), dtype=torch.int64, name="ids"), '
        'torch_tensorrt.Input(shape=(4,), name="bias")]'
    )


def test_check_answers_in_the_order_asked(typed, swept):
    done = typed(f"check {swept} --shape 2x3x32x32 1x3x9x12 --shape 1x3x64x64 --json")
    answers = [(each["verdict"], each["nearest"]) for each in done.data["shapes"]]
    assert (done.code, answers) == (1, [("safe", None), ("unsafe", "input:1x3x10x12"), ("unknown", None)])
    assert typed(f"check {swept} --shape [2, 3, 20, 10] --precision fp16").code == 0


def test_python_takes_paths_under_the_home_folder(swept, monkeypatch):
    monkeypatch.setenv("HOME", str(swept.parent))
    assert shapesweep.load("~/run").folder == swept
    assert shapesweep.inspect("~/model.onnx")["axes"]
    with pytest.raises(shapesweep.UsageError, match="precision"):
        shapesweep.ship("~/run", "deploy", precision="int8")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_an_interrupt_that_an_import_disguises_is_still_one(typed, monkeypatch, number):
    def importing(*_):
        try:
            signal.raise_signal(number)
        except BaseException:
            raise ImportError("initialization failed") from None

    monkeypatch.setattr("shapesweep.api.inspection.inspect", importing)
    done = typed("inspect model.onnx")
    assert (done.code, done.err) == (130, "Interrupted.\n")


def test_the_tables_have_their_columns_and_types(swept):
    trials, probes = (pd.read_parquet(swept / f"{name}.parquet") for name in ("trials", "probes"))
    for table, kind, names in [
        (trials, "string", "trial backend backend_version gpu precision min opt max status stage cause"),
        (trials, "string", "node message signal worst_shape log"),
        (trials, "Int64", "n_min h_opt w_max engine_bytes device_bytes shapes_tested shapes_failed"),
        (trials, "float64", "build_s worst_error"),
        (probes, "string", "trial precision shape output status"),
        (probes, "Int64", "n h w nonfinite"),
        (probes, "float64", "error max_abs cosine latency_ms"),
    ]:
        assert [name for name in names.split() if table[name].dtype != kind] == []
    assert list(pd.read_csv(swept / "trials.csv")) == list(trials)
    pd.testing.assert_frame_equal(shapesweep.load(swept).probes, probes)


def test_names_that_look_like_formulas_stay_text_in_csv(typed):
    typed(f"run {save(network('@x', '=1+1'))} {SMALL}")
    with open("results/model/probes.csv", newline="") as file:
        row = next(csv.DictReader(file))
    assert (row["output"], row["shape"][:3]) == ("'=1+1", "'@x")
    assert pd.read_parquet("results/model/probes.parquet").output[0] == "=1+1"


def test_the_command_that_inspect_suggests_works(typed, model):
    found = typed(f"inspect {model('bert_tokens')} --json").data
    assert found["axes"] == ["batch", "seq"]
    planned = typed(f"{found['command'].removeprefix('shapesweep ')} --grid exact --dry-run --json")
    assert "input_ids:8x128" in planned.data["trials"][0]["max"]
    assert "If (1)" in typed(f"inspect {model('if_resize')}").out


def test_doctor_tries_each_backend(typed):
    found = typed("doctor --json").data
    backends = {each["name"]: each for each in found["backends"]}
    assert backends["onnxruntime"]["runs"] and found["reference"]["cpu"]
    assert all(each["runs"] or each["problem"] for each in backends.values())


def test_traffic_is_timed(typed):
    Path("traffic.csv").write_text("shape;count\n1x3x5x6;900\n2x3x7x7;100\n")
    typed(f"run model.onnx {SMALL} --latency --traffic traffic.csv")
    probes = pd.read_csv("results/model/probes.csv").set_index("shape")
    assert (probes.latency_ms[["x:1x3x5x6", "x:2x3x7x7"]] > 0).all()


@needs_rtx
def test_the_recommended_engine_is_kept(typed):
    flags = "--min 1x3x4x4 --max 2x3x8x8 --precision fp32 --grid exact --probes 2 --backend tensorrt-rtx"
    (trial,) = typed(f"run model.onnx {flags} --keep-engines --json").data["trials"]
    assert Path("results/model", trial["engine"]).stat().st_size == trial["engine_bytes"]


def test_a_file_that_is_not_ours_is_never_replaced(typed):
    typed(f"run model.onnx {SMALL}")
    written = {each.name for each in Path("results/model").glob("[a-z]*.*")} - {"journal.jsonl"}
    assert len(written) == 6
    for index, name in enumerate(written):
        Path(f"mine{index}").mkdir()
        Path(f"mine{index}", name).write_text("mine")
        done = typed(f"run model.onnx {SMALL} --out mine{index}")
        assert (done.code, Path(f"mine{index}", name).read_text()) == (2, "mine") and name in done.err


def test_ranges_says_that_a_profile_has_holes(typed, model):
    typed(f"run {model('deconv_residual')} --min 1x3x8x8 --max 1x3x16x16 --max-builds 1 {CPU} --out holes")
    assert "h is even" in typed("ranges holes").out
    pasted = typed("ranges holes --format trtexec")
    assert "h is even" in pasted.err and "even" not in pasted.out
    typed(f"run model.onnx {SMALL}")
    assert "not every shape" not in typed("ranges results/model").out


def test_ranges_names_the_tie_that_its_flags_cannot_hold(typed, model):
    dims = "--dim batch=1 --dim seq=1..3 --dim past=1..3 --dim total=past+seq"
    typed(f"run {model('kv_cache')} {dims} --precision fp32 {CPU} --out tied")
    assert "shapes where total = " in typed("ranges tied --format trtexec").err


def test_a_size_is_offered_when_the_whole_envelope_is_rejected(typed, model):
    done = typed(f"run {model('topk_fixed')} --max 2x3x70x70 {CPU}")
    assert "The nearest sizes that work: n=2 h=70 w=104." in " ".join(done.out.split())


def test_an_engine_that_cannot_be_kept_is_mentioned(typed):
    done = typed(f"run model.onnx {SMALL} --keep-engines")
    assert "--keep-engines kept nothing for onnxruntime" in done.out


def test_a_model_that_is_already_fp16_runs_as_it_is(typed):
    done = typed(f"run {save(network(half=True))} --max 2x3x8x8 {CPU} --json")
    assert [(each["precision"], each["status"]) for each in done.data["trials"]] == [("fp16", "verified")]
    assert not Path("results/model/models").exists()


def test_a_precision_that_cannot_be_done_is_said(typed):
    some = typed(f"run model.onnx {SMALL} --precision fp16-weak --json")
    assert [each["precision"] for each in some.data["trials"]] == ["fp32"]
    assert any("fp16-weak was not swept" in note for note in some.data["notes"])
    assert typed(f"run model.onnx {SMALL} --precision fp16-weak --strict").code == 1
    none = typed(f"run model.onnx --max 2x3x8x8 {CPU} --precision fp16-weak")
    assert none.code == 3 and "fp16-weak was not swept" in none.err


def test_exports_that_cannot_be_written_cost_neither_the_summary_nor_the_others():
    Path("broken").mkdir()
    Path("broken/pyarrow.py").write_text("raise ImportError('pyarrow requires NumPy 2.0 or newer')")
    broken = {**ENVIRONMENT, "PYTHONPATH": os.pathsep.join(["broken", ENVIRONMENT["PYTHONPATH"]])}
    done = cli("run", save(network()), *SMALL.split(), "--junit", "/dev/full", env=broken)
    assert done.returncode == 0 and "verified" in done.stdout and "Traceback" not in done.stderr
    assert "trials.parquet, probes.parquet (ImportError: pyarrow requires" in done.stderr
    assert "JUnit file /dev/full: No space" in done.stderr
    made = {each.name for each in Path("results/model").glob("[!.]*.*")}
    assert made == {"journal.jsonl", "safe.json", "report.html", "trials.csv", "probes.csv"}
    Path("results/model/trials.csv").unlink()
    Path("results/model/trials.csv").mkdir()
    done = cli("show", "results/model", "--json")
    assert json.loads(done.stdout)["usable"] and "trials.csv (Is a directory)" in done.stderr
    assert len(pd.read_parquet("results/model/trials.parquet")) == 1
