"""A semaphore with priorities, which a thread can also take alone."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shapesweep.isolation.workers import Stopped


class GaveUp(Exception):
    """The caller's `give_up` ended its wait."""


class Semaphore:
    """Lets up to `most` in at once, or one alone. One that waits to be alone, or has priority, holds back the rest."""

    def __init__(self, stopped: threading.Event, most: int = 2**31) -> None:
        self.most = most
        self.inside = 0
        self._stopped = stopped
        self._changed = threading.Condition()
        self._loners = 0
        self._waiting: Counter[int] = Counter()

    @contextmanager
    def take(
        self,
        alone: bool = False,
        has_room: Callable[[], bool] = lambda: True,
        give_up: Callable[[], bool] = lambda: False,
        priority: int = 0,
        patience: float = 0,
    ) -> Iterator[None]:
        """`has_room` is not asked when nobody is inside, as waiting could then free nothing.

        For `patience` seconds it holds nobody back, and waits for all to have left by themselves.
        """

        def blocked() -> bool:
            if not alone and (self._loners or max(+self._waiting) > priority):
                return True
            return bool(self.inside) and (alone or self.inside >= self.most or not has_room())

        with self._changed:
            until = time.monotonic() + patience
            while self.inside and time.monotonic() < until and not self._stopped.is_set():
                self._changed.wait(0.1)
            self._loners += alone
            self._waiting[priority] += 1
            try:
                while blocked():
                    if self._stopped.is_set():
                        raise Stopped
                    if give_up():
                        raise GaveUp
                    self._changed.wait(0.1)
            except BaseException:
                self._loners -= alone
                raise
            finally:
                self._waiting[priority] -= 1
                self._changed.notify_all()
            self.inside += 1
        try:
            yield
        finally:
            with self._changed:
                self.inside -= 1
                self._loners -= alone
                self._changed.notify_all()
