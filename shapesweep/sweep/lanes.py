"""Which backends work here, and which of the precisions asked for each can do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeVar

import numpy as np
import onnx
from onnx import TensorProto, helper

from shapesweep.backends import system
from shapesweep.backends.protocol import BuildOptions, Capabilities, Precision, Task
from shapesweep.errors import MachineError
from shapesweep.inputs.info import ModelInfo
from shapesweep.isolation.host import Host
from shapesweep.isolation.workers import Failed
from shapesweep.judge import causes
from shapesweep.measure import arithmetic
from shapesweep.shapes.profiles import InputRange
from shapesweep.store.sweeps import Lane
from shapesweep.sweep import compilers
from shapesweep.sweep.compilers import likely
from shapesweep.sweep.services import Compiler

T = TypeVar("T")

DEFAULT_PRECISIONS = ("fp32", "fp16")
_REWRITTEN = ("fp16", "bf16", "int8", "fp8")
_TRIES = 3


@dataclass(frozen=True)
class Available:
    name: str
    capabilities: Capabilities


def find(host: Host, names: Sequence[str], options: BuildOptions, notes: list[str]) -> list[Available]:
    """Raises MachineError for a backend that cannot build here."""
    found: dict[str, Available] = {}
    for name in names:
        if name == "auto":
            name = _auto(host, notes)
        found[name] = Available(name, describe(host, name, options))
    for field in fields(options):
        if getattr(options, field.name) != field.default and not any(
            field.name in each.capabilities.options for each in found.values()
        ):
            notes.append(
                f"--{field.name.replace('_', '-').removesuffix('s')} has no effect on {', '.join(found)}."
            )
    return list(found.values())


def _auto(host: Host, notes: list[str]) -> str:
    """The user's own TensorRT is the one under test, so the embedded builder is only a fallback."""
    notes += [hidden] if (hidden := system.hidden_tensorrt()) else []
    for name in [*likely(["auto"]), "tensorrt-rtx"]:
        try:
            _ask(host, name, BuildOptions(), None, lambda compiler: None)
            return name
        except (MachineError, Failed) as error:
            if name == "tensorrt":
                notes.append(f"TensorRT is installed but does not import, so TensorRT-RTX stands in. {error}")
            problem = error
    raise MachineError(
        hidden
        or f"No TensorRT was found. {problem} Use --backend onnxruntime, or run: {system.tensorrt_remedy()}"
    )


def _ask(
    host: Host, name: str, options: BuildOptions, device: str | None, question: Callable[[Compiler], T]
) -> T:
    """A death may be chance, and must not end the sweep."""
    for left in reversed(range(_TRIES)):
        try:
            with compilers.start(host, name, Task("fp32", options), device=device) as worker:
                return question(worker.service)
        except Failed as failed:
            if not left or failed.failure.how != "crashed":
                raise
    raise AssertionError


def describe(host: Host, name: str, options: BuildOptions) -> Capabilities:
    described = []
    for device in host.devices:
        try:
            described.append(_ask(host, name, options, device, lambda compiler: compiler.capabilities()))
        except Failed as failed:
            raise MachineError(f"The {name} backend does not start here. {failed}") from None
        if device is not None and described[-1].cannot_run:
            raise MachineError(f"GPU {device} of --devices cannot be used: {described[-1].cannot_run}.")
    if len(models := {each.gpu for each in described}) > 1:
        raise MachineError(
            f"--devices mixes {' and '.join(sorted(models))}. Sweep each model of GPU on its own."
        )
    return described[0]


def obstacle(host: Host, backend: Available, options: BuildOptions) -> str:
    """Why its engines cannot run here, found by running a trivial one. Nothing if they can."""
    if backend.capabilities.cannot_run or not backend.capabilities.gpu:
        return backend.capabilities.cannot_run
    return try_trivial(host, backend, options)[1]


def try_trivial(host: Host, backend: Available, options: BuildOptions) -> tuple[str, str]:
    """The stage at which a one-node model fails, and why. Both are empty if it builds and runs."""
    can = backend.capabilities
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "trivial", [x], [y])
    model, engine = (host.scratch / f"trivial-{backend.name}.{suffix}" for suffix in ("onnx", "engine"))
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), model)
    try:
        task = Task("fp32", replace(options, workspace=None, builder_script=None, specialization="none"))
        with host.builder(), compilers.start(host, backend.name, task) as worker:
            ranges = {"x": InputRange((1,), (2,), (2,))}
            compilers.take_to("build" if can.cannot_run else "load", worker.service, model, ranges, engine)
            if can.cannot_run:
                return "load", can.cannot_run
            worker.service.infer({"x": np.ones(2, np.float32)})
    except Failed as failed:
        said = causes.diagnose(failed.failure).message
        return (
            failed.failure.stage,
            f"{backend.name} {can.version} cannot run on the {can.gpu or 'CPU'}: {said}",
        )
    return "", ""


def precisions(asked: Sequence[str], native: str | None) -> tuple[str, ...]:
    return (native,) if native else tuple(asked or DEFAULT_PRECISIONS)


def plan(
    backend: Available,
    asked: Sequence[str],
    model: ModelInfo,
    cannot_run: str,
    notes: list[str],
) -> tuple[list[Lane], dict[str, str]]:
    """Also gives why each of the other precisions cannot be swept."""
    can, native = backend.capabilities, model.native
    if native:
        words = f"The model is already {native}, so it runs as it is and is judged as {native}."
        notes += [words] if words not in notes else []
    lanes, lacking = [], {}
    extra = () if asked or native else can.also_default
    for precision in (*precisions(asked, native), *extra):
        support = can.precisions.get(precision, Precision(None, "it has no such mode"))
        if support.typing is None:
            lacking[precision] = (
                f"{precision} was not swept, as {backend.name} {can.version} cannot do it: {support.note}."
            )
            continue
        converts = precision in _REWRITTEN and support.typing == "strong" and not native
        if converts and not model.has_fp32:
            lacking[precision] = f"{precision} was not swept, as the model has nothing in fp32 to convert."
            continue
        if support.note:
            notes.append(f"{precision} on {backend.name}: {support.note}.")
        kind = support.arithmetic or arithmetic.usual(support.judged_as or precision, bool(can.gpu))
        lanes.append(
            Lane(
                backend.name,
                precision,
                can.version,
                support.judged_as or precision,
                support.typing,
                can.target,
                can.gpu,
                can.driver,
                cannot_run,
                can.has_limits,
                f"models/{precision}/model.onnx" if converts else "",
                kind,
                stateless=can.stateless,
                caches=can.caches,
                ignores_profiles=can.ignores_profiles,
                kernels="specialization" in can.options,
                unasked=precision in extra,
            )
        )
    notes += lacking.values()
    return lanes, lacking
