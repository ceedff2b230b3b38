"""How to build the recommended engines with other tools."""

from __future__ import annotations

from collections.abc import Callable

from shapesweep.errors import UsageError, unknown
from shapesweep.reporting.recipes import command_lines, libraries, triton
from shapesweep.reporting.recipes.build import Build

__all__ = ["FORMATS", "Build", "caveats", "render"]

_PASTED: dict[str, Callable[[Build], str]] = {
    "trtexec": command_lines.trtexec,
    "polygraphy": command_lines.polygraphy,
    "onnxruntime": libraries.onnxruntime,
    "python": libraries.python,
    "torch-tensorrt": libraries.torch_tensorrt,
    "triton": triton.config,
}
_WHOLE = {
    "trtexec": command_lines.trtexec_commands,
    "polygraphy": command_lines.polygraphy_commands,
    "python": libraries.script,
}
FORMATS = (*_PASTED, "json")


def render(form: str, build: Build, whole: bool = False) -> str:
    """Text to paste, or a `whole` command or script. Raises UsageError if the tool cannot take this model."""
    known = _WHOLE if whole else _PASTED
    if form not in known:
        raise unknown("format for --command:" if whole else "format", form, _WHOLE if whole else FORMATS)
    cures = {
        "onnxruntime": ("specialization", "warm_up", *(["optimization_level"] if build.rtx else [])),
        "torch-tensorrt": ("specialization", "warm_up", "barriers"),
    }
    if lost := [name for name in cures.get(form, ()) if name in build.options]:
        raise UsageError(
            f"These engines were checked only with their {lost[0].replace('_', '-')}, which {form} cannot be given."
        )
    return known[form](build)


def caveats(form: str, build: Build) -> list[str]:
    """Where the tool will not build what was judged."""
    backend, said = build.target.backend, []
    if not backend.startswith("tensorrt"):
        said.append(f"The sweep was on {backend}, so its verdict does not carry over to TensorRT.")
    if backend == "tensorrt":
        said.append(
            "TensorRT picks kernels by timing, so a rebuild is another engine. `ship` keeps one that it checked."
        )
    if form == "torch-tensorrt":
        said.append("Torch-TensorRT never reads the ONNX file, so no verdict carries over.")
    if form == "onnxruntime":
        said.append("ONNX Runtime may split the graph, and has no TF32 option, so its engine may differ.")
    if form == "triton" and backend != "tensorrt":
        said.append("Triton runs engines of mainline TensorRT, and this sweep was not on that.")
    if form == "triton" and len(build.engines) > 1:
        said.append(f"This is for the first of {len(build.engines)} engines. `ship` joins those that it can.")
    if form == "triton":
        said.append("The outputs are left for Triton to complete from the engine. `ship` lists them.")
    if form in _WHOLE and (cache := build.timing_cache(0)):
        said.append(
            f"To pick the same kernels, whole commands and Python code read {cache}. "
            "Build in a copy of the shipped folder."
        )
    if build.strategy:
        said.append(
            f"Set the kernel specialization strategy of every context to {build.strategy.upper()}. "
            "Lazy, the default, was not checked."
        )
    if first := build.options.get("warm_up"):
        said.append(f"Begin every context with a call at {first}.")
    if barriers := build.options.get("barriers"):
        said.append(
            f"The model has {len(barriers)} more outputs as barriers. Keep them, and give each a buffer."
        )
    if "engine" in build.options:
        said.append(
            "This run checked an engine that was built elsewhere. Its verdict is for that file alone."
        )
    lacking = {"python": (), "onnxruntime": ("builder_script", "architecture", "plugin")}.get(
        form, ("builder_script",)
    )
    if lost := [f"--{name.replace('_', '-')}" for name in build.options if name in lacking]:
        said.append(f"This leaves out {', '.join(lost)}, so it cannot reproduce the verdict.")
    return said
