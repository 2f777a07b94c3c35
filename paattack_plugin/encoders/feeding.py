"""Which preprocessing a photo goes through, and the views that it becomes."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from PIL import Image
from torch import Tensor

from ..execution.borrowing import plain_execution
from ..execution.taps import Forward
from ..preprocessing.framing import Framing, Size
from ..preprocessing.normalization import Normalization
from ..preprocessing.pipeline import FramingPipeline, Pipeline
from ..preprocessing.views import Layout, Views, view_shares
from .tower import Tower
from .wrappers import Wrapper

_VALUES_PER_TOKEN = 3 * 16 * 16  # for an estimate, where there is no grid
_SAME_PIXELS = 0.005  # mean normalised difference; two libraries' resizing, or a 16-bit type, stays under it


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
        photos = photos.to(self.tower.device, torch.promote_types(photos.dtype, torch.float32))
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

    def reads_as(self, image: Image.Image, pixel_values: Tensor) -> bool:
        """Whether another processor's output for the image is this one's. A wrapper's own steps cannot be compared."""
        if self.wrapper is not None:
            return True
        ours, theirs = self.views_of_image(image).pixels.flatten().cpu(), pixel_values.flatten().float().cpu()
        if self.tower.reads_projector:  # further pixel tensors may follow
            ours = ours[: len(theirs)]
        return ours.shape == theirs.shape and bool((ours - theirs).abs().mean() <= _SAME_PIXELS)

    def forward(self, views: Views) -> Forward:
        return partial(self.tower.run, views) if self.wrapper is None else partial(self.wrapper.module, views.pixels)

    def plain_execution(self) -> AbstractContextManager[None]:
        return plain_execution(
            self.tower.module, self.tower.stem, None if self.wrapper is None else self.wrapper.module
        )

    def check_wrapper(self, size: Size) -> None:
        if self.wrapper is not None:
            self.wrapper.check_runs_once(size if self._seen_unprepared(size) else self.tower.size or size)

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
            self._seen_sizes[size] = seen if fits and (not self.always or self._wrapper_resizes()) else None
        return self._seen_sizes[size]

    def _wrapper_resizes(self) -> bool:
        """Then the wrapper is the deployed preprocessing."""
        if self.wrapper is None or self.tower.size is None:
            return False
        double = (2 * self.tower.size[0], 2 * self.tower.size[1])
        return self.wrapper.output_size(double) != double
