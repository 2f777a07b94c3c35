"""The one resize and crop of timm and open_clip, for tensors and for Pillow images."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from .resizing import pillow_filter, resize_along

Size = tuple[int, int]  # (height, width)


@dataclass(frozen=True)
class Framing:
    """Resize to `resized`, then cut or pad around the centre to `crop`."""

    resized: Size
    crop: Size
    resample: Image.Resampling = Image.Resampling.BICUBIC
    fill: tuple[int, ...] = (0, 0, 0)

    @classmethod
    def unchanged(cls, size: Size) -> "Framing":
        return cls(size, size)

    def apply(self, images: Tensor) -> Tensor:
        """Frame a [0, 1] batch, differentiably. Like 8-bit resizing, it clips after each axis."""
        margins = []
        for dim in (-1, -2):
            start = _offset(self.resized[dim] - self.crop[dim])
            kept = (max(start, 0), min(start + self.crop[dim], self.resized[dim]))
            if images.shape[dim] == self.resized[dim]:
                images = images.narrow(dim, kept[0], kept[1] - kept[0])
            else:
                lengths = images.shape[dim], self.resized[dim]
                filter = pillow_filter(*lengths, kept, self.resample, images.device, images.dtype)
                images = resize_along(images, filter, dim).clamp(0, 1)
            margins += [kept[0] - start, start + self.crop[dim] - kept[1]]
        if not any(margins):
            return images
        channels = zip(images.unbind(1), self.fill, strict=True)
        return torch.stack([F.pad(channel, margins, value=fill / 255) for channel, fill in channels], 1)

    def apply_to_image(self, image: Image.Image) -> Image.Image:
        image = image.resize(self.resized[::-1], self.resample)
        framed = Image.new("RGB", self.crop[::-1], self.fill)
        framed.paste(image, (-_offset(image.width - self.crop[1]), -_offset(image.height - self.crop[0])))
        return framed


def _offset(margin: int) -> int:
    """torchvision rounds an odd margin when it crops. One pixel's shift would undo an attack."""
    return round(margin / 2) if margin > 0 else int(margin / 2)


def torchvision_framing(
    size: Size, scaled: Size, crop: Size, mode: str, interpolation: str, fill: tuple[int, ...]
) -> Framing:
    """The evaluation transform of timm and open_clip; `mode` is shortest, longest or squash."""
    height, width = size
    if mode == "squash":
        resized = scaled
    elif mode == "shortest" and (edge := scaled[0]) == scaled[1]:
        resized = (edge, int(edge * width / height)) if height <= width else (int(edge * height / width), edge)
    else:
        ratio = (max if mode == "longest" else min)(height / scaled[0], width / scaled[1])
        resized = (max(1, round(height / ratio)), max(1, round(width / ratio)))
    return Framing(
        resized, crop, Image.Resampling["BICUBIC" if interpolation == "random" else interpolation.upper()], fill
    )
