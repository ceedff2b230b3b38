"""The trial and probe tables, with the same types whether or not they have rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import pandas as pd

from shapesweep.analysis.findings import Findings
from shapesweep.judge.gates import FAILING
from shapesweep.judge.trials import Trial
from shapesweep.measure.metrics import needed
from shapesweep.shapes import text
from shapesweep.shapes.axes import Signature
from shapesweep.store.trials import Measurement

_ENDS = ("min", "opt", "max")


def _typed(**names: str) -> dict[str, str]:
    return {name: kind for kind, listed in names.items() for name in listed.split()}


_TRIAL_HEAD = _typed(string="trial backend backend_version gpu precision min opt max")
_TRIAL_TAIL = {
    **_typed(string="status stage cause node message signal", float64="build_s"),
    **_typed(Int64="engine_bytes device_bytes shapes_tested shapes_failed", float64="worst_error"),
    **_typed(string="worst_shape log warning typing mode host engine", float64="tolerance_needed latency_ms"),
    **_typed(bool="flaky recommended"),
    **_typed(float64="noise", bool="confirmed", Int64="weights_bytes memory_bytes"),
}
_PROBE_HEAD = _typed(string="trial backend precision shape")
_PROBE_TAIL = {
    **_typed(string="output status", float64="error max_abs cosine", Int64="nonfinite"),
    **_typed(float64="latency_ms latency_p95_ms peak_error tolerance tolerance_needed top1"),
    **_typed(string="case kernels message", bool="rows_matched"),
    **_typed(float64="noise excess", string="channel", Int64="sequence"),
}


_BATCH = 10_000
Row = tuple[Any, ...]


class Table:
    """Rows that are made on demand, so that a large run is never in memory twice. None is an empty cell."""

    def __init__(self, columns: Mapping[str, str], rows: Callable[[], Iterable[Row]]) -> None:
        self.columns, self._rows = columns, rows

    @cached_property
    def schema(self) -> Any:
        import pyarrow as pa  # Late, so that a broken install costs only the Parquet files.

        empty = pd.DataFrame({name: pd.Series([], dtype=kind) for name, kind in self.columns.items()})
        return pa.Schema.from_pandas(empty, preserve_index=False)

    def batches(self) -> Iterator[list[Row]]:
        rows = iter(self._rows())
        return iter(lambda: list(itertools.islice(rows, _BATCH)), [])

    def arrow(self, rows: list[Row]) -> Any:
        import pyarrow as pa

        return pa.record_batch(list(zip(*rows, strict=True)), schema=self.schema)

    def frame(self) -> pd.DataFrame:
        import pyarrow as pa

        return pa.Table.from_batches(map(self.arrow, self.batches()), self.schema).to_pandas()


def trials(findings: Findings) -> Table:
    axes = {f"{axis}_{end}": "Int64" for axis in findings.plan.signature.all_axes for end in _ENDS}
    columns = _TRIAL_HEAD | axes | _TRIAL_TAIL

    def row(trial: Trial) -> Row:
        cells = trial_row(findings, trial)
        return tuple(None if cells[name] == "" else cells[name] for name in columns)

    return Table(columns, lambda: map(row, findings.trials))


def trial_row(findings: Findings, trial: Trial) -> dict[str, Any]:
    signature, attempt, lane = findings.plan.signature, trial.attempt, trial.lane
    ends = zip(_ENDS, signature.extremes(trial.profile), strict=True)
    failed = trial.points(*FAILING)
    probe, worst = trial.worst or (None, None)
    broke = next((each for each, _ in trial.probes if each.failure), probe)
    at_opt = [each.median for point, each in trial.timings.items() if point == trial.profile.opt]
    return {
        "weights_bytes": attempt.weights_bytes,
        "memory_bytes": trial.memory,
        "trial": trial.id,
        "backend": lane.backend,
        "backend_version": lane.version,
        "gpu": attempt.gpu,
        "precision": lane.precision,
        **text.profile_texts(signature, trial.profile),
        **{f"{axis}_{end}": size for end, sizes in ends for axis, size in sizes.items()},
        **{
            name: getattr(trial, name)
            for name in ("status", "stage", "cause", "node", "message", "signal", "flaky")
        },
        **{
            name: getattr(attempt, name)
            for name in ("build_s", "engine_bytes", "device_bytes", "mode", "host")
        },
        "shapes_tested": len(failed) + len(trial.points("verified", "inconclusive", "ignored")),
        "shapes_failed": len(failed),
        "worst_error": worst and _error(worst),
        "worst_shape": broke and text.point_text(signature, broke.point),
        "tolerance_needed": worst and _needed(worst),
        "noise": worst and trial.gate.rule(worst).noise,
        "latency_ms": max(at_opt, default=None),
        "log": f"logs/{trial.id}.log",
        "warning": " | ".join(trial.inconsistent),
        "typing": lane.typing,
        "engine": attempt.engine if trial.id in findings.recommended else "",
        "recommended": trial.id in findings.recommended,
        "confirmed": not trial.failed and findings.is_confirmed(trial),
    }


def _error(measurement: Measurement) -> float | None:
    """An output of another shape has no error, and one with NaNs has no bound on it."""
    return None if measurement.wrong_shape else float("inf") if measurement.nonfinite else measurement.error


def _needed(measurement: Measurement) -> float | None:
    return None if measurement.wrong_shape or measurement.nonfinite else needed(measurement)


def probes(findings: Findings) -> Table:
    signature, taken = findings.plan.signature, _PROBE_HEAD.keys() | _PROBE_TAIL.keys()
    axes = {f"axis_{axis}" if axis in taken else axis: "Int64" for axis in signature.all_axes}
    return Table(
        _PROBE_HEAD | axes | _PROBE_TAIL,
        lambda: (row for trial in findings.trials for row in _probe_rows(signature, trial)),
    )


def _probe_rows(signature: Signature, trial: Trial) -> Iterator[Row]:
    """In the order of the columns above."""
    gate, head = trial.gate, (trial.id, trial.attempt.backend, trial.attempt.precision)
    shape = text.point_format(signature)
    for probe, status in trial.probes:
        sizes = list(map(signature.sizes(probe.point).get, signature.all_axes))
        where, timing = (*head, shape.format(*sizes), *sizes), (probe.latency_ms, probe.latency_p95_ms)
        case = probe.case or None
        if probe.failure or not probe.measurements:
            said = probe.failure.messages[0] if probe.failure else probe.invalid or probe.skipped
            yield (
                *where,
                None,
                status,
                *[None] * 4,
                *timing,
                *[None] * 4,
                case,
                None,
                said or None,
                False,
                *[None] * 3,
                probe.sequence,
            )
            continue
        for each in probe.measurements:
            ruling = gate.rule(each)
            own, blind = ruling.status, ruling.blind
            excused = own == "inaccurate" != status
            said = each.wrong_shape or (
                "it was right on fresh data" if excused else blind and f"the reference is {blind}"
            )
            errors = (_error(each), each.max_abs, each.cosine, each.nonfinite)
            limits = (each.peak, ruling.gate, _needed(each), each.top1)
            words = (case, each.kernels or None, said or None, each.matched)
            noise = (ruling.noise, None if ruling.noise is None else ruling.excess, each.channel or None)
            yield (
                *where,
                each.output,
                "inconclusive" if excused else own,
                *errors,
                *timing,
                *limits,
                *words,
                *noise,
                probe.sequence,
            )
