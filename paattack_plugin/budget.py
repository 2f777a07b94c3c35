"""The eps-ball and the pixel range as one lower and one upper bound, exact in the images' own dtype."""

import math

import torch
from torch import Tensor

from .bands import bands
from .preprocessing.normalization import Normalization

_LEAST_HELD = 0.75


def project(adversarial: Tensor, images: Tensor, eps: float, normalization: Normalization | None = None) -> Tensor:
    """Bring `adversarial`, in place, within eps of `images` and within the pixel range."""
    for part, centre in bands(adversarial, images):
        part.clamp_(*bounds(centre, eps, normalization))
    return adversarial


def check_holds_budget(images: Tensor, eps: float, normalization: Normalization | None) -> None:
    """Between two values of a 16-bit type there may be no room for most of a small budget."""
    if images.element_size() == 2:
        boxes = (bounds(each, eps, normalization) for each in (images, images.float()))
        held, whole = (float((upper.float() - lower.float()).sum()) for lower, upper in boxes)
        if held < _LEAST_HELD * whole:
            raise ValueError(f"{images.dtype} images can hold only {held / whole:.0%} of this budget; pass x.float().")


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


def _round_down(exact: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = exact.to(dtype)
    return torch.where(rounded > exact, rounded.nextafter(torch.full_like(rounded, -math.inf)), rounded)
