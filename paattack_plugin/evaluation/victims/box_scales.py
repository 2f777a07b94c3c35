"""The scale on which each family of models writes boxes."""

from PIL import Image

from ...box_scales import COMMON_SCALE
from .base import Victim

_SCALES = {"qwen2_5_vl": "pixels"}  # by model type


def box_scale_of(victim: Victim) -> str:
    return _SCALES.get(getattr(getattr(victim.model, "config", None), "model_type", ""), COMMON_SCALE)


def seen_size(victim: Victim, image: Image.Image) -> tuple[int, int]:
    """The width and height that the victim's pixels refer to."""
    return image.size
