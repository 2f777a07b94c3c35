"""Image files in, as a viewer shows them, and out, without losing the attack."""

import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor

from .bands import bands
from .checks import check_floats, check_pixel_amount, check_pixel_range, whole_levels
from .files import StrPath, sha256, write_bytes

MAX_PIXELS = 80_000_000
MAX_ASPECT = 200  # scaling up the short edge of a thinner strip would exhaust memory
# Listed, because some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
# Photos that Pillow cannot read. They are reported, not passed over in silence.
_UNREADABLE_SUFFIXES = (".heic", ".heif", ".jxl")
_PROFILE_SPACE = slice(16, 20)  # where an ICC header names its colour space


class ImageError(ValueError):
    """A file that cannot be read as an image. The message names it and the cause."""


def find_images(folder: StrPath, exclude: Sequence[Path] = ()) -> list[str]:
    """The sorted relative paths of the images under `folder`, less hidden files and all inside `exclude`."""
    folder = Path(folder)
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder; give the folder that holds the images.")
    found = _walk(folder, [path.resolve() for path in exclude])
    names = sorted(path.relative_to(folder).as_posix() for path in found)
    if not names:
        raise ValueError(f"No images in {folder}. It is searched for JPEG, PNG, WebP, TIFF and BMP files.")
    return names


def _walk(folder: Path, exclude: Sequence[Path]) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith(".") or any(map(Path(os.path.realpath(path)).is_relative_to, exclude)):
            continue
        if not path.is_dir():
            if _is_image(path):
                yield path
        elif not path.is_symlink():
            yield from _walk(path, exclude)


def _is_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    if Image.registered_extensions().get(suffix) in _FORMATS or suffix in _UNREADABLE_SUFFIXES:
        return True
    try:
        with open_header(path):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def open_header(path: Path) -> Image.Image:
    """The file, with no pixel read yet."""
    if not path.is_file():
        raise OSError("no such file, or a broken link")
    Image.init()
    return Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])


def open_image(path: StrPath) -> Image.Image:
    """Upright 8-bit RGB, with transparency over white."""
    try:
        with open_header(Path(path)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise ValueError(f"one side is over {MAX_ASPECT} times the other")
            _scale_transparent_colour(image)
            return as_viewed(image)
    except Image.DecompressionBombError:
        cause = f"over the limit of {MAX_PIXELS:,} pixels; shrink it"
    except UnidentifiedImageError:
        cause = "damaged, or in a format that Pillow cannot read; save it again as PNG or JPEG"
    except (OSError, ValueError, SyntaxError, EOFError, ImageCms.PyCMSError) as error:
        cause = f"cannot be read ({error})"
    raise ImageError(f"{path}: {cause}.")


def _scale_transparent_colour(image: Image.Image) -> None:
    """Pillow scales a PNG's samples to 8 bits but leaves its transparent colour as stored."""
    if image.format == "PNG" and (colour := image.info.get("transparency")) is not None:
        stored = image.tile[0][3]  # type: ignore[attr-defined]
        if stored in ("L;2", "L;4"):
            image.info["transparency"] = colour * 255 // (2 ** int(stored[2]) - 1)
        elif stored == "RGB;16B":
            image.info["transparency"] = tuple(sample >> 8 for sample in colour)


def as_viewed(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        samples = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if not (samples.min() >= 0 and samples.max() <= white):
            raise ValueError(f"its samples leave 0 to {white}, so their brightness is unknown")
        grey = np.rint(samples * (255 / white)).astype(np.uint8)
        grey[samples == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile") or b"")[_PROFILE_SPACE] == b"CMYK":
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(path: StrPath) -> Tensor:
    """A (3, H, W) tensor in [0, 1]."""
    return to_tensor(open_image(path))


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255


def to_pillow(levels: Tensor) -> Image.Image:
    return Image.fromarray(levels.permute(1, 2, 0).cpu().numpy())


def nearest_levels(images: Tensor) -> Tensor:
    return (images.detach().float() * 255).round_().clamp_(0, 255).to(torch.uint8)


def content_hash(image: Image.Image) -> str:
    """The same for the same pixels, whatever the file's name, format or metadata."""
    return sha256(f"{image.height}x{image.width}".encode() + image.tobytes())


def to_uint8(adversarial: Tensor, clean: Tensor, eps: float) -> Tensor:
    """Round to 8 bits, within eps of `clean` and within floor(eps x 255) levels of the rounded `clean`."""
    if adversarial.shape != clean.shape:
        raise ValueError(f"The shapes differ: {tuple(adversarial.shape)} and {tuple(clean.shape)}.")
    for images in (adversarial, clean):
        check_floats(images)
        check_pixel_range(images, "Undo any normalisation first.")
    levels = whole_levels(eps) if check_pixel_amount("eps", eps) else 0
    parts = bands(adversarial, clean.detach().to(adversarial.device))
    return torch.cat([_within_budget(part, centre, eps, levels) for part, centre in parts], -2)


def _within_budget(adversarial: Tensor, clean: Tensor, eps: float, levels: int) -> Tensor:
    exact = clean.float() * 255
    # A 16-bit type misses an 8-bit level by up to half a level, which must not come out of the budget.
    exact = torch.where((exact.round() / 255).to(clean.dtype) == clean, exact.round(), exact)
    radius = max(eps * 255, 0.5) + 1e-3  # a clean pixel on the 8-bit grid is a rounding error away from it
    lower = (exact - radius).ceil().maximum(exact.round() - levels)
    upper = (exact + radius).floor().minimum(exact.round() + levels)
    return nearest_levels(adversarial).float().clamp(lower, upper).clamp(0, 255).to(torch.uint8)


def encode_png(levels: Tensor) -> bytes:
    buffer = io.BytesIO()
    to_pillow(levels).save(buffer, "PNG", compress_level=1)  # perturbed pixels barely compress
    return buffer.getvalue()


def save_png(adversarial: Tensor, clean: Tensor, eps: float, path: StrPath) -> None:
    """Write one (3, H, W) attacked image so that the file keeps both the attack and its budget."""
    if Path(path).suffix.lower() != ".png":
        raise ValueError(f"{path} must end in .png: a lossy format would erase the attack.")
    if adversarial.ndim != 3 or len(adversarial) != 3:
        raise ValueError(f"save_png takes one (3, H, W) image, not {tuple(adversarial.shape)}; use x_adv[0].")
    write_bytes(Path(path), encode_png(to_uint8(adversarial, clean, eps)))
