"""What the parent and the worker that cuts the model say to each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from shapesweep.inputs.data import Recipe
from shapesweep.repair.services.branches import Edit
from shapesweep.shapes.profiles import InputRange, Point, Profile
from shapesweep.store.sweeps import Yardstick
from shapesweep.store.trials import Calls


@dataclass(frozen=True)
class Scene:
    """Where a failure happened. `point` and `case` give the data, and `runs` says that the engine must run.

    `converts` says that the model is rewritten to `precision` before it is built.
    """

    model: Path
    recipe: Recipe
    profile: Profile
    point: Point
    case: str
    runs: bool
    precision: str
    converts: bool
    yardstick: Yardstick
    before: Calls = ()  # The calls that the context must have made first.


@dataclass(frozen=True)
class Piece:
    """Some nodes of the main graph, as it is after `edits`."""

    nodes: tuple[str, ...]
    edits: tuple[Edit, ...] = ()


@dataclass(frozen=True)
class Cut:
    """A piece on disk, ready to build. `nodes` are all that it holds, with those that had to come along.

    `reference` is its stored reference run, if it has one.
    """

    model: Path
    nodes: tuple[str, ...]
    ranges: Mapping[str, InputRange]
    reference: Path | None
    batch: int
    before: tuple[Path, ...] = ()  # The stored inputs of the earlier calls.


@dataclass(frozen=True)
class Overflow:
    """A tensor that is too large for fp16 though its node's inputs are not, and that spoils an output.

    `region` is that node and those that read a value which is still too large.
    """

    node: str
    tensor: str
    peak: float
    region: tuple[str, ...]
