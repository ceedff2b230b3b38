"""What one precision needs next: retries, the asked profile, the search, confirmations and rows. Pure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shapesweep.analysis import goals, ranges
from shapesweep.judge.gates import FAILING
from shapesweep.judge.trials import Trial
from shapesweep.planning import experiments, grid, search, sizing, traffic
from shapesweep.planning.jobs import Job, Limits, Purpose, Track
from shapesweep.shapes.profiles import Box, Profile, moved
from shapesweep.shapes.text import counted

_CONFIRMATIONS = 6  # Of one trial, in one sweep.
_THOROUGH_WHEN_EXACT = 16
_BUSIEST = 3


class _Wanted(Exception):
    """A search cannot go on until these profiles have been tried."""

    def __init__(self, profiles: Sequence[Profile], likely: bool = False) -> None:
        self.profiles, self.likely = profiles, likely


class LanePlanner:
    def __init__(self, track: Track, limits: Limits, running: Sequence[Job]) -> None:
        self.track, self.limits, self.standing, self.lane = track, limits, track.standing, track.lane
        self.plan, self.space = track.standing.plan, track.space
        self.trials = {trial.profile: trial for trial in self.standing.trials}
        self.begun = {job.profile for job in running if not job.experiment} - self.trials.keys()
        self.running = running
        self.asked: Profile | None = None  # The first profile, as --memory and a bad corner leave it.
        self.spent = False
        self.follow_ups = {
            t.profile: jobs for t in self.standing.trials if (jobs := list(self._follow_up(t)))
        }

    def room(self) -> int:
        return max(self.limits.builds - len(self.trials) - len(self.begun), 0)

    def only_replays(self, urgent: Sequence[Job]) -> bool:
        """Its answer is known, unless a replay fails."""
        return all(job.purpose in (Purpose.ROW, Purpose.CLEARING) for job in (*urgent, *self.running))

    def is_open(self, profile: Profile) -> bool:
        trial = self.trials.get(profile)
        return (
            trial is None or profile in self.follow_ups or any(job.trial == trial.id for job in self.running)
        )

    def _job(self, profile: Profile, purpose: Purpose, thorough: bool = False) -> Job:
        track, lane = self.track, self.lane
        shares = (
            lane.caches
            and self.limits.caches
            and not lane.cannot_run
            and self.limits.mode in ("auto", "full")
        )
        job = Job(
            track.id(profile), lane, profile, purpose, thorough, cached=shares and not thorough,
            exactly=track.exactly.get(profile) or None, place=track.place(profile) or 0,
            timed=self._timed(profile, profile) if thorough else (),
        )  # fmt: skip
        job = job.with_debts(self.standing)
        return replace(job, harmful=(*job.harmful, *self._suspect_starts()))

    def _suspect_starts(self) -> list[Box]:
        """Of the asked profile, until its trial has told which first shapes do harm."""
        if self.asked is None or self.asked not in self.begun:
            return []
        starts = self.track.suspect_starts.get(self.track.id(self.asked), ())
        batch = self.space.signature.batch  # The harm seldom ends with the batch size.
        return [
            Box(p, p if batch is None else moved(p, batch, self.asked.max[batch])) for p in sorted(starts)
        ]

    def _timed(self, profile: Profile, like: Profile) -> tuple[tuple[int, ...], ...]:
        busiest = itertools.islice(self.space.held(self.plan.requests, like.box), _BUSIEST)
        return tuple(filter(profile.box.holds, list(busiest)[::-1] or grid.timed_shapes(self.space, like)))

    def _made(self, job: Job) -> int:
        return self.track.made[job.key, job.purpose]

    def _follow_up(self, trial: Trial) -> Iterator[Job]:
        """What it takes for a trial's outcome to count."""
        jobs = self._retries(trial)
        first = next((each for each in self.standing.trials if each.runs_wrongly), None)
        if trial.runs_wrongly and (
            trial is first or (self.limits.mode == "auto" and trial.attempt.thorough and trial.kernels)
        ):
            done = {each.experiment for each in trial.experiments if each.ended != "interrupted"}
            builds = self.limits.mode == "auto" and any(each.thorough for each in trial.attempts)
            jobs += (job for job in experiments.of(trial, self.track, builds) if job.experiment not in done)
        return (job for job in jobs if not self._made(job))

    def _retries(self, trial: Trial) -> list[Job]:
        whole = [
            each for each in trial.attempts if each.ended not in ("interrupted", "begun") and not each.shipped
        ]
        thorough = any(each.thorough for each in trial.attempts)
        if not whole or (all(each.cached for each in whole) and self.limits.mode in ("exact", "like")):
            return [self._job(trial.profile, Purpose.RETRY, thorough)]
        if not trial.failed or len(whole) > 1:
            return []
        decision, (first,) = trial.decision, whole
        # It ran past what, at this sweep's tolerance, is a fault.
        if (
            thorough
            and decision.needs
            and not decision.plain
            and decision.rule in ("failed", "rate")
            and first.ended != "fault"
        ):
            return [self._job(trial.profile, Purpose.RETRY, True)]
        # A crash may be chance, and any failure may be the doing of a shared cache or of one process.
        chance = trial.status == "crashed" or (trial.status == "timeout" and self.limits.own_timeout)
        ran = bool(first.probes) and not first.failure
        own = thorough and ran and not (self.lane.stateless or trial.call_order or trial.condemns)
        if not (chance or own or (first.cached and first.engine_bytes)):
            return []
        job = replace(self._job(trial.profile, Purpose.RETRY), cached=False)
        if ran:
            return [replace(job, exactly=(), owed=(), replays=experiments.failing(trial), reuses=thorough)]
        return [replace(job, thorough=thorough)]

    def urgent(self) -> list[Job]:
        """All that the answer needs now."""
        jobs = [job for own in self.follow_ups.values() for job in own]
        if not self.track.given:
            return jobs
        try:
            self._first()
            if self.limits.mode == "auto" and self.asked and not self._is_over():
                self._search()
        except _Wanted as wanted:
            new = [each for each in wanted.profiles if each not in self.trials and each not in self.begun]
            self.spent = len(new) > self.room()
            jobs += [self._wanted(each, wanted.likely) for each in new[: self.room()]]
            if not self.spent or new[: self.room()] or self.begun:
                return jobs
        if self.limits.mode != "auto" and ((self.rows() and self.room()) or self.begun):
            return jobs
        return [*jobs, *self._confirmations()]

    def _wanted(self, profile: Profile, likely: bool) -> Job:
        if likely:
            return self._job(
                profile, Purpose.SEARCH if self.trials else Purpose.ASKED, self._is_thorough(profile)
            )
        if self.asked is None:
            return replace(self._job(profile, Purpose.SIZING), exactly=(), owed=())
        return self._job(profile, Purpose.SEARCH)

    def _is_thorough(self, profile: Profile) -> bool:
        """Whether to confirm it in its first build. Of many exact profiles, only the widest are."""
        given, limits = self.track.given, self.limits
        if limits.mode in ("auto", "like") or (limits.mode == "full" and profile == given[0]):
            return True
        if (
            limits.mode == "full"
            or len(given) <= _THOROUGH_WHEN_EXACT
            or limits.keeps_engines
            or "profile" in self.plan.options
        ):
            return limits.mode != "full"
        return not any(o.box.covers(profile.box) and (o.box != profile.box or o > profile) for o in given)

    def need(self, profiles: Sequence[Profile], likely: bool = False) -> None:
        if wanted := [each for each in profiles if self.is_open(each)]:
            raise _Wanted(wanted, likely)

    def _first(self) -> None:
        asked: Profile | None = self.track.given[0]
        assert asked is not None
        if (limit := self.plan.memory_limit) and self.limits.mode == "auto":
            whole = asked
            if sum(self.plan.tensor_bytes(whole.max)) <= limit:
                self.need([whole], likely=True)
            if self._bytes(whole)[0] > limit:
                if (asked := sizing.roomiest(self.space, whole, self.plan, limit, self._bytes)) is None:
                    return
                self.space = self.space.within(asked.box)
        self.asked = asked
        # Running down a bad corner takes as long as confirming the profile above it, so they go side by side.
        guesses = self.limits.mode == "auto" and self.room() > 1  # The last build is not spent on a guess.
        raised = self._raised(self._suspect_starts()) if guesses else None
        self.need([asked, raised] if raised else [asked], likely=True)

    def _raised(self, bad: Sequence[Box]) -> Profile | None:
        assert self.asked is not None
        box = goals.above_corner(self.space, bad, self.plan)
        return Profile(box.min, self.space.snap(self.asked.opt, box) or box.max, box.max) if box else None

    def _bytes(self, profile: Profile) -> tuple[float, float]:
        if sum(self.plan.tensor_bytes(profile.max)) > (self.plan.memory_limit or 0):
            return math.inf, 0
        self.need([profile])
        trial = self.trials[profile]
        too_large = trial.cause in ("out_of_memory", "volume_limit")
        return math.inf if too_large else trial.memory or 0, trial.fixed_memory

    def _is_over(self) -> bool:
        """No other profile could change the answer."""
        first = self.trials.get(self.asked) if self.asked else None
        if first is None or self.standing.condemnation or self.standing.dead_end:
            return True
        overran = not self.limits.own_timeout and any(
            each.status == "timeout" for each in self.trials.values()
        )
        return overran or _unparsed(first)

    def _search(self) -> None:
        assert self.asked is not None
        if self._is_unprobed(self.trials[self.asked]):
            return
        own = [each for each in self.trials.values() if not each.call_order]
        bad = [
            *self.standing.harmful,
            *(Box(point, point) for each in own for point in each.points(*FAILING)),
        ]
        if not self.works(self.asked) and (raised := self._raised(bad)):
            self.need([raised], likely=True)
            if self.works(raised):
                self.asked, self.space = raised, self.space.within(raised.box)
        self.need(self.track.given[1:] if self.space is self.track.space else ())
        hints = self._promising()
        # Where every profile gives the same engine, a narrower one helps only by leaving wrong shapes out.
        if hints or not self.lane.ignores_profiles or not any(each.failed for each in own):
            search.cover(self.space, _Replay(self), hints)
        if not self.lane.ignores_profiles and (work := traffic.load(self.plan.requests, self.space)):
            cover = [each.profile for each in ranges.choose(self.standing.candidates, self.space, self.plan)]
            cover = cover if self.limits.own_opt else [traffic.tuned(each, work) for each in cover]
            self.need(
                traffic.proposals(cover, work, self.space, self.limits.profiles) if cover else (), likely=True
            )

    def _is_unprobed(self, trial: Trial) -> bool:
        """It was built only to learn its size, and is about to be confirmed."""
        return bool(self._sized(trial)) and not self._made(self._sized(trial)[0])

    def _sized(self, trial: Trial) -> list[Job]:
        idle = trial.profile == self.asked and not (trial.failed or trial.calls or self.lane.cannot_run)
        return [self._job(trial.profile, Purpose.ASKED, True)] if idle and self.standing.fits(trial) else []

    def works(self, profile: Profile) -> bool:
        return self.trials.get(profile) in self.standing.candidates

    def _promising(self) -> list[tuple[int, ...]]:
        """Shapes that were right on an engine that was wrong elsewhere, and wrong on none."""
        trials = self.trials.values()
        passed = {point for each in trials if each.failed for point in each.points("verified")}
        return sorted(passed.difference(*(each.points(*FAILING) for each in trials if not each.call_order)))

    def _confirmations(self) -> Iterator[Job]:
        """For what would be recommended, and for the second choice if the first stays in doubt."""
        standing = self.standing
        if standing.condemnation:
            return
        yield from (job for each in self.trials.values() for job in self._sized(each) if not self._made(job))

        def tries(trial: Trial) -> int:
            return sum(
                self.track.made[(trial.id, ""), each] for each in (Purpose.CONFIRMATION, Purpose.CLEARING)
            )

        def hopeful(trial: Trial) -> bool:
            return (
                standing.confirmed(trial)
                if tries(trial) >= _CONFIRMATIONS
                else not standing.outcomes(trial, "skipped")
            )

        working = sorted(standing.candidates, key=lambda trial: trial.profile)
        best = (
            each
            for wanted in (bool, hopeful)
            for each in ranges.recommend(working, wanted, self.track.space, self.plan)
        )
        for trial in (
            each
            for each in dict.fromkeys(best)
            if tries(each) < _CONFIRMATIONS and not self.is_open(each.profile)
        ):
            if not (trial.confirmed or self.lane.cannot_run) or trial.id in self.track.lost:
                yield self._job(trial.profile, Purpose.CONFIRMATION, True)
                continue
            if debts := standing.debts(trial.profile, place := trial.attempt.place, trial):
                yield Job(
                    trial.id,
                    self.lane,
                    trial.profile,
                    Purpose.CLEARING,
                    exactly=debts.calls,
                    replays=debts.sequences,
                    reuses=True,
                    place=place,
                )

    def rows(self) -> list[Profile]:
        """The profiles of the grid that are still to be built."""
        given, auto = self.track.given, self.limits.mode == "auto"
        first = self.trials.get(self.asked or given[0]) if given else None
        if first is not None and (
            _unparsed(first) or (self.limits.mode in ("auto", "full") and self._is_over())
        ):
            return []
        if auto and (first is None or self.asked is None):
            return []
        if first is None:  # Whatever stops the parser stops every profile, so one finds that out.
            return []
        rows = [*given, *grid.around(self.space, first.profile)] if auto else given
        rows = (
            [each for each in rows if self.space.box.covers(each.box)]
            if auto and self.space is not self.track.space
            else rows
        )
        # Opt is a row's first call, so one whose opt spoils a context would show nothing new.
        harmful = self.standing.harmful if auto else ()
        fresh = (each for each in dict.fromkeys(rows) if each not in self.trials and each not in self.begun)
        return [each for each in fresh if not any(box.holds(each.opt) for box in harmful)]

    def row(self, profile: Profile) -> Job:
        if self.limits.mode != "auto" or self.asked is None:
            return self._job(profile, Purpose.ROW, self._is_thorough(profile))
        priced = profile in grid.pricing(self.space, self.asked)
        job = replace(
            self._job(profile, Purpose.ROW), timed=self._timed(profile, self.asked) if priced else ()
        )
        # The asked engine has passed what failed elsewhere, and a row is not recommended until it has too.
        return replace(job, suspects=(), owed=()) if self.works(self.asked) else job

    def undone(self, rows: int, late: bool) -> str:
        name = self.lane.name
        if self.spent:
            return f"{name}: the search stopped at {counted(len(self.trials), 'build')}. Raise --max-builds to go on."
        if rows and late:
            flag = f"--max-builds {len(self.trials) + rows}"
            return f"{name}: the grid has {counted(rows, 'more row')}, which {flag} builds."
        return (
            f"{name}: --max-builds left {counted(rows, 'planned profile')} unbuilt."
            if rows > self.room()
            else ""
        )


class _Replay:
    """Takes a search through the trials that are known, until it asks about one that is not.

    It sees only what it has asked about, so that it takes the same path each time.
    """

    def __init__(self, lane: LanePlanner) -> None:
        self._lane = lane
        self._seen = dict.fromkeys(each for each in (lane.asked, *lane.track.given) if each in lane.trials)

    def evaluate(self, profiles: Sequence[Profile], likely: bool = False) -> list[bool]:
        harmless = [each for each in profiles if not any(map(each.box.meets, self.harmful()))]
        self._lane.need(harmless, likely)
        self._seen.update(dict.fromkeys(harmless))
        return list(map(self._lane.works, profiles))

    def working(self) -> list[Profile]:
        return sorted(each for each in self._seen if each and self._lane.works(each))

    def harmful(self) -> list[Box]:
        return self._lane.standing.avoided

    def remaining(self) -> int:
        return max(self._lane.limits.builds - len(self._seen), 0)


def _unparsed(trial: Trial) -> bool:
    return all(
        each.failure and each.failure.stage in ("start", "convert", "parse") for each in trial.attempts
    )
