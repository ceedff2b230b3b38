"""The planner on made-up outcomes and costs, with a clock that never sleeps."""

from dataclasses import replace

import pytest

from shapesweep.judge.standing import Standing
from shapesweep.judge.trials import judge
from shapesweep.planning.jobs import Costs, Limits, Purpose, Track
from shapesweep.planning.planner import next_jobs
from shapesweep.shapes.profiles import Profile
from shapesweep.store.trials import Attempt, Call, Failure, Measurement, Probe
from tests.synthetic import plan_of, space_of

SPACE = space_of(batch=(1, 8), h=(32, 704), w=(32, 704))
ASKED = Profile(SPACE.box.min, SPACE.box.max, SPACE.box.max)
DEFAULT = Limits(seconds=180)


def simulate(outcome=lambda job: {}, precisions=("fp32",), build=130, limits=DEFAULT, **fields):
    """Does one job at a time. Returns the jobs, the last schedule, the standings and each estimate of the end."""
    plan = replace(plan_of(SPACE), **fields)
    lanes = tuple(replace(plan.lanes[0], precision=each, judged_as=each) for each in precisions)
    plan, attempts, done, ends = replace(plan, lanes=lanes), {}, [], []
    tracks, now, settled = (
        [Track(Standing(plan, lane, []), SPACE, [ASKED], lane.precision) for lane in lanes],
        0,
        None,
    )
    while True:
        trials = [judge(own, plan) for own in attempts.values()]
        tracks = [
            replace(
                t, standing=Standing(plan, t.lane, [each for each in trials if each.lane == t.lane], trials)
            )
            for t in tracks
        ]
        schedule = next_jobs(tracks, Costs.of(trials), limits, (), 0 if settled is None else now - settled)
        settled = now if settled is None and schedule.settled else settled
        if not schedule.jobs:
            return done, schedule, [each.standing for each in tracks], ends
        ends += [now + schedule.seconds] * (settled is not None)
        done.append(job := schedule.jobs[0])
        next(each for each in tracks if each.lane == job.lane).made[job.key, job.purpose] += 1
        probes = (
            ()
            if job.purpose == Purpose.SIZING
            else tuple(Probe(point, measurements=(Measurement("y", 1e-6),)) for point in job.profile.points)
        )
        made = Attempt(
            job.trial, job.lane.backend, job.lane.precision, job.profile, probes=probes, build_s=build, engine_bytes=1,
            thorough=job.thorough, ended="budget" if job.thorough else "", experiment=job.experiment,
        )  # fmt: skip
        attempts.setdefault(job.trial, []).append(replace(made, **outcome(job)))
        now += build


def test_slow_builds_get_the_asked_profile_in_each_precision_and_three_minutes_of_grid():
    done, schedule, standings, _ = simulate(precisions=("fp32", "fp16", "fp16-weak"))
    assert [(job.profile, job.thorough) for job in done[:3]] == [(ASKED, True)] * 3 and len(done) == 5
    assert all(each.confirmed(each.trials[0]) for each in standings)
    assert done[3].profile == Profile(ASKED.opt, ASKED.opt, ASKED.opt) and done[3].timed == (ASKED.opt,)
    assert len(schedule.undone) == 3 and "more rows, which --max-builds" in schedule.undone[0]


@pytest.mark.parametrize(("build", "limits"), [(3, DEFAULT), (130, Limits())])
def test_the_whole_grid_is_built_where_that_is_quick_or_asked_for(build, limits):
    done, schedule, _, ends = simulate(build=build, limits=limits)
    assert len(done) > 10 and not schedule.undone and len({job.profile for job in done}) == len(done)
    assert set(ends) == {build * len(done)}


def test_a_time_out_starts_no_search_unless_the_limit_is_the_users():
    def overruns(job):
        return {"failure": Failure("build", "timeout"), "probes": ()}

    assert len(simulate(overruns)[0]) == 1
    assert len(simulate(overruns, limits=replace(DEFAULT, own_timeout=True))[0]) > 4


def test_a_search_finds_the_line_that_no_profile_may_cross():
    def crossing(job):
        fails = job.profile.min[1] <= 100 < job.profile.max[1]
        return {"failure": Failure("build", "refused", ("Assertion failed",)), "probes": ()} if fails else {}

    done, _, (standing,), _ = simulate(crossing, limits=Limits(seconds=0))
    confirmed = sorted(
        (each.profile.min[1], each.profile.max[1])
        for each in standing.trials
        if each.confirmed and not each.failed
    )
    assert confirmed == [(32, 100), (101, 704)] and len(done) < 36


def test_memory_gives_up_batch_first_and_shows_the_other_way_too():
    def taken(job):
        batch, h, w = job.profile.max
        return {"device_bytes": batch * h * w, "weights_bytes": 1000} | (
            {"probes": ()} if batch * h * w > 1_600_000 else {}
        )

    done, _, (standing,), _ = simulate(taken, limits=Limits(seconds=0), memory_limit=1_600_000)
    assert [each.profile.max for each in standing.candidates] == [(3, 704, 704)]
    assert {(4, 704, 704), (8, 416, 416), (8, 448, 448)} <= {job.profile.max for job in done} and len(
        done
    ) <= 7


def test_the_time_left_is_no_less_than_a_running_confirmation_needs():
    costs, (job, *_) = Costs(build=10, confirmation=100), simulate()[0]
    assert costs.left(32, [(job, 30)], workers=16) == 80
    assert costs.left(320, [(job, 30)], workers=2) == 200
    assert costs.left(32, [(job, 200)], workers=16) is None


def test_a_thousand_replays_of_one_call_cost_one_new_shape():
    job = replace(simulate()[0][0], thorough=False, reuses=True, exactly=(Call(ASKED.max, ""),) * 1000)
    assert Costs(load=1, shape=4, reference=2).seconds(job) == 7


def _track(plan, lane, trials=(), **fields):
    return Track(Standing(plan, lane, trials), SPACE, [ASKED], lane.precision, **fields)


@pytest.mark.parametrize(
    ("starts", "assumed", "minima"),
    [
        ([(1, 32, 32)], ("h", "w"), [(1, 64, 64)]),
        ([(1, 32, 32), (1, 352, 352)], ("h", "w"), []),
        ([(1, 32, 32)], (), []),
        ([], ("h", "w"), []),
    ],
)
def test_the_profile_above_a_bad_corner_starts_while_the_corner_is_run_down(starts, assumed, minima):
    plan = replace(plan_of(SPACE), assumed=assumed)
    track = _track(plan, plan.lanes[0])
    (first,) = next_jobs([track], Costs(), DEFAULT).jobs
    later = next_jobs([replace(track, suspect_starts={first.trial: starts})], Costs(), DEFAULT, [first])
    assert [(job.profile.min, job.thorough) for job in later.jobs] == [(each, True) for each in minima]
    assert all([box.min for box in job.harmful] == starts for job in later.jobs)
    track = replace(track, suspect_starts={first.trial: starts})
    assert not next_jobs([track], Costs(), replace(DEFAULT, builds=2), [first]).jobs


@pytest.mark.parametrize(("workers", "rows"), [(1, 0), (2, 1), (8, 4)])
def test_a_precision_with_its_answer_builds_rows_on_its_own_share_of_the_workers(workers, rows):
    done, _, (answered, _), _ = simulate(precisions=("fp32", "fp16"))
    plan, limits = answered.plan, replace(DEFAULT, workers=workers)
    tracks = [_track(plan, plan.lanes[0], answered.trials[:1]), _track(plan, plan.lanes[1])]
    schedule = next_jobs(tracks, Costs(), limits, [done[1]])
    assert [(job.lane.precision, job.purpose) for job in schedule.jobs] == [("fp32", Purpose.ROW)] * rows
    assert not next_jobs(tracks, Costs(), replace(limits, builds=14), [done[1]]).jobs
    assert not schedule.settled and not next_jobs(tracks, Costs(), limits, [done[1], *schedule.jobs]).jobs
