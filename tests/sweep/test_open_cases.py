"""Models whose rule, or whose data, only the graph tells."""

import shlex

import onnx
import pytest

import shapesweep
from tests.models.field import Net
from tests.support import cli, prose, save, spans, sweep

pytestmark = pytest.mark.slow

CPU = {"backend": "onnxruntime", "probes": 3, "max_builds": 1}
BUILT = {"build_only": True, "max_builds": 4}


def verdicts(result, *shapes):
    return [result.safe.check(shape).verdict for shape in shapes]


def frames(side, state):
    return f"src:1x3x{side}x{side},r1i:1x4x{state}x{state}"


@pytest.mark.parametrize("name", ["matting_renamed", "matting_state"])
def test_a_state_at_an_eighth_of_the_frame(model, name):
    result = sweep(model(name), max=frames(256, 32), **BUILT)
    good = [frames(side, (side // 4 + 1) // 2) for side in range(16, 257, 5)]
    assert set(verdicts(result, *good)) == {"builds"} and not result.trials.status.eq("build_failed").all()
    assert verdicts(result, frames(200, 24), frames(200, 1)) == ["unsafe", "unknown"]
    assert "Expand_4 needs 25 and 24 to be equal" in result.safe.check(frames(200, 24)).reason
    assert ("renamed" in prose(result).replace(name, "")) == (name == "matting_state")


def test_two_sizes_for_one_name_are_refused_where_the_graph_needs_one(model):
    with pytest.raises(shapesweep.UsageError, match="must be equal"):
        sweep(model("bucketed_tokens"), max="input_ids:2x64,attention_mask:2x32", **CPU)


def test_sizes_that_only_broadcast_are_not_the_answer(model):
    assert shapesweep.inspect(model("fixed_positions"))["command"].endswith("8x8x3000")
    short = sweep(model("fixed_positions"), max="2x8x128", **CPU)
    assert not short.ok and "only by broadcasting" in prose(short) and "=2999" in prose(short)
    assert spans(sweep(model("fixed_positions"), max="2x8x3000", **CPU)) == [((1, 2999), (2, 3000))]


def test_inspect_states_the_rule_of_a_volume(model):
    (rule,) = shapesweep.inspect(model("volume_unet"))["notes"]
    assert "depth is even; height is a multiple of 4; width is a multiple of 4" in rule


def test_the_reason_is_shown_where_the_reference_cannot_load_a_model(model):
    assert "IR version" in " ".join(shapesweep.inspect(model("newer_ir"))["notes"])
    result = sweep(model("newer_ir"), max="8x3x32x32", **BUILT)
    assert result.ok and "IR version" in prose(result)


@pytest.mark.parametrize("past", ["past=0..255", None])
def test_one_profile_spans_a_decoder_and_the_guard_holds_the_sum(model, past):
    result = sweep(model("limited_decoder"), max="batch=2,seq=256,past=255", dim=past, **BUILT)
    assert spans(result) == [((1, 1, 0), (2, 256, 255))] and "seq + past is at most 256" in prose(result)
    ends = ("seq=256,past=0", "seq=1,past=255", "seq=100,past=156", "seq=2,past=255")
    assert verdicts(result, *(f"batch=2,{each}" for each in ends)) == ["builds"] * 3 + ["unsafe"]


def test_a_decoder_is_verified_on_both_sides_of_its_triangle(model):
    result = sweep(
        model("limited_decoder"), max="batch=2,seq=256,past=255", backend="onnxruntime", probe_budget=1
    )
    assert verdicts(result, "batch=2,seq=256,past=0", "batch=1,seq=1,past=255") == ["safe", "safe"]


def test_a_cache_is_never_padded(model):
    result = sweep(model("limited_decoder"), dim=["batch=1", "seq=2..4", "past=4..8"], **CPU)
    assert result.safe.check("batch=1,seq=2,past=3").nearest is None
    assert result.safe.check("batch=1,seq=1,past=5").nearest == "input_ids:1x2,past_key_values.0.key:1x5x8"


def test_an_empty_placeholder_is_no_lost_batch(model):
    result = sweep(model("placeholder_cache"), dim=["batch=1..4", "seq=1..16"], **CPU)
    assert "accepts every shape" in prose(result) and verdicts(result, "batch=3,seq=7") == ["safe"]


def test_each_profile_may_fix_its_own_values(model):
    profiles = [
        f"--profile={n} --max batch=2,seq={seq} --value use_cache_branch={n}" for n, seq in enumerate((16, 1))
    ]
    flags = shlex.split(f"{' '.join(profiles)} --backend onnxruntime --precision fp32 --probes 2 --out run")
    assert cli("run", model("placeholder_cache"), *flags).returncode == 0
    result = shapesweep.load("run")
    by_length = result.probes.groupby("seq").case.agg(
        lambda own: " ".join({case.partition("#")[0] for case in own})
    )
    assert dict(by_length) == {1: "use_cache_branch=1", 16: "use_cache_branch=0"}
    assert "only with use_cache_branch=1" in result.safe.check("batch=2,seq=1").reason


def test_whole_profiles_get_the_builders_rule(model):
    result = sweep(model("bert"), profile=[{"min": "1x1", "max": "2x64"}], build_only=True)
    assert verdicts(result, "2x37") == ["builds"]


@pytest.mark.parametrize("ignored", [True, False])
def test_an_ignored_output_need_not_keep_the_batch(ignored):
    g = Net()
    x = g.input("x", ["batch", 8])
    g.output(g.Tanh(x), ["batch", 8])
    g.output(g.ReduceSum(x, g.ints(0)), ["batch", 8], "total")
    result = sweep(save(g), max="4x8", ignore_output=["total"] * ignored, **CPU)
    assert verdicts(result, "3x8") == ["safe" if ignored else "unsafe"]


def test_a_declared_shape_that_is_always_wrong_is_a_note():
    g = Net()
    x = g.input("x", ["batch", 8])
    g.output(g.Concat(x, g.Tanh(x), axis=0), ["batch", 8])
    result = sweep(save(g), max="4x8", **CPU)
    assert verdicts(result, "3x8") == ["safe"] and "contradicts its declared shape" in prose(result)


def test_a_float_takes_the_values_that_it_is_compared_with(model):
    shapes = "point_coords:4x2x2,point_labels:4x2"
    result = sweep(model("prompt_decoder_overflow"), max=shapes, precision="fp16", **CPU)
    assert result.ok and any(name.startswith("Mul") for name in result.safe.targets[0].kept_in_fp32)
    assert "was never" not in prose(result)
    fixed = sweep(model("prompt_decoder_overflow"), max=shapes, range="point_labels=0.1..0.9", **CPU)
    assert "was never true" in prose(fixed)


def test_a_divisor_is_never_zero_and_each_column_spans_its_table(model):
    result = sweep(model("pillar_features"), max="voxels:900x20x4,num_points:900,coors:900x4", **CPU)
    assert set(result.probes.status) == {"verified"} and verdicts(result, "voxels_num=777") == ["safe"]


def test_rows_that_share_a_maximum_are_not_independent():
    g = Net()
    x = g.input("x", ["batch", "n", 16])
    g.output(g.Tanh(g.dense(g.Div(x, g.ReduceMax(x)), 16, 16)), 3)
    result = sweep(save(g), max="8x40x16", backend="onnxruntime", max_builds=1, probe_budget=1)
    assert not result.findings.plan.rows_independent and result.findings.wholly_verified


def test_a_corner_in_which_nothing_is_proved_is_not_safe():
    g = Net()
    x = g.input("x", [1, 8, "h", "w"])
    g.output(g.Mul(g.Tanh(x), g.float(g.Less(g.Size(x), g.int0(8 * 150)))), 4)
    result = sweep(save(g), min="1x8x1x1", max="1x8x16x16", backend="onnxruntime", max_builds=1)
    assert (
        verdicts(result, "1x8x16x16", "1x8x14x14", "1x8x16x9", "1x8x9x16") == ["unknown"] * 2 + ["safe"] * 2
    )
    assert "all 256 round shapes" not in prose(result)


def test_a_scale_that_is_computed_from_sizes_is_not_taken_for_exact():
    g = Net()
    x = g.input("x", [1, 8, "n"])
    low = g.MaxPool(x, kernel_shape=[3], strides=[3], ceil_mode=1)
    g.output(g.Add(g.Resize(low, "", g.Div(g.float(g.Shape(x)), g.float(g.Shape(low)))), x), 3)
    options = {"min": "1x8x8", "max": "1x8x120", "backend": "onnxruntime", "max_builds": 1}
    result = sweep(save(g), **options)
    assert result.findings.plan.sampled and "safe" not in verdicts(result, "1x8x61", "1x8x103")
    again = sweep("model.onnx", **options)
    assert (61,) in again.findings.plan.model_rule.rejected
    assert verdicts(again, "1x8x60", "1x8x61", "1x8x103") == ["safe", "unsafe", "unsafe"]


def test_a_table_is_seen_behind_a_slice():
    g = Net()
    x = g.input("x", [1, "h", "w", 4])
    count = g.Add(g.Mul(g.size(x, 1), g.size(x, 2)), g.int0(1))
    places = g.Slice(g.count(count), g.ints(1), g.ints(2**62))
    g.output(g.Add(g.Reshape(x, g.ints(1, -1, 4)), g.Gather(g.weight(2000, 4), places)), 3)
    result = sweep(save(g), max="1x60x60x4", backend="onnxruntime", build_only=True, max_builds=1)
    assert verdicts(result, "1x60x60x4") == ["unsafe"]


@pytest.mark.parametrize("hole", [157, 301, 444])
def test_a_lone_hole_is_found_where_the_graph_cannot_be_read(hole):
    g = Net()
    x = g.input("x", ["n", "t"])
    length = g.size(g.NonZero(g.Exp(g.ReduceMean(x, axes=[0]))), 1)
    more = g.Mul(g.Cast(g.Equal(length, g.int0(hole)), to=onnx.TensorProto.INT64), g.ints(0, 1))
    g.output(g.Tanh(g.Reshape(x, g.Add(g.Shape(x), more))), 2)
    result = sweep(save(g), max="2x500", build_only=True, **CPU)
    assert verdicts(result, *(f"2x{hole + n}" for n in (-1, 0, 1))) == ["builds", "unsafe", "builds"]
