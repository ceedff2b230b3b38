"""How long a call takes."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

import numpy as np

_LEAST_CALLS, _MOST_CALLS, _ROUND_MS = 10, 100, 200
_ROUNDS = 3
_STEADY = 1.25  # The 95th percentile over the median. A quiet GPU is under 1.1.


def latency(time: Callable[[int], Sequence[float]]) -> tuple[float, float]:
    """The median and the 95th percentile of the steadiest round. `time` gives the milliseconds of so many calls.

    A busy host delays the launch of a fast engine's kernels, which would hide how two engines differ.
    """
    fitting = int(_ROUND_MS / max(statistics.median(time(3)), 1e-3))
    rounds = []
    for _ in range(_ROUNDS if fitting >= _LEAST_CALLS else 1):
        times = time(min(max(fitting, _LEAST_CALLS), _MOST_CALLS))
        rounds.append((statistics.median(times), float(np.percentile(times, 95))))
        if rounds[-1][1] <= _STEADY * rounds[-1][0]:
            break
    return min(rounds, key=lambda each: each[1])
