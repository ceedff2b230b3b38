"""The one sample that an application meant to feed, from the user's files."""

from __future__ import annotations

import itertools
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shapesweep.comparison import dumps
from shapesweep.errors import UsageError
from shapesweep.inputs import images, samples
from shapesweep.inputs.data import Recipe

_SELF_DESCRIBING = (".npy", ".npz", ".json", ".py")


def read(
    arguments: Sequence[str], recipe: Recipe, pixels: samples.Pixels, sizes: Mapping[str, int], scratch: Path
) -> tuple[dict[str, np.ndarray], bool]:
    """An array for every input, and whether one came from an image file. Nothing is made up."""
    names = [each.name for each in recipe.signature.inputs]
    feeds: dict[str, np.ndarray] = {}
    from_image = False
    for argument in arguments:
        name, path = dumps.named(argument, names, "input")
        suffix = path.suffix.lower()
        image = any(map(images.is_image, path.iterdir() if path.is_dir() else [path]))
        from_image |= image
        array = None
        if path.is_file() and not image and suffix not in _SELF_DESCRIBING:
            if not name and len(names) > 1:
                raise UsageError(f"{path} does not say which input it is for. Give it as {names[0]}={path}.")
            name = name or names[0]
            array = dumps.read_input(path, recipe.signature.input(name), sizes)
        elif name and name != path.stem and suffix in (".npy", ".npz"):
            arrays = list(samples.load_arrays(path).values())
            array = arrays[0] if len(arrays) == 1 else None
        if array is not None:
            # Saved under its name, so that it is checked like any other sample. np.savez refuses the name `file`.
            path = scratch / f"{path.stem}.npz"
            with zipfile.ZipFile(path, "w") as npz, npz.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, samples.savable(array))
        found = list(itertools.islice(samples.read(path, recipe, replace(pixels, flatten=False)), 2))
        if len(found) > 1 or found[0].keys() & feeds.keys():
            raise UsageError(
                "--inputs holds several samples. Give the one that the outputs are from; a batch goes in one .npy."
            )
        feeds |= found[0]
    if missing := [name for name in names if name not in feeds]:
        raise UsageError(
            f"--inputs has nothing for input '{missing[0]}'. Every input is needed: {', '.join(names)}."
        )
    return feeds, from_image
