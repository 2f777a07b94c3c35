"""Argument checks whose messages name the cause and the remedy."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # flags are checked before torch is imported
    import torch
    from torch import Tensor


def check_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}.")
    return float(value)


def check_positive(name: str, value: object) -> float:
    if (number := check_number(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0; got {value}.")
    return number


def check_weight(name: str, value: object) -> None:
    if check_number(name, value) < 0:
        raise ValueError(f"{name} must not be negative; got {value}.")


def check_pixel_amount(name: str, value: object) -> float:
    amount = check_number(name, value)
    if amount < 0:
        raise ValueError(f"{name} is negative ({amount:g}); give a size in [0, 1), such as 4/255.")
    if amount >= 1:
        raise ValueError(f"{name}={amount:g} covers the whole [0, 1] pixel range. Did you mean {amount:g}/255?")
    return amount


def whole_levels(eps: float) -> int:
    """floor(eps x 255): the most that two 8-bit images may differ by."""
    levels = math.floor(eps * 255 + 1e-6)
    if levels < 1:
        raise ValueError(f"eps={eps:g} is under one 8-bit level, so no file can hold it; use at least 1/255.")
    return levels


def check_count(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def check_steps(name: str, value: object) -> None:
    """A total, or one count a stage."""
    counts = value if isinstance(value, Sequence) else [value]
    if sum(check_count(name, count, minimum=0) for count in counts) == 0:
        raise ValueError(f"{name} must add up to at least 1. For noise alone, use SignNoise.")


def or_none(check: Callable[[str, Any], object]) -> Callable[[str, Any], object]:
    return lambda name, value: value is None or check(name, value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def check_floats(images: Tensor) -> None:
    if not images.is_floating_point():
        raise TypeError(f"Images must be floats in [0, 1], not {images.dtype}; use x.float() / 255.")


def check_batch(images: object) -> None:
    from torch import Tensor

    if not isinstance(images, Tensor):
        raise TypeError(f"Images must be a (B, 3, H, W) tensor in [0, 1], not {type(images).__name__}.")
    check_floats(images)
    if images.ndim != 4 or images.shape[1] != 3 or 0 in images.shape[2:]:
        raise ValueError(
            f"Images must have the shape (B, 3, H, W), not {tuple(images.shape)}. Use x[None] for one image, "
            "x.permute(0, 3, 1, 2) for channels last, or x.expand(-1, 3, -1, -1) for grey."
        )


def check_pixel_range(images: Tensor, remedy: str, precision: torch.dtype | None = None) -> None:
    """Accept [0, 1], give or take the rounding of `precision` (by default the images' own)."""
    import torch

    if images.numel() == 0:
        return
    low, high = (float(extreme) for extreme in images.detach().aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError("The images contain NaN or infinite pixels; check how they were loaded.")
    slack = max(1e-4, torch.finfo(precision or images.dtype).eps)
    if low < -slack or high > 1 + slack:
        raise ValueError(f"Pixels must lie in [0, 1] but span [{low:.4g}, {high:.4g}]. {remedy}")
