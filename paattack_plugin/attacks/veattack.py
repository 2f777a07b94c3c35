from torch import Tensor

from ..encoders import Encoder
from .base import EncoderAttack
from .cosine import ViewObjective, mean_along, unit


class VEAttack(EncoderAttack):
    """Lowers the mean cosine of the patch tokens to the clean ones (Eq. 3 of the PA-Attack paper)."""

    def objective(self, encoder: Encoder, clean: Tensor) -> ViewObjective:
        return ViewObjective(encoder.view_layers, mean_along, -unit(encoder.view_layers(clean)))
