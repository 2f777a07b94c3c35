from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .framing import Size

VALUES_PER_TOKEN = 3 * 16 * 16  # for an estimate, where there is no grid


@dataclass(frozen=True)
class Views:
    """What a tower reads of photos: a crop of each, or its tiles and thumbnail, photo by photo."""

    pixels: Tensor  # a row a view, normalised, in the shape that the tower takes
    grid: Size | None  # the rows and columns of each view's tokens, if they have a grid
    context: Any = None  # whatever else the tower needs to run them; the same for every view

    def __len__(self) -> int:
        return len(self.pixels)

    @staticmethod
    def joined(alike: Sequence["Views"]) -> "Views":
        return alike[0] if len(alike) == 1 else alike[0].holding(torch.cat([views.pixels for views in alike]))

    @property
    def tokens(self) -> int:
        """In one view; an estimate where there is no grid."""
        return max(1, self.grid[0] * self.grid[1] if self.grid else self.pixels.shape[1:].numel() // VALUES_PER_TOKEN)

    def holding(self, pixels: Tensor) -> "Views":
        return replace(self, pixels=pixels)


@dataclass(frozen=True)
class Layout:
    """The views that any photo of one size becomes."""

    shares: tuple[float, ...]  # of the photo's objective, for each view; they add up to 1
    whole: int  # the view that shows the whole photo
    grid: Size | None
    tokens: int  # in one view
    pixels: int  # in the photo
    kind: Hashable  # equal for the sizes whose photos can share a batch

    @property
    def count(self) -> int:
        return len(self.shares)


# What the thumbnail carries beside its tiles; see docs/method.md.
THUMBNAIL_SHARE = 0.5


def view_shares(coverage: list[float], whole: int) -> tuple[float, ...]:
    """Tiles share their part by how much of each is photo, so a view of padding carries nothing."""
    tiles = sum(coverage) - coverage[whole]
    if not tiles:
        return tuple(float(view == whole) for view in range(len(coverage)))
    return tuple(
        THUMBNAIL_SHARE if view == whole else (1 - THUMBNAIL_SHARE) * covered / tiles
        for view, covered in enumerate(coverage)
    )


# Cached so that a step copies nothing from the host.
@lru_cache(maxsize=8)
@torch.inference_mode(False)
def share_matrix(shares: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    return torch.tensor(shares, device=device)
