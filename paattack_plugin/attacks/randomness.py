"""Random starts that depend on the seed and the image alone, not on its batch or process."""

import hashlib
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..defences import drawn
from ..images import nearest_levels


def uniform_noise(images: Tensor, seed: int | None) -> Tensor:
    """Uniform in [-1, 1). With no seed it comes from torch's global generator."""
    if seed is None:
        return torch.rand_like(images).mul_(2).sub_(1)
    draws = [torch.rand(image.shape, generator=_generator(image, seed)) for image in nearest_levels(images).cpu()]
    return torch.stack(draws).to(images).mul_(2).sub_(1)


def _generator(levels: Tensor, seed: int) -> torch.Generator:
    digest = hashlib.sha256(f"{seed} {tuple(levels.shape)}".encode() + levels.numpy().tobytes()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


def private_generators(seed: int | None) -> AbstractContextManager[None]:
    """With a seed, a model that draws numbers itself (dropout, a noisy defence) repeats too."""
    return nullcontext() if seed is None else drawn(seed)
