"""Words and captions in the space of a CLIP model's image embedding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..encoders import Encoder
from ..execution.borrowing import borrowed
from .cosine import unit


def embed_text(encoder: Encoder, texts: Sequence[str], tokenizer: Any) -> Tensor:
    with torch.no_grad(), borrowed(encoder.model):
        return encoder.tower.embed_text(texts, tokenizer)


def text_cosines(images: Tensor, texts: Tensor) -> Tensor:
    """(views, texts), from (views, d) image embeddings and (texts, d) or (views, texts, d) text embeddings."""
    if images.shape[-1] != texts.shape[-1]:
        raise ValueError(
            f"The text embeddings have {texts.shape[-1]} values and the image embedding {images.shape[-1]}. "
            "Both must come from one CLIP model, with its projection."
        )
    return (unit(images)[:, None] * unit(texts)).sum(-1)
