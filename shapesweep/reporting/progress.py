"""Progress on stderr: one line that is redrawn on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import shutil
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from shapesweep.shapes.text import counted, printable

_RECENT = 8


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


class Progress:
    """`at_once` is how many units can run side by side. Safe to use from many threads. Close it when done."""

    def __init__(self, shown: bool, unit: str = "trial") -> None:
        self.at_once = 1
        self._shown, self._unit, self._terminal = shown, unit, shown and sys.stderr.isatty()
        self._activity, self._begun = "starting", time.monotonic()
        self._planned = self._finished = 0
        self._running: list[tuple[str, float]] = []  # What, and since when.
        self._seconds: dict[str, list[float]] = {}
        self._lock, self._closed = threading.RLock(), threading.Event()
        if shown:
            threading.Thread(target=self._tick, daemon=True).start()

    def say(self, activity: str) -> None:
        self._activity = activity

    def count(self, planned: int, finished: int) -> None:
        with self._lock:
            self._planned += planned
            self._finished += finished

    @contextmanager
    def running(self, what: str) -> Iterator[None]:
        begun = time.monotonic()
        with self._lock:
            self._running.append((what, begun))
        try:
            yield
        finally:
            with self._lock:
                self._running.remove((what, begun))
                self._seconds.setdefault(what, []).append(time.monotonic() - begun)

    def status(self) -> str:
        with self._lock:
            kinds = Counter(what for what, _ in self._running)
            doing = [what if count == 1 else f"{what} ({count})" for what, count in kinds.items()]
            parts = (
                [f"{self._finished} of {counted(self._planned, self._unit)} done"] if self._planned else []
            )
            parts.append(", ".join(doing) or self._activity)
            if self._seconds and self._finished < self._planned and (left := self._seconds_left()) >= 1:
                parts.append(f"about {duration(left)} left")
        return f"[{duration(time.monotonic() - self._begun)}] {'; '.join(parts)}"

    def _seconds_left(self) -> float:
        """A confirmation takes far longer than a row of the grid. What waits is taken to be like what runs."""
        usual = {what: statistics.median(seen[-_RECENT:]) for what, seen in self._seconds.items()}
        alike = max([usual[what] for what, _ in self._running if what in usual] or usual.values())
        work = [max(begun + usual.get(what, alike) - time.monotonic(), 0) for what, begun in self._running]
        work += [alike] * (self._planned - self._finished - len(work))
        return max(*work, sum(work) / self.at_once)

    def tell(self, line: str) -> None:
        """A line that stays."""
        self._write(f"{printable(line)}\n")

    def _write(self, text: str) -> None:
        with self._lock:
            if self._shown and not self._closed.is_set():
                print("\r\x1b[K" * self._terminal + text, end="", file=sys.stderr, flush=True)

    def _tick(self) -> None:
        # A log gets a line every 10 s at first, and fewer as the hours pass.
        while not self._closed.wait(
            0.2 if self._terminal else max(10, (time.monotonic() - self._begun) / 10)
        ):
            line = printable(self.status())
            self._write(line[: shutil.get_terminal_size().columns - 1] if self._terminal else f"{line}\n")

    def close(self) -> None:
        self.say("finished" if self._finished == self._planned else "stopped")
        with self._lock:
            self._seconds.clear()  # No time is left.
        self._write(f"{self.status()}\n" if self._planned and not self._terminal else "")
        self._closed.set()
