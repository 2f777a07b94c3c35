"""The torchattacks base of every attack here: it checks the input and enforces eps for all of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..budget import check_holds_budget, project
from ..checks import check_batch, check_choice, check_count, check_pixel_amount, check_pixel_range
from ..choices import PRECISIONS
from ..encoders import Encoder
from ..execution.borrowing import module_modes
from ..execution.compiling import CompiledBlocks
from ..goals import Goal
from ..optimization import MomentumRule, Objective, SignRule, StepRule, ascend
from ..optimization.rules import Course
from .datasets import SavesDatasets
from .randomness import private_generators, uniform_noise
from .result import AttackResult

A = TypeVar("A", bound="EncoderAttack")

FAST_STEPS = 24
STRONG_STEPS = 150


class EncoderAttack(SavesDatasets):
    """An L-inf attack on a vision encoder. A subclass supplies `objective` and nothing else.

    Arguments:
        model: a supported model, or an Encoder.
        eps: the budget, in [0, 1] pixel units.
        alpha: the step size; for a preset, the first step's, with None for one that suits eps.
        steps: a total, or one count a stage.
        random_start: start from a uniform point of the eps-ball.
        precision: "auto", "fp32", "bf16" or "fp16", for the encoder's matrix products.
        batch_size: images, or tiles, encoded together. By default it suits the device. It halves if memory runs out.
        seed: makes each image's start repeatable. None uses torch's global generator.
        progress: show a progress bar.
        compile: run the encoder's blocks under torch.compile.
        step_rule: None for plain sign steps. `fast` and `strong` set it.
    """

    default_steps = 100
    goal = Goal.NOTHING  # with one that needs labels, a subclass supplies `labelled_objective`

    def __init__(
        self,
        model: nn.Module | Encoder,
        eps: float = 4 / 255,
        alpha: float | None = 1 / 255,
        steps: int | Sequence[int] | None = None,
        random_start: bool = True,
        *,
        precision: str = "auto",
        batch_size: int | None = None,
        seed: int | None = None,
        progress: bool = False,
        compile: bool = False,
        step_rule: StepRule | None = None,
    ) -> None:
        super().__init__(model)
        self.eps = eps
        self.alpha = alpha
        steps = self.default_steps if steps is None else steps
        self.steps = tuple(steps) if isinstance(steps, Sequence) else steps
        self.random_start = random_start
        self.precision = precision
        self.batch_size = batch_size
        self.seed = seed
        self.progress = progress
        self.compile = compile
        self.step_rule = step_rule
        self._compiled = CompiledBlocks()
        self._tokens_that_fit: int | None = None  # known once memory has run out
        self.check_options()

    @classmethod
    def fast(cls: type[A], *args: Any, **options: Any) -> A:
        """The strength of the paper's steps in far fewer, by a better step rule."""
        return cls._preset(FAST_STEPS, args, options)

    @classmethod
    def strong(cls: type[A], *args: Any, **options: Any) -> A:
        """The most strength for the paper's 150 steps."""
        return cls._preset(STRONG_STEPS, args, options)

    @classmethod
    def _preset(cls: type[A], steps: int, args: tuple, options: dict[str, Any]) -> A:
        return cls(*args, **{"alpha": None, "steps": cls.split_steps(steps), "step_rule": MomentumRule(), **options})

    @staticmethod
    def split_steps(total: int) -> int | tuple[int, ...]:
        return total

    def objective(self, encoder: Encoder, clean: Tensor) -> Objective:
        raise NotImplementedError

    def labelled_objective(self, encoder: Encoder, clean: Tensor, labels: Any) -> Objective:
        return self.objective(encoder, clean)

    def check_options(self) -> None:
        """Also run at each call, since torchattacks users assign to `atk.eps` and the like."""
        check_pixel_amount("eps", self.eps)
        if self.alpha is not None and check_pixel_amount("alpha", self.alpha) == 0 and self.eps > 0:
            raise ValueError("alpha is 0, so the attack would never move; the paper uses 1/255.")
        if sum(self.stage_steps) == 0:
            raise ValueError("steps must add up to at least 1. For noise alone, use SignNoise.")
        reach = self._rule.reach(self._step_size, sum(self.stage_steps))
        if reach < min(self.eps, 1 / 255) * (1 - 1e-6):
            raise ValueError(
                f"These steps add up to {reach * 255:.2g} of an 8-bit level, so the result would be little more "
                "than its random start. Raise alpha or steps; the paper uses alpha=1/255."
            )
        check_choice("precision", self.precision, PRECISIONS)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        if self.seed is not None:
            check_count("seed", self.seed, minimum=0)

    def check_encoder(self, encoder: Encoder) -> None:
        """Refuse an encoder that this attack does not fit."""

    @property
    def stage_steps(self) -> tuple[int, ...]:
        counts: Any = self.steps
        if not isinstance(counts, Sequence):
            counts = self.split_steps(check_count("steps", counts, minimum=0))
        counts = counts if isinstance(counts, Sequence) else [counts]
        return tuple(check_count("steps", count, minimum=0) for count in counts)

    @property
    def _rule(self) -> StepRule:
        return self.step_rule or SignRule()

    @property
    def _step_size(self) -> float:
        return self._rule.default_alpha(self.eps) if self.alpha is None else self.alpha

    def settings(self) -> dict[str, Any]:
        """All that decides the result, as JSON values."""
        return {
            "attack": self.attack,
            "eps": self.eps,
            "alpha": self.alpha,
            "steps": list(self.stage_steps),
            "step_rule": self.step_rule and asdict(self.step_rule),  # type: ignore[call-overload]
            "random_start": self.random_start,
            "precision": self.precision,
            "seed": self.seed,
            "inner_blocks": list(self._encoder.tower.inner_blocks) or None,
        }

    def forward(self, inputs: Tensor, labels: Any = None) -> Tensor:
        return self.run(inputs, labels).images

    @torch.inference_mode(False)
    def run(self, images: Tensor, labels: Any = None) -> AttackResult:
        """Attack a (B, 3, H, W) batch. The images come back in its shape and dtype, on the model's device."""
        self.check_options()
        check_batch(images)
        if self.goal.needs_labels and (labels is None or isinstance(labels, str) or len(labels) != len(images)):
            raise ValueError(f"{self.attack} needs one label for each image: call it as atk(x, labels).")
        encoder = self.encoder
        self.device = encoder.device
        images = images.detach()
        output = torch.empty(images.shape, dtype=images.dtype, device=self.device)
        parts: list[AttackResult] = []
        done = 0
        total = len(images) * sum(self.stage_steps)
        with (
            private_generators(self.seed, self.device),
            self.running(encoder, images) as tuned,
            tqdm(total=total, desc=self.attack, unit="step", disable=not self.progress) as bar,
        ):
            self.check_encoder(tuned)
            for chunk in images.split(self._batch_size(tuned, images)[0]):  # now, not an hour into the attack
                check_pixel_range(self.to_pixels(chunk), self.range_remedy(), images.dtype)
            while done < len(images):
                size, views = self._batch_size(tuned, images)
                rows = slice(done, done + size)
                chunk, tuned.views_at_once = images[rows].to(self.device), views
                own_labels = labels[rows] if self.goal.needs_labels else None
                try:
                    part = self._attack_chunk(tuned, chunk, own_labels, partial(bar.update, len(chunk)))
                except torch.OutOfMemoryError:
                    layout = tuned.layout(images)
                    if (tried := min(views, len(chunk) * layout.count)) == 1:
                        raise
                    self._tokens_that_fit = tried // 2 * layout.tokens
                    continue
                output[rows] = part.images
                parts.append(replace(part, images=output))
                done += len(chunk)
        return AttackResult.joined(output, parts) if parts else self._unstepped(output)

    @contextmanager
    def running(self, encoder: Encoder, images: Tensor) -> Iterator[Encoder]:
        """The encoder on its fast path, for one call."""
        rounded = self.eps * 255 > 1 - 1e-6  # a smaller budget is only for pipelines that keep floats
        encoder.check_wrapper(images)
        with encoder.tuned(self.precision, rounded) as tuned, module_modes(encoder.model, self._trains):
            tuned.check_attackable()
            with self._compiled.running(tuned.tower.blocks) if self.compile else nullcontext():
                yield tuned

    def _batch_size(self, encoder: Encoder, images: Tensor) -> tuple[int, int]:
        """How many photos are attacked together, and how many of their views are encoded together."""
        layout = encoder.layout(images)
        views = self.batch_size or encoder.views_per_batch(images)
        if self._tokens_that_fit is not None:
            views = max(1, min(views, self._tokens_that_fit // layout.tokens))
        return max(1, views // layout.count), views

    def _attack_chunk(
        self, encoder: Encoder, images: Tensor, labels: Any, on_step: Callable[[], object]
    ) -> AttackResult:
        normalization = self.input_normalization
        if self.eps == 0:
            return self._unstepped(project(images.clone(), images, 0, normalization))
        check_holds_budget(images, self.eps, normalization)
        clean = self.to_pixels(images).contiguous()
        if clean.amin() < 0 or clean.amax() > 1:  # by a rounding error; else a large photo is not copied
            clean = clean.clamp(0, 1)
        result = self.perturb(encoder, clean, labels, on_step)
        adversarial = result.images if normalization is None else normalization.apply(result.images)
        return replace(result, images=project(adversarial.to(images.dtype), images, self.eps, normalization))

    def perturb(self, encoder: Encoder, clean: Tensor, labels: Any, on_step: Callable[[], object]) -> AttackResult:
        objective = self.labelled_objective(encoder, clean, labels)
        walk = self._rule.walk(self._start(clean), Course(clean, self.eps, self._step_size, sum(self.stage_steps)))
        ascent = ascend(objective, walk, self.stage_steps, on_step)
        indices, weights = (t if t is None else t.cpu() for t in (objective.prototype_indices, ascent.stage_weights))
        return AttackResult(ascent.images, indices, weights, ascent.objective.cpu(), self.stage_steps)

    def _start(self, clean: Tensor) -> Tensor:
        return uniform_noise(clean, self.seed).mul_(self.eps).add_(clean) if self.random_start else clean.clone()

    @staticmethod
    def _unstepped(images: Tensor) -> AttackResult:
        return AttackResult(images, None, None, torch.empty(len(images), 0), ())
