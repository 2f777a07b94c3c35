"""Running a tower on a batch's views, a few at a time."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from ..execution.precision import tokens_per_batch, tuned_pass
from ..execution.taps import Forward, input_of
from ..preprocessing.views import Views
from .feeding import Feeder

Read = Callable[[Forward, Views], Tensor]  # a row for each view


@dataclass(frozen=True)
class Reader:
    """One kind of feature of [0, 1] photos. Rows are views, photo by photo."""

    feeder: Feeder
    read: Read
    dtype: torch.dtype | None  # None: off the tuned path
    views_at_once: int | None

    def __call__(self, photos: Tensor) -> Tensor:
        return self.of_views(self.feeder.views(photos), len(photos))

    def of_views(self, views: Views, photos: int = 1) -> Tensor:
        parts = [self._run(views.holding(views.pixels[rows])) for rows in self._chunks(views, photos)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def of_images(self, images: Sequence[Image.Image | Tensor]) -> list[Tensor]:
        """A row for each view of images of any sizes. Neighbours whose views are alike run together."""
        each = (self.feeder.views(i[None]) if isinstance(i, Tensor) else self.feeder.views_of_image(i) for i in images)
        rows: list[Tensor] = []
        for _, group in itertools.groupby(list(each), lambda views: (views.pixels.shape, views.grid or id(views))):
            alike = list(group)
            rows += self.of_views(alike[0].holding(torch.cat([views.pixels for views in alike])), len(alike))
        return rows

    def score(self, photos: Tensor, value: Callable[..., Tensor], *targets: Tensor) -> Tensor:
        """Each photo's weighted mean over its views of `value(features, *targets)`; targets have a row a view.

        Only one chunk's activations are ever held: its gradient is taken at once, and rejoins the graph at the views.
        """
        views = self.feeder.views(photos)
        chunks = self._chunks(views, len(photos))
        if len(chunks) == 1 or not views.pixels.requires_grad:
            values = value(self.of_views(views, len(photos)), *targets)
        else:
            parts, gradients = [], []
            for rows in chunks:
                pixels = views.pixels[rows].detach().requires_grad_()
                part = value(self._run(views.holding(pixels)), *(target[rows] for target in targets))
                if not part.requires_grad:  # which the loop reports
                    return torch.zeros(len(photos))
                gradients.append(torch.autograd.grad(part.sum(), pixels)[0])
                parts.append(part.detach())
            values = _WithGradient.apply(views.pixels, torch.cat(parts), torch.cat(gradients))
        if len(values) == len(photos):
            return values
        return values.view(len(photos), -1) @ values.new_tensor(
            self.feeder.layout((photos.shape[2], photos.shape[3])).shares
        )

    def _chunks(self, views: Views, photos: int) -> list[slice]:
        size = self.views_at_once
        if size is None:
            tokens = views.grid[0] * views.grid[1] if views.grid else 1
            size = max(photos, tokens_per_batch(views.pixels.device) // tokens)
        return [slice(start, start + size) for start in range(0, len(views), size)]

    def _run(self, views: Views) -> Tensor:
        tower = self.feeder.tower
        if self.dtype is None:
            with self.feeder.plain_execution():
                return self.read(self.feeder.forward(views), views)
        with tuned_pass(tower.blocks, views.pixels, self.dtype) as entry:
            features = self.read(self.feeder.forward(views), views)
            if tower.inner_blocks or tower.reads_projector:
                entry[:] = [features]
        return features


def through_wrapper(feeder: Feeder, forward: Forward, views: Views) -> Views:
    """The views as the tower gets them."""
    return views if feeder.wrapper is None else views.holding(input_of(feeder.tower.stem, forward))


class _WithGradient(torch.autograd.Function):
    """Each view's value, whose gradient to its pixels is already known."""

    @staticmethod
    def forward(context: torch.autograd.function.FunctionCtx, _pixels: Tensor, values: Tensor, known: Tensor) -> Tensor:
        context.save_for_backward(known)
        return values.clone()

    @staticmethod
    def backward(context: torch.autograd.function.FunctionCtx, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (known,) = context.saved_tensors  # type: ignore[attr-defined]
        return known * gradient.view(-1, *[1] * (known.ndim - 1)), None, None
