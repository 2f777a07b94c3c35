"""Attacking through steps that have no useful gradient, such as rounding or a codec."""

from torch import Tensor


def with_gradient(value: Tensor, smooth: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `smooth`."""
    return value.detach() + (smooth - smooth.detach()) if smooth.requires_grad else value.detach()
