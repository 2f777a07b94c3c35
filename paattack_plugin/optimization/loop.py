"""The one loop: start, stages and steps. It knows nothing of what it maximises, nor of how it steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .rules import Walk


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
class Ascent:
    images: Tensor
    stage_weights: Tensor | None  # (B, stages, N)
    objective: Tensor  # (B, steps), before each step


def ascend(objective: Objective, walk: Walk, steps: Sequence[int], on_step: Callable[[], object]) -> Ascent:
    """Algorithm 1, lines 4 to 15. The walk's bounds are fixed beforehand, so no stage can move them."""
    finite = torch.ones((), dtype=torch.bool, device=walk.images.device)
    values: list[Tensor] = []
    weights = []
    for stage, count in enumerate(steps):
        weights.append(objective.begin_stage(stage, walk.images))
        for _ in range(count):
            value, gradient = _value_and_gradient(objective, walk.images)
            finite &= gradient.sum().isfinite()
            if not values:  # later steps are checked together at the end, so that a GPU never waits
                _require_finite(finite)
                _require_signal(gradient)
            walk.step(len(values), value, gradient.contiguous())
            del gradient  # before the next one is made
            values.append(value)
            on_step()
    _require_finite(finite)
    stage_weights = [weight for weight in weights if weight is not None]
    stacked = torch.stack(stage_weights, 1) if stage_weights else None
    return Ascent(walk.result(objective), stacked, torch.stack(values, 1))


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
