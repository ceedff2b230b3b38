"""Replays of a failure with one thing changed at a time, which tell what it depends on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from shapesweep.judge.trials import Trial
from shapesweep.planning.jobs import Job, Purpose, Track
from shapesweep.shapes.cases import SAMPLE
from shapesweep.shapes.profiles import Box, Point, Profile, volume
from shapesweep.store.trials import Call, Calls

OWN_MODEL = "own model"
_SEQUENCES = 2


def failing(trial: Trial) -> tuple[Calls, ...]:
    return tuple(sorted(trial.failing_sequences, key=len)[:_SEQUENCES])


def of(trial: Trial, track: Track, builds: bool) -> Iterator[Job]:
    """Those that need another engine only if it `builds`. The judge itself asks for a fresh context."""
    lane, plan, sequences = track.lane, track.standing.plan, failing(trial)
    same = Job(
        trial.id, lane, trial.profile, Purpose.EXPERIMENT, replays=sequences, place=trial.attempt.place
    )
    same = replace(same, exactly=() if sequences else None, reuses=True)
    if plan.moved is not None and trial.status == "inaccurate":
        yield replace(same, experiment=OWN_MODEL)
    if trial.call_order or trial.erratic or trial.blameless or lane.ignores_profiles:
        return
    if lane.kernels and trial.status != "inaccurate" and "specialization" not in plan.options:
        yield from (
            replace(same, experiment=f"kernels {each}", specialization=each) for each in ("none", "eager")
        )
    if not builds:
        return
    if not sequences:  # It could not be loaded, so any call will do.
        point = track.space.snap(trial.profile.box.middle, trial.profile.box) or trial.profile.opt
        yield from (
            replace(same, experiment=name, profile=each, reuses=False)
            for name, each in _profiles(trial, track, point)
        )
        return
    for other in (each for each in plan.lanes if each.backend == lane.backend and each != lane):
        yield replace(same, experiment=f"precision {other.precision}", lane=other, reuses=False)
    for name, profile in _profiles(trial, track, sequences[0][-1].point):
        held = (tuple(call for call in calls if profile.box.holds(call.point)) for calls in sequences)
        own = [calls for calls, whole in zip(held, sequences, strict=True) if calls[-1:] == whole[-1:]]
        # A fault that needs an earlier call must have its chance in a profile that cannot take the recorded ones.
        ends = (Call(point, own[0][-1].case) for point in profile.box[::-1] if track.space.accepts(point))
        more = (
            [(*ends, own[0][-1])]
            if name != "static" and own[0] != sequences[0] and not own[0][-1].case.startswith(SAMPLE)
            else []
        )
        yield replace(same, experiment=name, profile=profile, replays=(*own, *more), reuses=False)


def _profiles(trial: Trial, track: Track, point: Point) -> Iterator[tuple[str, Profile]]:
    space, profile = track.space, trial.profile
    box, batch = profile.box, space.signature.batch
    if not box.varying:
        return
    yield "static", Profile(point, point, point)
    opts = (space.snap(each, box) for each in (point, box.max, box.middle, box.min))
    if opt := next((each for each in opts if each not in (None, profile.opt)), None):
        yield "opt", replace(profile, opt=opt)
    if trial.cause == "kernels":  # A narrower range has the same two kinds.
        return
    reach = [max((high - low) // 4, 1) for low, high in zip(*box, strict=True)]
    near = Box(
        *(box.clamp(tuple(size + sign * n for size, n in zip(point, reach, strict=True))) for sign in (-1, 1))
    )
    pinned = (
        []
        if batch is None or batch not in box.varying
        else [("batch", box.with_axis(batch, point[batch], point[batch]))]
    )
    for name, wanted in (("narrow", near), *pinned):
        for own in space.boxes(wanted, most=1):
            if own.varying and own != box and own.holds(point):
                yield (
                    name,
                    Profile(own.min, max((space.snap(own.max, own) or point, point), key=volume), own.max),
                )
