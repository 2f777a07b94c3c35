"""The step rule of Auto-PGD (Croce and Hein, 2020), for the L-inf ball."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .rules import Course, MomentumRule, StepRule, Walk


@dataclass(frozen=True)
class ApgdRule(StepRule):
    """Sign steps with inertia. Where progress stalls, the step halves and the walk returns to its best point."""

    inertia: float = 0.25
    rising_share: float = 0.75  # a step size is kept if more than this share of its steps raised the objective

    def default_alpha(self, eps: float) -> float:
        return 2 * eps

    def walk(self, start: Tensor, course: Course) -> Walk:
        return _ApgdWalk(self, start, course)

    def for_random_values(self) -> StepRule:
        """This rule would take a lucky draw for its best point, and noise for a stall."""
        return MomentumRule()


def checkpoints(steps: int) -> dict[int, int]:
    """After how many steps progress is judged, and over how many."""
    period, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    found, taken = {}, period
    while taken < steps:
        found[taken] = period
        period = max(period - shrink, shortest)
        taken += period
    return found


class _ApgdWalk(Walk):
    def __init__(self, rule: ApgdRule, start: Tensor, course: Course) -> None:
        super().__init__(start, course)
        self._rule = rule
        self._checkpoints = checkpoints(course.steps)
        self._previous = self._best = self.images
        self._best_gradient = torch.zeros_like(start)
        self._best_value = self._best_when_checked = start.new_full((len(start), 1, 1, 1), -torch.inf)
        self._size = torch.full_like(self._best_value, course.alpha)
        self._just_halved = torch.ones_like(self._size, dtype=torch.bool)
        self._values: list[Tensor] = []

    def step(self, index: int, value: Tensor, gradient: Tensor) -> None:
        self._best_gradient = torch.where(self._record(value), gradient, self._best_gradient)
        images = self.images
        if period := self._checkpoints.get(index):
            stalled = self._stalled(period)
            self._size = torch.where(stalled, self._size / 2, self._size)
            images = torch.where(stalled, self._best, images)
            gradient = torch.where(stalled, self._best_gradient, gradient)
        bounds = self.course.bounds(self.course.centre)
        aim = (images + self._size * gradient.sign()).clamp(*bounds)
        inertia = self._rule.inertia if index else 0
        self.images = (images + (1 - inertia) * (aim - images) + inertia * (images - self._previous)).clamp(*bounds)
        self._previous = images

    def result(self, objective: Callable[[Tensor], Tensor]) -> Tensor:
        self._record(objective(self.images))
        return self._best

    def _record(self, value: Tensor) -> Tensor:
        """Which images have just reached their best."""
        value = value.view_as(self._size)
        better = value > self._best_value
        self._best = torch.where(better, self.images, self._best)
        self._best_value = self._best_value.maximum(value)
        self._values.append(value)
        return better

    def _stalled(self, period: int) -> Tensor:
        rises = (torch.stack(self._values[-period - 1 :]).diff(dim=0) > 0).sum(0)
        no_gain = ~self._just_halved & (self._best_value <= self._best_when_checked)
        self._just_halved = (rises <= self._rule.rising_share * period) | no_gain
        self._best_when_checked = self._best_value
        return self._just_halved
