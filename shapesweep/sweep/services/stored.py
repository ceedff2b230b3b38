"""A reference run in a scratch file: written once, then memory-mapped by every trial that probes its shape."""

from __future__ import annotations

import mmap
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shapesweep.measure.matching import Expected
from shapesweep.measure.noise import Estimate
from shapesweep.store.files import atomic
from shapesweep.store.sweeps import Yardstick

_ALIGNMENT = 64


def write(file: Path, feeds: Mapping[str, np.ndarray], expected: Expected) -> int:
    """Returns the bytes taken."""
    return _dump(file, (dict(feeds), expected))


def read(file: Path) -> tuple[dict[str, np.ndarray], Expected]:
    return _load(file)


def write_noise(file: Path, yardstick: Yardstick, noise: Mapping[str, Estimate]) -> int:
    """Beside a run that is already stored. Returns the bytes taken."""
    return _dump(noise_file(file, yardstick), dict(noise))


def read_noise(file: Path, yardstick: Yardstick) -> dict[str, Estimate]:
    return _load(noise_file(file, yardstick))


def noise_file(file: Path, yardstick: Yardstick) -> Path:
    return file.with_name(f"{file.name}-{yardstick.precision}-{yardstick.arithmetic}-{yardstick.tails:d}")


def _dump(file: Path, value: object) -> int:
    """The pickle comes first, and the arrays' own bytes after it, so that they can be mapped."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(value, 5, buffer_callback=buffers.append)
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic(file) as partial, partial.open("wb") as stream:
        pickle.dump((body, [each.raw().nbytes for each in buffers]), stream)
        for each in buffers:
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            stream.write(each.raw())
        return stream.tell()


def _load(file: Path) -> Any:
    with file.open("rb") as stream:
        body, sizes = pickle.load(stream)
        end, mapped = stream.tell(), memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    buffers = []
    for size in sizes:
        start = end + -end % _ALIGNMENT
        buffers.append(mapped[start : (end := start + size)])
    return pickle.loads(body, buffers=buffers)
