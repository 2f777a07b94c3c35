"""JPEG, blur, bit depth, noise, and random resizing with padding."""

import io
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..defence_names import parse_defence_name
from ..gradients import with_gradient
from .pillow import OnPillow


def _through_jpeg_file(image: Image.Image, quality: int) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def _jpeg(photos: Tensor, quality: int) -> Tensor:
    real = OnPillow(partial(_through_jpeg_file, quality=quality))(photos)
    if not photos.requires_grad:
        return real
    from kornia.enhance import jpeg_codec_differentiable

    return with_gradient(real, jpeg_codec_differentiable(photos, photos.new_tensor([quality])))


def _blur(photos: Tensor, sigma: float) -> Tensor:
    from kornia.filters import gaussian_blur2d

    side = 2 * math.ceil(3 * sigma) + 1
    return gaussian_blur2d(photos, side, (sigma, sigma), "replicate")  # reflection fails on a small photo


def _bits(photos: Tensor, bits: int) -> Tensor:
    top = 2**bits - 1
    return with_gradient((photos * top).round() / top, photos)


def _noise(photos: Tensor, sigma: float) -> Tensor:
    """Drawn on the CPU, so that a seed means the same on every device."""
    noise = torch.stack([torch.randn(photo.shape, device="cpu") for photo in photos])
    return (photos + sigma * noise.to(photos)).clamp(0, 1)


def _resize(photos: Tensor, smallest: float) -> Tensor:
    return torch.cat([_shrink_and_pad(photo, smallest) for photo in photos.split(1)])


def _shrink_and_pad(photo: Tensor, smallest: float) -> Tensor:
    share, down, across = torch.rand(3, device="cpu").tolist()
    height, width = (max(1, round(side * (smallest + share * (1 - smallest)))) for side in photo.shape[-2:])
    spare_rows, spare_columns = photo.shape[-2] - height, photo.shape[-1] - width
    top, left = int(down * (spare_rows + 1)), int(across * (spare_columns + 1))
    shrunk = F.interpolate(photo, (height, width), mode="bilinear")
    return F.pad(shrunk, (left, spare_columns - left, top, spare_rows - top))


class _Kind(NamedTuple):
    function: Callable[[Tensor, Any], Tensor]
    gradient: str
    is_random: bool = False


_KINDS = {
    "jpeg": _Kind(_jpeg, "smooth"),
    "blur": _Kind(_blur, "exact"),
    "bits": _Kind(_bits, "identity"),
    "noise": _Kind(_noise, "exact", is_random=True),
    "resize": _Kind(_resize, "exact", is_random=True),
}


class BuiltIn:
    def __init__(self, name: str) -> None:
        kind, self._value = parse_defence_name(name)
        self.name = f"{kind}:{self._value}"
        self._function, self.gradient, self.is_random = _KINDS[kind]

    def __call__(self, photos: Tensor) -> Tensor:
        with torch.autocast(photos.device.type, enabled=False):
            return self._function(photos, self._value)

    def fingerprint(self) -> None:
        """Its name says all."""
