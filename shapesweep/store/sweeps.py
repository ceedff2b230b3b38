"""What a sweep was asked, and what it learned besides its trials."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shapesweep.shapes.axes import Signature, Tensor
from shapesweep.shapes.profiles import Point
from shapesweep.shapes.rules import Demand, Envelope, Rule
from shapesweep.store.trials import Attempt, Measurement

# Raise it when a change to the input data, the metrics or the probing makes journalled results stale.
METHOD = 5


@dataclass(frozen=True)
class Yardstick:
    """The `precision` whose fixed gate applies, and the `arithmetic` whose noise is measured.

    The nodes with the labels in `kept` compute in fp32 all the same. With `tails`, many more runs also find the
    elements whose error grows faster than the rounding does.
    """

    precision: str
    arithmetic: str
    kept: tuple[str, ...] = ()
    tails: bool = False


@dataclass(frozen=True)
class Cost:
    """What rounding does to one output, over a few shapes. `most` is its largest error, if any could be told.

    The least of each measure is what other shapes may borrow. `blind` says why no shape proved anything.
    """

    output: str
    most: float | None = None
    least_error: float = 0.0
    least_peak: float = 0.0
    least_spread: float = 0.0
    blind: str = ""


@dataclass(frozen=True)
class Rounding:
    """A precision on the reference alone. `converted` measures the rewritten model, unless it is `unchecked`."""

    costs: tuple[Cost, ...] = ()
    converted: tuple[Measurement, ...] = ()
    unchecked: str = ""


@dataclass(frozen=True)
class Lane:
    """One precision on one backend.

    `judged_as` is the precision whose gate applies, `typing` is `strong` or `weak`, and `cannot_run`
    says why its engines are only built.
    """

    backend: str
    precision: str
    version: str
    judged_as: str
    typing: str
    target: str = ""
    gpu: str = ""
    driver: str = ""
    cannot_run: str = ""
    has_limits: bool = False
    converted: str = ""  # The rewritten model that was built, relative to the run folder.
    arithmetic: str = ""  # Empty in a run of release 0.1.
    kept_in_fp32: tuple[str, ...] = ()  # The labels of nodes, in an fp16 model.
    stateless: bool = False
    caches: bool = False
    ignores_profiles: bool = False
    kernels: bool = False  # --specialization chooses among kinds of kernels.
    unasked: bool = False  # It is swept for information, and decides nothing unless it is named.

    @property
    def name(self) -> str:
        return f"{self.precision} on {self.backend}"

    @property
    def yardstick(self) -> Yardstick:
        return Yardstick(
            self.judged_as,
            self.arithmetic or self.judged_as.partition("-")[0].replace("fp32", "tf32"),
            self.kept_in_fp32,
        )


@dataclass(frozen=True)
class Tolerances:
    """The user's gates: one for all, and others by output name or wildcard. `ignored` are not judged."""

    default: float | None = None
    outputs: Mapping[str, float] | None = None
    ignored: tuple[str, ...] = ()
    atol: float = 0.0


@dataclass(frozen=True)
class Data:
    """All that a sweep's inputs depend on. `samples` is a digest of the user's, if any were given."""

    seed: int = 0
    ranges: Mapping[str, tuple[float, ...]] | None = None
    values: Mapping[str, tuple[float, ...]] | None = None
    samples: str = ""


@dataclass(frozen=True)
class Plan:
    """Opens a sweep in the journal. Sweeps with the same `id` are one sweep, resumed.

    `options` are the keywords of `run` that would repeat it. `nodes` maps the names that a compiler may
    mention to the node they belong to.
    """

    id: str
    model: str
    digest: str
    signature: Signature
    envelope: Envelope
    lanes: tuple[Lane, ...]
    model_rule: Rule | None
    builder_rules: Mapping[str, Rule]
    tolerances: Tolerances
    options: Mapping[str, Any]
    environment: Mapping[str, str]
    source: str = ""  # The absolute path of the file that was built, which `digest` is of.
    # The precision that the model already had, which is then the only one.
    native: str | None = field(default=None, metadata={"stored": "held"})
    outputs: tuple[str, ...] = ()
    nodes: Mapping[str, str] | None = None
    notes: tuple[str, ...] = ()
    traffic: tuple[tuple[int, ...], ...] = ()  # A point's sizes, then its count.
    ranges: Mapping[str, tuple[float, ...]] | None = None  # Chosen for images, so that the outputs respond.
    roundings: Mapping[str, Rounding] | None = None  # By the name of the lane.
    flag_rules: Mapping[str, Rule] | None = None  # By setting of the flags, where the shapes depend on it.
    idle_branches: tuple[str, ...] = ()
    not_swept: Mapping[str, str] | None = None  # Why, for each precision that a backend lacks.
    original: str = ""  # The absolute path of the model before --rewrite.
    original_digest: str = ""
    untied_traffic: Mapping[str, int] | None = None  # The counts of the rows that break a tie.
    output_tensors: tuple[Tensor, ...] = ()
    data: Data = Data()
    settings: str = ""  # Covers the build options, the ties and the reference.
    files: Mapping[str, str] | None = None  # The SHA-256 of each file that the verdicts speak of.
    method: int = 0
    rows_independent: bool = False  # Each row of the outputs depends on that row of the inputs alone.
    io_bytes: Demand | None = None  # Its sides are the bytes of the inputs, and of the outputs.
    sized_outputs: tuple[str, ...] = ()  # Those whose shapes follow from the axes, whatever the data.
    memory_limit: int | None = None
    assumed: tuple[str, ...] = ()  # The axes whose minimum we chose.
    barriers: tuple[str, ...] = ()  # Inner tensors that are outputs, so that nothing fuses across them.
    warm_up: Point | None = None  # The first call on every context.
    moved: float | None = None  # The model's own relative error against --reference-model.
    settings_of_profiles: tuple[str, ...] = ()  # The values that each --profile fixes.
    fixed_flags: str = ""  # The flags that --value fixes for all of them.
    one_sided: tuple[str, ...] = ()  # The comparisons on inputs that never came out both ways.
    sampled: str = ""  # Why the model's rule needed sampling.

    @property
    def current(self) -> bool:
        """Whether its engines were probed as this release probes them."""
        return self.method >= METHOD

    @cached_property
    def requests(self) -> dict[Point, int]:
        """The traffic's count at each point, the busiest first."""
        return {row[:-1]: row[-1] for row in sorted(self.traffic, key=lambda row: -row[-1])}

    def tensor_bytes(self, point: Point) -> tuple[int, int]:
        """Of the inputs, and of the outputs as far as the graph tells."""
        if self.io_bytes is None:
            return 0, 0
        values = self.io_bytes.values(self.signature.sizes(point))
        return values[self.io_bytes.sides[0]], max(values[self.io_bytes.sides[1]], 0)

    def values_of(self, place: int) -> str:
        """What the --profile at this place fixes."""
        return "".join(self.settings_of_profiles[place:][:1])

    def rounding(self, lane: Lane) -> Rounding | None:
        return (self.roundings or {}).get(lane.name)

    def rules(self, backend: str) -> tuple[Rule | None, Rule | None]:
        """The model's, and that of this backend's builder."""
        return self.model_rule, self.builder_rules.get(backend)

    def lane(self, backend: str, precision: str) -> Lane:
        return next(lane for lane in self.lanes if (lane.backend, lane.precision) == (backend, precision))


@dataclass
class History:
    """The latest sweep of a run folder. `undone` is None until it has ended, then says what was left.

    `earlier` are the model's other trials, from other sweeps and from `ship`, each with the plan to judge it by.
    """

    plan: Plan
    attempts: dict[str, list[Attempt]] = field(default_factory=dict)
    undone: tuple[str, ...] | None = None
    stamp: tuple[int, ...] | None = None  # Of the journal, as it was then.
    earlier: list[tuple[Plan, list[Attempt]]] = field(default_factory=list)
