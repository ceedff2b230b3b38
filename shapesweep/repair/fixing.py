"""Takes a failed trial to a run folder whose engines are right."""

from __future__ import annotations

import json
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from shapesweep.analysis.findings import Findings
from shapesweep.errors import MachineError, UsageError
from shapesweep.graphs import files
from shapesweep.inputs import info
from shapesweep.isolation.workers import Failed
from shapesweep.judge.trials import Trial
from shapesweep.options import Options, of_kinds
from shapesweep.repair import symptoms, verifying
from shapesweep.repair.explaining import named, nothing_failed
from shapesweep.repair.remedies import KEEP_FP32, PROFILES, Cure, Ladder, discard
from shapesweep.repair.screening import cases_of
from shapesweep.repair.session import RepairSession, opened
from shapesweep.reporting import exports, snippets
from shapesweep.reporting.progress import Progress
from shapesweep.reporting.terminal import wrapped
from shapesweep.shapes import text
from shapesweep.shapes.safe import SafeProfile
from shapesweep.store import folders, ids
from shapesweep.store.files import atomic, write_text
from shapesweep.store.journal import Journal, history
from shapesweep.sweep import running
from shapesweep.sweep.reopening import keywords

_SEARCH_BUILDS = 32
_LISTED = 12
_MOST_CURES = 3  # That are combined.


@dataclass(frozen=True)
class Fix:
    """`run` is a confirmed run folder with the cure, for `check` and `ship`. `changes` say what the cure is.

    It may be another `model`, other `profiles`, a `warm_up` call at that shape, other `settings`, or several of these.
    `status` is `verified`, or `builds` if no numbers were judged.
    `tried` gives the `remedy`, `changes` and `objection` of each that did not work.
    `precision` is the one to ship, if another works without the cure, which could only slow it.
    """

    trial: str | None
    summary: str
    model: str | None = None
    changes: tuple[str, ...] = ()
    profiles: tuple[dict[str, str], ...] = ()
    status: str | None = None
    run: str | None = None
    tried: tuple[dict[str, Any], ...] = ()
    warm_up: str | None = None
    settings: dict[str, str] | None = None
    precision: str | None = None

    @property
    def ok(self) -> bool:
        return self.status is not None or self.trial is None

    def as_data(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        details = [*self.changes[:_LISTED], *(each["flags"] for each in self.profiles)]
        if len(self.changes) > _LISTED:
            details.append(f"And {len(self.changes) - _LISTED} more, which fix.json lists.")
        flag = " --accept-built" if self.status == "builds" else ""
        flag += f" --precision {self.precision}" if self.precision else ""
        ship = self.run and f"shapesweep ship {shlex.quote(_near(self.run))} --out deploy{flag}"
        model = self.model and _near(self.model)
        sections = [
            wrapped(self.summary, hanging=""),
            "\n".join(f"  {each}" for each in details),
            "\n".join(f"{what}: {words}" for what, words in (("Model", model), ("Next", ship)) if words),
        ]
        return "\n\n".join(filter(None, sections))


def _near(path: str) -> str:
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else path


def fix(
    findings: Findings, run: Path, trial: str | None, most: int, progress: Progress, depth: int = 0
) -> Fix:
    chosen = symptoms.choose(findings, trial) or next(
        (t for t in findings.trials if _is_narrowed(findings, t)), None
    )
    if chosen is None:
        return Fix(None, f"{nothing_failed(findings, run)} There is nothing to fix.")
    # What a setting does not cure needs another model, and that may well cure both.
    harder = (t for t in findings.trials if t.runs_wrongly and t.beyond_profiles and not t.kernels)
    first = next((each for each in harder if not symptoms.obstacle(each)), None)
    if (
        not trial
        and chosen.kernels
        and first
        and (done := _fix(findings, run, first, most, progress, depth)).ok
    ):
        return done
    return _fix(findings, run, chosen, most, progress, depth)


def _fix(findings: Findings, run: Path, chosen: Trial, most: int, progress: Progress, depth: int) -> Fix:
    if (why := symptoms.obstacle(chosen)) and (chosen.failed or not _is_narrowed(findings, chosen)):
        raise UsageError(why)
    folder = run.absolute() / "fix" / chosen.id
    with opened(findings, chosen, run, most, progress) as session:
        folder.mkdir(parents=True, exist_ok=True)
        for stale in (folder / "fix.json", folder / "model.onnx", files.weights_path(folder / "model.onnx")):
            stale.unlink(missing_ok=True)
        try:
            result = _Fixer(findings, run, session, folder, depth).fix()
        except Failed as failed:
            raise MachineError(f"The model could not be changed. {failed}") from None
        write_text(folder / "fix.json", json.dumps(result.as_data(), indent=2) + "\n")
    exports.refresh(findings, run)
    return result


def _is_narrowed(findings: Findings, trial: Trial) -> bool:
    """Whether its builder takes fewer shapes than the model, as when axes that share a placeholder must be equal."""
    backend, rule = trial.attempt.backend, findings.plan.builder_rules.get(trial.attempt.backend)
    joined = findings.plan.signature.placeholders and backend.startswith("tensorrt")
    return bool(joined or (rule and (rule.conditions or rule.ties)))


class _Fixer:
    def __init__(
        self, findings: Findings, run: Path, session: RepairSession, folder: Path, depth: int
    ) -> None:
        self._findings, self._session, self._trial, self._folder = findings, session, session.trial, folder
        self._run, self._depth = run.absolute(), depth
        serving = of_kinds(session.plan.options, "serving")
        backends = list(dict.fromkeys(lane.backend for lane in session.plan.lanes))
        self._keywords = {**serving, **keywords(session.plan), "backend": backends, "grid_seconds": 0}
        self._ladder = Ladder(session, findings, folder / "tried")
        self._rejected: list[Cure] = []

    def fix(self) -> Fix:
        for cure in self._ladder.widenings() if _is_narrowed(self._findings, self._trial) else ():
            if done := self._try(cure):
                return done
        for cure in self._ladder.cures() if self._trial.failed else ():
            if done := self._by_profile() if cure.name == PROFILES else self._try(cure):
                return done
        return self._result(self._nothing_worked())

    def _sweep(self, cure: Cure, **changed: Any) -> Findings:
        """Sweeps with a cure. Its folder begins with this run's failures, which its engines must then pass."""
        self._session.progress.say(f"sweeping with {cure.words}")
        model = cure.model or self._keywords["model"]
        options = Options.of(
            {**self._keywords, **cure.options, **changed, "model": model, "out": self._out(cure)}
        )
        past, digest = self._findings.history, info.read(model).digest()
        folders.check_ours(options.folder)
        with folders.locked(options.folder):
            journal = Journal(options.folder)
            own = [(past.plan, attempts) for attempts in past.attempts.values()]
            failed = {
                each.id
                for each in (*self._findings.trials, *self._findings.earlier)
                if each.decision.witnesses
            }
            for plan, attempts in (pair for pair in (*past.earlier, *own) if pair[1][0].trial in failed):
                before = replace(plan, id=ids.of(plan.id, attempts[0].trial, digest), original_digest=digest)
                journal.inherit(before, attempts)
        if (self._run / "samples").is_dir():
            shutil.copytree(self._run / "samples", options.folder / "samples", dirs_exist_ok=True)
        return running.run(options, progress=self._session.progress)

    def _out(self, cure: Cure) -> Path:
        return self._folder / "tried" / cure.name

    def _result(self, summary: str, **fields: Any) -> Fix:
        tried = [
            {"remedy": t.name, "changes": list(t.changes), "objection": t.objection} for t in self._rejected
        ]
        return Fix(self._trial.id, summary, tried=tuple(tried), **fields)

    def _by_profile(self) -> Fix | None:
        session, trial, findings, run = self._session, self._trial, self._findings, self._run
        searched = (
            "grid" not in session.plan.options
            and "like" not in session.plan.options
            and not any("search" in each or "time-budget" in each for each in findings.history.undone or ())
            and findings.history.undone is not None
        )
        profiles, cure = verifying.serving(findings, trial), Cure(PROFILES, "other profiles")
        if not profiles and session.lane.ignores_profiles:
            return None
        if not profiles and not searched:
            lane = {"backend": session.lane.backend, "precision": session.lane.precision}
            findings = self._sweep(cure, grid="auto", levels=None, max_builds=_SEARCH_BUILDS, **lane)
            profiles, run = verifying.serving(findings, trial), self._out(cure)
        if not profiles:
            why = f"no {verifying.MOST_PROFILES} or fewer that work were found to hold the trial's shapes"
            self._rejected.append(replace(cure, name=cure.words, objection=why))
            return None
        rows, verified = _rows(findings, profiles), all(each.verified for each in profiles)
        what = "Another profile is" if len(rows) == 1 else f"{len(rows)} other profiles are"
        summary = (
            f"The model needs no change. {what} all it takes to hold the working shapes of trial {trial.id}: "
            f"{_flags(rows)}. {_standing(verified, session)}"
        )
        return self._result(summary, profiles=rows, status=_status(verified), run=str(run))

    def _try(self, cure: Cure) -> Fix | None:
        """The fix, if the cure's sweep passes. If that shows a second fault, a cure for it is added."""
        trial, objection = self._trial, cure.objection
        if not objection:
            after = self._sweep(cure)
            test = verifying.objection_to_gain if cure.widens else verifying.objection
            objection = test(self._findings, after, trial)
            if cure.name == KEEP_FP32:
                tests = self._ladder.tests
                for each in [each for each in after.trials if each.failed][:3]:
                    tests[each.profile] = (*tests.get(each.profile, ()), *cases_of(each))
            elif (
                not cure.widens
                and self._depth < _MOST_CURES - 1
                and (second := verifying.second_fault(after, trial))
                and (more := self._again(after, cure, second))
            ):
                return more
            if not objection:
                return self._cured(cure, after)
        self._rejected.append(replace(cure, objection=objection))
        if cure.model:
            discard(cure.model)
        return None

    def _again(self, after: Findings, cure: Cure, second: Trial) -> Fix | None:
        """Fixes the `second` fault in the sweep of `cure`, and returns both cures as one."""
        session = self._session
        try:
            more = fix(after, self._out(cure), second.id, session.most, session.progress, self._depth + 1)
        except UsageError:  # It is no fault of an engine.
            return None
        if more.run is None or verifying.objection(
            self._findings, Findings(history(Path(more.run))), self._trial
        ):
            return None
        model = Path(more.model) if more.model else cure.model
        return replace(
            more,
            trial=self._trial.id,
            summary=f"With {cure.words}, trial {self._trial.id} showed a second fault, and both cures are needed. "
            f"{more.summary}",
            model=self._delivered(model),
            changes=(*cure.changes, *more.changes),
            warm_up=more.warm_up or cure.options.get("warm_up"),
            settings={**(_settings(cure) or {}), **(more.settings or {})} or None,
        )

    def _delivered(self, model: Path | None) -> str | None:
        if model is None:
            return None
        target = self._folder / "model.onnx"
        for source, copy in ((files.weights_path(model), files.weights_path(target)), (model, target)):
            if source.exists():
                with atomic(copy) as partial:
                    shutil.copyfile(source, partial)
        return str(target)

    def _cured(self, cure: Cure, after: Findings) -> Fix:
        trial, verified = self._trial, verifying.verified(after, self._trial)
        others = () if cure.widens else _rows(after, verifying.instead(after, trial))
        gain = (
            "takes shapes that the builder refused"
            if cure.widens
            else f"passes where trial {trial.id} failed"
        )
        sentences = [
            f"The model with {cure.words} {gain}.",
            _standing(verified, self._session),
            verifying.price(after, trial),
        ]
        if others:
            sentences.append(f"Build it with {_flags(others)}.")
        if cure.name == KEEP_FP32:
            sentences.append(
                f"It is already {trial.attempt.precision} elsewhere, so build it as it is, strongly typed."
            )
        if not cure.minimal:
            sentences.append("Fewer may do: run it again, or raise --max-builds, to go on.")
        if left := [each.precision for each in after.safe.targets if not each.profiles and not each.unasked]:
            sentences.append(f"In {text.joined(left)}, no profile is safe still.")
        if trial.call_order and not cure.model and not others:
            others = _rows(self._findings, verifying.serving(self._findings, trial))
            if others:
                sentences.append(
                    "Or change nothing, and use these profiles, which leave the harmful shapes out."
                )
        targets = self._findings.safe.targets
        working = (each.coverage == 1 for each in targets if each.precision != trial.lane.precision)
        return self._result(
            " ".join(filter(None, sentences)),
            model=self._delivered(cure.model),
            changes=tuple(cure.changes),
            profiles=others,
            status=_status(verified),
            run=str(self._out(cure)),
            warm_up=cure.options.get("warm_up"),
            settings=_settings(cure),
            precision=trial.lane.precision if any(working) and not cure.widens else None,
        )

    def _nothing_worked(self) -> str:
        session = self._session
        sentences = [f"No fix was found for trial {self._trial.id}, and no model was written."]
        sentences += [f"Tried {each.name}: {each.objection}." for each in self._rejected]
        if self._trial.failed:
            found = self._ladder.blame
            if found.culprits:
                fault = f"The fault is {'in' if found.finished else 'among'} {named(found.culprits)}"
                sentences.append(f"{fault}, and `shapesweep explain` writes a reproducer for it.")
            else:
                sentences.append("No node could be blamed; `shapesweep explain` says why.")
            if session.overflows and not session.lane.converted:
                sentences.append(
                    "Only a model that shapesweep converts can keep nodes in fp32: sweep the fp32 one in fp16."
                )
        return " ".join(sentences)


def _settings(cure: Cure) -> dict[str, str] | None:
    return {
        name: str(value) for name, value in cure.options.items() if name not in ("warm_up", "precision")
    } or None


def _rows(findings: Findings, profiles: Sequence[SafeProfile]) -> tuple[dict[str, str], ...]:
    signature = findings.plan.signature
    return tuple(
        {**text.profile_texts(signature, each.profile), "flags": snippets.flags(signature, each.profile)}
        for each in profiles
    )


def _flags(rows: Sequence[dict[str, str]]) -> str:
    return "; ".join(row["flags"] for row in rows)


def _status(verified: bool) -> str:
    return "verified" if verified else "builds"


def _standing(verified: bool, session: RepairSession) -> str:
    lane = session.lane
    if verified:
        return f"That is verified in {lane.precision} on {lane.backend}."
    return f"That only builds in {lane.precision} on {lane.backend}: accuracy was not checked."
