from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Normalization:
    """A mean and a standard deviation for each of the three channels."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, std: Any) -> "Normalization":
        if mean is None or std is None:
            raise ValueError("Give both mean and std, or neither.")
        means, stds = (torch.as_tensor(value, dtype=torch.float64).flatten() for value in (mean, std))
        if {len(means), len(stds)} - {1, 3} or not (means.isfinite().all() and (stds > 0).all()):
            raise ValueError(f"mean and std need one or three numbers each, with std > 0; got {mean}, {std}.")
        return cls(tuple(means.expand(3).tolist()), tuple(stds.expand(3).tolist()))

    def tensors(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return _channels(self.mean, like.device, like.dtype), _channels(self.std, like.device, like.dtype)

    def apply(self, images: Tensor) -> Tensor:
        mean, std = self.tensors(images)
        return (images - mean) / std

    def undo(self, images: Tensor) -> Tensor:
        mean, std = self.tensors(images)
        return images * std + mean


UNNORMALIZED = Normalization((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))


# Cached so that a step copies nothing from the host.
@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _channels(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, device=device, dtype=dtype).view(3, 1, 1)
