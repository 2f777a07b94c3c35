"""Resizing and cropping as a model's own preprocessing does it, for tensors and for Pillow images."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

Size = tuple[int, int]  # (height, width)


@dataclass(frozen=True)
class Framing:
    """Resize through `sizes` in turn, then cut or pad around the centre to `crop`."""

    sizes: tuple[Size, ...]
    crop: Size
    resample: Image.Resampling = Image.Resampling.BICUBIC
    # torchvision rounds an odd margin and transformers floors it. One pixel's shift undoes an attack.
    rounds_margin: bool = False
    fill: tuple[int, ...] = (0, 0, 0)
    canvas: Size | None = None  # pad to this before resizing

    def apply(self, images: Tensor) -> Tensor:
        """Frame a [0, 1] batch, differentiably. Like 8-bit resizing, it clips after each axis."""
        if self.canvas:
            images = self._centre(images, self.canvas)
        for height, width in self.sizes:
            if width != images.shape[-1]:
                columns = _filter(images.shape[-1], width, self.resample, images.device, images.dtype)
                images = (images @ columns.T).clamp(0, 1)
            if height != images.shape[-2]:
                rows = _filter(images.shape[-2], height, self.resample, images.device, images.dtype)
                images = (rows @ images).clamp(0, 1)
        return self._centre(images, self.crop)

    def apply_to_image(self, image: Image.Image) -> Image.Image:
        if self.canvas:
            image = self._centre_image(image, self.canvas)
        for height, width in self.sizes:
            image = image.resize((width, height), self.resample)
        return self._centre_image(image, self.crop)

    def _centre(self, images: Tensor, size: Size) -> Tensor:
        height, width = images.shape[-2:]
        if (height, width) == size:
            return images
        top, left = self._offset(height - size[0]), self._offset(width - size[1])
        margins = (-left, left + size[1] - width, -top, top + size[0] - height)
        channels = zip(images.unbind(1), self.fill, strict=True)
        return torch.stack([F.pad(channel, margins, value=fill / 255) for channel, fill in channels], 1)

    def _centre_image(self, image: Image.Image, size: Size) -> Image.Image:
        centred = Image.new("RGB", size[::-1], self.fill)
        centred.paste(image, (-self._offset(image.width - size[1]), -self._offset(image.height - size[0])))
        return centred

    def _offset(self, margin: int) -> int:
        return round(margin / 2) if self.rounds_margin and margin > 0 else int(margin / 2)


def scale_shortest_edge(size: Size, edge: int) -> Size:
    height, width = size
    return (edge, int(edge * width / height)) if height <= width else (int(edge * height / width), edge)


def torchvision_framing(
    size: Size, scaled: Size, crop: Size, mode: str, interpolation: str, fill: tuple[int, ...]
) -> Framing:
    """The evaluation transform of timm and open_clip; `mode` is shortest, longest or squash."""
    if mode == "squash":
        resized = scaled
    elif mode == "shortest" and scaled[0] == scaled[1]:
        resized = scale_shortest_edge(size, scaled[0])
    else:
        ratio = (max if mode == "longest" else min)(size[0] / scaled[0], size[1] / scaled[1])
        resized = (max(1, round(size[0] / ratio)), max(1, round(size[1] / ratio)))
    resample = Image.Resampling["BICUBIC" if interpolation == "random" else interpolation.upper()]
    return Framing((resized,), crop, resample, rounds_margin=True, fill=fill)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _filter(source: int, target: int, resample: Image.Resampling, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Pillow's own filter as a (target, source) matrix, found by resizing the identity."""
    identity = Image.fromarray(np.eye(source, dtype=np.float32))
    return torch.tensor(np.asarray(identity.resize((source, target), resample)), device=device, dtype=dtype)
