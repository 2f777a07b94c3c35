from torch import Tensor

from ..encoders import Encoder
from .base import EncoderAttack
from .cosine import CosineToTarget, unit


class AttackVLM(EncoderAttack):
    """The paper's AttackVLM-ii: lowers the cosine of the class or pooled embedding to the clean one."""

    def objective(self, encoder: Encoder, clean: Tensor) -> CosineToTarget:
        return CosineToTarget(encoder.embedding, -unit(encoder.embedding(clean)))
