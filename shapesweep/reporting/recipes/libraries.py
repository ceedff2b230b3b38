"""Code and options for TensorRT's Python API, ONNX Runtime and Torch-TensorRT."""

from __future__ import annotations

import json

from shapesweep.errors import UsageError
from shapesweep.reporting.recipes.build import ENDS, Build
from shapesweep.shapes import text
from shapesweep.shapes.profiles import InputRange


def _literal(value: object) -> str:
    return json.dumps(str(value), ensure_ascii=False)


def onnxruntime(build: Build) -> str:
    """A line for each profile, since a session stays on the first of its engine's profiles."""
    prefix, lines = "nv" if build.rtx else "trt", []
    for ranges in map(build.ranges, build.profiles):
        if bad := [name for name in ranges if set(name) & set(":,")]:
            raise UsageError(
                f"ONNX Runtime's profile options cannot name the input '{bad[0]}', as they cut a name at a colon or "
                "a comma. Rename the input, and sweep that model."
            )
        options = {
            f"{prefix}_profile_{end}_shapes": ",".join(
                f"{name}:{text.shape_text(getattr(span, end))}" for name, span in ranges.items()
            )
            for end in ENDS
        }
        options |= {
            f"trt_{name.lower()}_enable": "True" for name in build.flags.on if name in ("FP16", "INT8")
        }
        keys = {"workspace": f"{prefix}_max_workspace_size"} | (
            {} if build.rtx else {"optimization_level": "trt_builder_optimization_level"}
        )
        options |= {key: str(build.options[name]) for name, key in keys.items() if name in build.options}
        lines.append(json.dumps(options))
    return "\n".join(lines)


def torch_tensorrt(build: Build) -> str:
    """It matches inputs by position and takes them for floats, so each is listed with any other type."""
    signature, lines = build.safe.signature, []
    for low, opt, high in map(signature.extremes, build.profiles):
        calls = []
        for tensor in signature.inputs:
            span = InputRange(tensor.numbers(low), tensor.numbers(opt), tensor.numbers(high))
            words = (
                [f"{end}_shape={getattr(span, end)}" for end in ENDS]
                if tensor.dynamic
                else [f"shape={span.max}"]
            )
            if tensor.dtype != "float32":
                words.append(f"dtype=torch.{tensor.dtype}")
            if tensor.values:
                words.append("is_shape_tensor=True")
            if tensor.name.isidentifier():
                words.append(f"name={_literal(tensor.name)}")
            calls.append(f"torch_tensorrt.Input({', '.join(words)})")
        lines.append(f"[{', '.join(calls)}]")
    return "\n".join(lines)


def _network(build: Build) -> str:
    bits = " | ".join(f"1 << int(trt.NetworkDefinitionCreationFlag.{name})" for name in build.flags.network)
    return f"network = builder.create_network({bits or 0})"


def _configured(build: Build, engine: int) -> list[str]:
    options, flags = build.options, build.flags
    lines = [f"config.set_flag(trt.BuilderFlag.{name})" for name in flags.on]
    lines += [f"config.clear_flag(trt.BuilderFlag.{name})" for name in flags.off]
    if build.before(10) and build.shipped:
        lines.append("config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)")
    if cache := build.timing_cache(engine):
        lines.append(f'timings = config.create_timing_cache(open("{cache}", "rb").read())')
        lines.append("config.set_timing_cache(timings, False)")
    if "workspace" in options:
        lines.append(f"config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, {options['workspace']})")
    if "optimization_level" in options:
        lines.append(f"config.builder_optimization_level = {options['optimization_level']}")
    if names := options.get("architecture") if build.rtx else None:
        lines.append(f"config.num_compute_capabilities = {len(names)}")
        for index, name in enumerate(names):
            member = f"SM{name}" if name.isdigit() else name.upper()
            lines.append(f"config.set_compute_capability(trt.ComputeCapability.{member}, {index})")
    for ranges in filter(None, map(build.ranges, build.engines[engine])):
        lines.append("profile = builder.create_optimization_profile()")
        for name, span in ranges.items():
            method = "set_shape_input" if span.holds_values else "set_shape"
            lines.append(f"profile.{method}({_literal(name)}, {span.min}, {span.opt}, {span.max})")
        lines.append("config.add_optimization_profile(profile)")
    if build.strategy:
        lines.append(
            f"# Make each context from a runtime config whose specialization strategy is {build.strategy.upper()}."
        )
    if "warm_up" in options:
        lines.append(f"# Begin each context with a call at {options['warm_up']!a}.")
    if "builder_script" in options:
        lines.append(
            f'__import__("runpy").run_path({_literal(options["builder_script"])})["configure"](network, config)'
        )
    return lines


def python(build: Build) -> str:
    """For a program that has `trt`, a `builder` and a parsed `network`; and, if there is one engine, its `config`."""
    lines = [f"# The network must come from: {_network(build)}"] if build.flags.network else []
    if len(build.engines) == 1:
        return "\n".join([*lines, *_configured(build, 0)])
    for index in range(len(build.engines)):
        lines += [f"# Engine {index + 1} of {len(build.engines)}", "config = builder.create_builder_config()"]
        lines += [
            *_configured(build, index),
            f"engine_{index} = builder.build_serialized_network(network, config)",
        ]
    return "\n".join(lines)


def script(build: Build) -> str:
    plugins = build.options.get("plugin", ())
    lines = (["import ctypes"] if plugins else []) + ["from pathlib import Path", ""]
    lines += [
        f"import {'tensorrt_rtx' if build.rtx else 'tensorrt'} as trt",
        "",
        "logger = trt.Logger(trt.Logger.WARNING)",
    ]
    for each in map(_literal, plugins):
        lines += [f"opened = ctypes.CDLL({each}, mode=ctypes.RTLD_GLOBAL)"]
        lines += ['if hasattr(opened, "getCreators") or hasattr(opened, "getPluginCreators"):']
        lines += [f"    trt.get_plugin_registry().load_library({each})"]
    lines += ['trt.init_libnvinfer_plugins(logger, "")', "builder = trt.Builder(logger)", _network(build)]
    lines += [
        "parser = trt.OnnxParser(network, logger)",
        f"if not parser.parse_from_file({_literal(build.model)}):",
    ]
    lines += ['    raise SystemExit("The model does not parse.")']
    for index in range(len(build.engines)):
        lines += ["", "config = builder.create_builder_config()", *_configured(build, index)]
        lines += ["if (engine := builder.build_serialized_network(network, config)) is None:"]
        lines += [
            '    raise SystemExit("The engine does not build.")',
            f'Path("{build.engine_file(index)}").write_bytes(engine)',
        ]
    return "\n".join(lines)
