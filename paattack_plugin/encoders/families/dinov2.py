"""transformers' DINOv2, with or without registers."""

from typing import Any

from ...preprocessing.framing import Size
from ...preprocessing.processors import image_processor_of, processor_size
from ..tower import Tower
from .transformers_tower import TransformersTower, has_model_type


class Dinov2Tower(TransformersTower):
    kind = "transformers DINOv2"
    final_norm_name = "layernorm"
    takes_any_size = True
    usual_crop_share = 224 / 256

    @property
    def prefix_tokens(self) -> int:
        return 1 + getattr(self.module.config, "num_register_tokens", 0)

    @property
    def size(self) -> Size | None:
        # It takes any size. The published models store positions for 518 px, but their processor gives 224.
        return (self.processor and processor_size(image_processor_of(self.processor))) or super().size


def recognise(module: Any) -> Tower | None:
    return Dinov2Tower.within(module) if has_model_type(module, "dinov2", "dinov2_with_registers") else None
