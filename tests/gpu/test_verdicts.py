"""Real engines on a real GPU. Each test prints its summary, which `-rA` shows."""

import onnx
import pytest

from tests.models import faults
from tests.support import prose, save, spans
from tests.support import sweep as quiet_sweep
from tests.sweep.test_integers import mask

pytestmark = pytest.mark.gpu

# At other sizes its pools overhang, which TensorRT-RTX 1.6 gets wrong.
DETECTOR = {"dim": ["batch=1..4", "height=128..320:32", "width=128..320:32"], "grid": "exact"}
BOTH = "fp32,fp16"


def sweep(model, **options):
    result = quiet_sweep(model, **{"probe_budget": 3, **options})
    print(result)
    return result


def statuses(result, precision):
    return set(result.trials.status[result.trials.precision == precision])


def test_segformer_is_verified(model):
    result = sweep(model("segformer"), max="4x3x160x160", precision=BOTH, max_builds=2, probes=8)
    assert set(result.trials.status) == {"verified"}
    assert result.safe.check("2x3x101x77").verdict == "safe"


def test_an_overflow_is_inaccurate_in_fp16_only(model):
    careful = sweep(model("layernorm_overflow"), max="4x64x32", precision="fp16", grid="exact", probes=4)
    assert statuses(careful, "fp16") == {"verified"}
    result = sweep(
        model("layernorm_overflow"), max="4x64x32", precision=BOTH, grid="exact", plain_conversion=True
    )
    assert (statuses(result, "fp32"), statuses(result, "fp16")) == ({"verified"}, {"inaccurate"})
    small = sweep(
        model("layernorm_overflow"),
        max="4x64x32",
        precision="fp16",
        grid="exact",
        range="hidden=-0.1..0.1",
        out="small",
        plain_conversion=True,
    )
    assert statuses(small, "fp16") == {"verified"}


def test_rows_above_opt_are_wrong(model):
    opts = ["2x1x64x64", "8x1x64x64"]
    result = sweep(model("if_flag_resize"), min="1x1x64x64", opt=opts, max="8x1x64x64", grid="exact")
    assert dict(zip(result.trials.n_opt, result.trials.status, strict=True)) == {
        2: "inaccurate",
        8: "verified",
    }


def test_the_search_finds_the_opt_that_is_right(model):
    result = sweep(model("if_flag_resize"), min="1x1x64x64", max="8x1x64x64", out="if_flag_resize")
    assert spans(result) == [((1, 64, 64), (8, 64, 64))]
    assert result.safe.check("5x1x64x64").verdict == "safe"
    assert "engines go wrong above opt" in prose(result)


def test_a_detector_is_verified_despite_swapped_rows(model):
    result = sweep(model("rtdetr"), probes=10, **DETECTOR)
    assert statuses(result, "fp32") == {"verified"}


def test_a_fault_in_the_box_head_is_caught(model):
    faulty = save(faults.shift_box_head(onnx.load(model("rtdetr"))))
    result = sweep(faulty, reference_model=model("rtdetr"), probes=4, **DETECTOR)
    assert statuses(result, "fp32") == {"inaccurate"}
    assert "pred_boxes" in result.trials.message[0]


def test_one_wrong_row_of_a_mask_is_told_from_what_rounding_flips():
    options = {"max": "4x3x256x16", "grid": "exact", "probes": 4, "precision": BOTH}
    right = sweep(mask("right.onnx", 256), **options)
    assert set(right.trials.status) == {"verified"} and (right.probes.error > 0).any()
    wrong = sweep(mask("wrong.onnx", 256, inverted=1), reference_model="right.onnx", **options)
    assert statuses(wrong, "fp32") == {"inaccurate"} and not wrong.ok


def test_a_bert_that_ignores_its_mask_is_caught(model):
    faulty = save(faults.ignore_mask(onnx.load(model("bert"))))
    result = sweep(faulty, reference_model=model("bert"), max="8x128", grid="exact", probes=6, precision=BOTH)
    assert set(result.trials.status) == {"inaccurate"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bert", {"max": "8x128", "precision": BOTH, "grid": "auto", "max_builds": 3}),
        ("bert_tokens", {"max": "4x128"}),
        ("kv_cache", {"dim": ["batch=1..4", "seq=1..16", "past=0..32", "total=past+seq"], "precision": BOTH}),
        ("topk_fixed", {"min": "1x3x80x80", "max": "4x3x256x256"}),
        (
            "deformable_sampling",
            {"min": "value:1x32x8x8,query:1x1x32", "max": "value:4x32x80x80,query:4x100x32"},
        ),
        # Minima keep out shapes that give a convolution a 1x1 output, which test_call_order.py sweeps.
        ("patch_embed", {"min": "1x3x28x28", "max": "2x3x224x224"}),
        ("deconv_residual", {"min": "1x3x4x4", "max": "4x3x64x64", "probes": 5}),
        ("dims_minus_one", {"min": "1x3x8x8", "max": "4x3x48x64"}),
        ("deconv_output_padding", {"min": "1x16x4x4", "max": "2x16x10x10", "probes": 5}),
        ("shape_input_resize", {"max": "masks:4x4x16x16,orig_im_size:64x64"}),
        ("tf_names_lstm", {"max": "4x3x32x64"}),
        ("external_data", {"min": "1x3x8x8", "max": "4x3x32x32"}),
        ("clip_vision", {"max": "4x3x224x224"}),
    ],
)
def test_a_correct_engine_raises_no_alarm(model, name, options):
    result = sweep(model(name), **{"grid": "exact", **options})
    assert set(result.trials.status) == {"verified"}


def test_an_engine_refuses_a_shape_that_the_model_accepts(model):
    result = sweep(model("pool_ceil_skip"), min="1x3x28x28", max="1x3x34x34", grid="exact")
    assert statuses(result, "fp32") == {"run_failed"}
    seen = set(result.probes[result.probes.w.isin([28, 31, 34])][["h", "status"]].itertuples(index=False))
    assert {each for each in seen if each[0] in (31, 32)} == {(31, "verified"), (32, "run_failed")}
    auto = sweep(model("pool_ceil_skip"), min="1x3x28x28", max="1x3x34x34", max_builds=1, out="auto")
    assert [auto.safe.check(f"1x3x{h}x31").verdict for h in (31, 32)] == ["safe", "unsafe"]
    assert (
        "is stricter than the model, and accepts only shapes where h is 1 more than a multiple of 3"
        in prose(auto)
    )


def test_other_precisions_run(model):
    shapes = {"min": "1x3x8x8", "max": "2x3x32x32"}
    result = sweep(model("dims_minus_one"), precision="fp32-strict,bf16", grid="exact", probes=4, **shapes)
    assert set(result.trials.status) == {"verified"}
