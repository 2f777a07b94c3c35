"""SmolVLM and Idefics3. No class token; the language model reads the final norm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..tower import Tower
from .transformers_tower import TransformersTower, has_model_type


class SmolVlmTower(TransformersTower):
    kind = "SmolVLM"
    has_class_token = False
    final_norm_name = "post_layernorm"

    def usual_processor(self) -> Any:
        from transformers import Idefics3ImageProcessor

        tile = {"longest_edge": self.module.config.image_size}
        return Idefics3ImageProcessor(size=tile, max_image_size=tile, do_image_splitting=False)

    def quicker_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        is_stock = type(self.module).__module__.startswith("transformers.") and "forward" not in vars(self.module)
        return {self.module: partial(_unmasked, self.module)} if is_stock else {}


def _unmasked(tower: Any, pixel_values: Tensor, *args: Any, **kwargs: Any) -> Any:
    """With no mask, the tower would upload a full one, and wait for the device to say that it is full."""
    if args or kwargs:
        return type(tower).forward(tower, pixel_values, *args, **kwargs)
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    count, _, height, width = pixel_values.shape
    full = pixel_values.new_ones(count, height // tower.patch_size, width // tower.patch_size, dtype=torch.bool)
    hidden = tower.encoder(inputs_embeds=tower.embeddings(pixel_values=pixel_values, patch_attention_mask=full))[0]
    return BaseModelOutputWithPooling(tower.post_layernorm(hidden))


def recognise(module: Any) -> Tower | None:
    known = has_model_type(module, "idefics3", "idefics3_vision", "smolvlm", "smolvlm_vision")
    return SmolVlmTower.within(module) if known else None
