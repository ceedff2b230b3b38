"""Two runs side by side on the terminal, in bounded length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from shapesweep.analysis.diffs import REGRESSIONS, Change, Differences, Row, lane_text
from shapesweep.judge.gates import FAILING
from shapesweep.reporting.terminal import columns, wrapped
from shapesweep.shapes.text import counted

_LINES = 5  # Of one remark or example.
_EXAMPLES = 3
_ROWS = 16
_REMARKS = 8
# What is counted, if anything, and what happened to it.
_HEADINGS = {
    "stopped_building": ("profile", "stopped building"),
    "started_failing": ("profile", "started failing"),
    "shape_failed": ("shape", "started failing"),
    "error_grew": ("shape", "lost accuracy"),
    "range_shrank": ("", "the safe range shrank"),
    "unchecked": ("", "accuracy is no longer checked"),
    "precision_lost": ("", "the precision is gone"),
    "started_building": ("profile", "started building"),
    "stopped_failing": ("profile", "stopped failing"),
    "shape_mended": ("shape", "stopped failing"),
    "error_fell": ("shape", "gained accuracy"),
    "range_grew": ("", "the safe range grew"),
    "checked": ("", "accuracy is now checked"),
}


def render(a: str, b: str, found: Differences) -> str:
    worse = [each for each in found.changes if each.kind in REGRESSIONS]
    better = [each for each in found.changes if each.kind not in REGRESSIONS]
    answer = counted(len(worse), "regression") if worse else "No regression"
    if found.not_compared and not worse:
        answer += " in what could be compared"
    if better:
        answer += f", and {len(better)} {'fix' if len(better) == 1 else 'fixes'}"
    profiles, shapes = (counted(found.compared[f"{noun}s"], noun) for noun in ("profile", "shape"))
    sections = {
        "Regressions": _changes(worse),
        "Fixes": _changes(better),
        "Not compared": _remarks(found.not_compared),
        **{f"Relative error, {name}": _table(rows) for name, rows in _by_lane(found.shapes).items()},
        "Environment": columns(
            [(name, x or "-", "->", y or "-") for name, (x, y) in found.environment.items()], "  "
        ),
        "Notes": _remarks(found.notes),
    }
    parts = [f"A: {a}\nB: {b}\n{answer}. Both runs tried {profiles} and ran {shapes}."]
    return "\n\n".join(parts + ["\n".join([title, *lines]) for title, lines in sections.items() if lines])


def _lane(each: Change | Row) -> str:
    return lane_text(each.precision, each.backend_a, each.backend_b)


def _by_lane(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[_lane(row)].append(row)
    return groups


def _more(left: int, indent: str) -> list[str]:
    return [f"{indent}and {left} more, which --json lists"] if left > 0 else []


def _remarks(remarks: Sequence[str]) -> list[str]:
    return [wrapped(each, "  ", _LINES) for each in remarks[:_REMARKS]] + _more(len(remarks) - _REMARKS, "  ")


def _changes(changes: Iterable[Change]) -> list[str]:
    groups = defaultdict(list)
    for change in changes:
        groups[_lane(change), change.kind].append(change)
    lines = []
    for (lane, kind), group in groups.items():
        noun, words = _HEADINGS[kind]
        lines.append(f"  {lane}: {counted(len(group), noun)} {words}" if noun else f"  {lane}: {words}")
        lines += [wrapped(f"{each.subject}: {each.message}", "    ", _LINES) for each in group[:_EXAMPLES]]
        lines += _more(len(group) - _EXAMPLES, "    ")
    return lines


def _table(rows: Sequence[Row]) -> list[str]:
    """In the order of the shapes. If there are too many, those that changed or are furthest off."""

    def interest(row: Row) -> tuple[bool, bool, bool, float]:
        failed = row.status_a in FAILING or row.status_b in FAILING
        return row.change in REGRESSIONS, bool(row.change), failed, max(row.error_a or 0, row.error_b or 0)

    kept = set(sorted(rows, key=interest, reverse=True)[:_ROWS])
    cells = [
        (row.shape, _cell(row.error_a, row.status_a), _cell(row.error_b, row.status_b), _arrow(row.change))
        for row in rows
        if row in kept
    ]
    return columns([("shape", "A", "B", ""), *cells], "  ") + _more(len(rows) - _ROWS, "  ")


def _arrow(change: str) -> str:
    return "worse" if change in REGRESSIONS else "better" if change else ""


def _cell(error: float | None, status: str) -> str:
    return status if error is None else f"{error:.1e}" if status == "verified" else f"{error:.1e} {status}"
