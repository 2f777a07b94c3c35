"""Step rules. A rule holds settings only; the walk that it starts holds the state of one batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bands import bands

_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Course:
    """Where a walk may go, and how far and how often it steps."""

    centre: Tensor
    eps: float
    alpha: float
    steps: int

    def bounds(self, centre: Tensor) -> tuple[Tensor, Tensor]:
        """For any part of the centre. They are not kept, as they would take as much memory as two more photos."""
        return (centre - self.eps).clamp_min_(0), (centre + self.eps).clamp_max_(1)


class Walk(ABC):
    """It takes `start` over, and moves it in place."""

    def __init__(self, start: Tensor, course: Course) -> None:
        self.images = start
        self.course = course
        for images, centre in bands(start, course.centre):
            images.clamp_(*course.bounds(centre))

    @abstractmethod
    def step(self, index: int, value: Tensor, gradient: Tensor) -> None:
        """Move `images`, at which the objective has this value and gradient. The gradient may be overwritten."""

    def result(self, objective: Callable[[Tensor], Tensor]) -> Tensor:
        return self.images


class StepRule(ABC):
    @abstractmethod
    def default_alpha(self, eps: float) -> float: ...

    @abstractmethod
    def walk(self, start: Tensor, course: Course) -> Walk: ...

    def for_random_values(self) -> "StepRule":
        """The rule to follow where the objective is drawn anew at each step."""
        return self

    def reach(self, alpha: float, steps: int) -> float:
        """How far a typical pixel can travel."""
        return alpha * steps


@dataclass(frozen=True)
class SignRule(StepRule):
    """The paper's: alpha times the sign of the gradient."""

    def default_alpha(self, eps: float) -> float:
        return 1 / 255

    def walk(self, start: Tensor, course: Course) -> Walk:
        return _SignWalk(start, course)


class _SignWalk(Walk):
    def step(self, index: int, value: Tensor, gradient: Tensor) -> None:
        for images, slope, centre in bands(self.images, gradient, self.course.centre):
            images.add_(slope.sign_(), alpha=self.course.alpha).clamp_(*self.course.bounds(centre))


@dataclass(frozen=True)
class MomentumRule(StepRule):
    """The presets' step rule; see docs/method.md."""

    first_step: float = 1.9  # in levels of 1/255, times the square root of eps in levels
    momentum: tuple[float, float] = (0.4, 0.8)  # at the start and at the end
    decay: float = 0.6  # the power of the cosine on which the step falls to zero
    power: float = 0.7  # 0 is a sign step, 1 a step in proportion to the gradient
    overshoot: float = 0.25  # how far past its bounds, in units of eps, a pixel's hidden position may go
    region: int = 16  # the squares, in pixels, within which the gradient is normalised

    def default_alpha(self, eps: float) -> float:
        return self.first_step * math.sqrt(eps / 255)

    def walk(self, start: Tensor, course: Course) -> Walk:
        return _MomentumWalk(self, start, course)

    def reach(self, alpha: float, steps: int) -> float:
        return alpha * sum(self.share(index / steps) for index in range(steps))

    def share(self, progress: float) -> float:
        """Of the first step. `progress` runs from 0 to 1 over all the stages."""
        return ((1 + math.cos(math.pi * progress)) / 2) ** self.decay


class _MomentumWalk(Walk):
    def __init__(self, rule: MomentumRule, start: Tensor, course: Course) -> None:
        super().__init__(start, course)
        self._rule = rule
        self._velocity = torch.zeros_like(start)
        self._position = start.clone()

    def step(self, index: int, value: Tensor, gradient: Tensor) -> None:
        rule, course, progress = self._rule, self.course, index / self.course.steps
        momentum = rule.momentum[0] + progress * (rule.momentum[1] - rule.momentum[0])
        speed = gradient.new_zeros(len(gradient), 1, 1, 1)
        for velocity, slope in bands(self._velocity, gradient, multiple=rule.region):
            velocity.lerp_(slope.div_(_mean_around(slope.abs(), rule.region)), 1 - momentum)
            speed += velocity.abs().sum((1, 2, 3), keepdim=True)
        mean_speed = (speed / gradient[0].numel()).clamp_min(_TINY)
        length = course.alpha * rule.share(progress) / mean_speed**rule.power
        slack = rule.overshoot * course.eps
        for images, position, velocity, centre in bands(self.images, self._position, self._velocity, course.centre):
            lower, upper = course.bounds(centre)
            position.addcmul_(_signed_power(velocity, rule.power), length)
            torch.clamp(position, lower, upper, out=images)
            position.clamp_(lower.sub_(slack), upper.add_(slack))


def _signed_power(values: Tensor, power: float) -> Tensor:
    """A logarithm and an exponential are several times quicker than `pow` on a CPU."""
    return values.abs().clamp_min_(_TINY).log_().mul_(power - 1).exp_().mul_(values)


def _mean_around(sizes: Tensor, region: int) -> Tensor:
    """The mean in each pixel's square."""
    means = F.avg_pool2d(sizes.mean(1, keepdim=True), region, ceil_mode=True).clamp_min(_TINY)
    return means.repeat_interleave(region, 3).repeat_interleave(region, 2)[:, :, : sizes.shape[2], : sizes.shape[3]]
