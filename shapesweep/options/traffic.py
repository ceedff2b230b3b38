"""How often each shape is served, from a table of counts or a log of requests."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from shapesweep.errors import UsageError
from shapesweep.options.textfiles import read_text
from shapesweep.shapes import text
from shapesweep.shapes.axes import Signature

Rows = Iterator[tuple[int, dict[str, Any]]]  # Each with its line, and its names in lower case.
# Counts by another name must not pass for a log of single requests.
_COUNTS = re.compile(
    r"n|cnt|counts|weight|share|percent|freq(uency)?|qty|quantity|total"
    r"|(n|num|total)?[ _]?(requests|calls|hits|occurrences)|request[ _]?count|count\W.*"
)
_NOT_WHOLE = "is not plainly a whole number. Write it in digits alone."


def read_traffic(
    path: Path, signature: Signature, untied: Counter[str] | None = None
) -> tuple[tuple[int, ...], ...]:
    """The shapes of a CSV or JSON Lines file in order of size, each as its sizes and then its count.

    A row has a `shape` or a size for each axis, and is one request unless it has a `count`. Rows that break a tie
    go into `untied`.
    """
    content, untied = read_text(path), Counter() if untied is None else untied
    is_json = re.match(r"(\s*#.*\n)*\s*{", content)
    rows = _json_rows(path, content) if is_json else _csv_rows(path, content, signature)
    counts: Counter[tuple[int, ...]] = Counter()
    axes = set(map(str.lower, signature.all_axes))
    for number, row in rows:
        try:
            if "count" not in row and (other := next(filter(_COUNTS.fullmatch, row.keys() - axes), None)):
                raise UsageError(
                    f"`{other}` may be a count. Name it `count` if it is, and otherwise drop it."
                )
            if "shape" in row:
                sizes = signature.read(text.resolve(row["shape"], signature))
            else:
                sizes = {
                    axis: _whole(row[axis.lower()]) for axis in signature.all_axes if axis.lower() in row
                }
            if missing := [axis for axis in signature.axes if axis not in sizes]:
                raise UsageError(f"it gives no size for axis '{missing[0]}', by that name or in a `shape`.")
            point, count = signature.point(sizes), _whole(row.get("count", 1))
        except UsageError as problem:
            raise UsageError(f"{path}, line {number}: {problem}") from None
        if sizes.items() <= signature.sizes(point).items():
            counts[point] += count
        else:
            untied[" ".join(f"{signature.labels[axis]}={size}" for axis, size in sizes.items())] += count
    if not +counts and not untied:
        raise UsageError(f"{path} lists no traffic.")
    return tuple((*point, count) for point, count in sorted(counts.items()) if count)


def _json_rows(path: Path, content: str) -> Rows:
    for number, line in enumerate(content.split("\n"), 1):
        try:
            if line.strip() and not line.lstrip().startswith("#"):
                yield number, {name.lower(): value for name, value in json.loads(line).items()}
        except (ValueError, AttributeError):
            raise UsageError(f"{path}, line {number}: it is not one whole JSON object.") from None


def _records(
    path: Path, content: str, delimiter: str, strict: bool, number: int = 1
) -> Iterator[tuple[int, list[str]]]:
    """From line `number` on, each with its first line. Unless `strict`, an open quote swallows the rest."""
    lines, first = io.StringIO(content).readlines()[number - 1 :], number
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, [cell.strip() for cell in cells]
            number = reader.line_num + first
    except csv.Error as error:
        if strict:
            raise UsageError(f"{path}, line {number}: it is not CSV, so check its quotes: {error}.") from None


def _csv_rows(path: Path, content: str, signature: Signature) -> Rows:
    """The header is the first row that names the columns, with whichever delimiter makes it do so."""
    axes = [axis.lower() for axis in signature.axes]
    for delimiter in ",;\t|":
        for start, header in _records(path, content.lower(), delimiter, strict=False):
            used = ["shape"] if "shape" in header else axes or ["count"]
            if set(used) <= set(header) and not header[0].startswith("# "):
                return _table(path, content, delimiter, start, header, [*used, "count"])
    raise UsageError(
        f"{path} needs a header with `shape` or the axes: {', '.join(signature.axes)}. "
        "JSON Lines needs an object on every line."
    )


def _table(path: Path, content: str, delimiter: str, start: int, header: list[str], used: list[str]) -> Rows:
    if twice := [name for name in used if header.count(name) > 1]:
        raise UsageError(f"{path} has more than one column `{twice[0]}`.")
    for number, cells in _records(path, content, delimiter, strict=True, number=start):
        # In a column of labels, `#12` is a label.
        labelled = header[0] not in used and len(cells) == len(header) and not cells[0].startswith("# ")
        if (_is_comment(cells) and not labelled) or list(map(str.lower, cells)) == header:
            continue
        row = dict(zip(header, cells + [""] * len(header), strict=False))
        where = f"{path}, line {number}"
        if any(cells[len(header) :]):
            raise UsageError(f"{where}: it has more cells than the header. Quote any cell that holds commas.")
        for cell in (row.get(name, "") for name in used):
            if cell.startswith("#"):
                raise UsageError(
                    f"{where}: '{cell}' is a spreadsheet's error. Mend the cell, or delete the row."
                )
            if delimiter == ";" and re.fullmatch(r"\+?[0-9]+,000", cell):  # The comma may be a decimal one.
                raise UsageError(f"{where}: '{cell}' {_NOT_WHOLE}")
        yield number, row


def _is_comment(cells: list[str]) -> bool:
    """A spreadsheet's errors start with `#` too: `#DIV/0!`, `#NV` in German, `###` in a narrow column."""
    error = re.fullmatch(r"#[^\s\d]\S*", cells[0]) and cells[0] == cells[0].upper() and len(cells) > 1
    return cells[0].startswith("#") and not error


def _whole(given: object) -> int:
    """`1.200` is refused: it is a thousand times larger in Berlin than in Boston."""
    cell = str(given)
    if re.fullmatch(r"\+?[0-9]{1,20}([.,][0-9]+)?[eE][-+]?[0-9]{1,2}", cell):
        value = Decimal(cell.replace(",", "."))
        if value == int(value):
            return int(value)
    found = re.fullmatch(r"\+?([0-9]{1,20}|[1-9][0-9]{0,2}([, '\u202f][0-9]{3})+)([.,]00?)?", cell)
    if found:
        return int(re.sub(r"\D", "", found[1]))
    raise UsageError(f"'{cell}' {_NOT_WHOLE}")
