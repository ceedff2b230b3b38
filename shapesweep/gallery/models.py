"""The gallery's models. Most reports publish no graph, so these rebuild its structure, with random weights."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, TensorProto

from shapesweep.gallery.net import Net


def deconv_residual() -> ModelProto:
    """Stride-2 down, transposed-conv up, summed with the skip."""
    g = Net()
    skip = g.conv(g.input("input", ["n", 3, "h", "w"]), 3, 16)
    low = g.Relu(g.conv(skip, 16, 16, s=2))
    g.output(g.Add(skip, g.ConvTranspose(low, g.weight(16, 16, 2, 2), strides=[2, 2])), 4)
    return g.model()


def patch_embed() -> ModelProto:
    """ViT patch embedding: kernel and stride both 14, 1024 channels."""
    g = Net()
    g.output(g.conv(g.input("image", ["n", 3, "h", "w"]), 3, 1024, 14, 14, 0), 4)
    return g.model()


def deformable_sampling() -> ModelProto:
    """The core of deformable attention: bilinear GridSample at predicted points, then a weighted sum."""
    g = Net()
    value, query = g.input("value", ["n", 32, "h", "w"]), g.input("query", ["n", "q", 32])
    points = g.Reshape(g.Mul(g.Tanh(g.dense(query, 32, 8)), g.const(1.1)), g.ints(0, 0, 4, 2))
    sampled = g.GridSample(value, points, mode="bilinear", padding_mode="zeros", align_corners=0)
    weights = g.Unsqueeze(g.Softmax(g.dense(query, 32, 4), axis=-1), g.ints(1))
    g.output(g.ReduceSum(g.Mul(sampled, weights), g.ints(3), keepdims=0), 3)
    return g.model()


def deconv_output_padding() -> ModelProto:
    """Stride-2 transposed convolution with output padding."""
    g = Net()
    x = g.input("x", ["n", 16, "h", "w"])
    g.output(
        g.ConvTranspose(x, g.weight(16, 3, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]), 4
    )
    return g.model()


def merged_decoder() -> ModelProto:
    """Decoder with and without a cache, merged under one If on use_cache_branch."""
    g, cached, fresh = Net(), Net(prefix="then_"), Net(prefix="else_")
    x, past = g.input("x", ["n", "t", 16]), g.input("past", ["n", "p", 16])
    for b in (cached, fresh):
        k = b.dense(x, 16, 16)
        if b is cached:
            k = b.Concat(past, k, axis=1)
        b.output(b.attend(x, k, k, [0, 2, 1]), 3, b.prefix + "y")
        b.output(k, 3, b.prefix + "k")
    y, k = g.If(
        g.input("use_cache_branch", [1], TensorProto.BOOL),
        then_branch=cached.graph(),
        else_branch=fresh.graph(),
        n_out=2,
    )
    g.output(y, 3)
    g.output(k, 3, "present")
    return g.model()


def if_flag_resize(half: bool = False) -> ModelProto:
    """If on a boolean input, then Transpose, then a cubic Resize to a fixed size."""
    g, on, off = Net(half), Net(half, "then_"), Net(half, "else_")
    x = g.input("x", ["n", 1, "h", "w"])
    on.output(on.Add(x, on.const(2)), 4, "then_y")
    off.output(off.Add(x, off.const(1)), 4, "else_y")
    picked = g.If(g.input("flag", [], TensorProto.BOOL), then_branch=on.graph(), else_branch=off.graph())
    g.output(
        g.Resize(
            g.Transpose(picked, perm=[0, 1, 3, 2]),
            "",
            "",
            g.pack(g.dim(x, 0), 1, 48, 48),
            mode="cubic",
            coordinate_transformation_mode="align_corners",
        ),
        4,
    )
    return g.model()


def layernorm_overflow() -> ModelProto:
    """Spelled-out LayerNorm on activations of a few hundred: the square exceeds 65504."""
    g = Net()
    x = g.MatMul(g.input("hidden", ["n", "seq", 32]), g.weight(32, 32, scale=40))
    x = g.Sub(x, g.ReduceMean(x, axes=[-1]))
    var = g.ReduceMean(g.Pow(x, g.const(2.0)), axes=[-1])
    g.output(g.Div(x, g.Sqrt(g.Add(var, g.const(1e-5)))), 3)
    return g.model()


def attention_overflow() -> ModelProto:
    """Attention on activations of a few hundred: the scores exceed 65504 until they are scaled."""
    g = Net()
    x = g.input("tokens", ["n", "seq", 32])
    q, k = (g.MatMul(x, g.weight(32, 16, scale=25)) for _ in range(2))
    scores = g.MatMul(q, g.Transpose(k, perm=[0, 2, 1]))
    g.output(g.MatMul(g.Softmax(g.Div(scores, g.const(60000)), axis=-1), g.dense(x, 32, 16)), 3)
    return g.model()


def clip_encoder() -> ModelProto:
    """CLIP's image encoder, narrowed to one block: 49 patches, attention, and a unit-length embedding."""
    g = Net()
    x = g.conv(g.input("pixel_values", ["n", 3, 224, 224]), 3, 32, 32, 32, 0)
    x = g.Add(g.Transpose(g.Reshape(x, g.ints(0, 32, 49)), perm=[0, 2, 1]), g.weight(49, 32))
    x = g.LayerNormalization(x, g.const(np.ones(32)), g.const(np.zeros(32)))
    x = g.Add(x, g.self_attend(x, 32))
    x = g.Add(x, g.dense(g.Relu(g.dense(x, 32, 64)), 64, 32))
    x = g.dense(g.ReduceMean(x, axes=[1], keepdims=0), 32, 16)
    g.output(g.Div(x, g.ReduceL2(x, axes=[1])), 2, "image_embeds")
    return g.model()


def first_shape() -> ModelProto:
    """Every size from 8 works. TensorRT-RTX 1.6 goes wrong if a context's first call has a 1x1 output."""
    g = Net()
    g.output(g.conv(g.input("x", ["n", 3, "h", "w"]), 3, 3, k=8, s=8, p=0), 4)
    return g.model()


def gated_depthwise() -> ModelProto:
    """From PP-OCRv6 rec. TensorRT-RTX 1.6 gets it wrong with the fallback kernels of a profile with a range."""
    g = Net()
    x = g.silu(g.input("x", ["n", 120, 1, "w"]))
    weights = g.weight(120, 1, 1, 7, scale=7**-0.5), g.weight(120)
    near = g.Conv(x, *weights, group=120, kernel_shape=[1, 7], strides=[1, 1], pads=[0, 3, 0, 3])
    g.output(g.Reshape(g.Add(x, g.silu(near)), g.ints(0, 120, -1)), 3)
    return g.model()


def pooled_head() -> ModelProto:
    """Already fp16. TensorRT-RTX 1.6 gets it wrong at a static batch of 16, and right for a batch of 1..16."""
    g = Net()
    x = g.Cast(g.input("x", ["n", 512, 1, 1]), to=TensorProto.FLOAT16)
    x = g.Conv(x, g.const(g.rng.normal(size=(1280, 512, 1, 1)) * 512**-0.5, np.float16))
    g.output(g.Cast(g.HardSwish(x), to=TensorProto.FLOAT), 4)
    return g.model()
