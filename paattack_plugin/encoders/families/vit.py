"""transformers' ViTModel and its classifier."""

from typing import Any

from PIL import Image

from ..tower import Tower
from .transformers_tower import TransformersTower, has_model_type


class VitTower(TransformersTower):
    kind = "transformers ViT"
    final_norm_name = "layernorm"
    usual_resample = Image.Resampling.BILINEAR


def recognise(module: Any) -> Tower | None:
    return VitTower.within(module) if has_model_type(module, "vit") else None
