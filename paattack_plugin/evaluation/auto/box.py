"""The photos that one question's attack may use."""

import math

import torch
from torch import Tensor

from ...budget import bounds
from ...checks import whole_levels
from ...images import nearest_levels, to_uint8

_FIRST_SQUARE = 0.5  # of the photo's area


class Box:
    """Those within eps of a (1, 3, H, W) photo; if `rounded`, only 8-bit ones."""

    def __init__(self, clean: Tensor, eps: float, rounded: bool) -> None:
        self.clean, self.rounded = clean, rounded
        self.eps = whole_levels(eps) / 255 if rounded else eps
        if rounded:
            self._lower, self._upper = (to_uint8(torch.full_like(clean, end), clean, eps) / 255 for end in (0, 1))
        else:
            self._lower, self._upper = bounds(clean, eps)

    def nearest(self, point: Tensor) -> Tensor:
        return (nearest_levels(point) / 255 if self.rounded else point).clamp(self._lower, self._upper)

    def random_point(self, generator: torch.Generator) -> Tensor:
        return self._lower.lerp(self._upper, torch.rand(self.clean.shape, generator=generator).to(self.clean))

    def with_square(self, photo: Tensor, progress: float, generator: torch.Generator) -> Tensor:
        """A proposal of Square Attack (Andriushchenko et al., 2020): a square of each channel moves to a bound."""
        height, width = photo.shape[2:]
        side = max(1, round(min(height, width) * math.sqrt(_FIRST_SQUARE) * 0.25**progress))
        top, left = (int(torch.randint(length - side + 1, (), generator=generator)) for length in (height, width))
        square = (..., slice(top, top + side), slice(left, left + side))
        is_raised = torch.rand(3, 1, 1, generator=generator).to(photo.device) < 0.5
        proposal = photo.clone()
        proposal[square] = torch.where(is_raised, self._upper[square], self._lower[square])
        return proposal
