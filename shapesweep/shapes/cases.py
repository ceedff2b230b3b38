"""The names of a probe's data. A probe is a point and a case.

A case is a setting of the flags, as `use_cache=1`, or one of the user's samples, as `sample 3`. `unpadded` after the
flags asks for rows that are all whole, and `padded` for lengths of which none is. `arranged` after that asks for a
batch made of a few distinct rows, with a number for each pattern after the first.
Then `@` and an id may name the data of another sweep, and a last
suffix such as `#2` asks for fresh data of the same kind.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

SAMPLE = "sample "
UNPADDED, PADDED = "unpadded", "padded"
ARRANGED, POOLED_ROWS = "arranged", 3
REPEATED = 9  # The draw with which a sequence repeats a shape.
_KINDS = re.compile(rf"(?:^|,)(?:({UNPADDED}|{PADDED})(?:,{ARRANGED}[0-9]*)?|{ARRANGED}[0-9]*)$")


def redrawn(case: str, draw: int) -> str:
    return f"{split(case)[0]}#{draw}" if draw else split(case)[0]


def split(case: str) -> tuple[str, int]:
    """The case without its last suffix, and the number of the draw."""
    found = re.fullmatch(r"(.*)#([0-9]+)", case, re.DOTALL) if "#" in case else None
    return (found[1], int(found[2])) if found else (case, 0)


def source(case: str) -> tuple[str, str]:
    """The case as its own sweep called it, and the id of that sweep's data if it is another's."""
    found = re.fullmatch(r"(.*)@([0-9a-f]{12})(#[0-9]+)?", case, re.DOTALL) if "@" in case else None
    return (found[1] + (found[3] or ""), found[2]) if found else (case, "")


def with_source(case: str, data: str) -> str:
    own, draw = split(source(case)[0])
    return redrawn(f"{own}@{data}" if data else own, draw)


def with_padding(case: str, kind: str) -> str:
    return redrawn(_joined(flags(case), kind, pattern(case)), split(case)[1])


def _joined(flags: str, padding: str, pattern: int | None) -> str:
    rows = "" if pattern is None else f"{ARRANGED}{pattern or ''}"
    return ",".join(filter(None, (flags, padding, rows)))


def padding(case: str) -> str:
    """`unpadded` or `padded`, if it is either."""
    found = _KINDS.search(split(source(case)[0])[0])
    return (found and found[1]) or ""


def arranged(case: str, pattern: int = 0) -> str:
    return _joined(flags(case), "", pattern)


def pattern(case: str) -> int | None:
    """Of an arranged case."""
    found = re.fullmatch(rf"{ARRANGED}([0-9]*)", split(source(case)[0])[0].rpartition(",")[2])
    return int(found[1] or 0) if found else None


def pool_of(case: str) -> str | None:
    """For an arranged case, the one whose rows it takes."""
    own, data = source(case)
    plain = redrawn(_joined(flags(own), padding(own), None), split(own)[1])
    return None if pattern(case) is None else with_source(plain, data)


def flags(case: str) -> str:
    """Its setting of the flags. A sample brings its own."""
    own = split(source(case)[0])[0]
    return "" if own.startswith(SAMPLE) else _KINDS.sub("", own)


def of_values(given: Mapping[str, Sequence[float]]) -> str:
    return ",".join(f"{name}={'|'.join(f'{n:.15g}' for n in own)}" for name, own in given.items())


def fixed(case: str, names: Iterable[str]) -> dict[str, tuple[float, ...]]:
    return {name: own for name in names if (own := values(case, name))}


def values(case: str, name: str) -> tuple[float, ...]:
    """What it fixes an input to, if anything."""
    found = re.search(rf"(?:^|,){re.escape(name)}=([-+0-9.e|]+)(?:,|$)", case)
    return tuple(map(float, found[1].split("|"))) if found else ()
