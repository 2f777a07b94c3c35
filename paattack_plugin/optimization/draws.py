"""Expectation over transformation, for a path to the tokens that is random."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..photos import Photos, from_stacks, stacks_of
from .loop import Objective

# Gradients a step, on a random path; docs/method.md has the measurement.
DRAWS = 2


@dataclass
class OverDraws(Objective):
    """The mean of an objective over new draws. It is made anew for each, so its targets come from the same draw."""

    at_draw: Callable[[int], Objective]
    draws: int

    def begin_stage(self, stage: int, images: Photos) -> Tensor | None:
        self._stage = stage, from_stacks([stack.clone() for stack in stacks_of(images)])
        objective = self._next_draw()
        self.prototype_indices = objective.prototype_indices
        return objective.begin_stage(*self._stage)

    def terms(self) -> Iterator[Objective]:
        for _ in range(self.draws):
            objective = self._next_draw()
            objective.begin_stage(*self._stage)
            yield objective

    def __call__(self, images: Photos) -> Tensor:
        return torch.stack([term(images) for term in self.terms()]).mean(0)

    def _next_draw(self) -> Objective:
        return self.at_draw(int(torch.randint(2**62, (), device="cpu")))
