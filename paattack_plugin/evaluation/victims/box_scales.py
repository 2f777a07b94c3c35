"""The scale on which each family of models writes boxes."""

import re

from PIL import Image

from ...box_scales import COMMON_SCALE
from .base import Victim
from .chat import ChatVictim
from .generating import TransformersVictim

# By model type. Qwen3-VL and InternVL were trained on the prompt's own scale, and the others on no boxes.
_SCALES = {
    "qwen2_5_vl": "pixels",
    "paligemma": "1024",
    **dict.fromkeys(("llava", "llava_next", "llava_onevision"), "1"),
}
_SERVED_SCALES = {r"qwen-?2[._]5-?vl": "pixels28", "paligemma": "1024", "llava": "1"}  # by what the name holds


def box_scale_of(victim: Victim) -> str:
    if isinstance(victim, ChatVictim):
        return next(
            (scale for name, scale in _SERVED_SCALES.items() if re.search(name, victim.name, re.I)), COMMON_SCALE
        )
    scale = _SCALES.get(_model_type(victim), COMMON_SCALE)
    # Only a transformers victim shows how it resizes an image.
    return "pixels28" if scale == "pixels" and not isinstance(victim, TransformersVictim) else scale


def seen_size(victim: Victim, image: Image.Image) -> tuple[int, int]:
    """The width and height that the victim's pixels refer to. A local Qwen's are those of its resized image."""
    if isinstance(victim, TransformersVictim) and _model_type(victim).startswith("qwen"):
        _, rows, columns = victim.inputs([image], [""])["image_grid_thw"][0].tolist()
        patch = victim.processor.image_processor.patch_size
        return columns * patch, rows * patch
    return image.size


def _model_type(victim: Victim) -> str:
    return getattr(getattr(victim.model, "config", None), "model_type", "")
