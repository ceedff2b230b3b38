"""Image files as pixels from 0 to 255, the way a viewer shows them."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shapesweep.errors import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Pillow only recognises these, or hands them to Ghostscript.
_NOT_READ = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_DIMMEST = 1 / 16  # Of full scale. Under this, the file more likely has another scale, such as 12 bits.


@cache
def _formats() -> dict[str, str]:
    from PIL import Image

    known = Image.registered_extensions()
    return {suffix: name for suffix, name in known.items() if name in Image.OPEN and name not in _NOT_READ}


def is_image(path: Path) -> bool:
    """By its name. A `.rgb` is more often raw bytes than SGI's format."""
    return path.suffix.lower() in _formats().keys() - {".rgb", ".rgba"}


def opens(path: Path) -> bool:
    from PIL import Image

    try:
        with Image.open(path) as file:
            return file.format not in _NOT_READ
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def read(path: Path, channels: int, size: tuple[int | str, int | str], flatten: bool) -> np.ndarray:
    """Height x width x channels, resized where `size` (width, height) is fixed.

    Transparency that the channels cannot hold is refused, unless it may be flattened.
    """
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=list(dict.fromkeys(_formats().values()))) as file:
            image = ImageOps.exif_transpose(file)
            if deep := image.mode[0] in "IF":  # Converting would clip it.
                image = _scaled(image, file.format in ("PNG", "PPM") or "16" in image.mode)
            else:
                opaque = channels == 4 or not image.has_transparency_data
                image = (image if opaque else _flattened(image, flatten)).convert(MODES[channels])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, UsageError) as error:
        raise UsageError(f"Cannot read the image {path}: {str(error).rstrip('.')}.") from None
    width, height = (dim if isinstance(dim, int) else own for dim, own in zip(size, image.size, strict=True))
    array = np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
    if np.ptp(array, axis=(0, 1)).max() < 1:
        raise UsageError(
            f"The image {path} is one flat colour as {MODES[channels]} at {width}x{height}, which would hide "
            "faults. Leave it out, or give the array that the model should get as a .npy."
        )
    return np.dstack([array, array, array, np.full_like(array, 255)][:channels]) if deep else array


def _scaled(image: Image, sixteen_bits: bool) -> Image:
    """Floats and 32-bit integers do not say what white is, so their values must leave no doubt."""
    from PIL import Image

    values = np.asarray(image, np.float64)
    low, high = values.min(), values.max()
    whites = [65535] if sixteen_bits else [255, 65535]
    if image.mode == "F":
        whites = [1, 255]
    for white in whites:
        if low >= 0 and white * _DIMMEST <= high <= white:
            return Image.fromarray((values * 255 / white).astype(np.float32))
    raise UsageError(
        f"its values go from {low:g} to {high:g}, where {' or '.join(f'0..{n}' for n in whites)} is expected. "
        "Scale them as your application does, and save a .npy"
    )


def _flattened(image: Image, allowed: bool) -> Image:
    """On white, or on black if what shows is light."""
    from PIL import Image

    image = image.convert("RGBA")
    alpha = np.asarray(image.getchannel("A"), np.float64)
    if not allowed and alpha.min() < 255:
        raise UsageError("programs differ on what lies behind its transparent pixels. Give an opaque image")
    light = (alpha * np.asarray(image.convert("L"))).sum() > 127 * alpha.sum()
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if light else "white"), image)
