"""Random starts that depend on the seed and the image alone, not on its batch or process."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..defences import drawn
from ..execution.transfers import on_host
from ..images import nearest_levels


def uniform_noise(images: Tensor, seed: int | None) -> Tensor:
    """Uniform in [-1, 1). With no seed it comes from torch's global generator."""
    return uniform_noises([images], seed)[0]


def uniform_noises(stacks: Sequence[Tensor], seed: int | None) -> list[Tensor]:
    if seed is None:
        return [torch.rand_like(stack).mul_(2).sub_(1) for stack in stacks]
    draws = (
        torch.stack([torch.rand(image.shape, generator=_generator(image, seed)) for image in levels])
        for levels in on_host([nearest_levels(stack) for stack in stacks])
    )
    return [each.to(stack).mul_(2).sub_(1) for each, stack in zip(draws, stacks, strict=True)]


def _generator(levels: Tensor, seed: int) -> torch.Generator:
    digest = hashlib.sha256(f"{seed} {tuple(levels.shape)}".encode() + levels.numpy().tobytes()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


def private_generators(seed: int | None) -> AbstractContextManager[None]:
    """With a seed, a model that draws numbers itself (dropout, a noisy defence) repeats too."""
    return nullcontext() if seed is None else drawn(seed)
