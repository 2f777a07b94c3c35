"""The one loop: start, stages and steps. It knows nothing of what it maximises, nor of how it steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..photos import from_stacks
from .rules import Walk


class Objective(ABC):
    """What an attack maximises for one batch. Targets are computed once, when it is made.

    `images` are Photos: one tensor, unless the attack mixes sizes.
    """

    prototype_indices: Tensor | None = None

    def begin_stage(self, stage: int, images: Any) -> Tensor | None:
        """Refresh whatever follows the current images, and return the (B, N) token weights, if any."""
        return None

    def terms(self) -> Iterable["Objective"]:
        """The objectives whose mean this is. A step takes their gradients one after another."""
        return [self]

    @abstractmethod
    def __call__(self, images: Any) -> Tensor:
        """One differentiable value an image."""


@dataclass(frozen=True)
class Ascent:
    stacks: list[Tensor]
    stage_weights: Tensor | None  # (B, stages, N)
    objective: Tensor  # (B, steps), before each step


def ascend(objective: Objective, walks: Sequence[Walk], steps: Sequence[int], on_step: Callable[[], object]) -> Ascent:
    """Algorithm 1, lines 4 to 15, with a walk for each stack. Its bounds are fixed, so no stage can move them."""
    finite = torch.ones((), dtype=torch.bool, device=walks[0].images.device)
    counts = [len(walk.images) for walk in walks]
    values: list[Tensor] = []
    weights = []
    for stage, count in enumerate(steps):
        weights.append(objective.begin_stage(stage, from_stacks([walk.images for walk in walks])))
        for _ in range(count):
            value, gradients = _value_and_gradients(objective, [walk.images for walk in walks])
            finite &= torch.stack([gradient.sum() for gradient in gradients]).isfinite().all()
            if not values:  # later steps are checked together at the end, so that a GPU never waits
                _check_first(finite, gradients)
            for walk, own_value in zip(walks, value.split(counts), strict=True):
                walk.step(len(values), own_value, gradients.pop(0).contiguous())  # freed before the next is made
            values.append(value)
            on_step()
    _require_finite(finite)
    ends = from_stacks([walk.images for walk in walks])
    last = cache(lambda: objective(ends).split(counts))  # only a walk that keeps its best point asks
    stacks = [walk.result(lambda _, index=index: last()[index]) for index, walk in enumerate(walks)]  # type: ignore[misc]
    stage_weights = [weight for weight in weights if weight is not None]
    return Ascent(stacks, torch.stack(stage_weights, 1) if stage_weights else None, torch.stack(values, 1))


def _value_and_gradients(objective: Objective, stacks: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The mean value of the terms, and the sum of their gradients; no step rule heeds a gradient's scale."""
    stacks = [stack.detach().requires_grad_() for stack in stacks]
    values = []
    for term in objective.terms():
        with torch.enable_grad():
            value = term(from_stacks(stacks))
            if value.requires_grad:
                value.sum().backward(inputs=stacks)
        values.append(value.detach())
    gradients = [stack.grad for stack in stacks if stack.grad is not None]
    if len(gradients) < len(stacks):
        raise RuntimeError(
            "No gradient reaches the images: the encoder runs under no_grad, or its input is detached. "
            "Remove that, or pass the vision transformer inside it."
        )
    return values[0] if len(values) == 1 else torch.stack(values).mean(0), gradients


def _require_finite(finite: Tensor) -> None:
    if not finite:
        raise RuntimeError('The gradient is NaN or infinite. Check the model\'s weights, or try precision="fp32".')


def _check_first(finite: Tensor, gradients: Sequence[Tensor]) -> None:
    if not finite & torch.cat([gradient.flatten(1).any(1) for gradient in gradients]).all():
        _require_finite(finite)
        raise RuntimeError(
            "The gradient of an image is zero everywhere, so the attack would return its start. Keep "
            "random_start=True, and remove any step that is not differentiable, such as rounding."
        )
