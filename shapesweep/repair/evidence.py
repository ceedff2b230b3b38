"""Writes the reproducer of a failing piece, and runs it before anything is claimed."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from shapesweep.graphs import skeleton, walking
from shapesweep.isolation.environment import environment
from shapesweep.isolation.workers import Worker
from shapesweep.judge import causes
from shapesweep.repair import reproducer
from shapesweep.repair.session import RepairSession
from shapesweep.repair.symptoms import comes_back_unreliably
from shapesweep.repair.terms import Piece
from shapesweep.sweep.services import stored

_STAGES = 4
_LONGEST = 6000


@dataclass(frozen=True)
class Evidence:
    """`confirmed` says that the script failed as the trial did, and `said` is what it printed."""

    case: reproducer.Case
    confirmed: bool
    said: str


def count_nodes(model: Path) -> int:
    """With those in subgraphs."""
    return sum(1 for _ in walking.all_nodes(skeleton.load(model).graph))


def clear(folder: Path) -> None:
    for pattern in reproducer.FILES:
        for file in folder.glob(pattern):
            file.unlink()


def gather(session: RepairSession, piece: Piece, folder: Path) -> Evidence:
    symptom = session.symptom
    wrong = symptom.wrong(session.outcome(piece).measurements)
    cut = session.cut(piece)
    for file in cut.model.parent.glob(f"{cut.model.name}*"):
        shutil.copyfile(file, folder / file.name)
    feeds, expected = stored.read(cut.reference) if cut.reference else ({}, None)
    noise = (
        stored.read_noise(cut.reference, session.lane.yardstick) if cut.reference and symptom.by_noise else {}
    )
    case = reproducer.Case(
        replace(session.lane, version=session.machine.version),
        session.options.build,
        cut.ranges,
        symptom.stage,
        feeds,
        expected.outputs if expected else {},
        [each.output for each in wrong],
        symptom.limit,
        cut.batch,
        noise,
        [stored.read(each)[0] for each in cut.before],
    )
    reproducer.write(case, folder)
    session.progress.say("running the reproducer")
    for _ in range(3 if comes_back_unreliably(session.trial) else 1):
        confirmed, said = _rerun(session, folder)
        if confirmed:
            break
    return Evidence(case, confirmed, said)


def _rerun(session: RepairSession, folder: Path) -> tuple[bool, str]:
    """Whether the script fails as the trial did, and what it printed."""
    failure, stage = session.symptom.failure, session.symptom.stage
    how = failure.how if failure else "refused"
    limit = _STAGES * max(session.host.timeout, Worker.patience)
    if how == "timeout":
        limit = session.host.timeout + 30
    if how == "memory":
        return False, "It was not run, as it would exhaust this machine's memory."
    try:
        done = subprocess.run(
            reproducer.script_command(folder),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=session.host.scratch,
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
            timeout=limit,
        )
    except subprocess.TimeoutExpired:
        return how == "timeout", f"It had not finished after {limit:g} s."
    said = done.stdout.decode(errors="replace")
    _, failed, words = said.partition(f"FAILED ({stage})")
    said = said if len(said) <= _LONGEST else f"{said[: _LONGEST // 2]}\n...\n{said[-_LONGEST // 2 :]}"
    if failure and how == "crashed":
        name = {-each.value: each.name for each in signal.Signals}.get(done.returncode, "")
        died = name == failure.signal and done.returncode != 0 and not failed
        return died, f"{said}\nThe process ended with {name or done.returncode}."
    cause = session.trial.cause
    alike = not failure or cause == "unknown" or cause in map(causes.classify, [words, *words.splitlines()])
    return bool(failed) and how == "refused" and alike, said


def versions(session: RepairSession) -> dict[str, str]:
    machine = session.machine
    own = {"Target": machine.target, "GPU": machine.gpu or "none", "Driver": machine.driver}
    return {
        session.lane.backend: machine.version,
        **own,
        "ONNX opset": str(session.prepared.model.opset),
        **environment(),
    }
