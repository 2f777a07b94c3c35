"""SmolVLM and Idefics3. No class token; the language model reads the final norm."""

from typing import Any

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


def recognise(module: Any) -> Tower | None:
    known = has_model_type(module, "idefics3", "idefics3_vision", "smolvlm", "smolvlm_vision")
    return SmolVlmTower.within(module) if known else None
