"""Real input samples from the files that users have. Nothing here unpickles."""

from __future__ import annotations

import base64
import difflib
import io
import json
import runpy
import sys
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shapesweep.errors import UsageError
from shapesweep.inputs import images
from shapesweep.inputs.data import Recipe, Sample
from shapesweep.shapes.axes import Misfit, Signature, Tensor

MAX_SAMPLES = 64
_ARRAYS = (".npy", ".npz")
_FORMS = "Give .npy, .npz, .json or image files, or a script."

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Pixels:
    """An image is fed as `(pixel / 255 - mean) / std`, in RGB order. An integer input gets the pixels.

    Without `flatten`, transparency that the input cannot hold is refused.
    """

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    flatten: bool = True


def store(
    paths: Sequence[Path], recipe: Recipe, pixels: Pixels, folder: Path
) -> tuple[tuple[Sample, ...], bool]:
    """Writes the samples into a folder as .npy files. Also says whether some were left out."""
    samples: list[Sample] = []
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        for arrays in read(path, recipe, pixels):
            if len(samples) == MAX_SAMPLES:
                return tuple(samples), True
            files = {name: folder / f"{len(samples)}-{index}.npy" for index, name in enumerate(arrays)}
            for name, array in arrays.items():
                np.save(files[name], savable(array), allow_pickle=False)
            forms = {
                name: tuple(map(int, array.ravel())) if recipe.signature.input(name).values else array.shape
                for name, array in arrays.items()
            }
            try:
                recipe.signature.read(forms)
            except Misfit as problem:
                raise UsageError(f"A sample in {path} does not fit: {problem}.") from None
            samples.append(Sample(files, forms))
    return tuple(samples), False


def savable(array: np.ndarray) -> np.ndarray:
    """A .npy cannot say that it holds bf16 or fp8."""
    return array.astype(np.float32) if array.dtype.name.startswith(("bfloat", "float8")) else array


def read(path: Path, recipe: Recipe, pixels: Pixels) -> Iterator[Arrays]:
    """Each sample in a file or folder, checked against the model's inputs and in their types."""
    if not path.exists():
        raise UsageError(f"The inputs {path} do not exist.")
    count = 0
    for source, arrays in _raw(path, recipe, pixels):
        try:
            if not arrays:
                raise UsageError("it holds no arrays.")
            names = _meant(arrays, recipe.signature)
            yield {name: _conformed(recipe.signature.input(name), arrays[name], recipe) for name in names}
        except UsageError as problem:
            raise UsageError(f"A sample in {source} does not fit: {problem}") from None
        count += 1
    if not count:
        raise UsageError(f"{path} holds no samples. {_FORMS}")


def _meant(keys: Collection[str], signature: Signature) -> list[str]:
    """The keys meant as inputs, without labels and the like. A likely misspelling stays, to be refused later."""
    names = [each.name for each in signature.inputs]
    absent = [name.lower() for name in names if name not in keys]
    kept = [k for k in keys if k in names or difflib.get_close_matches(str(k).lower(), absent, cutoff=0.8)]
    return kept or list(keys)


def _raw(path: Path, recipe: Recipe, pixels: Pixels) -> Iterator[tuple[Path, Mapping[str, Any]]]:
    suffix = path.suffix.lower()
    if path.is_dir():
        others = any(each.suffix.lower() in _ARRAYS or images.is_image(each) for each in path.rglob("[!.]*"))
        yield from _folder(path, recipe, pixels, annotated=others)
    elif suffix in _ARRAYS:
        yield path, _named(load_arrays(path, recipe.signature), path, recipe)
    elif suffix == ".json":
        yield from ((path, arrays) for arrays in _polygraphy(path))
    elif suffix == ".py":
        yield from ((path, arrays) for arrays in _script(path))
    elif images.is_image(path) or images.opens(path):
        yield path, _image(path, recipe, pixels)
    else:
        raise UsageError(f"Cannot read inputs from {path}. {_FORMS}")


def _folder(
    path: Path, recipe: Recipe, pixels: Pixels, annotated: bool
) -> Iterator[tuple[Path, Mapping[str, Any]]]:
    """If it is `annotated`, the only JSON files that are samples are those that Polygraphy wrote."""
    entries = sorted(path.glob("[!.]*"))
    names = {each.name for each in recipe.signature.inputs}
    # Files named after inputs are one sample between them.
    parts = {each.stem: each for each in entries if each.suffix == ".npy" and each.stem in names}
    if parts:
        yield path, {name: load_array(file) for name, file in parts.items()}
    for entry in (each for each in entries if each not in parts.values()):
        suffix = entry.suffix.lower()
        if entry.is_dir():
            yield from _folder(entry, recipe, pixels, annotated)
        elif (
            suffix in _ARRAYS
            or images.is_image(entry)
            or (suffix == ".json" and (not annotated or b"polygraphy_" in entry.read_bytes()))
        ):
            yield from _raw(entry, recipe, pixels)


def load_array(path: Path) -> np.ndarray:
    return next(iter(load_arrays(path).values()))


def load_arrays(path: Path, signature: Signature | None = None) -> Arrays:
    """The arrays of a .npz by name, or that of a .npy as `arr_0`. With a signature, only those meant for it."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            return {key: loaded[key] for key in (_meant(loaded.files, signature) if signature else loaded)}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        pickled = "pickle" in str(error).lower()
        reason = "it is not a plain numpy array, and pickles are never loaded" if pickled else error
        raise UsageError(f"Cannot read {path}: {reason}.") from None


def _named(arrays: Arrays, path: Path, recipe: Recipe) -> Arrays:
    if list(arrays) != ["arr_0"]:
        return arrays
    signature = recipe.signature
    fitting = [t for t in signature.inputs if t.name == path.stem] or [
        t
        for t in signature.inputs
        if len(signature.inputs) == 1 or not t.misfit(_laid_out(t, arrays["arr_0"], recipe).shape)
    ]
    if len(fitting) != 1:
        names = ", ".join(each.name for each in signature.inputs)
        raise UsageError(
            f"{path} does not say which input it is for. Name it after one, or use a .npz: {names}."
        )
    return {fitting[0].name: arrays["arr_0"]}


def _laid_out(tensor: Tensor, array: np.ndarray, recipe: Recipe) -> np.ndarray:
    """With a batch dimension, and an image's channels moved to the input's end if they are plainly at the other."""
    role = recipe.roles[tensor.name]
    array = array[None] if array.ndim == len(tensor.dims) - 1 else array
    if role.kind != "image" or len(tensor.dims) != 4 or not tensor.misfit(array.shape):
        return array
    own, other = (3, 1) if role.axes[0] == 1 else (1, 3)
    if array.ndim == 2 and tensor.dims[own] == 1:
        return np.expand_dims(array[None], own)
    if array.ndim == 4 and array.shape[other] == tensor.dims[own] and array.shape[own] not in images.MODES:
        return np.ascontiguousarray(np.moveaxis(array, other, own))
    return array


def _conformed(tensor: Tensor, value: Any, recipe: Recipe) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"input '{tensor.name}' is not an array: {error}") from None
    if array.dtype.kind not in "biuf" and not np.can_cast(array.dtype, np.float32):
        raise UsageError(f"input '{tensor.name}' must be numbers, but is {array.dtype}.")
    array = _laid_out(tensor, array, recipe)
    if not tensor.values and (problem := tensor.misfit(array.shape)):
        raise UsageError(f"{problem}.")
    with np.errstate(all="ignore"):
        cast = array.astype(tensor.dtype)
    if "float" in tensor.dtype:
        flattened = cast.size and (cast == cast.flat[0]).all() and (array != array.flat[0]).any()
        lost = flattened or (np.isfinite(array) & ~np.isfinite(cast)).any()
    else:
        lost = not np.array_equal(cast, array)
    if lost:
        raise UsageError(f"input '{tensor.name}' is {tensor.dtype}, which cannot hold these values.")
    role = recipe.roles[tensor.name]
    if isinstance(role.limit, int) and not role.screened and cast.size and cast.max() >= role.limit:
        raise UsageError(f"input '{tensor.name}' indexes a table of {role.limit}, but holds {cast.max()}.")
    return cast


def _image(path: Path, recipe: Recipe, pixels: Pixels) -> Arrays:
    takers = [t for t in recipe.signature.inputs if recipe.roles[t.name].kind == "image" and len(t.dims) == 4]
    if len(takers) != 1:
        raise UsageError(f"{path} is an image, but the model has {len(takers)} image inputs. Use a .npz.")
    tensor = takers[0]
    rows, columns = map(int, recipe.roles[tensor.name].axes)
    channels = tensor.dims[3 if rows == 1 else 1]
    channels = channels if isinstance(channels, int) else 3
    if channels not in images.MODES:
        raise UsageError(f"{path} is an image, but input '{tensor.name}' has {channels} channels.")
    array = images.read(path, channels, (tensor.dims[columns], tensor.dims[rows]), pixels.flatten)
    if "float" in tensor.dtype:
        if not {len(pixels.mean), len(pixels.std)} <= {1, channels}:
            raise UsageError(f"--mean and --std take one number or {channels}, for input '{tensor.name}'.")
        array = (array / 255 - np.array(pixels.mean)) / np.array(pixels.std)
    else:
        array = array.round()
    return {tensor.name: (array if rows == 1 else array.transpose(2, 0, 1))[None]}


def _polygraphy(path: Path) -> list[Arrays]:
    def array(value: Any) -> np.ndarray:
        if not isinstance(value, dict):
            return np.asarray(value)
        loaded = np.load(io.BytesIO(base64.b64decode(value["array"])), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else next(iter(loaded.values()))

    try:
        data = json.loads(path.read_bytes())
        return [
            {k: array(v) for k, v in each.items()} for each in (data if isinstance(data, list) else [data])
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, EOFError) as error:
        raise UsageError(f"Cannot read {path} as Polygraphy's list of inputs: {error}.") from None


def _script(path: Path) -> Iterator[Mapping[str, Any]]:
    sys.path.insert(0, str(path.parent))
    try:
        load_data = runpy.run_path(str(path)).get("load_data")
        if load_data is None:
            raise UsageError(f"{path} defines no load_data().")
        loaded = load_data()
        for each in [loaded] if isinstance(loaded, Mapping) else loaded:
            yield dict(each)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} failed: {type(error).__name__}: {error}") from None
