"""InternVL in transformers' own layout (the `-hf` checkpoints)."""

from typing import Any

from ..tower import Tower
from .transformers_tower import TransformersTower, has_model_type


class InternVlTower(TransformersTower):
    kind = "InternVL"
    final_norm_name = "layernorm"


def recognise(module: Any) -> Tower | None:
    if not has_model_type(module, "internvl", "internvl_vision"):
        return None
    tower = InternVlTower.within(module)
    layer = getattr(module.config, "vision_feature_layer", -1)
    tower.default_layer = None if layer == -1 else layer  # here -1 means after the final norm
    return tower
