"""The usual mistakes in feeding a model, each as what it turns the right input into."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import ml_dtypes
import numpy as np

from shapesweep.inputs.samples import Pixels

NORMALISATIONS = {
    "ImageNet's": Pixels((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CLIP's": Pixels((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "0.5 for": Pixels((0.5,), (0.5,)),
}
UNIT = Pixels()
RAW = Pixels((0.0,), (1 / 255,))
_ALIGNMENTS = (4, 8, 16, 32, 64, 128, 256, 512)
_PADS = (1, 2, 3, 4, 8, 16, 32, 64)

Edit = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Mistake:
    """`edit` acts on the `pixels` (NHWC, 0..255), replaces the `scaling` of them, or acts on the `tensor`.

    `common` ones are also tried in pairs.
    """

    kind: str
    words: str
    stage: str
    edit: Edit
    common: bool = False


@dataclass(frozen=True)
class Pipeline:
    """How an image tensor was made from pixels. Without `pixels`, the tensor is no image."""

    tensor: np.ndarray
    pixels: Pixels | None = None
    channels_last: bool = False

    @property
    def channels(self) -> int:
        return self.tensor.shape[3 if self.channels_last else 1]

    def image(self) -> np.ndarray:
        assert self.pixels is not None
        last = self.tensor if self.channels_last else self.tensor.transpose(0, 2, 3, 1)
        return (
            last * np.array(self.pixels.std, np.float32) + np.array(self.pixels.mean, np.float32)
        ) * np.float32(255)

    def mistaken(self, mistakes: Sequence[Mistake]) -> np.ndarray:
        tensor = self.tensor
        if self.pixels and any(each.stage != "tensor" for each in mistakes):
            image = self.image()
            scale: Edit = partial(_normalised, self.pixels)
            for each in mistakes:
                image = each.edit(image) if each.stage == "pixels" else image
                scale = each.edit if each.stage == "scaling" else scale
            tensor = scale(image) if self.channels_last else scale(image).transpose(0, 3, 1, 2)
            if self.tensor.dtype.kind in "iu":
                tensor = np.rint(tensor)
        for each in mistakes:
            tensor = each.edit(tensor) if each.stage == "tensor" else tensor
        return np.ascontiguousarray(tensor, self.tensor.dtype)


def pipelines(tensor: np.ndarray, channels_last: bool, stated: Pixels | None) -> list[Pipeline]:
    """The ways in which an image tensor may have been made, as far as its values tell."""
    channels = tensor.shape[-1 if channels_last else 1]
    known = [stated] if stated else [UNIT, RAW, *NORMALISATIONS.values()]
    if tensor.dtype.kind != "f":
        known = [RAW]
    ways = [
        Pipeline(tensor, each, channels_last)
        for each in known
        if {len(each.mean), len(each.std)} <= {1, channels}
    ]
    images = ((way, way.image()) for way in ways)
    fits = [
        (way, np.abs(i - np.rint(i)).max() < 0.01) for way, i in images if i.min() > -1 and 8 < i.max() < 256
    ]
    return [way for way, whole in fits if whole] or [way for way, _ in fits] or ways


def singles(way: Pipeline) -> list[Mistake]:
    """The likeliest first."""
    if way.pixels is None:
        return [*_factors(way.tensor), *_types(way.tensor)]
    mistakes = [*_layouts(way), *_scalings(way), *_factors(way.tensor), *_types(way.tensor), *_pitches(way)]
    return sorted(mistakes, key=lambda each: not each.common)


def pairs(way: Pipeline) -> Iterator[tuple[Mistake, Mistake]]:
    common = [each for each in singles(way) if each.common]
    for a, b in itertools.combinations(common, 2):
        if a.kind != b.kind and not a.stage == b.stage == "scaling":
            yield a, b
            if a.stage == b.stage:  # Swapping channels before padding is not the same as after.
                yield b, a


def _normalised(pixels: Pixels, image: np.ndarray, divisor: float = 255) -> np.ndarray:
    return (image / np.float32(divisor) - np.array(pixels.mean, np.float32)) / np.array(
        pixels.std, np.float32
    )


def _layouts(way: Pipeline) -> Iterator[Mistake]:
    axis = 3 if way.channels_last else 1
    if way.channels in (3, 4):
        swapped = [2, 1, 0, 3][: way.channels]
        words = "red and blue are swapped (BGR for RGB)"
        yield Mistake("bgr", words, "pixels", lambda image: image[..., swapped], True)
        yield Mistake("bgr", words, "tensor", lambda tensor: tensor.take(swapped, axis), True)
    laid, read = ((0, 3, 1, 2), (0, 2, 3, 1)) if way.channels_last else ((0, 2, 3, 1), (0, 3, 1, 2))
    given, wanted = ("CHW", "HWC") if way.channels_last else ("HWC", "CHW")
    words = f"the buffer is laid out as {given}, and the model reads {wanted}"
    yield Mistake("layout", words, "tensor", lambda t: t.transpose(laid).reshape(t.shape), True)
    words = f"data that was already {wanted} is converted from {given} again"
    yield Mistake("layout", words, "tensor", lambda t: t.reshape([t.shape[i] for i in laid]).transpose(read))
    yield Mistake(
        "layout", "rows and columns are swapped", "pixels", lambda i: i.swapaxes(1, 2).reshape(i.shape)
    )
    yield Mistake("layout", "the image is upside down", "pixels", lambda image: image[:, ::-1])


def _scalings(way: Pipeline) -> Iterator[Mistake]:
    own = way.pixels
    if own is None or way.tensor.dtype.kind != "f":
        return

    def mistake(kind: str, words: str, pixels: Pixels, divisor: float = 255, common: bool = True) -> Mistake:
        return Mistake(kind, words, "scaling", partial(_normalised, pixels, divisor=divisor), common)

    if own == RAW:
        yield mistake("scaling", "pixels are divided by 255, and the model takes 0..255", UNIT)
    else:
        yield mistake("scaling", "pixels are not divided by 255", own, 1)
        yield mistake("scaling", "pixels are divided by 255 twice", own, 255**2, False)
    if own not in (RAW, UNIT):
        yield mistake("normalisation", "normalisation is missing: pixels are left at 0..1", UNIT)
        yield mistake("scaling", "scaling and normalisation are missing: pixels are left at 0..255", RAW)
        words = "normalisation does not divide by the std"
        yield mistake("normalisation", words, replace(own, std=(1.0,)), common=False)
        words = "normalisation does not subtract the mean"
        yield mistake("normalisation", words, replace(own, mean=(0.0,)), common=False)
        words = "normalisation is applied twice"
        yield Mistake("normalisation", words, "scaling", lambda i: _normalised(own, _normalised(own, i), 1))
    for whose, other in NORMALISATIONS.items():
        if other != own and len(other.mean) in (1, way.channels):
            yield mistake("normalisation", f"normalisation uses {whose} mean and std", other)


def _factors(tensor: np.ndarray) -> Iterator[Mistake]:
    if tensor.dtype.kind == "f":
        yield Mistake(
            "scaling", "wrong scaling: the values are 255 times too large", "tensor", lambda t: t * 255
        )
        yield Mistake(
            "scaling", "wrong scaling: the values are 255 times too small", "tensor", lambda t: t / 255
        )
    yield Mistake(
        "not_copied", "the buffer holds zeros, as if nothing was copied to it", "tensor", np.zeros_like
    )


def _types(tensor: np.ndarray) -> Iterator[Mistake]:
    floats = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.uint8, np.int32)
    for other in map(np.dtype, floats if tensor.dtype.kind == "f" else (np.int32, np.int64, np.float32)):
        if other != tensor.dtype:
            words = f"wrong dtype: the buffer holds {other}, and the model reads its bytes as {tensor.dtype}"
            yield Mistake("dtype", words, "tensor", partial(_reinterpreted, other))
    for name in ("uint8", "int8", "int32") if tensor.dtype.kind == "f" else ("uint8", "int16"):
        yield Mistake(
            "dtype", f"wrong dtype: the values are cast to {name} on the way", "tensor", partial(_cast, name)
        )


def _cast(dtype: str, tensor: np.ndarray) -> np.ndarray:
    return tensor.astype(np.int64).astype(dtype)


def _reinterpreted(held: np.dtype, tensor: np.ndarray) -> np.ndarray:
    data = tensor.astype(held).tobytes()[: tensor.nbytes].ljust(tensor.nbytes, b"\0")
    return np.frombuffer(data, tensor.dtype).reshape(tensor.shape)


def _pitches(way: Pipeline) -> Iterator[Mistake]:
    """Padding is taken to hold zeros."""
    count, *rest = way.tensor.shape
    height, width, channels = rest if way.channels_last else (*rest[1:], rest[0])
    size = way.tensor.itemsize
    for pitch, common in _row_lengths(width, channels, 1).items():
        told = f"{pitch} bytes ({pitch / channels:g} pixels)" if not pitch % channels else f"{pitch} bytes"
        words = f"the image has padded rows of {told}, and is read as if they were {width * channels}"
        yield Mistake(
            "padded_rows", words, "pixels", partial(_ignoring, pitch, width * channels, count), common
        )
    for unit in dict.fromkeys((channels if way.channels_last else 1, channels)):
        row = width * unit
        for pitch, common in _row_lengths(width, unit, size).items():
            words = f"the tensor has padded rows of {pitch} values, and is read as if they were {row}"
            if unit > 1 and not way.channels_last:
                yield Mistake(
                    "padded_rows",
                    words,
                    "tensor",
                    partial(_interleaved, partial(_ignoring, pitch, row, count)),
                )
                continue
            # The rows may run on within each plane, within each image, or through the whole batch.
            for blocks in dict.fromkeys((count, way.tensor.size // (height * row), 1)):
                yield Mistake(
                    "padded_rows",
                    words,
                    "tensor",
                    partial(_ignoring, pitch, row, blocks),
                    common and blocks == count,
                )
    for pitch in (each for each, common in _row_lengths(width, channels, 1).items() if common):
        words = (
            f"the image is read as if it had padded rows of {pitch} bytes, but they are {width * channels}"
        )
        yield Mistake("padded_rows", words, "pixels", partial(_assuming, pitch, width * channels))


def _row_lengths(width: int, unit: int, size: int) -> dict[int, bool]:
    """Padded lengths in values, for pixels of `unit` values of `size` bytes; and which come from aligning."""
    row = width * unit
    aligned = [-(-row * size // to) * to // size for to in _ALIGNMENTS]
    aligned += [-(-width // to) * to * unit for to in _ALIGNMENTS[:-1]]
    added = [row + pad * step for pad in _PADS for step in (unit, 1)]
    return {pitch: pitch in aligned for pitch in (*aligned, *added) if pitch > row}


def _ignoring(pitch: int, row: int, blocks: int, array: np.ndarray) -> np.ndarray:
    padded = np.pad(array.reshape(-1, row), ((0, 0), (0, pitch - row)))
    return padded.reshape(blocks, -1)[:, : array.size // blocks].reshape(array.shape)


def _assuming(pitch: int, row: int, image: np.ndarray) -> np.ndarray:
    flat = np.pad(image.reshape(len(image), -1), ((0, 0), (0, image.shape[1] * (pitch - row))))
    return flat.reshape(-1, pitch)[:, :row].reshape(image.shape)


def _interleaved(edit: Edit, tensor: np.ndarray) -> np.ndarray:
    return edit(tensor.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
