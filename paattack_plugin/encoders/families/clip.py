"""transformers' CLIP. Its tokens come before the final norm, which only the class token passes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...preprocessing.views import Views
from ..tower import Tower
from .transformers_tower import TransformersTower, has_model_type


class ClipTower(TransformersTower):
    kind = "transformers CLIP"
    is_openai_style_clip = True
    usual_crop_share = 1.0

    def embed(self, views: Views) -> Tensor:
        pooled = self.run(views)[1]
        projection = getattr(self.owner, "visual_projection", None)
        return pooled if projection is None else projection(pooled.to(projection.weight.dtype))

    def embed_text(self, words: Sequence[str], tokenizer: Any = None) -> Tensor:
        return self._embed_with_text_tower(words, tokenizer, padding="longest")


def recognise(module: Any) -> Tower | None:
    return ClipTower.within(module) if has_model_type(module, "clip", "clip_vision_model") else None
