"""White-box APGD on the whole model: the ceiling against which encoder attacks are judged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..encoders import Encoder
from ..execution.borrowing import module_modes, stand_in_weights
from ..execution.precision import compute_dtype, tuned_pass
from ..execution.soundness import check_gradients_pass, check_placement
from ..goals import Goal
from ..optimization import ApgdRule, Objective
from .base import EncoderAttack

Loss = Callable[[Tensor, Any], Tensor]  # of one (1, 3, H, W) photo and its label


class WhiteBoxAPGD(EncoderAttack):
    """Maximises the model's cross-entropy on each image's label, with Auto-PGD's steps. Call it as `atk(x, labels)`.

    Arguments, beside those of EncoderAttack:
        loss: a victim's `loss`, for which a label is the image's questions. Without it the model must be
            a classifier, and the labels its class indices.
    """

    goal = Goal.QUESTIONS

    def __init__(self, model: nn.Module | Encoder, eps: float = 4 / 255, *, loss: Loss | None = None, **options: Any):
        super().__init__(model, eps, **{"alpha": None, "step_rule": ApgdRule(), **options})
        self._loss = loss

    @contextmanager
    def running(self, encoder: Encoder, images: Tensor) -> Iterator[Encoder]:
        check_placement(encoder.tower.vision_modules())
        if self.compile:
            raise ValueError("compile covers a vision encoder's blocks, not the whole model that APGD runs.")
        # A 16-bit model runs as it is: it is too large to cast. In fp16, an fp32 model's gradient would underflow.
        is_fp32 = all(weight.dtype == torch.float32 for weight in encoder.tower.stem.parameters())
        in_bf16 = is_fp32 and compute_dtype(self.precision, encoder.device) == torch.bfloat16
        self._dtype = torch.bfloat16 if in_bf16 else torch.float32
        with (
            torch.no_grad(),
            torch.autocast(encoder.device.type, enabled=False),
            encoder.tuned("bf16") if in_bf16 else stand_in_weights(encoder.model, {}),
            module_modes(encoder.model, self._trains),
        ):
            check_gradients_pass(encoder.model.modules(), encoder.device)
            yield encoder

    def labelled_objective(self, encoder: Encoder, clean: Tensor, labels: Sequence[Any]) -> Objective:
        return _CrossEntropy(encoder, self._loss, labels, self._dtype)


class _CrossEntropy(Objective):
    def __init__(self, encoder: Encoder, loss: Loss | None, labels: Sequence[Any], dtype: torch.dtype) -> None:
        self._encoder = encoder
        self._loss = loss
        self._labels = labels
        self._dtype = dtype

    def __call__(self, images: Tensor) -> Tensor:
        with tuned_pass(self._encoder.tower.blocks, images, self._dtype):
            if self._loss is not None:
                pairs = zip(images.split(1), self._labels, strict=True)
                return torch.stack([self._loss(photo, label).float() for photo, label in pairs])
            logits = self._encoder.logits(images)
        if logits is None:
            raise ValueError(f"{type(self._encoder.model).__name__} is no classifier; pass its victim's loss=...")
        labels = torch.as_tensor(self._labels)
        if not 0 <= labels.min() <= labels.max() < logits.shape[1]:
            raise ValueError(f"Labels must be class indices from 0 to {logits.shape[1] - 1}, not {labels.tolist()}.")
        return F.cross_entropy(logits.float(), labels.to(images.device), reduction="none")
