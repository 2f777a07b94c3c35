from torch import Tensor

from ..encoders import Encoder
from .base import EncoderAttack
from .cosine import ViewObjective, mean_along, unit


class AttackVLM(EncoderAttack):
    """The paper's AttackVLM-ii: lowers the cosine of the class or pooled embedding to the clean one."""

    def objective(self, encoder: Encoder, clean: Tensor) -> ViewObjective:
        return ViewObjective(encoder.view_embeddings, mean_along, -unit(encoder.view_embeddings(clean)))
