"""What a user's own wrapper does to images before its ViT sees them, found by trying it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..execution.borrowing import borrowed, plain_execution
from ..execution.taps import input_of, runs_twice
from ..preprocessing.framing import Size
from ..preprocessing.normalization import Normalization
from .tower import Tower


@dataclass(frozen=True)
class Wrapper:
    module: nn.Module
    tower: Tower

    def output_size(self, size: Size) -> Size:
        """The size at which the ViT gets an image of `size`."""
        seen = self._seen(torch.zeros(1, 3, *size, device=self.tower.device))
        return seen.shape[-2], seen.shape[-1]

    def check_runs_once(self, size: Size) -> None:
        grey = torch.full((1, 3, *size), 0.5, device=self.tower.device)
        with self._trial():
            if runs_twice(self.tower.stem, partial(self.module, grey)):
                raise ValueError(
                    f"{type(self.module).__name__} calls its vision transformer more than once, and only the first "
                    "call would be attacked. Give the tokens of all the calls to Encoder.custom."
                )

    def normalization_after(self, ours: Normalization) -> Normalization | None:
        """Ours and the wrapper's together, on two grey images. None if it adds noise, pads or standardises."""
        assert self.tower.size is not None
        greys = torch.tensor([0.25, 0.75], device=self.tower.device).view(2, 1, 1, 1).repeat(1, 3, *self.tower.size)
        seen = self._seen(ours.apply(greys)).float()
        dark, light = seen.flatten(2).median(2).values[[0, -1]]
        std = 0.5 / (light - dark)
        if not std.isfinite().all() or seen.flatten(2).std(2).max() > 1e-3:
            return None
        mean = 0.25 - dark * std
        return Normalization(tuple(round(v, 5) for v in mean.tolist()), tuple(round(v, 5) for v in std.tolist()))

    def _seen(self, pixels: Tensor) -> Tensor:
        with self._trial():
            try:
                return input_of(self.tower.stem, partial(self.module, pixels))
            except TypeError as error:
                raise TypeError(
                    f"{type(self.module).__name__} cannot be called on images alone ({error}). "
                    "Pass the vision transformer inside it."
                ) from error

    @contextmanager
    def _trial(self) -> Iterator[None]:
        device = self.tower.device
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            borrowed(self.module),
            plain_execution(self.tower.module, self.tower.stem, self.module),
        ):
            yield
