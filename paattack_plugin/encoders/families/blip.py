"""BLIP, BLIP-2 and InstructBLIP. Their text side attends to every token after the final norm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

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

    def quicker_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        stock = (part for part in self.module.modules() if type(part).__name__ == "BlipAttention")
        return {part: partial(_fused_attention, part) for part in stock if "forward" not in vars(part)}


def _fused_attention(layer: Any, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
    query, key, value = layer.qkv(hidden_states).unflatten(-1, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
    dropout = layer.dropout.p if layer.dropout.training else 0.0
    mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, scale=layer.scale)
    return layer.projection(mixed.transpose(1, 2).flatten(2)), None


def recognise(module: Any) -> Tower | None:
    return BlipTower.within(module) if has_model_type(module, *_MODEL_TYPES) else None
