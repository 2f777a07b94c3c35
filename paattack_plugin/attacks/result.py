from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..optimization.loop import Ascent


@dataclass(frozen=True, eq=False)
class AttackResult:
    """What `atk.run(x)` found. A field is None for an attack that has no such thing, or took no step."""

    images: Tensor  # as `atk(x)` returns them; the other tensors are on the CPU
    prototype_indices: Tensor | None  # (B,)
    stage_weights: Tensor | None  # (B, stages, N)
    objective: Tensor  # (B, steps): the weighted objective before each step
    steps: tuple[int, ...]  # in each stage
    draws: int = 1  # gradients a step

    @classmethod
    def of_stacks(
        cls, ascent: Ascent, prototype_indices: Tensor | None, steps: tuple[int, ...], draws: int
    ) -> list["AttackResult"]:
        def by_stack(tensor: Tensor | None) -> Sequence[Any]:
            counts = [len(stack) for stack in ascent.stacks]
            return [None] * len(counts) if tensor is None else tensor.cpu().split(counts)

        columns = map(by_stack, (prototype_indices, ascent.stage_weights, ascent.objective))
        rows = zip(ascent.stacks, *columns, strict=True)
        return [cls(images, indices, weights, values, steps, draws) for images, indices, weights, values in rows]

    @classmethod
    def joined(cls, images: Tensor, parts: Sequence["AttackResult"]) -> "AttackResult":
        def join(tensors: list[Tensor | None]) -> Tensor | None:
            return None if tensors[0] is None else torch.cat([t for t in tensors if t is not None])

        return cls(
            images,
            join([part.prototype_indices for part in parts]),
            join([part.stage_weights for part in parts]),
            torch.cat([part.objective for part in parts]),
            parts[0].steps,
            parts[0].draws,
        )
