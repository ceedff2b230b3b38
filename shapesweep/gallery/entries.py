"""The gallery's entries, and the model and spec files that each is made of."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto

from shapesweep.errors import unknown
from shapesweep.gallery import models, planting


@dataclass(frozen=True)
class Entry:
    """`options` are those of `run`. `plant` puts the symptom into a model, as `planted` tells the user."""

    name: str
    symptom: str
    source: str
    make: Callable[[], ModelProto]
    options: Mapping[str, Any]
    plant: Callable[[ModelProto], None] | None = None
    planted: str = ""

    def stem(self, planted: bool) -> str:
        return f"{self.name}-planted" if planted else self.name

    def model(self, planted: bool = False) -> ModelProto:
        model = self.make()
        if planted and self.plant:
            self.plant(model)
        return model

    def preface(self, planted: bool) -> list[str]:
        """The sentences that introduce a sweep of it."""
        warning = (
            f"PLANTED: this fault was put into a copy of the model, and is no compiler's. {self.planted}"
        )
        return [f"{self.name}: {self.symptom} Source: {self.source}.", *([warning] if planted else [])]

    def spec(self, planted: bool = False) -> str:
        """A TOML file for `run --spec`, which expects the models beside it."""
        hint = "`shapesweep demo --write FOLDER` writes this file and its model."
        comments = [
            f"# {line}" for words in (*self.preface(planted), hint) for line in textwrap.wrap(words, 100)
        ]
        original = {"reference_model": f"{self.name}.onnx"} if planted else {}
        options = {"model": f"{self.stem(planted)}.onnx", **original, **self.options}
        return "\n".join(
            [*comments, *(f"{name} = {json.dumps(value)}" for name, value in options.items()), ""]
        )

    def files(self, planted: bool) -> dict[str, bytes]:
        """All that one sweep needs, by file name. The spec comes last."""
        files = {f"{self.stem(each)}.onnx": self.model(each).SerializeToString() for each in (False, planted)}
        return {**files, f"{self.stem(planted)}.toml": self.spec(planted).encode()}


_OURS = "our own sweep of this model"
_LIGHTLY = "lightly-ai/lightly-train 917"

ENTRIES = (
    Entry(
        "merged-decoder",
        "TensorRT-RTX's builder fails an internal check for some profiles of a decoder with an If.",
        _OURS,
        models.merged_decoder,
        {"dim": ["n=1..2", "t=1..8", "p=0..8"], "precision": "fp32"},
    ),
    Entry(
        "if-flag-resize",
        "A TensorRT-RTX engine builds and runs, and its batch rows above opt are wrong.",
        _OURS,
        models.if_flag_resize,
        {
            "min": "1x1x64x64",
            "opt": ["2x1x64x64", "8x1x64x64"],
            "max": "8x1x64x64",
            "grid": "exact",
            "precision": "fp32",
        },
    ),
    Entry(
        "first-shape",
        "A TensorRT-RTX context returns wrong numbers for good if its first call is small.",
        _OURS,
        models.first_shape,
        {"max": "4x3x128x128", "precision": "fp32"},
    ),
    Entry(
        "gated-depthwise",
        "TensorRT-RTX's fallback kernels get a depthwise convolution between two SiLUs wrong.",
        "our own sweep of PP-OCRv6 rec",
        models.gated_depthwise,
        {"min": "1x120x1x4", "max": "6x120x1x80", "precision": "fp32"},
    ),
    Entry(
        "pooled-head",
        "TensorRT-RTX gets a 1x1 convolution and its HardSwish wrong at a static batch of 16.",
        "our own sweep of a page orientation model",
        models.pooled_head,
        {"min": "16x512x1x1", "max": "16x512x1x1", "precision": "fp32"},
    ),
    Entry(
        "layernorm-overflow",
        "The square in a spelled-out LayerNorm overflows in fp16.",
        _OURS,
        models.layernorm_overflow,
        {"min": "1x1x32", "max": "4x64x32", "grid": "exact", "probes": 8, "plain_conversion": True},
    ),
    Entry(
        "residual",
        "TensorRT 8.6.1 hit `Assertion residual->extent == output->extent failed` "
        "with a max of 8x3x704x704, and built with 8x3x512x512.",
        "NVIDIA/TensorRT 3048",
        models.deconv_residual,
        {
            "min": "1x3x512x512",
            "opt": "8x3x512x512",
            "max": "8x3x704x704",
            "precision": "fp32",
            "max_builds": 12,
            "probes": 4,
        },
        planting.builder_assertion,
        "TensorRT-RTX's builder fails an internal check when the range of the height crosses 512.",
    ),
    Entry(
        "patch-embed",
        "On TensorRT 10.14, a convolution with kernel and stride 14 was off by 2.8 in fp32 at 1008x1008.",
        "NVIDIA/TensorRT 4678",
        models.patch_embed,
        {
            "min": ["1x3x224x224", "1x3x1008x1008"],
            "max": "1x3x1008x1008",
            "grid": "exact",
            "precision": "fp32",
            "probes": 4,
        },
        planting.wrong_channels,
        "One channel in 64 is off by 2.8 at a height of 1008.",
    ),
    Entry(
        "grid-sample",
        "DETR engines built and ran but detected wrongly, through the GridSample in deformable attention.",
        _LIGHTLY,
        models.deformable_sampling,
        {"dim": ["n=1..2", "h=8..80", "w=h", "q=1..100"], "grid": "exact", "probes": 6},
        planting.misplaced_samples,
        "GridSample samples up to half a pixel from where it should.",
    ),
    Entry(
        "attention-overflow",
        "The attention of those DETR models overflowed in fp16 unless it stayed in fp32.",
        _LIGHTLY,
        models.attention_overflow,
        {"min": "1x8x32", "max": "2x64x32", "grid": "exact", "probes": 4, "plain_conversion": True},
        planting.saturated_scores,
        "The attention scores stop at 65504, whatever the precision.",
    ),
    Entry(
        "deconv-padding",
        "TVM on CUDA got a transposed convolution with output padding "
        "wrong at sizes 5, 6, 7 and 9, and right at 4, 8 and 10.",
        "apache/tvm 19524",
        models.deconv_output_padding,
        {
            "dim": ["n=1", "h=4..10", "w=h"],
            "grid": "exact",
            "precision": "fp32",
            "probes": 7,
            "backend": "tvm",
            "shape_mode": "static",
        },
        planting.wrong_at_some_sizes,
        "The output is halved at sizes 5, 6, 7 and 9.",
    ),
    Entry(
        "clip",
        "An application's embeddings were wrong while its engine was right: the image buffer had padded rows.",
        "NVIDIA/TensorRT 3312",
        models.clip_encoder,
        {"min": "1x3x224x224", "max": "4x3x224x224", "grid": "exact", "probes": 4},
        planting.padded_rows,
        "Rows padded to 256 values are read as if they were 224 long, as the application did.",
    ),
)


def find(name: str) -> Entry:
    """Underscores may stand for hyphens."""
    known = {entry.name: entry for entry in ENTRIES}
    if (entry := known.get(name.lower().replace("_", "-"))) is None:
        raise unknown("demo", name, known)
    return entry
