from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from .framing import Size


@dataclass(frozen=True)
class Views:
    """What a tower reads of photos of one size: a crop of each, or its tiles and thumbnail, photo by photo."""

    pixels: Tensor  # a row a view, normalised, in the layout that the tower takes
    grid: Size | None  # the rows and columns of each view's tokens, if they have a grid
    context: Any = None  # whatever else the tower needs to run them; the same for every view

    def __len__(self) -> int:
        return len(self.pixels)

    def holding(self, pixels: Tensor) -> "Views":
        return replace(self, pixels=pixels)


@dataclass(frozen=True)
class Layout:
    """The views that any photo of one size becomes."""

    shares: tuple[float, ...]  # of the photo's objective, for each view; they add up to 1
    whole: int  # the view that shows the whole photo
    grid: Size | None
    tokens: int  # in one view; an estimate where there is no grid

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
