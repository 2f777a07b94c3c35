"""BLIP, BLIP-2 and InstructBLIP. Their text side attends to every token after the final norm."""

from typing import Any

from ..tower import Tower
from .transformers_tower import TransformersTower, has_model_type

_MODEL_TYPES = (
    "blip",
    "blip_vision_model",
    "blip-2",
    "blip_2_vision_model",
    "instructblip",
    "instructblip_vision_model",
)


class BlipTower(TransformersTower):
    kind = "BLIP"
    final_norm_name = "post_layernorm"


def recognise(module: Any) -> Tower | None:
    return BlipTower.within(module) if has_model_type(module, *_MODEL_TYPES) else None
