"""The eps-ball and the pixel range as one lower and one upper bound, exact in the images' own dtype."""

import math

import torch
from torch import Tensor

from .preprocessing.normalization import Normalization


def bounds(images: Tensor, eps: float, normalization: Normalization | None = None) -> tuple[Tensor, Tensor]:
    """With `normalization`, the images and the bounds are normalised, and eps is still in pixels."""
    if images.is_mps:  # which has no float64
        lower, upper = bounds(images.cpu(), eps, normalization)
        return lower.to(images.device), upper.to(images.device)
    exact = images.double()
    radius = exact.new_tensor(eps)
    if normalization is None:
        floor, ceiling = torch.zeros_like(radius), torch.ones_like(radius)
    else:
        mean, std = normalization.tensors(exact)
        # Black and white may not exist in this dtype, so the range always admits the image itself.
        floor, ceiling = exact.minimum(-mean / std), exact.maximum((1 - mean) / std)
        radius = radius / std
    radius = _round_down(radius, images.dtype).double()
    lower = -_round_down(-(exact - radius).clamp(floor, ceiling), images.dtype)
    upper = _round_down((exact + radius).clamp(floor, ceiling), images.dtype)
    # In float64 the sums above may themselves have rounded outwards.
    lower = torch.where((exact - lower > radius) & (lower < ceiling), lower.nextafter(images), lower)
    upper = torch.where((upper - exact > radius) & (upper > floor), upper.nextafter(images), upper)
    return lower, upper


def whole_levels(eps: float) -> int:
    """floor(eps x 255): the most that two 8-bit images may differ by."""
    levels = math.floor(eps * 255 + 1e-6)
    if levels < 1:
        raise ValueError(f"eps={eps:g} is under one 8-bit level, so no file can hold it; use at least 1/255.")
    return levels


def _round_down(exact: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = exact.to(dtype)
    return torch.where(rounded > exact, rounded.nextafter(torch.full_like(rounded, -math.inf)), rounded)
