"""The one loop: start, step rule, stages and projection. It knows nothing of what it maximises."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


class Objective(ABC):
    """What an attack maximises for one batch. Targets are computed once, when it is made."""

    prototype_indices: Tensor | None = None

    def begin_stage(self, stage: int, images: Tensor) -> Tensor | None:
        """Refresh whatever follows the current images, and return the (B, N) token weights, if any."""
        return None

    @abstractmethod
    def __call__(self, images: Tensor) -> Tensor:
        """One differentiable value an image."""


@dataclass(frozen=True)
class MomentumRule:
    """The presets' step rule. docs/performance.md says how its numbers were chosen."""

    momentum: float
    first_step: float  # in units of eps; the step falls to zero on a cosine
    overshoot: float  # how far past the bounds, in units of eps, a pixel's hidden position may go
    cap: float  # the largest move, in steps; a pixel with an average gradient moves one

    def direction(self, gradient: Tensor, velocity: Tensor) -> Tensor:
        """Updates `velocity` in place. Evening out the regions keeps a few patches from taking the step."""
        size = gradient.abs().mean(1, keepdim=True)
        regions = F.avg_pool2d(size, _REGION, ceil_mode=True)
        local = regions.repeat_interleave(_REGION, 2).repeat_interleave(_REGION, 3)
        velocity.lerp_(gradient / _positive(local[:, :, : size.shape[2], : size.shape[3]]), 1 - self.momentum)
        return (velocity / _positive(velocity.abs().mean((1, 2, 3), keepdim=True))).clamp(-self.cap, self.cap)


_REGION = 16
FAST = MomentumRule(momentum=0.65, first_step=1.5, overshoot=0.25, cap=1.5)
STRONG = MomentumRule(momentum=0.8, first_step=1.0, overshoot=0.25, cap=1.5)


@dataclass(frozen=True)
class Ascent:
    images: Tensor
    stage_weights: Tensor | None  # (B, stages, N)
    objective: Tensor  # (B, steps), before each step


def ascend(
    objective: Objective,
    start: Tensor,
    lower: Tensor,
    upper: Tensor,
    *,
    eps: float,
    alpha: float | None,
    steps: Sequence[int],
    rule: MomentumRule | None,
    on_step: Callable[[], object],
) -> Ascent:
    """Algorithm 1, lines 4 to 15. The bounds are fixed beforehand, so no stage can move them."""
    images = position = start.clamp(lower, upper)
    velocity = torch.zeros_like(images)
    finite = torch.ones((), dtype=torch.bool, device=images.device)
    if alpha is None:
        alpha = 1 / 255 if rule is None else rule.first_step * eps
    values: list[Tensor] = []
    weights = []
    for stage, count in enumerate(steps):
        weights.append(objective.begin_stage(stage, images))
        for _ in range(count):
            value, gradient = _value_and_gradient(objective, images)
            finite &= gradient.sum().isfinite()
            if not values:  # later steps are checked together at the end, so that a GPU never waits
                _require_finite(finite)
                _require_signal(gradient)
            if rule is None:
                images = (images + alpha * gradient.sign()).clamp(lower, upper)
            else:
                step = alpha * (1 + math.cos(math.pi * len(values) / sum(steps))) / 2
                slack = rule.overshoot * eps
                position = position + step * rule.direction(gradient, velocity)
                position = position.clamp(lower - slack, upper + slack)
                images = position.clamp(lower, upper)
            values.append(value)
            on_step()
    _require_finite(finite)
    stage_weights = [weight for weight in weights if weight is not None]
    return Ascent(images, torch.stack(stage_weights, 1) if stage_weights else None, torch.stack(values, 1))


def _value_and_gradient(objective: Objective, images: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        value = objective(images)
        gradient = torch.autograd.grad(value.sum(), images, allow_unused=True)[0] if value.requires_grad else None
    if gradient is None:
        raise RuntimeError(
            "No gradient reaches the images: the encoder runs under no_grad, or its input is detached. "
            "Remove that, or pass the vision transformer inside it."
        )
    return value.detach(), gradient


def _require_finite(finite: Tensor) -> None:
    if not finite:
        raise RuntimeError('The gradient is NaN or infinite. Check the model\'s weights, or try precision="fp32".')


def _require_signal(gradient: Tensor) -> None:
    if not gradient.flatten(1).any(1).all():
        raise RuntimeError(
            "The gradient of an image is zero everywhere, so the attack would return its start. Keep "
            "random_start=True, and remove any step that is not differentiable, such as rounding."
        )


def _positive(divisor: Tensor) -> Tensor:
    return divisor.clamp_min(torch.finfo(divisor.dtype).tiny)
