"""A batch of photos of any sizes."""

import itertools
from collections.abc import Sequence

from torch import Tensor

# A stack is a (B, 3, H, W) tensor. Photos of several sizes are a sequence of stacks.
Photos = Tensor | Sequence[Tensor]


def stacks_of(photos: Photos) -> Sequence[Tensor]:
    return [photos] if isinstance(photos, Tensor) else photos


def from_stacks(stacks: Sequence[Tensor]) -> Photos:
    return stacks[0] if len(stacks) == 1 else stacks


def rows_of(stacks: Sequence[Tensor]) -> list[slice]:
    """Where each stack's photos lie among all of them."""
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(map(len, stacks), initial=0))]


def size_of(photos: Tensor) -> tuple[int, int]:
    return photos.shape[-2], photos.shape[-1]
