"""Which preprocessing a photo goes through, and the views that it becomes."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from PIL import Image
from torch import Tensor

from ..preprocessing.framing import Framing, Size
from ..preprocessing.normalization import Normalization
from ..preprocessing.pipeline import FramingPipeline, Pipeline
from ..preprocessing.views import Layout, Views, view_shares
from .tower import Tower
from .wrappers import Wrapper

_VALUES_PER_TOKEN = 3 * 16 * 16  # for an estimate, where there is no grid


@dataclass
class Feeder:
    """It remembers what it finds for each size of photo, so it serves for one call."""

    tower: Tower
    wrapper: Wrapper | None
    normalization: Normalization
    always: bool  # a photo of the encoder's size is preprocessed too
    rounded: bool = True
    whole_only: bool = False
    _seen_sizes: dict[Size, Size | None] = field(default_factory=dict, init=False)
    _layouts: dict[Size, Layout] = field(default_factory=dict, init=False)

    @cached_property
    def stock(self) -> Pipeline:
        pipeline = self.tower.pipeline(self.normalization, self.rounded)
        return pipeline.untiled() if self.whole_only else pipeline

    def views(self, photos: Tensor) -> Views:
        size = (photos.shape[2], photos.shape[3])
        return self._finished(self.tower.views(self._pipeline(size), photos), size, len(photos))

    def views_of_image(self, image: Image.Image) -> Views:
        size = (image.height, image.width)
        views = self.tower.views(lambda images: self._pipeline(size).of_image(images[0]), [image])
        return self._finished(views.holding(views.pixels.to(self.tower.device)), size, 1)

    def frame(self, image: Image.Image) -> Image.Image:
        is_framed = (image.height, image.width) == self.tower.size and not self.always
        return image if is_framed else self.tower.frame(self.stock, image)

    def layout(self, size: Size) -> Layout:
        if size not in self._layouts:
            black = self.views_of_image(Image.new("RGB", size[::-1], "black"))
            shares, whole = (1.0,), 0
            if len(black) > 1:  # padding is what stays the same in a white photo
                white = self.views_of_image(Image.new("RGB", size[::-1], "white"))
                whole = self.stock.thumbnail % len(black)
                shares = view_shares((black.pixels != white.pixels).flatten(1).float().mean(1).tolist(), whole)  # type: ignore[assignment]
            tokens = black.grid[0] * black.grid[1] if black.grid else black.pixels[0].numel() // _VALUES_PER_TOKEN
            self._layouts[size] = Layout(shares, whole, black.grid, max(1, tokens))
        return self._layouts[size]

    def check_wrapper(self, size: Size) -> None:
        if self.wrapper is not None:
            self.wrapper.check_runs_once(size if self._seen_unprepared(size) else self.tower.size or size)

    def _pipeline(self, size: Size) -> Pipeline:
        return FramingPipeline(Framing.unchanged, self.normalization) if self._seen_unprepared(size) else self.stock

    def _finished(self, views: Views, size: Size, photos: int) -> Views:
        if seen := self._seen_unprepared(size):
            return replace(views, grid=self.tower.grid(seen))
        if self.whole_only and len(views) > photos:
            return views.holding(views.pixels.unflatten(0, (photos, -1))[:, self.stock.thumbnail])
        return views

    def _seen_unprepared(self, size: Size) -> Size | None:
        """The size at which the tower gets such a photo if that is only normalised; None if it is preprocessed."""
        if size not in self._seen_sizes:
            seen = size if self.wrapper is None else self.wrapper.output_size(size)
            fits = seen == self.tower.size if self.whole_only else self.tower.takes(seen)
            self._seen_sizes[size] = seen if fits and (not self.always or self._wrapper_resizes()) else None
        return self._seen_sizes[size]

    def _wrapper_resizes(self) -> bool:
        """Then the wrapper is the deployed preprocessing."""
        if self.wrapper is None or self.tower.size is None:
            return False
        double = (2 * self.tower.size[0], 2 * self.tower.size[1])
        return self.wrapper.output_size(double) != double


def as_photos(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, torch.promote_types(x.dtype, torch.float32))
