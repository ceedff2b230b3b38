"""Looking after a run folder."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from shapesweep.errors import UsageError
from shapesweep.store.journal import NAME
from shapesweep.store.sweeps import Plan

_LOCK = ".lock"
_EXPORTS = ("report.html", "safe.json", "trials.csv", "trials.parquet", "probes.csv", "probes.parquet")


def check_ours(folder: Path) -> None:
    """Refuses a folder that no sweep has used, if a sweep would replace a file in it."""
    if not any(os.path.exists(folder / name) for name in (NAME, _LOCK)):
        for name in _EXPORTS:
            if os.path.exists(folder / name):
                raise UsageError(
                    f"{folder} is not a run folder, and its {name} would be replaced. Choose another --out."
                )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the run folder if need be, and keeps other sweeps out of it."""
    lock = FileLock(folder / _LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another sweep is using {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise UsageError(
            f"Cannot write to the output folder {folder}: {error.strerror}. Choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()


def check_junit(file: Path) -> None:
    """It is written when the sweep ends, which is too late to find out. Only XML is replaced."""
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=file.parent).close()
        elif file.is_file() and file.stat().st_size and file.suffix != ".xml":
            with file.open("rb") as old:
                if old.read(5) != b"<?xml":
                    raise UsageError(f"--junit would replace {file}, which is not XML. Name another file.")
    except OSError as error:
        raise UsageError(f"Cannot write --junit {file}: {error.strerror}.") from None
    if file.is_dir():
        raise UsageError(f"--junit takes a file, but {file} is a folder.")


def drop_old_models(folder: Path, plan: Plan) -> None:
    """Conversions of an earlier revision can be large, and one could be deployed by mistake."""
    current = {lane.precision: Path(lane.converted).parent.name for lane in plan.lanes if lane.converted}
    for precision, name in current.items():
        for each in folder.glob(f"models/{precision}-{'[0-9a-f]' * 12}"):
            if each.name != name:
                drop_model(each)


def drop_model(folder: Path) -> None:
    """Deletes a model that a sweep wrote. An engine that the user built beside it stays."""
    with suppress(OSError):
        for name in ("model.onnx", "model.onnx.data"):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def withdraw_answer(folder: Path) -> None:
    """If the sweep that begins is killed or cannot write, an earlier one's answer must not be taken for its own."""
    try:
        (folder / "safe.json").unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot replace {folder / 'safe.json'}: {error.strerror}.") from None


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    path = folder.absolute() / ".scratch"
    shutil.rmtree(path, ignore_errors=True)  # A killed sweep could not clear it.
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
