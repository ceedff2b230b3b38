"""The files of a shipped folder."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from shapesweep import __version__
from shapesweep.analysis import ranges
from shapesweep.analysis.findings import Findings
from shapesweep.errors import UsageError
from shapesweep.inputs import info
from shapesweep.isolation.environment import environment
from shapesweep.reporting.coverage import detectable_share
from shapesweep.reporting.recipes import Build, triton
from shapesweep.shapes import cases, text
from shapesweep.shapes.axes import Tensor
from shapesweep.shapes.safe import SafeRanges, Target
from shapesweep.shipping import guards
from shapesweep.shipping.joining import Joiner, Joint
from shapesweep.store import ids

MANIFEST = "manifest.json"
FORMAT = 1
_MOST_KEPT_OUT = 20
_SEAL, _UNSEALED = "manifest_sha256", "manifest.earlier-{}.json"
_EXAMPLES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt", "onnxruntime": "onnxruntime"}


def foreign_files(folder: Path) -> list[str]:
    """What would be lost if the folder were replaced: all that `ship` did not write, or that was edited."""
    ours: dict[str, str] = {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        raw = (folder / MANIFEST).read_bytes()
        manifest = json.loads(raw)
        ours = dict(manifest["files"]) if manifest["shapesweep"] else {}
        if ours and (_SEAL not in manifest or raw == _sealed(manifest)):
            ours[MANIFEST] = ids.of_files([folder / MANIFEST])
    if not ours and (folder / MANIFEST).exists():
        return [MANIFEST]

    def is_ours(path: Path) -> bool:
        name = path.relative_to(folder).as_posix()
        if path.is_symlink():
            return False
        if path.is_dir():
            return name == "__pycache__" or any(each.startswith(f"{name}/") for each in ours)
        if path.parent == folder / "__pycache__":
            return path.suffix == ".pyc"
        return name in ours and path.is_file() and ours[name] == ids.of_files([path])

    return sorted(each.relative_to(folder).as_posix() for each in folder.rglob("*") if not is_ours(each))


def other_purpose(folder: Path, backend: str, safe: SafeRanges) -> str:
    """How the shipment in a folder differs, if whatever serves it could not take the new one in its place."""
    if not (folder / MANIFEST).exists():
        return ""
    old = json.loads((folder / MANIFEST).read_bytes())
    if old.get("backend", backend) != backend:
        return f"for {old['backend']}"
    for side, tensors in (("inputs", safe.signature.inputs), ("outputs", safe.outputs)):
        if side in old and {each["name"] for each in old[side]} != {each.name for each in tensors}:
            return f"of {old['model']['name']}, with other {side}"
    return ""


def _sealed(manifest: dict[str, Any]) -> bytes:
    """With the digest of the rest of itself, by which an edit shows."""
    rest = {name: value for name, value in manifest.items() if name != _SEAL}
    seal = hashlib.sha256(json.dumps(rest).encode()).hexdigest()
    return (json.dumps({**rest, _SEAL: seal}, indent=2) + "\n").encode()


def keep_old_manifest(old: Path, folder: Path) -> None:
    """One with no seal may have been edited, so it is carried along."""
    if (old / MANIFEST).exists():
        sealed = _SEAL in json.loads((old / MANIFEST).read_bytes())
        for each in old.glob(_UNSEALED.format("*")):
            shutil.copyfile(each, folder / each.name)
        if not sealed:
            shutil.copyfile(old / MANIFEST, folder / _UNSEALED.format(ids.of_files([old / MANIFEST])[:8]))


def write(
    folder: Path, findings: Findings, safe: SafeRanges, joiner: Joiner, engines: Sequence[Joint]
) -> list[dict[str, Any]]:
    """`safe` is the `answer` for these engines. Returns what the manifest says of each."""
    lane, (target,) = joiner.lane, safe.targets
    build = Build.of(safe, target, Path(), [each.places for each in engines])
    weights = _copy_model(joiner.model, folder)
    rows = []
    for index, joint in enumerate(engines):
        name = build.engine_file(index) if joint.standalone else "model.onnx"
        suffix = f"-{index}" if index else ""
        if joint.standalone:
            shutil.move(joint.file, folder / name)
        if (joint.cache / "timings").exists():
            shutil.move(joint.cache / "timings", folder / f"timing{suffix}.cache")
        if lane.backend == "tensorrt":
            try:
                config = triton.config(
                    build, index, joint.contents, _max_batch(findings, safe, joint), _keep_out(safe)
                )
            except UsageError as problem:
                config = triton.comment(str(problem))
            (folder / f"config{suffix}.pbtxt").write_text(config + "\n", encoding="utf-8")
        rows.append(_row(safe, joint, name, ids.of_files([folder / name])))
    shipped = [
        {"path": row["path"], "sha256": row["sha256"], "places": joint.places}
        | {"weights": {} if joint.standalone else weights}
        for row, joint in zip(rows, engines, strict=True)
    ]
    for name, source in guards.sources(safe, shipped).items():
        (folder / name).write_text(source, encoding="utf-8")
    if example := _EXAMPLES.get(lane.backend):
        shutil.copyfile(
            Path(__file__).with_name("templates") / f"{example}_example.py", folder / "example.py"
        )
    files = sorted(each for each in folder.rglob("*") if each.is_file())
    warm_up = findings.plan.warm_up
    manifest = {
        "format": FORMAT,
        "shapesweep": __version__,
        "model": {"name": Path(safe.model).name, "sha256": safe.digest, "kept_in_fp32": target.kept_in_fp32},
        **{
            name: getattr(lane, name)
            for name in ("backend", "version", "precision", "typing", "gpu", "driver")
        },
        "build_options": build.options,
        "tolerances": safe.tolerances,
        "engines": rows,
        "inputs": [
            _tensor(each, engines[0]) | {"holds_shape": bool(each.values)} for each in safe.signature.inputs
        ],
        "outputs": [_tensor(each, engines[0]) for each in safe.outputs],
        "barriers": list(findings.plan.barriers),
        "specialization": build.strategy,
        "warm_up": None if warm_up is None else _numbers(safe, safe.signature.sizes(warm_up)),
        "environment": environment(),
        "files": {each.relative_to(folder).as_posix(): ids.of_files([each]) for each in files},
    }
    (folder / MANIFEST).write_bytes(_sealed(manifest))
    return rows


def _tensor(tensor: Tensor, joint: Joint) -> dict[str, Any]:
    """Its type is the engine's, which the parser may have narrowed. A size that varies is -1."""
    types = joint.contents.types if joint.contents else {}
    dims = [dim if isinstance(dim, int) else -1 for dim in tensor.dims]
    return {"name": tensor.name, "dtype": types.get(tensor.name, tensor.dtype), "shape": dims}


def _numbers(safe: SafeRanges, sizes: Mapping[str, int]) -> dict[str, list[int]]:
    """Each input's shape, or for a shape tensor its values."""
    return {each.name: list(each.numbers(sizes)) for each in safe.signature.inputs}


def _max_batch(findings: Findings, safe: SafeRanges, joint: Joint) -> int:
    """Up to which Triton may merge requests, or 0. Every batch from 1 to that must be as safe as each request was."""
    signature, (target,) = safe.signature, safe.targets
    if not findings.plan.rows_independent or signature.batch is None or findings.plan.barriers:
        return 0
    if not all(rule.confirmed for rule in (safe.model_rule, target.builder_rule) if rule):
        return 0
    batch, own = signature.batch, [target.profiles[place] for place in joint.places]
    rules = (safe.envelope, safe.model_rule, target.builder_rule)
    thinned = any(signature.axes[batch] in each.axes for rule in rules if rule for each in rule.conditions)
    first = all(each.dims[:1] == (signature.axes[batch],) for each in signature.inputs)
    failed = any(hazard.box.meets(each.profile.box) for hazard in target.hazards for each in own)
    spans = {(each.profile.min[batch], each.profile.max[batch]) for each in own}
    if thinned or failed or not first or len(spans) > 1 or not all(each.whole for each in own):
        return 0
    ((low, high),) = spans
    return high if low == 1 < high else 0


def _keep_out(safe: SafeRanges) -> list[str]:
    signature, (target,) = safe.signature, safe.targets
    stated = [each for rule in (safe.model_rule, target.builder_rule) if rule for each in rule.stated]
    thinning = (each for each in safe.envelope.conditions if str(each) != f"{each.axes[0]} is at least 0")
    lines = [
        f"Any but those where {text.labelled(signature, each)}."
        for each in (*signature.ties, *stated, *thinning)
    ]
    boxes = [
        *(each.box for each in target.hazards),
        *(box for each in target.profiles for box in each.unchecked),
    ]
    held = [box for box in boxes if any(box.meets(each.profile.box) for each in target.profiles)]
    lines += [f"{text.span_text(signature, *box)}." for box in held[:_MOST_KEPT_OUT]]
    sure = all(rule.confirmed for rule in (safe.model_rule, target.builder_rule) if rule)
    return (
        lines
        if sure and len(held) <= _MOST_KEPT_OUT and not any(each.capped for each in target.profiles)
        else [*lines, "Any other that guard.py refuses."]
    )


def _copy_model(model: Path, folder: Path) -> dict[str, str]:
    """Its weights keep their names, which the model holds. Returns their digests."""
    digests = {}
    shutil.copyfile(model, folder / "model.onnx")
    for weights in info.read(model).files[1:]:
        copy = folder / weights.relative_to(model.absolute().parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(weights, copy)
        digests[copy.relative_to(folder).as_posix()] = ids.of_files([copy])
    return digests


def answer(findings: Findings, target: Target, engines: Sequence[Joint]) -> SafeRanges:
    """The run's answer for this precision, in which a profile is verified only as far as its shipped engine is."""
    trials = {
        place: trial for joint in engines for place, trial in zip(joint.places, joint.trials, strict=True)
    }
    profiles = []
    for place, each in enumerate(target.profiles):
        shipped = ranges.safe_profile(trials[place], findings.space(target), findings.plan)
        unchecked = (box for box in shipped.unchecked if not any(map(box.holds, each.passed)))
        own = each if shipped.verified == each.verified and not shipped.capped else shipped
        profiles.append(
            replace(own, trial=each.trial, unchecked=tuple(dict.fromkeys([*each.unchecked, *unchecked])))
        )
    safe, built = findings.safe, not all(each.verified for each in profiles)
    rule = ranges.revised(
        safe.model_rule, [p for trial in trials.values() for p in trial.points("invalid")], safe.signature
    )
    return replace(
        safe,
        model_rule=rule,
        model=Path(safe.model).name,
        source="",
        files=None,
        targets=(replace(target, profiles=tuple(profiles), unasked=False),),
        accept_built=built,
    )


def _row(safe: SafeRanges, joint: Joint, name: str, digest: str) -> dict[str, Any]:
    profiles = []
    for place, trial in zip(joint.places, joint.trials, strict=True):
        passed = set(trial.points("verified"))
        drawn = {probe.point for probe in trial.attempt.probes if probe.uniform} & passed
        evidence = {
            "shapes_run": len(passed),
            "calls": sum(bool(each.rulings) for each in trial.evidence.calls),
            "sequences": len(trial.sequences),
            "detectable_share": detectable_share(len(drawn)) if drawn else None,
        }
        shapes = {
            end: _numbers(safe, sizes)
            for end, sizes in zip(("min", "opt", "max"), safe.signature.extremes(trial.profile), strict=True)
        }
        worst = trial.worst[1].error if trial.worst else None
        profiles.append(
            {
                **text.profile_texts(safe.signature, trial.profile),
                "shapes": shapes,
                "values": cases.fixed(
                    f"{safe.targets[0].profiles[place].values},{safe.fixed_flags}", shapes["min"]
                ),
                "span": text.span_text(safe.signature, *trial.profile.box),
                **evidence,
                "worst_error": worst,
            }
        )
    return {
        "path": name,
        "sha256": digest,
        "status": joint.status,
        "profiles": profiles,
        "switches": joint.switches,
    }
