"""Timing an engine on a host that is busy at times."""

import pytest

from shapesweep.measure.latency import latency


@pytest.mark.parametrize(
    ("usual", "busy_rounds", "rounds", "p95"), [(1, 0, 1, 1), (1, 2, 3, 1), (1, 9, 3, 3), (50, 1, 1, 150)]
)
def test_a_disturbed_round_is_repeated_if_it_is_short(usual, busy_rounds, rounds, p95):
    made = []

    def time(count):
        made.append(count)
        busy = 1 < len(made) <= 1 + busy_rounds
        return [usual * (3 if busy and not call % 4 else 1) for call in range(count)]

    assert latency(time) == (usual, p95) and len(made) == 1 + rounds
