"""Runs of steps for one question. Each is a generator, which yields what it needs of the victim."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...optimization import StepRule
from ...optimization.rules import Course
from ..victims.teacher_forcing import Tokens
from .box import Box
from .losses import Loss, Reading
from .progress import Patience, Progress
from .trials import Trial

_RESTARTS = 3  # of a run whose loss has learned a new wording
_RANDOM_WINDOW = 4
_FIRST_DRAWS, _CONFIRMING_DRAWS = 4, 16
_FIRST_LOSS_SCALE = 2.0**12


@dataclass(frozen=True)
class Look:
    """Is sent back a Reading, and the gradient or None."""

    photo: Tensor
    loss: Loss
    rival: Tokens | None = None
    needs_gradient: bool = True


@dataclass(frozen=True)
class Ask:
    """Is sent back the victim's real answer under each draw."""

    photo: Tensor
    draws: int


T = TypeVar("T")
Steps = Generator[Look | Ask, Any, T]


@dataclass(frozen=True)
class Run:
    stage: str
    rule: StepRule
    first_step: float  # at most, in units of eps
    steps: int
    patience: Patience | None = None


@dataclass(frozen=True)
class Seen:
    photo: Tensor
    answer: str
    score: float
    height: float
    stage: str


@dataclass
class Climber:
    """One question's runs, and the worst answer that they have seen."""

    trial: Trial
    box: Box
    generator: torch.Generator
    is_random: bool
    margin: float  # a smaller lead may vanish in another batch
    gradients: int = 0
    seconds: float = 0
    loss_scale: float = _FIRST_LOSS_SCALE  # used only in fp16
    worst: Seen = field(init=False)

    def next_draw(self) -> int:
        return int(torch.randint(2**62, (), generator=self.generator))

    def begin(self) -> Steps[None]:
        photo = self.box.nearest(self.box.clean)
        score, answer = yield from self._score(photo, _CONFIRMING_DRAWS)
        self.worst = Seen(photo, answer, score, -math.inf, "clean")

    def climb(
        self,
        run: Run,
        loss: Loss,
        start: Tensor,
        rival: Tokens | None = None,
        clean_value: float | None = None,
        box: Box | None = None,
    ) -> Steps[Progress]:
        """With another `box`, what is found is over budget, and is not kept."""
        keeps, box = box is None, box or self.box
        alpha = min(run.rule.default_alpha(box.eps), run.first_step * box.eps)
        for restarts_left in range(_RESTARTS, -1, -1):
            walk = run.rule.walk(start.clone(), Course(box.clean, box.eps, alpha, run.steps))
            progress, was_broken = self._progress(rival, clean_value), False
            for index in range(run.steps):
                photo = box.nearest(walk.images)
                reading, gradient = yield Look(photo, loss, rival)
                progress.add(photo, reading)
                progress.met_zero_gradient |= not gradient.any()
                heights = progress.recent_heights
                if self._suggests_break(reading, heights) or (reading.lead is None and (index % 2 or was_broken)):
                    score, answer = yield from self._ask(photo, fmean(heights), loss, run.stage, keeps)
                    # With no lead to measure, a second broken step shows that the first was no knife edge.
                    progress.reached = score <= loss.floor and (was_broken or reading.lead is not None)
                    if progress.reached:
                        return progress
                    was_broken = was_broken or score <= loss.floor
                    if loss.learn(answer, None if self.is_random else reading.exit) and restarts_left:
                        start = photo
                        break
                if index + 1 == run.steps or (run.patience and progress.has_stalled(run.patience)):
                    return (yield from self._finish(progress, loss, run.stage, keeps))
                walk.step(index, reading.value[None], gradient)
        raise AssertionError("the last attempt never restarts")

    def try_squares(self, stage: str, loss: Loss, queries: int) -> Steps[Progress]:
        """A search that uses no gradient."""
        progress, photo = self._progress(None, None), self.box.nearest(self.box.clean)
        for index in range(queries):
            proposal = self.box.with_square(photo, index / queries, self.generator)
            reading, _ = yield Look(proposal, loss, needs_gradient=False)
            progress.add(proposal, reading)
            photo = proposal if progress.photo is None else progress.photo
            if self._suggests_break(reading, progress.recent_heights):
                break
        return (yield from self._finish(progress, loss, stage, keeps=True))

    def _progress(self, rival: Tokens | None, clean_value: float | None) -> Progress:
        return Progress(_RANDOM_WINDOW if self.is_random else 1, rival is not None, clean_value)

    def _suggests_break(self, reading: Reading, heights: list[float]) -> bool:
        enough = len(heights) == (_RANDOM_WINDOW if self.is_random else 1)
        # Behind randomness the lead must also clear its own spread, or other draws would still be right.
        return reading.lead is not None and enough and min(heights) > self.margin + (max(heights) - min(heights)) / 2

    def _finish(self, progress: Progress, loss: Loss, stage: str, keeps: bool) -> Steps[Progress]:
        assert progress.photo is not None and progress.reading is not None
        score, _ = yield from self._ask(progress.photo, progress.height, loss, stage, keeps, is_last=True)
        is_close = progress.reading.lead is not None and abs(progress.height) <= self.margin
        progress.reached = score <= loss.floor and not (keeps and is_close)
        return progress

    def _ask(
        self, photo: Tensor, height: float, loss: Loss, stage: str, keeps: bool, is_last: bool = False
    ) -> Steps[tuple[float, str]]:
        score, answer = yield from self._score(photo, _FIRST_DRAWS)
        if self.is_random:
            if score > loss.floor and not is_last:
                return score, answer
            score, answer = yield from self._score(photo, _CONFIRMING_DRAWS)
        if keeps and (score, -height) < (self.worst.score, -self.worst.height):
            self.worst = Seen(photo, answer, score, height, stage)
        return score, answer

    def _score(self, photo: Tensor, draws: int) -> Steps[tuple[float, str]]:
        """The mean over fresh draws, and the best answer among them."""
        answers = yield Ask(photo, draws if self.is_random else 1)
        scores = [self.trial.judge(self.trial.question, answer) for answer in answers]
        return fmean(scores), answers[scores.index(max(scores))]
