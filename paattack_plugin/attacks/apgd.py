"""White-box APGD on the whole model: the ceiling against which encoder attacks are judged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..encoders import Encoder, Session
from ..execution.precision import resolved_precision, tuned_pass
from ..execution.soundness import check_gradients_pass
from ..execution.turns import take_turn
from ..goals import Goal
from ..optimization import ApgdRule, Objective
from ..photos import Photos
from ..preprocessing.rounding import keeping_floats
from .base import EncoderAttack

Loss = Callable[[Tensor, Any], Tensor]  # of one (1, 3, H, W) photo and its label


class WhiteBoxAPGD(EncoderAttack):
    """Maximises the model's cross-entropy on each image's label, with Auto-PGD's steps. Call it as `atk(x, labels)`.

    Arguments, beside those of EncoderAttack:
        loss: a victim's `loss`, for which a label is the image's questions. Without it the model must be
            a classifier, and the labels its class indices. The encoder's defence comes before it.

    In a targeted mode it minimises the cross-entropy on the target.
    """

    goal = Goal.QUESTIONS
    mixes_sizes = True

    def __init__(self, model: nn.Module | Encoder, eps: float = 4 / 255, *, loss: Loss | None = None, **options: Any):
        super().__init__(model, eps, **{"alpha": None, "step_rule": ApgdRule(), **options})
        self._loss = loss
        self.supported_mode = ["default", "targeted"]

    def settings(self) -> dict[str, Any]:
        is_least_likely = self.attack_mode == "targeted(least-likely)"
        return {**super().settings(), "kth_min": self._kth_min if is_least_likely else None}

    @contextmanager
    def borrowing(self, encoder: Encoder) -> Iterator[Session]:
        if self.compile:
            raise ValueError("compile covers a vision encoder's blocks, not the whole model that APGD runs.")
        take_turn(encoder.model)
        # A 16-bit model runs as it is: it is too large to cast. In fp16, an fp32 model's gradient would underflow.
        is_fp32 = all(weight.dtype == torch.float32 for weight in encoder.tower.stem.parameters())
        in_bf16 = is_fp32 and resolved_precision(self.precision, encoder.device) == "bf16"
        with self._open(encoder, "bf16" if in_bf16 else "fp32", cast=in_bf16) as session:
            check_gradients_pass(encoder.model.modules(), encoder.device)
            yield session

    def labelled_objective(self, session: Session, clean: Photos, labels: Sequence[Any]) -> Objective:
        session.find_randomness(clean)  # the step rule depends on it
        sign = -1 if self.targeted else 1
        if self._loss is None:
            return _CrossEntropy(session, labels, sign)
        return _VictimsLoss(session, self._loss, labels, sign)

    def targets(self, images: Tensor, labels: Any) -> Any:
        if self.attack_mode in ("targeted(random)", "targeted(least-likely)") and len(images):
            if self._loss is not None:
                raise ValueError("A victim's loss has no classes to choose from; use set_mode_targeted_by_label().")
            if labels is not None:
                if len(labels) != len(images):
                    raise ValueError(f"{self.attack} needs one label for each image: call it as atk(x, labels).")
                labels = _class_indices(labels, self.get_output_with_eval_nograd(images[:1]))
        return super().targets(images, labels) if len(images) else []

    def get_output_with_eval_nograd(self, inputs: Tensor) -> Tensor:
        """torchattacks chooses its targets from this."""
        with self.borrowing(self.encoder) as session:
            chunks = inputs.split(session.batch_size.photos(session.layout(inputs)))
            return torch.cat([_logits(session, self.to_pixels(chunk)) for chunk in chunks])


def _logits(session: Session, images: Photos) -> Tensor:
    if (logits := session.logits(images)) is None:
        raise ValueError(f"{type(session.model).__name__} is no classifier; pass its victim's loss=...")
    return logits.float()


def _class_indices(labels: Sequence[Any], logits: Tensor) -> Tensor:
    indices = torch.as_tensor(labels)
    if indices.is_floating_point() or not 0 <= indices.min() <= indices.max() < logits.shape[1]:
        raise ValueError(f"Labels must be class indices from 0 to {logits.shape[1] - 1}, not {indices.tolist()}.")
    return indices.to(logits.device, torch.int64)


@dataclass
class _CrossEntropy(Objective):
    session: Session
    labels: Sequence[Any]
    sign: int
    _indices: Tensor | None = None

    def __call__(self, images: Photos) -> Tensor:
        logits = _logits(self.session, images)
        if self._indices is None:  # once, so that a step neither waits nor uploads
            self._indices = _class_indices(self.labels, logits)
        return self.sign * F.cross_entropy(logits, self._indices, reduction="none")


@dataclass
class _VictimsLoss(Objective):
    session: Session
    loss: Loss
    labels: Sequence[Any]
    sign: int

    def __call__(self, images: Photos) -> Tensor:
        session = self.session
        photos = [photo for stack in session.defended(images) for photo in stack.split(1)]
        with (
            keeping_floats(not session.feeder.rounded),
            tuned_pass(session.tower.blocks, photos[0], session.dtype or torch.float32),
        ):
            losses = [self.loss(photo, label).float() for photo, label in zip(photos, self.labels, strict=True)]
        return self.sign * torch.stack(losses)
