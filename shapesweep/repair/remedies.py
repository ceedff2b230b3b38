"""The ladder of cures for a failed trial, the cheapest first. Each has passed the calls that failed."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from shapesweep.analysis.findings import Findings
from shapesweep.graphs import files, rewrites
from shapesweep.inputs import info
from shapesweep.repair import blame, screening
from shapesweep.repair.screening import Candidate
from shapesweep.repair.session import RepairSession
from shapesweep.shapes import text
from shapesweep.shapes.profiles import Profile
from shapesweep.store.trials import Calls

KEEP_FP32, PROFILES = "keep-fp32", "profiles"
_FOR_REFUSALS = ("squeeze-axes", "early-cast")
_LEVELS = (2, 0)
_ROUNDS = 3


@dataclass(frozen=True)
class Cure:
    """`options` are keywords of `run`. One with an `objection` is known not to work. `words` name it in a sentence."""

    name: str
    words: str
    changes: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    model: Path | None = None
    objection: str = ""
    minimal: bool = True
    widens: bool = False  # It cures the builder's rule.


class Ladder:
    """A changed model is written to a folder of its own in `folder`. Nodes in fp32 must pass the `tests`."""

    def __init__(self, session: RepairSession, findings: Findings, folder: Path) -> None:
        self._session, self._trial, self._before, self._folder = session, session.trial, findings, folder
        self.tests: dict[Profile, Calls] = {session.trial.profile: screening.cases_of(session.trial)}

    def cures(self) -> Iterator[Cure]:
        session, trial = self._session, self._trial
        # No setting, profile or barrier mends the parser, an overflow or rounding.
        by_compiler = not (trial.stage == "parse" or trial.cause == "precision" or session.overflows)
        if trial.stage in ("parse", "build"):
            yield from (cure for name in _FOR_REFUSALS for cure in self._rewritten(name, None))
        if by_compiler:
            yield from self._screened(self._settings())
            if session.plan.signature.axes and not (trial.condemns or trial.beyond_profiles):
                yield Cure(PROFILES, "other profiles")
        if by_compiler and not session.lane.ignores_profiles:
            levels = _LEVELS if "optimization_level" in session.machine.options else ()
            yield from self._screened([("optimization_level", each) for each in levels])
            yield from self._barriers()
        yield from self._of_nodes()

    def widenings(self) -> Iterator[Cure]:
        """For a builder that takes fewer shapes than the model."""
        session = self._session
        names = ["separate-axes", "squeeze-axes"] if session.plan.signature.placeholders else ["squeeze-axes"]
        for name in names:
            if changes := self._rewrite(model := self._place(name), name, None):
                words, objection = f"the {name} rewrite", session.cutter.objection(model)
                yield Cure(name, words, changes, model=model, objection=objection, widens=True)

    def _rewrite(
        self, model: Path, name: str, nodes: Sequence[str] | None, done: Sequence[Sequence[str]] = ()
    ) -> Sequence[str]:
        """What it changed. No file is left if that is nothing, or one of `done`."""
        plan = self._session.plan
        changes = self._session.cutter.rewrite(
            model, name, nodes, plan.signature.sizes(plan.envelope.box.min)
        )
        if changes and changes not in done:
            return changes
        discard(model)
        with suppress(OSError):
            model.parent.rmdir()
        return ()

    def _settings(self) -> list[tuple[str, Any]]:
        """The settings at run time that may cure it, going by the sweep's experiments."""
        trial, session, found = self._trial, self._session, list[tuple[str, Any]]()
        if trial.call_order and session.plan.warm_up is None:
            first = trial.call_order.warm_up[0].point if trial.call_order.warm_up else trial.profile.opt
            found.append(("warm_up", text.point_text(session.plan.signature, first)))
        both_kernels = (
            "specialization" in session.machine.options and session.options.specialization == "both"
        )
        wrong_with_both = trial.status == "inaccurate" and not trial.kernels and trial.decision.plain
        if both_kernels and trial.calls and not wrong_with_both:
            for kernels in ("eager", "none"):
                if trial.factors.get(f"kernels {kernels}", kernels != trial.kernels):
                    found.append(("specialization", kernels))
        return found

    def _screened(self, settings: Sequence[tuple[str, Any]]) -> Iterator[Cure]:
        said = screening.screen(self._session, [Candidate((e,)) for e in settings], "trying other settings")
        for (name, value), objection in zip(settings, said, strict=True):
            flag = f"--{name.replace('_', '-')} {value}"
            label = name.replace("_", "-") + ("" if name == "warm_up" else f"-{value}")
            yield Cure(label, flag, [f"Set {flag}."], {name: value}, objection=objection)

    def _barriers(self) -> Iterator[Cure]:
        tensors, finished = screening.fewest_barriers(self._session)
        if not tensors:
            yield Cure("barriers", "barriers", objection="none helps" if finished else "--max-builds ran out")
            return
        self._session.cutter.with_barriers(model := self._place("barriers"), tensors)
        changes = [f"Made '{name}' an output, so that nothing is fused across it." for name in tensors]
        words = text.counted(len(tensors), "barrier")
        yield Cure("barriers", words, changes, model=model, objection=self._unfit(model), minimal=finished)

    def _of_nodes(self) -> Iterator[Cure]:
        """The cures that apply to the blamed nodes, the likeliest first."""
        session = self._session
        if session.overflows and session.lane.converted:
            yield from self._keep_fp32(())
        culprits = self.blame.culprits
        for name, op in rewrites.OPERATORS.items():
            blamed, done = [each.name for each in culprits if each.op == op], list[Sequence[str]]()
            if not blamed:
                continue
            # The search stops at one faulty node, and its peers may be faulty too. None stands for all.
            for nodes in [None] if op == "GridSample" else [blamed, None]:
                for cure in self._rewritten(name, nodes, done):
                    done.append(cure.changes)
                    yield cure
        if (
            session.lane.converted
            and not session.overflows
            and self.blame.piece
            and not self._fails_in_fp32()
        ):
            homes = {each.inside or each.name for each in culprits}
            yield from self._keep_fp32(
                [name for name, (label, _) in session.labels.items() if label in homes]
            )

    @cached_property
    def blame(self) -> blame.Blame:
        return blame.locate(self._session)

    def _fails_in_fp32(self) -> bool:
        own = self._trial
        return any(
            (t.attempt.backend, t.attempt.precision, t.profile, t.cause)
            == (own.attempt.backend, "fp32", own.profile, own.cause)
            for t in self._before.trials
        )

    def _rewritten(
        self, name: str, nodes: Sequence[str] | None, done: Sequence[Sequence[str]] = ()
    ) -> Iterator[Cure]:
        session, model = self._session, self._place(name)
        if not (changes := self._rewrite(model, name, nodes, done)):
            return
        candidate = Candidate(model=(str(model), info.read(model).digest()))
        objection = self._unfit(model) or screening.screen(session, [candidate], f"trying {name}")[0]
        yield Cure(name, f"the {name} rewrite", changes, model=model, objection=objection)

    def _keep_fp32(self, blamed: Sequence[str]) -> Iterator[Cure]:
        """It chooses again for as long as the sweep of its last choice has added to `tests`."""
        session, precision = self._session, self._session.lane.precision
        for _ in range(_ROUNDS):
            tests = dict(self.tests)
            kept, finished = screening.fewest_in_fp32(session, blamed, tests)
            if not kept:
                why = "it fails even with every node in fp32" if finished else "--max-builds ran out"
                yield Cure(KEEP_FP32, KEEP_FP32, objection=why)
                return
            changes = [
                f"Kept {op} '{label}' in fp32."
                for label, op in dict.fromkeys(session.labels[n] for n in kept)
            ]
            screening.write_mixed(session, kept, model := self._place(KEEP_FP32))
            objection = self._unfit(model)
            computing = (
                node for node in session.cutter.outline(()) if not node.incidental and node.op != "Identity"
            )
            if not objection and (
                all(node.name in kept for node in computing) or info.read(model).native != precision
            ):
                objection = (
                    f"so much must stay in fp32 that it is no {precision} model any more; build in fp32"
                )
            words = f"{text.counted(len(changes), 'node')} kept in fp32"
            yield Cure(KEEP_FP32, words, changes, {"precision": precision}, model, objection, finished)
            if tests == self.tests:
                return

    def _unfit(self, model: Path) -> str:
        """A cure's model must be valid, and take and give just what the original does."""
        ours, theirs = (
            [(each.name, each.dtype, each.dims) for each in (*one.signature.inputs, *one.outputs)]
            for one in (info.read(model), self._session.prepared.model)
        )
        if ours != theirs:
            return "its inputs or outputs differ from the original's"
        return self._session.cutter.objection(model)

    def _place(self, name: str) -> Path:
        discard(model := self._folder / name / "model.onnx")
        model.parent.mkdir(parents=True, exist_ok=True)
        return model


def discard(model: Path) -> None:
    """A model that does not work must not lie where it could be deployed. Nor must its conversions."""
    model.unlink(missing_ok=True)
    files.weights_path(model).unlink(missing_ok=True)
    shutil.rmtree(model.parent / "models", ignore_errors=True)
