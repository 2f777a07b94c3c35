"""What a user's own wrapper does to images before its ViT sees them, found by trying it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..defences import drawn, uses_randomness
from ..execution.borrowing import borrowed, module_modes, plain_execution
from ..execution.taps import input_of
from ..preprocessing.framing import Size
from ..preprocessing.normalization import Normalization
from .tower import Tower

_TRIALS = 6


@dataclass(frozen=True)
class Wrapper:
    module: nn.Module
    tower: Tower

    def output_size(self, size: Size) -> Size:
        """The size at which the ViT gets an image of `size`."""
        seen = self._seen(torch.zeros(1, 3, *size, device=self.tower.device))
        return seen.shape[-2], seen.shape[-1]

    def is_random(self) -> bool:
        with self._trial():
            return uses_randomness(self._seen_of_ramp) or self.has_own_generator()

    def has_own_generator(self) -> bool:
        """Whether it gives one image differently at one draw of the global generators."""
        seen = []
        with self._trial():
            for _ in range(_TRIALS):
                with drawn(0):
                    seen.append(self._seen_of_ramp())
        return not all(torch.equal(each, seen[0]) for each in seen)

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

    def _seen_of_ramp(self) -> Tensor:
        assert self.tower.size is not None
        rows, columns = self.tower.size
        ramp = torch.linspace(0, 1, 3 * rows * columns, device=self.tower.device).view(1, 3, rows, columns)
        return input_of(self.tower.stem, partial(self.module, ramp))

    def _seen(self, pixels: Tensor) -> Tensor:
        with self._trial():
            return input_of(self.tower.stem, partial(self.module, pixels))

    @contextmanager
    def _trial(self) -> Iterator[None]:
        with (
            torch.no_grad(),
            torch.autocast(self.tower.device.type, enabled=False),
            drawn(0),
            borrowed(self.module),
            module_modes(self.module),
            plain_execution(self.tower.module, self.tower.stem, self.module),
        ):
            try:
                yield
            except TypeError as error:
                raise TypeError(
                    f"{type(self.module).__name__} cannot be called on images alone ({error}). "
                    "Pass the vision transformer inside it."
                ) from error
