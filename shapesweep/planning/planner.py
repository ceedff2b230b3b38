"""The one planner: from the evidence and the measured costs, to the jobs that are worth doing next. Pure."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from shapesweep.planning.jobs import Costs, Job, Limits, Purpose, Track
from shapesweep.planning.lane_planner import LanePlanner
from shapesweep.planning.scans import alternate

_OFFERED = 64  # Rows of one lane, at a time.


@dataclass(frozen=True)
class Schedule:
    """`jobs` may start now, the most urgent first. `left` counts them and those that wait for them.

    The answer is `settled` when only rows of the grid remain. `undone` says what the limits leave out.
    """

    jobs: list[Job]
    left: int
    seconds: float
    settled: bool
    undone: tuple[str, ...]


def next_jobs(
    tracks: Sequence[Track], costs: Costs, limits: Limits, running: Collection[Job] = (), spare: float = 0
) -> Schedule:
    """`spare` is how many seconds have passed since the answer was settled."""
    lanes = [
        LanePlanner(track, limits, [job for job in running if job.trial in _ids(track, running)])
        for track in tracks
    ]
    busy = {job.key for job in running}
    needs = {lane: lane.urgent() for lane in lanes}
    urgent = [job for job in alternate(*needs.values()) if job.key not in busy]
    urgent = sorted(
        {job.key: job for job in reversed(urgent)}.values(), key=lambda job: (-job.purpose, urgent.index(job))
    )
    settled = not urgent and all(job.purpose == Purpose.ROW for job in running)
    late = limits.seconds is not None and spare >= limits.seconds
    rows = {lane: lane.rows() for lane in lanes}
    offered = {
        lane: [] if late else list(map(lane.row, own[: min(lane.room(), _OFFERED)]))
        for lane, own in rows.items()
    }
    waiting = list(alternate(*offered.values()))
    count = 0 if late else sum(min(len(own), lane.room()) for lane, own in rows.items())
    seconds = costs.seconds(waiting[0]) * count if waiting else 0.0
    seconds = min(seconds, (limits.seconds or math.inf) - spare + costs.build) if waiting else 0.0
    # Rows would take cores from the confirmations, unless those only build or the rows are all that was asked.
    eager = limits.mode != "auto" or all(track.lane.cannot_run for track in tracks)
    answered = [lane for lane in lanes if lane.only_replays(needs[lane])]
    share = limits.workers // (1 if answered == lanes else len(lanes))
    # A replay may yet fail, so rows start early only if they leave the search as many builds as they take.
    early = (
        offered[lane][: max(share - len({job.key for job in (*needs[lane], *lane.running)}), 0)]
        for lane in answered
        if lane.room() >= 2 * len(rows[lane])
    )
    return Schedule(
        [*urgent, *(waiting if settled or eager else alternate(*early))],
        len(urgent) + count,
        seconds + sum(map(costs.seconds, urgent)),
        settled,
        tuple(words for lane, own in rows.items() if (words := lane.undone(len(own), late))),
    )


def _ids(track: Track, running: Collection[Job]) -> set[str]:
    own = {trial.id for trial in track.standing.trials}
    return own | {job.trial for job in running if job.lane == track.lane and not job.experiment}
