"""From a source file to the clean image that is attacked and scored."""

import math
from collections.abc import Mapping
from pathlib import Path

from PIL import ExifTags, Image

from ..encoders import Encoder
from ..images import MAX_ASPECT, MAX_PIXELS, open_header

MAX_ATTACKED_PIXELS = 26_000_000  # admits a 24 MP camera's photos


def clean_image(
    photo: Image.Image, encoder: Encoder, keep_size: bool = True, max_side: int | None = None
) -> Image.Image:
    if (size := _shrunk(photo.size, max_side)) != photo.size:
        photo = photo.resize(size, Image.Resampling.LANCZOS)
    return photo if keep_size else encoder.frame(photo)


def clean_sizes(sources: Mapping[str, Path], keep_size: bool, max_side: int | None) -> dict[str, tuple[int, int]]:
    """Each photo's (width, height) after `max_side`, from its header alone. One past the limit stops the run."""
    sizes = {name: _shrunk(_upright_size(path), max_side) for name, path in sources.items()}
    if keep_size and (large := [name for name, size in sizes.items() if size[0] * size[1] > MAX_ATTACKED_PIXELS]):
        width, height = sizes[large[0]]
        raise ValueError(
            f"{len(large)} of the photos, such as {large[0]} ({width} x {height}), are over the limit of "
            f"{MAX_ATTACKED_PIXELS:,} pixels for an attack at full size. Shrink them with --max-side 4096 or less."
        )
    return sizes


def _shrunk(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    if max_side is None or max(size) <= max_side:
        return size
    thinnest = math.ceil(max_side / MAX_ASPECT)  # rounding must not make a strip too thin to be read again
    width, height = (max(thinnest, round(side * max_side / max(size))) for side in size)
    return width, height


def _upright_size(path: Path) -> tuple[int, int]:
    """(0, 0) for a file that will be named and skipped when it is read."""
    try:
        with open_header(path) as image:
            # Asked for EXIF that it has not met yet, Pillow decodes a whole PNG.
            turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            width, height = image.size
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return 0, 0
    if width * height > MAX_PIXELS:
        return 0, 0
    return (height, width) if turned else (width, height)
