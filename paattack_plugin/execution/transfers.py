"""Moving tensors of several shapes as one, so that the device is waited for once."""

from collections.abc import Sequence

import torch
from torch import Tensor


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].flatten() if len(tensors) == 1 else torch.cat([each.flatten() for each in tensors])


def shaped_as(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `flattened`."""
    parts = flat.flatten().split([each.numel() for each in tensors])
    return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]


def on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """They are of one type, on one device."""
    return shaped_as(flattened(tensors).cpu(), tensors) if tensors and not tensors[0].is_cpu else list(tensors)
