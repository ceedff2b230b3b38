"""Numbers as programs print them: printf loops, numpy and torch, CSV, JSON and trtexec's dump."""

from __future__ import annotations

import itertools
import json
import re
import statistics
from collections.abc import Iterator, Sequence

from shapesweep.errors import UsageError

_NUMBER = re.compile(
    r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)", re.IGNORECASE | re.ASCII
)
_COMMA_NUMBER = re.compile(r"[-+]?(?:\d+(?:,\d+)?(?:e[-+]?\d+)?|nan|inf)", re.IGNORECASE | re.ASCII)
_LOG_PREFIX = re.compile(r"^\s*(?:\[[^\]]*\d:\d\d:\d\d[^\]]*\]\s*)?(?:\[(?:[A-Z]|TRT|INFO|info)\]\s*)*")
_DRESSING = re.compile(
    r"\b(?:dtype|device|grad_fn|requires_grad)=[^,)\s]+|\bshape\s*[=:]\s*[(\[][\d,x ]*[)\]]"
    r"|\b(?:tensor|array|np\.\w+)(?=\()|\w*(?:\[[\d, ]+\])+\s*[:=]|\(ind\)|(?<=\d)f\b"
)
_BRACKETED = re.compile(r'(?:^|[,;\t"])(\(\d[\d,]*\.\d+\))')  # As spreadsheets write negatives.
_COMMENTS = ("# ", "//")
_LEAST_DIGITS = 3  # Numbers with fewer significant digits are more likely exact than rounded.
_SPELLINGS = {
    "true": "1",
    "false": "0",
    "1.#inf": "inf",
    "-1.#inf": "-inf",
    "1.#qnan": "nan",
    "-1.#ind": "nan",
}

Rows = list[list[str]]


def decoded(data: bytes) -> str | None:
    """None for bytes that are not UTF-8 text."""
    try:
        text = re.sub(r"\x1b\[[\d;]*m", "", data.decode("utf-8-sig")).rstrip("\x1a")
    except UnicodeDecodeError:
        return None
    return None if re.search(r"[\x00-\x08\x0e-\x1f\x7f]", text) else text


def readings(text: str, names: Sequence[str]) -> dict[str, list[list[str]]]:
    """The numbers after each of these names, and under '' those after none.

    Each has one or more readings, for the caller to choose among by count: a comma may be a decimal
    mark, and a table may have an index. Raises UsageError for a line that is only partly numbers.
    """
    found = {}
    for name, lines in _sections(_from_json(text, names), names).items():
        ways = [_rows(lines, decimal_comma=False)]
        if not any("." in line for _, line in lines if not _is_title(_words(line, False))):
            ways.insert(0, _rows(lines, decimal_comma=True))
        if tables := [each for rows in ways if rows for each in _without_indices(rows)]:
            found[name] = [[word for row in table for word in row] for table in tables]
    return found


def _from_json(text: str, names: Sequence[str]) -> str:
    """JSON by output name, or trtexec's --exportOutput, as labelled lines. Other text stays as it is."""
    try:
        data = json.loads(text, parse_float=str) if '"' in text[:200] else None
    except (ValueError, RecursionError):
        return text
    if isinstance(data, list) and all(isinstance(e, dict) and {"name", "values"} <= e.keys() for e in data):
        data = {str(each["name"]): each["values"] for each in data}
    if isinstance(data, dict) and data.keys() & set(names):
        return "\n".join(f"{name}: {json.dumps(data[name])}" for name in names if name in data)
    return text


def _sections(text: str, names: Sequence[str]) -> dict[str, list[tuple[int, str]]]:
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    heading = re.compile(rf"(?<![\w.])({choices})(?![\w.])")
    sections: dict[str, list[tuple[int, str]]] = {}
    current = ""
    for number, line in _labelled(text.replace("\u2212", "-"), heading.pattern):
        line = _LOG_PREFIX.sub("", line)
        bare = _DRESSING.sub(" ", line)
        label = line[: max(line.rfind(":"), line.rfind("="), 0)]
        found = heading.search(label) or (heading.search(line) if _is_title(_words(bare, False)) else None)
        # Outputs may be called "495", and such a name must be set off from the values.
        if found and (
            not _NUMBER.fullmatch(found[1]) or (line.strip().startswith(f"{found[1]}:") and len(found[1]) > 2)
        ):
            current = found[1]
        if not line.lstrip().startswith(_COMMENTS):
            sections.setdefault(current, []).append((number, re.split("[:=]", bare)[-1]))
    return sections


def _labelled(text: str, name: str) -> Iterator[tuple[int, str]]:
    """Numbered lines, cut where another label follows an output's values, as in a printed dict."""
    label = re.compile(rf"""{name}['"]?\s*[:=]""")
    other = re.compile(
        r"""[-+\de\s\[(]*\.[-+\d.e\s,;\[\]()]*\s(?=['"]?[a-z_][\w ]*['"]?[:=])""", re.IGNORECASE
    )
    for number, line in enumerate(text.splitlines(), 1):
        labels = [] if line.lstrip().startswith(_COMMENTS) else list(label.finditer(line))
        # A printed array may end on the line on which the next one starts.
        later = (
            labels[1:] if labels and not re.search(r"[\])],\s*['\"]$", line[: labels[0].start()]) else labels
        )
        cuts = {each.start() for each in later if not _NUMBER.fullmatch(each[1])}
        cuts.update(found.end() for each in labels if (found := other.match(line, each.end())))
        for start, end in itertools.pairwise([0, *sorted(cuts), len(line)]):
            yield number, line[start:end]


def _words(line: str, decimal_comma: bool) -> list[str]:
    words = re.findall(r"""[^\s;|\[\](){}"']+""" if decimal_comma else r"""[^\s,;|\[\](){}"']+""", line)
    return [_SPELLINGS.get(word.lower(), word) for word in words]


def _is_title(words: Sequence[str]) -> bool:
    return not any("." in word and _NUMBER.fullmatch(word) for word in words[:1]) and 2 * sum(
        bool(_NUMBER.fullmatch(word)) for word in words
    ) <= len(words)


def _rows(lines: Sequence[tuple[int, str]], decimal_comma: bool) -> Rows:
    """With a decimal comma, no rows unless every number can be read so."""
    rows = []
    for number, line in lines:
        words = _words(line, False)
        if ("..." in words or "\u2026" in words) and all(
            _NUMBER.fullmatch(w) or w in "...\u2026" for w in words
        ):
            raise UsageError(f"line {number} leaves values out with '...'. Print them all, or save a .npy.")
        if _is_title(words):
            continue
        if odd := next((word for word in words if not _NUMBER.fullmatch(word)), None):
            raise UsageError(f"line {number} has '{odd[:40]}' among its numbers.")
        if bracketed := _BRACKETED.search(line):
            raise UsageError(f"line {number} has '{bracketed[1]}', which may be negative. Use a minus sign.")
        if decimal_comma:
            words = _words(line, True)
            if not all(map(_COMMA_NUMBER.fullmatch, words)):
                return []
        rows.append([word.replace(",", ".") for word in words])
    return rows


def _without_indices(rows: Rows) -> Iterator[Rows]:
    """Without a header or a first column that merely counts, if there is one; then as they are."""

    def counts(words: Sequence[str]) -> bool:
        return len(words) > 0 and any(
            list(words) == [str(i + start) for i in range(len(words))] for start in (0, 1)
        )

    for body in ([rows[1:]] if len(rows) > 1 and counts(rows[0]) else []) + [rows]:
        if all(len(row) > 1 for row in body) and counts([row[0] for row in body]):
            yield [row[1:] for row in body]
        yield body


def finest_step(numbers: Sequence[str]) -> float:
    """The unit of the finest decimal place, or 0. Formats such as %g drop trailing zeros, so no other tells."""
    places = 0
    for number in numbers:
        mantissa, _, exponent = number.lower().partition("e")
        if "." in mantissa:
            places = max(places, len(mantissa.partition(".")[2]) - int(exponent[:6] or 0))
    return 10.0 ** -min(places, 300) if places else 0.0


def significant_digits(numbers: Sequence[str]) -> int:
    """How many a format such as %.3g or %.2e kept. 0 unless most numbers show all of them."""
    mantissas = (re.sub(r"e.*|\D", "", number.lower()).lstrip("0") for number in numbers)
    counts = [len(each) for each in mantissas if each]
    if not counts or not any("." in number for number in numbers):
        return 0
    return max(counts) if statistics.median(counts) == max(counts) >= _LEAST_DIGITS else 0
