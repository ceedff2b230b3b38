"""Sweeping the gallery's models."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shapesweep.api.sweeps import PathLike, Sweep, run
from shapesweep.errors import UsageError
from shapesweep.gallery import entries
from shapesweep.gallery.entries import ENTRIES, Entry
from shapesweep.options import read
from shapesweep.reporting import summary
from shapesweep.reporting.terminal import wrapped

_QUICK = "merged-decoder"


@dataclass(frozen=True)
class Demo:
    """A sweep of a gallery entry, and the spec that it was made from. Printing it gives the summary."""

    entry: Entry
    planted: bool
    spec: Path
    sweep: Sweep
    notes: tuple[str, ...]

    def as_data(self) -> dict[str, Any]:
        about = {**_listed(self.entry), "planted": self.planted, "spec": str(self.spec), "notes": self.notes}
        return {"demo": about, **summary.as_data(self.sweep.findings, self.sweep.folder)}

    def __str__(self) -> str:
        before, after = (
            "\n".join(map(wrapped, part)) for part in (self.entry.preface(self.planted), self.notes)
        )
        return "\n\n".join(filter(None, (before, str(self.sweep), after)))

    __repr__ = __str__


def _listed(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "symptom": entry.symptom,
        "source": entry.source,
        "plantable": bool(entry.plant),
    }


def demos() -> list[dict[str, Any]]:
    """Each entry's `name`, `symptom` and `source`, and whether it is `plantable`."""
    return [_listed(entry) for entry in ENTRIES]


def demo(name: str | None = None, *, planted: bool = False, **options: Any) -> Demo:
    """Writes an entry's model and spec into the run folder, and sweeps it. The keywords are those of `run`.

    With no name and no backend it only builds, so it is quick and the same with or without a GPU.
    With `planted`, a copy that has the reported symptom is swept against the original.
    """
    entry = entries.find(_QUICK if name is None else name)
    if planted and not entry.plant:
        others = ", ".join(each.name for each in ENTRIES if each.plant)
        raise UsageError(f"{entry.name} has no planted copy, as its fault is real. These have one: {others}.")
    if options.get("dry_run"):
        raise UsageError("A demo has no dry run. Write its spec with `demo --write`, and give that to `run`.")
    options = {key: value for key, value in options.items() if value is not None}
    notes = []
    if name is None:
        options.setdefault("build_only", "backend" not in options)
        notes.append(
            "`shapesweep demo --list` has more. For your own model, start with `shapesweep inspect MODEL`."
        )
    if options.setdefault("backend", None) is None and _lacks_tvm(entry):
        options.update(backend="auto", shape_mode="auto")
        notes.append("TVM is not installed, so TensorRT stood in. To get it: pip install 'shapesweep[tvm]'.")
    own_folder = Path("results", f"demo-{entry.stem(planted)}")
    folder = read.path(options.pop("out", own_folder))
    spec = _write(entry.files(planted), folder, overwrite=folder == own_folder)[-1]
    sweep = run(spec=spec, out=folder, **options)
    if name is not None and all(lane.cannot_run for lane in sweep.findings.plan.lanes):
        notes.append("To check the numbers without a GPU, add --backend tvm or --backend onnxruntime.")
    return Demo(entry, planted, spec, sweep, tuple(notes))


def _lacks_tvm(entry: Entry) -> bool:
    return entry.options.get("backend") == "tvm" and importlib.util.find_spec("tvm") is None


def write_demos(folder: PathLike, name: str | None = None) -> list[Path]:
    """Writes the models and specs of one entry or of all, planted copies included."""
    files: dict[str, bytes] = {}
    for entry in ENTRIES if name is None else [entries.find(name)]:
        files |= entry.files(False) | entry.files(entry.plant is not None)
    return _write(files, read.path(folder))


def _write(files: Mapping[str, bytes], folder: Path, overwrite: bool = False) -> list[Path]:
    """Unless told to `overwrite`, writes nothing if a file of the same name has other content."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        there = {name: (folder / name).read_bytes() for name in files if (folder / name).exists()}
        # Another sweep may be reading a file that is already right.
        to_write = [name for name in files if there.get(name) != files[name]]
        if not overwrite and (taken := [name for name in to_write if name in there]):
            raise UsageError(f"{folder / taken[0]} is not the demo's file. Move it, or name another folder.")
        for name in to_write:
            (folder / name).write_bytes(files[name])
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from None
    return [folder / name for name in files]
