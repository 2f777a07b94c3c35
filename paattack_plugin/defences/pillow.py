"""Functions of a Pillow image, as functions of a batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from ..images import nearest_levels, to_pillow, to_tensor


@dataclass(frozen=True)
class OnPillow:
    func: Callable[[Image.Image], Image.Image]  # named as in functools.partial, so that both are unwrapped alike

    def __call__(self, photos: Tensor) -> Tensor:
        return torch.stack([self._apply(levels) for levels in nearest_levels(photos).cpu()]).to(photos)

    def _apply(self, levels: Tensor) -> Tensor:
        result = self.func(to_pillow(levels))
        if not isinstance(result, Image.Image):
            raise TypeError(f"Defence.from_pillow needs a function that returns an image, not {type(result).__name__}.")
        return to_tensor(result.convert("RGB"))
