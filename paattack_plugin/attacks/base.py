"""The torchattacks base of every attack here: it checks the input and enforces eps for all of them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchattacks.attack import Attack
from tqdm.auto import tqdm

from .. import optimization as pgd
from ..budget import bounds
from ..checks import check_batch, check_choice, check_count, check_pixel_amount, check_pixel_range
from ..encoders import Encoder
from ..execution.borrowing import module_modes
from ..execution.precision import PRECISIONS
from ..preprocessing.normalization import Normalization
from .datasets import SavesDatasets
from .randomness import private_generators, uniform_noise
from .result import AttackResult

A = TypeVar("A", bound="EncoderAttack")

FAST_STEPS = 24
STRONG_STEPS = 150


class EncoderAttack(SavesDatasets, Attack):
    """An L-inf attack on a vision encoder. A subclass supplies `objective` and nothing else.

    Arguments:
        model: a supported model, or an Encoder.
        eps: the budget, in [0, 1] pixel units.
        alpha: the step size; for a preset, the first step's, with None for one that suits eps.
        steps: a count, or one count a stage.
        random_start: start from a uniform point of the eps-ball.
        precision: "auto", "fp32", "bf16" or "fp16", for the encoder's matrix products.
        batch_size: images attacked together. By default it suits the device, and halves if memory runs out.
        seed: makes each image's start repeatable. None uses torch's global generator.
        progress: show a progress bar.
        step_rule: None for plain sign steps. `fast` and `strong` set it.
    """

    def __init__(
        self,
        model: nn.Module | Encoder,
        eps: float = 4 / 255,
        alpha: float | None = 1 / 255,
        steps: int | Sequence[int] = 100,
        random_start: bool = True,
        *,
        precision: str = "auto",
        batch_size: int | None = None,
        seed: int | None = None,
        progress: bool = False,
        step_rule: pgd.MomentumRule | None = None,
    ) -> None:
        self._encoder = Encoder.of(model)
        super().__init__(type(self).__name__, self._encoder.model)
        self.eps = eps
        self.alpha = alpha
        self.steps = tuple(steps) if isinstance(steps, Sequence) else steps
        self.random_start = random_start
        self.precision = precision
        self.batch_size = batch_size
        self.seed = seed
        self.progress = progress
        self.step_rule = step_rule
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
        return cls(
            *args, **{"alpha": None, "steps": cls.split_steps(steps), "step_rule": pgd.MomentumRule(), **options}
        )

    @staticmethod
    def split_steps(total: int) -> int | tuple[int, ...]:
        return total

    def objective(self, encoder: Encoder, clean: Tensor) -> pgd.Objective:
        raise NotImplementedError

    def check_options(self) -> None:
        """Also run at each call, since torchattacks users assign to `atk.eps` and the like."""
        check_pixel_amount("eps", self.eps)
        if self.alpha is not None and check_pixel_amount("alpha", self.alpha) == 0 and self.eps > 0:
            raise ValueError("alpha is 0, so the attack would never move; the paper uses 1/255.")
        if sum(self.stage_steps) == 0:
            raise ValueError("steps must add up to at least 1. For noise alone, use SignNoise.")
        check_choice("precision", self.precision, PRECISIONS)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        if self.seed is not None:
            check_count("seed", self.seed, minimum=0)

    def check_encoder(self, encoder: Encoder) -> None:
        """Refuse an encoder that this attack does not fit."""

    @property
    def stage_steps(self) -> tuple[int, ...]:
        counts = self.steps if isinstance(self.steps, Sequence) else [self.steps]
        return tuple(check_count("steps", count, minimum=0) for count in counts)

    def settings(self) -> dict[str, Any]:
        """All that decides the result, as JSON values."""
        return {
            "attack": self.attack,
            "eps": self.eps,
            "alpha": self.alpha,
            "steps": list(self.stage_steps),
            "step_rule": self.step_rule and asdict(self.step_rule),
            "random_start": self.random_start,
            "precision": self.precision,
            "seed": self.seed,
        }

    def set_model(self, model: nn.Module | Encoder) -> None:
        if model is not self._encoder.model:  # the same module keeps its Encoder's options
            self._encoder = Encoder.of(model)
        super().set_model(self._encoder.model)

    @property
    def encoder(self) -> Encoder:
        """The encoder as the next call will run it."""
        self.set_model(self.model)  # it may have been assigned directly
        return self._encoder.current(self._declared_normalization)

    @property
    def _declared_normalization(self) -> Normalization | None:
        return Normalization.of(**self.normalization_used) if self.normalization_used else None

    def __call__(self, inputs: Tensor, labels: Any = None) -> Tensor:
        # The base class's version leaves its normalisation flag and the model's modes wrong after an error.
        return self.forward(inputs, labels)

    def forward(self, inputs: Tensor, labels: Any = None) -> Tensor:
        return self.run(inputs).images

    @torch.inference_mode(False)
    def run(self, images: Tensor) -> AttackResult:
        """Attack a (B, 3, H, W) batch. The images come back in its shape and dtype, on the model's device."""
        self.check_options()
        check_batch(images)
        encoder = self.encoder
        self.device = encoder.device
        images = images.detach()
        size = self.batch_size or encoder.batch_size(images)
        for chunk in images.split(size):  # all of them first, not an hour into the attack
            check_pixel_range(self.to_pixels(chunk), self._range_remedy(), images.dtype)
        output = torch.empty(images.shape, dtype=images.dtype, device=self.device)
        parts: list[AttackResult] = []
        done = 0
        total = len(images) * sum(self.stage_steps)
        with (
            private_generators(self.seed, self.device),
            module_modes(self.model, self._trains),
            encoder.tuned(self.precision) as tuned,
            tqdm(total=total, desc=self.attack, unit="step", disable=not self.progress) as bar,
        ):
            self.check_encoder(tuned)
            while done < len(images):
                chunk = images[done : done + size].to(self.device)
                try:
                    part = self._attack_chunk(tuned, chunk, partial(bar.update, len(chunk)))
                except torch.OutOfMemoryError:
                    if len(chunk) == 1:
                        raise
                    size = len(chunk) // 2
                    continue
                output[done : done + size] = part.images
                parts.append(replace(part, images=output))
                done += len(chunk)
        return AttackResult.joined(output, parts) if parts else self._unstepped(output)

    def to_pixels(self, images: Tensor) -> Tensor:
        """The caller's images as fp32 pixels. Inside a MultiAttack they arrive with normalisation undone."""
        normalization = self._input_normalization
        return images.float() if normalization is None else normalization.undo(images.float())

    @property
    def _input_normalization(self) -> Normalization | None:
        return self._declared_normalization if self._normalization_applied else None

    def _attack_chunk(self, encoder: Encoder, images: Tensor, on_step: Callable[[], object]) -> AttackResult:
        normalization = self._input_normalization
        lower, upper = bounds(images, self.eps, normalization)
        if self.eps == 0:
            return self._unstepped(lower)
        clean = self.to_pixels(images).clamp(0, 1).contiguous()
        result = self.perturb(encoder, clean, on_step)
        adversarial = result.images if normalization is None else normalization.apply(result.images)
        return replace(result, images=adversarial.to(images.dtype).clamp(lower, upper))

    def perturb(self, encoder: Encoder, clean: Tensor, on_step: Callable[[], object]) -> AttackResult:
        objective = self.objective(encoder, clean)
        start = clean + self.eps * uniform_noise(clean, self.seed) if self.random_start else clean
        ascent = pgd.ascend(
            objective,
            start,
            *bounds(clean, self.eps),
            eps=self.eps,
            alpha=self.alpha,
            steps=self.stage_steps,
            rule=self.step_rule,
            on_step=on_step,
        )
        indices, weights = (t if t is None else t.cpu() for t in (objective.prototype_indices, ascent.stage_weights))
        return AttackResult(ascent.images, indices, weights, ascent.objective.cpu(), self.stage_steps)

    @staticmethod
    def _unstepped(images: Tensor) -> AttackResult:
        return AttackResult(images, None, None, torch.empty(len(images), 0), ())

    def _trains(self, module: nn.Module) -> bool:
        """The mode that `set_model_training_mode` asks for."""
        name = type(module).__name__
        held = ("BatchNorm" in name and not self._batchnorm_training) or (
            "Dropout" in name and not self._dropout_training
        )
        return self._model_training and not held

    def _range_remedy(self) -> str:
        if self._input_normalization is not None:
            return "That is after undoing the mean and std given to set_normalization_used; check them."
        return (
            "If the batch is already normalised, call atk.set_normalization_used(mean, std); "
            "if it runs to 255, divide it by 255."
        )
