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
_SERVED_TYPES = {"qwen2_5_vl": r"qwen-?2[._]5-?vl", "paligemma": "paligemma", "llava": "llava"}  # found in the name
_QWEN_GRID = 28  # its stock processor rounds each side to a multiple of this


def box_scale_of(victim: Victim) -> str:
    return _SCALES.get(_model_type(victim), COMMON_SCALE)


def seen_size(victim: Victim, image: Image.Image) -> tuple[int, int]:
    """The width and height that the victim's pixels refer to. Qwen's are those of its resized image."""
    if not _model_type(victim).startswith("qwen"):
        return image.size
    if isinstance(victim, TransformersVictim):
        _, rows, columns = victim.inputs([image], [""])["image_grid_thw"][0].tolist()
        patch = victim.processor.image_processor.patch_size
        return columns * patch, rows * patch
    width, height = (_QWEN_GRID * max(1, round(side / _QWEN_GRID)) for side in image.size)
    return width, height


def _model_type(victim: Victim) -> str:
    if isinstance(victim, ChatVictim):
        return next((kind for kind, name in _SERVED_TYPES.items() if re.search(name, victim.name, re.I)), "")
    return getattr(getattr(victim.model, "config", None), "model_type", "")
