"""Step rules. A rule holds settings only; the walk that it starts holds the state of one batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Course:
    """Where a walk may go, and how far and how often it steps."""

    lower: Tensor
    upper: Tensor
    eps: float
    alpha: float
    steps: int


class Walk(ABC):
    def __init__(self, start: Tensor, course: Course) -> None:
        self.images = start.clamp(course.lower, course.upper)
        self.course = course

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
        self.images.add_(gradient.sign_(), alpha=self.course.alpha).clamp_(self.course.lower, self.course.upper)


@dataclass(frozen=True)
class MomentumRule(StepRule):
    """The presets' step rule; see docs/method.md."""

    first_step: float = 1.9  # in levels of 1/255, times the square root of eps in levels
    momentum: tuple[float, float] = (0.4, 0.8)  # at the start and at the end
    decay: float = 0.6  # the power of the cosine on which the step falls to zero
    power: float = 0.7  # 0 is a sign step, 1 a step in proportion to the gradient
    overshoot: float = 0.25  # how far past its bounds, in units of eps, a pixel's hidden position may go
    region: int | None = 16  # the squares, in pixels, within which the gradient is normalised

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
    """It works in place: on a full-size photo, a new tensor costs more than the arithmetic."""

    def __init__(self, rule: MomentumRule, start: Tensor, course: Course) -> None:
        super().__init__(start, course)
        self._rule = rule
        self._velocity = torch.zeros_like(start)
        self._overshoot = torch.zeros_like(start)  # the hidden position, less the image

    def step(self, index: int, value: Tensor, gradient: Tensor) -> None:
        rule, course, velocity = self._rule, self.course, self._velocity
        progress = index / course.steps
        momentum = rule.momentum[0] + progress * (rule.momentum[1] - rule.momentum[0])
        position = self._overshoot.add_(self.images)
        sizes = torch.abs(gradient, out=self.images)
        velocity.lerp_(gradient.div_(_mean_size(sizes, rule.region)), 1 - momentum)
        sizes = torch.abs(velocity, out=gradient)
        length = course.alpha * rule.share(progress) / _mean_size(sizes, None) ** rule.power
        position.addcmul_(_signed_power(velocity, sizes, rule.power), length)
        torch.clamp(position, course.lower, course.upper, out=self.images)
        slack = rule.overshoot * course.eps
        position.sub_(self.images).clamp_(-slack, slack)


def _signed_power(values: Tensor, sizes: Tensor, power: float) -> Tensor:
    """Into `sizes`. A logarithm and an exponential are several times quicker than `pow` on a CPU."""
    return sizes.clamp_min_(1e-20).log_().mul_(power - 1).exp_().mul_(values)


def _mean_size(sizes: Tensor, region: int | None) -> Tensor:
    """The mean around each pixel, or over each image."""
    tiny = torch.finfo(sizes.dtype).tiny
    if region is None:
        return sizes.mean((1, 2, 3), keepdim=True).clamp_min(tiny)
    means = F.avg_pool2d(sizes.mean(1, keepdim=True), region, ceil_mode=True).clamp_min(tiny)
    return means.repeat_interleave(region, 3).repeat_interleave(region, 2)[:, :, : sizes.shape[2], : sizes.shape[3]]
