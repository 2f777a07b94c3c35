"""Language models on a CLIP or SigLIP tower: LLaVA-1.5, NeXT and OneVision, PaliGemma and Gemma 3."""

from typing import Any

from ..tower import Tower
from . import clip, siglip
from .transformers_tower import has_model_type


def recognise(module: Any) -> Tower | None:
    if not has_model_type(module, "llava", "llava_next", "llava_onevision", "paligemma", "gemma3"):
        return None
    layer = getattr(module.config, "vision_feature_layer", None)  # the Gemmas read the tower's own output
    if isinstance(layer, list | tuple):  # the general route covers several layers
        return None
    vision_tower = getattr(module.base_model, "vision_tower", None)
    if tower := clip.recognise(vision_tower) or siglip.recognise(vision_tower):
        tower.owner = module
        tower.default_layer = layer
    return tower
