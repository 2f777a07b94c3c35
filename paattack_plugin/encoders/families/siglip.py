"""transformers' SigLIP, which has no class token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...preprocessing.views import Views
from ..tower import Tower
from .transformers_tower import TransformersTower, has_model_type


class SiglipTower(TransformersTower):
    kind = "transformers SigLIP"
    has_class_token = False
    final_norm_name = "post_layernorm"

    def embed(self, views: Views) -> Tensor:
        return self.run(views)[1] if self.module.use_head else super().embed(views)

    def embed_text(self, words: Sequence[str], tokenizer: Any = None) -> Tensor:
        return self._embed_with_text_tower(words, tokenizer, padding="max_length")  # as it was trained


def recognise(module: Any) -> Tower | None:
    return SiglipTower.within(module) if has_model_type(module, "siglip", "siglip_vision_model") else None
