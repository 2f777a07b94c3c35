"""LLaVA-1.5: a CLIP or SigLIP tower, read at the layer that the model's config selects."""

from typing import Any

from ..tower import Tower
from . import clip, siglip
from .transformers_tower import has_model_type


def recognise(module: Any) -> Tower | None:
    if not has_model_type(module, "llava"):
        return None
    vision_tower = module.base_model.vision_tower
    if tower := clip.recognise(vision_tower) or siglip.recognise(vision_tower):
        tower.owner = module
        tower.default_layer = module.config.vision_feature_layer
    return tower
