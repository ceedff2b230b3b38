"""The calls made on one engine, each with the rulings on its outputs, by shape and by context."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from shapesweep.judge.gates import FAILING, PROBE_STATUSES, Gate, Ruling, gravity
from shapesweep.shapes.profiles import Point, Profile
from shapesweep.store.statuses import Status
from shapesweep.store.trials import Attempt, Call, Calls, Measurement, Probe


@dataclass(slots=True, eq=False)
class Seen:
    """One call. `probe` holds each output's worst set of kernels, in the order of `rulings`, and `raw` holds all.

    It was call number `index` of its `context`. `cached` says that the context shared kernels with other trials.
    """

    call: Call
    probe: Probe
    raw: Probe
    rulings: tuple[Ruling, ...]
    status: Status
    context: list[Seen]
    index: int
    cached: bool

    @property
    def history(self) -> Calls:
        """The calls on its context, up to and with this one."""
        return tuple(each.call for each in self.context[: self.index + 1])

    @property
    def outputs(self) -> Iterator[tuple[Measurement, Ruling]]:
        return zip(self.probe.measurements, self.rulings, strict=True)

    @property
    def doubtful(self) -> bool:
        wrong = [each for each in self.rulings if each.status == "inaccurate"]
        return bool(wrong) and not self.probe.failure and all(each.doubtful for each in wrong)

    @property
    def failed_outright(self) -> bool:
        return self.status in FAILING and not self.doubtful

    @property
    def worst(self) -> tuple[Measurement, Ruling]:
        return max(self.outputs, key=lambda pair: gravity(*pair))


class Evidence:
    """On a `stateless` engine no call can affect another, so each counts as the first of a context."""

    def __init__(
        self, gate: Gate, profile: Profile, stateless: bool, attempts: Iterable[Attempt] = ()
    ) -> None:
        self.gate, self.profile, self.stateless = gate, profile, stateless
        self.shapes: dict[Point, list[Seen]] = defaultdict(list)
        self.calls: list[Seen] = []
        self.contexts: dict[tuple[int, int], list[Seen]] = defaultdict(list)
        for number, attempt in enumerate(attempts):
            for probe in attempt.probes:
                self.add(probe, attempt.cached, number)

    def add(self, probe: Probe, cached: bool = False, attempt: int = 0) -> Seen:
        worst = self.gate.worst(probe.measurements)
        rulings = tuple(ruling for _, ruling in worst.values())
        shown = probe
        if len(worst) < len(probe.measurements):
            shown = replace(probe, measurements=tuple(found for found, _ in worst.values()))
        if rulings and not probe.failure:
            status = min((each.status for each in rulings), key=PROBE_STATUSES.index)
        else:
            status = self.gate.probe_status(probe)
        reached = bool(probe.measurements or probe.failure)
        context = self.contexts[attempt, probe.sequence] if reached and not self.stateless else []
        seen = Seen(
            Call(probe.point, probe.case), shown, probe, rulings, status, context, len(context), cached
        )
        context.append(seen)
        self.shapes[probe.point].append(seen)
        self.calls.append(seen)
        return seen

    def of(self, call: Call) -> list[Seen]:
        """Each time that this call was made."""
        return [each for each in self.shapes.get(call.point, ()) if each.call == call]
