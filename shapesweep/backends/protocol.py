"""What a backend must provide. Its methods run only in workers, and may crash or hang there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from shapesweep.shapes.profiles import InputRange, Shape

if TYPE_CHECKING:
    import numpy as np

    Tensors = Mapping[str, np.ndarray]


class Refusal(Exception):
    """The compiler or its engine said no, in these words.

    `poisoned` means that the process cannot run anything more, as after a sticky CUDA error.
    """

    def __init__(self, *messages: str, poisoned: bool = False) -> None:
        super().__init__("\n".join(messages))
        self.messages = messages
        self.poisoned = poisoned


@dataclass(frozen=True)
class BuildOptions:
    """The user's choices that can change what a backend does. Each backend reads those it has."""

    target: str | None = None
    workspace: int | None = None
    optimization_level: int | None = None
    architecture: str | None = None
    specialization: str = "both"
    shape_mode: str = "auto"
    plugins: tuple[str, ...] = ()
    builder_script: str | None = None
    allow_host_code: bool = False
    refit_from: str | None = None  # The ONNX file with the weights of an engine that was stripped of them.


@dataclass(frozen=True)
class Task:
    """One worker's use of a backend. `cache` is a folder shared with other trials, if one may be."""

    precision: str
    options: BuildOptions = BuildOptions()
    threads: int = 1
    cache: Path | None = None


@dataclass(frozen=True)
class Precision:
    """How a backend does a precision.

    `typing` is `strong` when it runs a graph rewritten to that precision, `weak` when it takes the
    original graph and a flag, and None when it cannot do it; `note` tells the user why, or warns.
    """

    typing: str | None = "strong"
    note: str = ""
    judged_as: str | None = None  # The precision that it really has, if another.
    # How it rounds: `fp32`, `tf32`, `fp16`, `bf16`, `int8` or `fp8`; `fp16-sums` or `fp16-any-sums`, which
    # always or sometimes sum in fp16; or `int8-matmul` or `fp8-matmul`, which leave convolutions out.
    # By default as its name says, but on a GPU fp32 is `tf32` and fp16 is `fp16-any-sums`.
    arithmetic: str | None = None


@dataclass(frozen=True)
class Capabilities:
    """What a backend can do on this machine."""

    version: str
    precisions: Mapping[str, Precision]  # One that is left out cannot be done.
    target: str = ""
    gpu: str = ""
    driver: str = ""
    cannot_run: str = ""  # Why engines cannot execute here, if that is known without trying.
    builds_on_gpu: bool = False  # Builds time kernels, so they need a GPU to themselves.
    has_limits: bool = False  # `check_shapes` can refuse shapes that the model accepts.
    joins_names: bool = False  # Dimensions that share a placeholder name are forced to be equal.
    stateless: bool = False  # No call on a loaded engine can affect a later one.
    caches: bool = False  # It makes use of `Task.cache`.
    options: tuple[str, ...] = ()  # The fields of BuildOptions that it reads.
    ignores_profiles: bool = False  # Every profile gives the same engine.
    joins_profiles: bool = False  # It is a JoiningBackend, and its engines are JointEngines.
    # Precisions to sweep beside fp32 and fp16. They decide no verdict unless the user asks for them.
    also_default: tuple[str, ...] = ()


@dataclass(frozen=True)
class Built:
    """An engine was written. `mode` says how, where a backend has several ways."""

    warnings: tuple[str, ...] = ()
    mode: str = ""
    standalone: bool = True  # False if the file only points at the model.
    weights_bytes: int | None = None
    context_bytes: int | None = None  # The device memory of one context, if the builder tells it.
    overhead_bytes: int = 0  # What loading takes from the device beyond those two.


class Engine(Protocol):
    device_bytes: int | None

    def infer(self, feeds: Tensors) -> Mapping[str, Tensors]:
        """The outputs by name, for each set of kernels that may serve this shape ('' if only one)."""

    def close(self) -> None:
        """Frees what it holds, and saves what it has to add to the shared cache."""

    def time(self, feeds: Tensors, repeats: int) -> list[float]:
        """Milliseconds for each of `repeats` warm runs, without copies to and from the device."""


class Backend(Protocol):
    """An adapter module defines `backend(task: Task) -> Backend`. Failures raise Refusal."""

    def capabilities(self) -> Capabilities:
        """Raises UsageError for an option value that it does not know."""

    def parse(self, model: Path) -> Any:
        """Reads the model. Whatever fails here fails for every profile."""

    def check_shapes(self, network: Any, ranges: Mapping[str, InputRange]) -> None:
        """Refuses if `build` would refuse the opt shapes as invalid, at a fraction of the cost."""

    def build(self, network: Any, ranges: Mapping[str, InputRange], engine: Path) -> Built:
        """Writes one file, from which `load` works in any process.

        A long build may touch `engine.with_suffix(".progress")` to show that it does not hang.
        """

    def load(self, engine: Path) -> Engine:
        """A fresh context, which owes nothing to any that was loaded before."""


@dataclass(frozen=True)
class Contents:
    """What an engine file holds: its tensors' shapes, with -1 where they vary, and its profiles."""

    inputs: Mapping[str, Shape]
    outputs: Mapping[str, Shape]
    profiles: tuple[Mapping[str, InputRange], ...]
    types: Mapping[str, str] = field(default_factory=dict)  # By numpy's names. They may not be the model's.


class JointEngine(Engine, Protocol):
    def use(self, profile: int, context: int) -> None:
        """Later calls go to this profile, on this context. Other contexts stay alive."""


class JoiningBackend(Backend, Protocol):
    """One whose engines can hold several profiles."""

    def build_joint(
        self, network: Any, profiles: Sequence[Mapping[str, InputRange]], engine: Path
    ) -> Built: ...

    def contents(self, engine: Path) -> Contents:
        """Of a file that may have been built elsewhere."""
