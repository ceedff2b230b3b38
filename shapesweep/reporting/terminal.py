"""Paragraphs and columns for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

WIDTH = 110


def wrapped(text: str, indent: str = "", lines: int | None = None, hanging: str = "  ") -> str:
    """Paths and options are never broken, so that they can be pasted."""
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        max_lines=lines,
        placeholder=" ...",
        break_long_words=False,
        break_on_hyphens=False,
    )


def columns(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
