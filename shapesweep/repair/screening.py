"""One build of a changed model where the original failed, before a whole sweep is spent on it."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from shapesweep.graphs import skeleton
from shapesweep.isolation.workers import Failed
from shapesweep.judge.trials import Trial, judge
from shapesweep.planning import experiments, shrinking
from shapesweep.planning.jobs import Job
from shapesweep.repair import symptoms
from shapesweep.repair.session import RepairSession, Spent
from shapesweep.rules import demands
from shapesweep.shapes import text
from shapesweep.shapes.profiles import Profile
from shapesweep.store.trials import Attempt, Call, Calls
from shapesweep.sweep.agenda import Probing, Setup
from shapesweep.sweep.trial_runner import TrialRunner

Tests = Mapping[Profile, Calls]


def cases_of(trial: Trial) -> Calls:
    """The smallest and the largest probe at which it failed."""
    probes = symptoms.failing_probes(trial)
    return tuple(dict.fromkeys(Call(each.point, each.case) for each in (*probes[:1], *probes[-1:])))


@dataclass(frozen=True)
class Candidate:
    """What is changed: `options` of `run`, tensors that are made `barriers`, or nodes that are `kept` in fp32.

    A `model` is one that was rewritten already.
    """

    options: tuple[tuple[str, Any], ...] = ()
    barriers: tuple[tuple[str, tuple[int, int]], ...] = ()
    kept: tuple[str, ...] | None = None
    model: tuple[str, str] | None = None  # Its path and its digest.
    profile: Profile | None = None
    cases: Calls | None = None


def screen(session: RepairSession, candidates: Sequence[Candidate], activity: str) -> list[str]:
    """What speaks against each, from one build and the calls that failed, or else one at opt."""
    made = session.side_by_side(candidates, Attempt, partial(_prepared, session), activity)
    trials = [judge([replace(each, experiment="")], session.screening_plan) for each in made]
    return [_objection(each, session.symptom.output) for each in trials]


def _objection(trial: Trial, wrong_output: str) -> str:
    if trial.failed:
        return f"it is {trial.status} ({trial.message.rstrip('.')})"
    return "it proves nothing about the output that was wrong" if wrong_output in trial.unproven else ""


def _prepared(session: RepairSession, candidate: Candidate, folder: Path) -> Callable[[], Attempt]:
    """Writes the candidate's model into `folder`, and returns the call that builds and probes it."""
    trial, lane, plan, model = session.trial, session.lane, session.screening_plan, session.prepared.model
    profile, options = candidate.profile or trial.profile, dict(candidate.options)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    file = Path(candidate.model[0]) if candidate.model else folder / "model.onnx"
    try:
        if candidate.barriers:
            session.cutter.with_barriers(file, dict(candidate.barriers))
        elif candidate.kept is not None:
            write_mixed(session, candidate.kept, file)
            labels = (session.labels[name][0] for name in candidate.kept)
            lane = replace(lane, converted="", kept_in_fp32=(*lane.kept_in_fp32, *labels))
    except Failed as failed:
        return partial(Attempt, trial.id, lane.backend, lane.precision, profile, failed.failure)
    if warm_up := options.pop("warm_up", None):
        plan = replace(plan, warm_up=plan.signature.point(text.sizes_of(warm_up, plan.signature)))
    setup = Setup(
        plan,
        replace(model, path=file) if file.exists() else model,
        session.prepared.reference,
        session.scene.recipe,
        replace(session.options.build, **options),
        Probing(count=1, latency=session.symptom.stage == "time"),
    )
    lane = replace(lane, cannot_run=lane.cannot_run or session.machine.cannot_run)
    replays = () if lane.stateless or candidate.profile else experiments.failing(trial)
    job = Job(
        trial.id,
        lane,
        profile,
        exactly=candidate.cases or cases_of(trial) or None,
        replays=replays,
        place=trial.attempt.place,
        experiment="cure",
    )
    return partial(TrialRunner(session.host, session.references, setup, folder).attempt, job)


def fewest_barriers(session: RepairSession) -> tuple[dict[str, tuple[int, int]], bool]:
    """The tensors to make outputs so that the failure is gone, or none; and whether the search finished."""
    tensors = next(
        iter(demands.read(skeleton.load(session.scene.model), session.scene.recipe).settings.values())
    ).tensors
    every = session.cutter.barrier_candidates({name: len(each.dims or ()) for name, each in tensors.items()})
    best: tuple[str, ...] = ()

    def hold(parts: Sequence[tuple[str, ...]]) -> list[bool]:
        nonlocal best
        candidates = [Candidate(barriers=tuple((name, every[name]) for name in part)) for part in parts]
        said = screen(
            session, candidates, f"trying barriers among {text.counted(len(best or every), 'tensor')}"
        )
        passing = [part for part, words in zip(parts, said, strict=True) if not words]
        best = min(filter(None, [*passing, best]), key=len, default=())
        return [not words for words in said]

    try:
        with session.budget():
            found, finished = shrinking.fewest(tuple(every), hold, max(session.width - 1, 2)) or (), True
    except Spent:
        found, finished = best, False
    return {name: every[name] for name in found}, finished


def write_mixed(session: RepairSession, kept: Collection[str], target: Path) -> None:
    """The whole model in the trial's precision, but for these nodes. Raises Failed if it cannot be converted."""
    labels = sorted({session.labels[name][0] for name in kept})
    session.cutter.mix(target, labels, cases_of(session.trial) or [(session.scene.point, session.scene.case)])


def fewest_in_fp32(
    session: RepairSession, blamed: Collection[str], tests: Tests
) -> tuple[tuple[str, ...], bool]:
    """The nodes to keep in fp32 so that the tests pass, or none; and whether the search finished.

    Nodes that touch a value too large for fp16 stay whatever the tests say, since only a lucky fusion could
    spare them. `blamed` is where to look for the others first.
    """
    outline = {node.name: node for node in session.cutter.outline(()) if not node.incidental}
    parents = {name: node.parents for name, node in outline.items()}
    overflows = [
        each
        for cases in tests.values()
        for case in cases
        if session.overflows
        for each in session.overflows_at(*case)
    ]
    needed = {name for each in (*session.overflows, *overflows) for name in each.region}
    best: tuple[str, ...] = ()

    def passes(more: tuple[str, ...]) -> bool:
        nonlocal best
        kept = tuple(name for name in session.labels if name in needed or name in more)
        if passed := bool(kept) and all(_passes(session, kept, *test) for test in tests.items()):
            best = kept
        return passed

    near = {*blamed, *needed}
    near |= {n for n in outline if near & set(parents[n])} | {p for n in near for p in parents.get(n, ())}
    groups = [(), blamed, near, shrinking.reached(near, parents), outline]
    guesses = dict.fromkeys(tuple(n for n in outline if n in each and n not in needed) for each in groups)
    try:
        with session.budget():
            if guess := next(filter(passes, guesses), None):
                shrinking.shrink(guess, passes, parents)
    except Spent:
        return best, False
    return best, True


def _passes(session: RepairSession, kept: tuple[str, ...], profile: Profile, cases: Calls) -> bool:
    return not screen(
        session, [Candidate(kept=kept, profile=profile, cases=cases)], "choosing nodes for fp32"
    )[0]
