"""Gives rows of the grid to the cores that are idle while a fault of call order is run down."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from shapesweep.shapes.profiles import Point, Profile


class Backfill:
    """Runs up to `width` rows at once, from `start` until it is closed. Closing waits for those under way."""

    def __init__(self, run: Callable[[Profile], None], rows: Sequence[Profile], width: int) -> None:
        self._run, self._rows = run, rows if width > 0 else ()
        self._threads = ThreadPoolExecutor(max(width, 1))
        self._started: list[Future[None]] = []

    def start(self, spoiler: Point) -> None:
        """Opt is a row's first call. Rows that begin at the `spoiler` or at their minimum may only repeat the fault."""
        rows, self._rows = self._rows, ()
        wanted = (each for each in rows if each.opt not in (spoiler, each.min))
        self._started += [self._threads.submit(self._run, each) for each in wanted]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for each in self._started:
            if not each.cancelled():
                each.result()
