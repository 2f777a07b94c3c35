from typing import Any

from torch import Tensor, nn

from ..encoders import Encoder
from ..files import StrPath
from ..prototypes import Prototypes
from .base import EncoderAttack


class GuidedAttack(EncoderAttack):
    """An attack that uses prototypes, which have to fit its encoder."""

    def __init__(
        self, model: nn.Module | Encoder, prototypes: Prototypes | StrPath | Tensor, *args: Any, **options: Any
    ) -> None:
        super().__init__(model, *args, **options)
        self.prototypes = Prototypes.of(prototypes)

    def check_encoder(self, encoder: Encoder, normalization: bool = True) -> None:
        """A constructor leaves the normalisation for the call, as set_normalization_used may still come."""
        self.prototypes = Prototypes.of(self.prototypes)
        self.prototypes.check_fits(encoder, normalization=normalization)

    def check_width(self, tokens: Tensor) -> None:
        if (stored := self.prototypes.tokens.shape[-1]) != tokens.shape[-1]:
            raise ValueError(f"The prototypes have width {stored}, the tokens {tokens.shape[-1]}; rebuild them.")

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "prototypes": self.prototypes.checksum}
