"""Progress on stderr: bars on a terminal, and anywhere else a line when something changes."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from tqdm import tqdm

from shapesweep.shapes.text import printable

_LINES = 5  # That one bar prints, off a terminal.


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


class Progress:
    """Safe to use from many threads."""

    def __init__(self, shown: bool) -> None:
        self.shown, self.terminal = shown, shown and sys.stderr.isatty()
        self._begun, self._said, self._told = time.monotonic(), "", set[str]()

    def say(self, activity: str) -> None:
        if activity != self._said:
            self._said = activity
            self.tell(f"[{duration(time.monotonic() - self._begun)}] {activity}")

    def tell(self, line: str) -> None:
        if self.shown:
            tqdm.write(printable(line), sys.stderr)

    def tell_once(self, line: str) -> None:
        if line not in self._told:
            self._told.add(line)
            self.tell(line)

    @contextmanager
    def bar(self, unit: str) -> Iterator[Bar]:
        """One with no `unit` shows nothing."""
        with closing(Bar(self, unit)) as bar:
            yield bar


class Bar:
    def __init__(self, progress: Progress, unit: str) -> None:
        self._progress, self._unit, self._step = progress, unit, 0
        form = "{desc} {bar} {n}/{total}{postfix}"
        self._bar = tqdm(
            total=1,
            desc=unit,
            bar_format=form,
            leave=False,
            delay=0.5,
            disable=not (progress.terminal and unit),
        )

    def show(self, done: int, total: int, seconds_left: float | None = None) -> None:
        left = (
            f"about {duration(seconds_left)} left"
            if seconds_left and seconds_left >= 1 and done < total
            else ""
        )
        step = _LINES * done // max(total, 1)
        if self._progress.terminal:
            self._bar.total = total
            self._bar.set_postfix_str(left, refresh=False)
            self._bar.update(done - self._bar.n)
        elif self._unit and (step > self._step or (seconds_left or 0) > 60):
            self._progress.say("; ".join(filter(None, (f"{done} of {total} {self._unit} done", left))))
        self._step = max(step, self._step)

    def close(self) -> None:
        self._bar.close()
