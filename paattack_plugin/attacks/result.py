from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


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
