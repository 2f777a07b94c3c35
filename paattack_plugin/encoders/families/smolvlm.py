"""SmolVLM and Idefics3, with tiling off. No class token; the language model reads the final norm."""

from typing import Any

from PIL import Image

from ...preprocessing.framing import Framing, Size
from ..tower import Tower
from .transformers_tower import TransformersTower, has_model_type


class SmolVlmTower(TransformersTower):
    kind = "SmolVLM"
    has_class_token = False
    final_norm_name = "post_layernorm"
    usual_resample = Image.Resampling.LANCZOS

    def framing(self, size: Size) -> Framing:
        """The processor scales the longest edge to the tile, makes the other even, and then squashes."""
        tile = self.size
        assert tile is not None
        aspect, edge = size[1] / size[0], tile[0]
        short = int(edge / aspect) if aspect >= 1 else int(edge * aspect)
        short = max(1, short + short % 2)
        return Framing(((short, edge) if aspect >= 1 else (edge, short), tile), tile, self.resample)


def recognise(module: Any) -> Tower | None:
    known = has_model_type(module, "idefics3", "idefics3_vision", "smolvlm", "smolvlm_vision")
    return SmolVlmTower.within(module) if known else None
