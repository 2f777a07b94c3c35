from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ..encoders import Encoder, Session
from .base import EncoderAttack
from .randomness import uniform_noises
from .result import AttackResult


class SignNoise(EncoderAttack):
    """Moves every pixel by a random plus or minus eps: the control that any attack has to beat."""

    mixes_sizes = True

    def __init__(self, model: nn.Module | Encoder, eps: float = 4 / 255, **options: Any) -> None:
        super().__init__(model, eps, **options)

    def settings(self) -> dict[str, Any]:
        return {"attack": self.attack, "eps": self.eps, "steps": [], "seed": self.seed}

    def borrowing(self, encoder: Encoder) -> AbstractContextManager[Session]:  # type: ignore[override]
        return self._open(encoder, self.precision)  # no gradient has to pass

    def _ascend(
        self, session: Session, cleans: Sequence[Tensor], labels: Any, on_step: Callable[[], object]
    ) -> list[AttackResult]:
        pairs = zip(uniform_noises(cleans, self.seed), cleans, strict=True)
        return [
            self._unstepped(torch.full_like(clean, self.eps).copysign_(noise).add_(clean)) for noise, clean in pairs
        ]
