"""The interface of a model's preprocessing, and its form for timm, open_clip and plain tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from ..images import to_tensor
from .framing import Framing, Size
from .normalization import Normalization

Inputs = dict[str, Any]  # `pixel_values`, and whatever else a transformers processor gives


class Pipeline(ABC):
    thumbnail = 0  # among a photo's views
    always_tiles = False

    @abstractmethod
    def __call__(self, photos: Tensor) -> Inputs:
        """From a [0, 1] batch, differentiably."""

    @abstractmethod
    def of_image(self, image: Image.Image) -> Inputs:
        """From an 8-bit image, exactly as the deployed model gets it."""

    @abstractmethod
    def frame(self, image: Image.Image) -> Image.Image:
        """The whole-image view, before normalisation."""

    def untiled(self) -> "Pipeline":
        """The quickest pipeline that still gives the whole-image view."""
        return self


@dataclass(frozen=True)
class FramingPipeline(Pipeline):
    framing: Callable[[Size], Framing]
    normalization: Normalization

    def __call__(self, photos: Tensor) -> Inputs:
        framing = self.framing((photos.shape[2], photos.shape[3]))
        return {"pixel_values": self.normalization.apply(framing.apply(photos))}

    def of_image(self, image: Image.Image) -> Inputs:
        return {"pixel_values": self.normalization.apply(to_tensor(self.frame(image))[None])}

    def frame(self, image: Image.Image) -> Image.Image:
        return self.framing((image.height, image.width)).apply_to_image(image)
