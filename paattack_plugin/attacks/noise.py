from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ..encoders import Encoder, Session
from .base import EncoderAttack
from .randomness import uniform_noise
from .result import AttackResult


class SignNoise(EncoderAttack):
    """Moves every pixel by a random plus or minus eps: the control that any attack has to beat."""

    def __init__(self, model: nn.Module | Encoder, eps: float = 4 / 255, **options: Any) -> None:
        super().__init__(model, eps, **options)

    def settings(self) -> dict[str, Any]:
        return {"attack": self.attack, "eps": self.eps, "steps": [], "seed": self.seed}

    def borrowing(self, encoder: Encoder) -> AbstractContextManager[Session]:  # type: ignore[override]
        return self._open(encoder, self.precision)  # no gradient has to pass

    def perturb(self, session: Session, clean: Tensor, labels: Any, on_step: Callable[[], object]) -> AttackResult:
        noise = uniform_noise(clean, self.seed)
        return self._unstepped(torch.copysign(noise.new_tensor(self.eps), noise).add_(clean))
