"""The victim that suits a model."""

from typing import Any

from torch import nn

from .base import Victim
from .chat import ChatVictim
from .classifiers import ClassifierVictim, ZeroShotVictim, is_classifier, is_zero_shot
from .generating import TransformersVictim

SERVED = "openai:"


def make_victim(model: nn.Module | str, processor: Any = None, base_url: str | None = None) -> Victim:
    """For a loaded model, with its transformers processor if that is not the stock one, or for `openai:MODEL`."""
    if isinstance(model, str):
        if not model.startswith(SERVED) or model == SERVED:
            raise ValueError(f"{model!r} is no served model. Write {SERVED}MODEL, or pass a loaded model.")
        return ChatVictim(model.removeprefix(SERVED), base_url)
    if is_zero_shot(model):
        return ZeroShotVictim(model, processor)
    if is_classifier(model):
        return ClassifierVictim(model, processor)
    if not hasattr(model, "generate"):
        raise TypeError(
            f"{type(model).__name__} writes no text and names no class. Name a vision-language model or a "
            "classifier as the victim (--victim), or pass a function in `victims`."
        )
    return TransformersVictim(model, processor)
