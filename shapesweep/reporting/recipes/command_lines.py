"""Flags and commands for trtexec and Polygraphy."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shapesweep.backends.system import quote
from shapesweep.backends.trt.flags import Flags
from shapesweep.errors import UsageError
from shapesweep.reporting.recipes.build import ENDS, Build, Ranges
from shapesweep.shapes import text


def trtexec_shapes(ranges: Ranges) -> list[str]:
    def shapes(end: str) -> str:
        names = {name: f"'{name}'" if ":" in name else name for name in ranges}
        return ",".join(
            f"{names[name]}:{text.shape_text(getattr(span, end))}" for name, span in ranges.items()
        )

    return [f"--{end}Shapes={quote(shapes(end))}" for end in ENDS if ranges]


def trtexec_options(flags: Flags, options: Mapping[str, Any]) -> list[str]:
    words = flags.words("trtexec")
    if options.get("workspace") is not None:
        words.append(f"--memPoolSize=workspace:{options['workspace'] / 2**20:.10g}")
    if options.get("optimization_level") is not None:
        words.append(f"--builderOptimizationLevel={options['optimization_level']}")
    if names := options.get("architecture"):
        words.append("--useGpu" if "current" in names else f"--computeCapabilities={','.join(names)}")
    for plugin in map(Path, options.get("plugin", ())):
        registers = plugin.is_file() and re.search(rb"\0get(Plugin)?Creators\0", plugin.read_bytes())
        words.append(f"--{'dynamic' if registers else 'static'}Plugins={quote(str(plugin))}")
    return words


def polygraphy_shapes(ranges: Ranges, quoted: bool = False) -> list[str]:
    """zsh needs brackets `quoted`, and `$(...)` needs them bare."""

    def shape(name: str, end: str) -> str:
        word = f"{name}:[{','.join(map(str, getattr(ranges[name], end)))}]"
        return word if quote(name) == name and not quoted else quote(word)

    return [
        word
        for end in ENDS
        if ranges
        for word in (f"--trt-{end}-shapes", *(shape(name, end) for name in ranges))
    ]


def polygraphy_options(flags: Flags, options: Mapping[str, Any], mainline: bool) -> list[str]:
    words = flags.words("polygraphy") + (["--tf32"] if mainline and "TF32" not in flags.off else [])
    if options.get("workspace") is not None:
        words.append(f"--pool-limit workspace:{options['workspace']}")
    if options.get("optimization_level") is not None:
        words.append(f"--builder-optimization-level {options['optimization_level']}")
    if names := options.get("architecture"):
        versions = " ".join(f"{name[:-1]}.{name[-1]}" for name in names)
        words.append("--use-gpu" if "current" in names else f"--compute-capabilities {versions}")
    if plugins := options.get("plugin"):
        words.append(" ".join(["--plugins", *map(quote, plugins)]))
    return words


def _strategy(build: Build) -> list[str]:
    return [f"--specializeStrategyDS={build.strategy}"] if build.rtx else []


def trtexec(build: Build) -> str:
    options = [*trtexec_options(build.flags, build.options), *_strategy(build)]
    return "\n".join(" ".join([*trtexec_shapes(build.ranges(each)), *options]) for each in build.profiles)


def polygraphy(build: Build) -> str:
    options = polygraphy_options(build.flags, build.options, build.target.backend == "tensorrt")
    return "\n".join(" ".join([*polygraphy_shapes(build.ranges(each)), *options]) for each in build.profiles)


def trtexec_commands(build: Build) -> str:
    lines = []
    for index, profiles in enumerate(build.engines):
        if len(profiles) > 1 and build.before(9):
            raise UsageError(
                "The trtexec of TensorRT 8 builds one profile to an engine. Use --format python --command."
            )
        words = ["tensorrt_rtx" if build.rtx else "trtexec", f"--onnx={quote(str(build.model))}"]
        words += [f"--saveEngine={build.engine_file(index)}", "--skipInference"]
        if cache := build.timing_cache(index):
            words.append(f"--timingCacheFile={cache}")
        for number, profile in enumerate(profiles):
            words += ([f"--profile={number}"] if len(profiles) > 1 else []) + trtexec_shapes(
                build.ranges(profile)
            )
        lines.append(" ".join([*words, *trtexec_options(build.flags, build.options), *_strategy(build)]))
    return "\n".join(lines)


def polygraphy_commands(build: Build) -> str:
    lines, setting = [], "POLYGRAPHY_USE_TENSORRT_RTX=1"
    rtx = f'set "{setting}" &&' if sys.platform == "win32" else setting
    for index, profiles in enumerate(build.engines):
        words = ([rtx] if build.rtx else []) + ["polygraphy convert", quote(str(build.model))]
        words += ["--model-type onnx --convert-to trt -o", build.engine_file(index)]
        if cache := build.timing_cache(index):
            words.append(f"--load-timing-cache {cache}")
        words += [word for each in profiles for word in polygraphy_shapes(build.ranges(each), quoted=True)]
        lines.append(
            " ".join(
                [*words, *polygraphy_options(build.flags, build.options, build.target.backend == "tensorrt")]
            )
        )
    return "\n".join(lines)
