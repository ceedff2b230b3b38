"""A reference run on disk: written once, then memory-mapped by every trial that probes its shape."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shapesweep.analysis.matching import Choice, Expected


def write(folder: Path, feeds: Mapping[str, np.ndarray], expected: Expected) -> int:
    """Returns the bytes taken."""
    folder.mkdir(parents=True, exist_ok=True)
    sizes: list[int] = []

    def saved(array: np.ndarray | None) -> int | None:
        if array is None:
            return None
        # The .npy format does not know bfloat16 or float8.
        np.save(
            folder / f"{len(sizes)}.npy", array if array.dtype.kind in "biuf" else array.astype(np.float32)
        )
        sizes.append(array.nbytes)
        return len(sizes) - 1

    contents = {
        **vars(expected),
        "feeds": {name: saved(array) for name, array in feeds.items()},
        "outputs": {name: saved(array) for name, array in expected.outputs.items()},
        "unmasked": {name: saved(array) for name, array in expected.unmasked.items()},
        "choices": [
            {**vars(c), "chosen": saved(c.chosen), "scores": saved(c.scores)} for c in expected.choices
        ],
    }
    (folder / "contents.json").write_text(json.dumps(contents))
    return sum(sizes)


def read(folder: Path) -> tuple[dict[str, np.ndarray], Expected]:
    def loaded(index: int | None) -> Any:
        return None if index is None else np.asarray(np.load(folder / f"{index}.npy", mmap_mode="r"))

    contents = json.loads((folder / "contents.json").read_text())
    feeds = {name: loaded(index) for name, index in contents.pop("feeds").items()}
    for part in ("outputs", "unmasked"):
        contents[part] = {name: loaded(index) for name, index in contents[part].items()}
    contents["choices"] = [
        Choice(**{**each, "chosen": loaded(each["chosen"]), "scores": loaded(each["scores"])})
        for each in contents["choices"]
    ]
    return feeds, Expected(**contents)
