"""Which preprocessing a photo goes through, and the views that it becomes."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import Tensor

from ..photos import size_of
from ..preprocessing.framing import Framing, Size
from ..preprocessing.pipeline import FramingPipeline, Pipeline
from ..preprocessing.views import Layout, Views, view_shares

if TYPE_CHECKING:
    from .encoder import Encoder

_SAME_PIXELS = 0.005  # mean normalised difference; two libraries' resizing, or a 16-bit type, stays under it


@dataclass
class Feeder:
    """It remembers what it finds for each size of photo, so it serves for one call."""

    encoder: "Encoder"
    rounded: bool = True
    whole_only: bool = False
    _seen_sizes: dict[Size, Size | None] = field(default_factory=dict, init=False)
    _layouts: dict[Size, Layout] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.tower, self.wrapper = self.encoder.tower, self.encoder.wrapper
        self.normalization = self.encoder.normalization

    @cached_property
    def stock(self) -> Pipeline:
        pipeline = self.tower.pipeline(self.normalization, self.rounded)
        return pipeline.untiled() if self.whole_only else pipeline

    def views(self, photos: Tensor) -> Views:
        photos = photos.to(self.tower.device, torch.promote_types(photos.dtype, torch.float32))
        size = size_of(photos)
        return self._finished(self.tower.views(self._pipeline(size), photos), size, len(photos))

    def views_of_image(self, image: Image.Image) -> Views:
        size = (image.height, image.width)
        views = self.tower.views(lambda images: self._pipeline(size).of_image(images[0]), [image])
        return self._finished(views.holding(views.pixels.to(self.tower.device)), size, 1)

    def frame(self, image: Image.Image) -> Image.Image:
        is_framed = (image.height, image.width) == self.tower.size and not self.encoder.always_preprocesses
        return image if is_framed else self.tower.frame(self.stock, image)

    def layout(self, size: Size) -> Layout:
        if size not in self._layouts:
            black = self.views_of_image(Image.new("RGB", size[::-1], "black"))
            shares, whole = (1.0,), 0
            if len(black) > 1:  # padding is what stays the same in a white photo
                white = self.views_of_image(Image.new("RGB", size[::-1], "white"))
                whole = self.stock.thumbnail % len(black)
                shares = view_shares((black.pixels != white.pixels).flatten(1).float().mean(1).tolist(), whole)  # type: ignore[assignment]
            kind = (black.pixels.shape, whole, black.grid) if black.grid else size
            self._layouts[size] = Layout(shares, whole, black.grid, black.tokens, size[0] * size[1], kind)
        return self._layouts[size]

    def reads_as(self, image: Image.Image, pixel_values: Tensor) -> bool:
        """Whether another processor's output for the image is this one's. A wrapper's own steps cannot be compared."""
        if self.wrapper is not None:
            return True
        ours, theirs = self.views_of_image(image).pixels.flatten().cpu(), pixel_values.flatten().float().cpu()
        if self.tower.reads_projector:  # further pixel tensors may follow
            ours = ours[: len(theirs)]
        return ours.shape == theirs.shape and bool((ours - theirs).abs().mean() <= _SAME_PIXELS)

    def _pipeline(self, size: Size) -> Pipeline:
        return FramingPipeline(Framing.unchanged, self.normalization) if self._seen_unprepared(size) else self.stock

    def _finished(self, views: Views, size: Size, photos: int) -> Views:
        if seen := self._seen_unprepared(size):
            return replace(views, grid=self.tower.grid(seen))
        self.tower.check_prepared(views)
        if self.whole_only and len(views) > photos:
            return views.holding(views.pixels.unflatten(0, (photos, -1))[:, self.stock.thumbnail])
        return views

    def _seen_unprepared(self, size: Size) -> Size | None:
        """The size at which the tower gets such a photo if that is only normalised; None if it is preprocessed."""
        if size not in self._seen_sizes:
            seen = size if self.wrapper is None else self.wrapper.output_size(size)
            fits = seen == self.tower.size if self.whole_only else self.tower.takes(seen)
            as_it_is = fits and (not self.encoder.always_preprocesses or self._wrapper_resizes)
            self._seen_sizes[size] = seen if as_it_is else None
        return self._seen_sizes[size]

    @cached_property
    def _wrapper_resizes(self) -> bool:
        """Then the wrapper is the deployed preprocessing."""
        if self.wrapper is None or self.tower.size is None:
            return False
        double = (2 * self.tower.size[0], 2 * self.tower.size[1])
        return self.wrapper.output_size(double) != double
