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
    """The presets' step rule; see docs/method.md. `progress` runs from 0 to 1 over all the stages."""

    first_step: float = 1.9  # in levels of 1/255, times the square root of eps in levels
    momentum: tuple[float, float] = (0.4, 0.8)  # at the start and at the end
    decay: float = 0.6  # the power of the cosine on which the step falls to zero
    power: float = 0.7  # 0 is a sign step, 1 a step in proportion to the gradient
    overshoot: float = 0.25  # how far past its bounds, in units of eps, a pixel's hidden position may go
    region: int | None = 16  # the squares, in pixels, within which the gradient is normalised

    def first_step_size(self, eps: float) -> float:
        return self.first_step * math.sqrt(eps / 255)

    def move(self, gradient: Tensor, velocity: Tensor, progress: float) -> Tensor:
        """In units of the first step. Updates `velocity` in place."""
        momentum = self.momentum[0] + progress * (self.momentum[1] - self.momentum[0])
        velocity.lerp_(gradient / _mean_size(gradient, self.region), 1 - momentum)
        share = ((1 + math.cos(math.pi * progress)) / 2) ** self.decay
        return share * velocity.sign() * (velocity.abs() / _mean_size(velocity, None)) ** self.power


def _mean_size(values: Tensor, region: int | None) -> Tensor:
    """The mean absolute value around each pixel, or over each image."""
    if region is None:
        size = values.abs().mean((1, 2, 3), keepdim=True)
    else:
        size = F.avg_pool2d(values.abs().mean(1, keepdim=True), region, ceil_mode=True)
        size = size.repeat_interleave(region, 2).repeat_interleave(region, 3)
        size = size[:, :, : values.shape[2], : values.shape[3]]
    return size.clamp_min(torch.finfo(size.dtype).tiny)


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
        alpha = 1 / 255 if rule is None else rule.first_step_size(eps)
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
                slack = rule.overshoot * eps
                position = position + alpha * rule.move(gradient, velocity, len(values) / sum(steps))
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
