"""Making a batch out of single prompts, so that an image is preprocessed once however many it has."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import placement

PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def for_one_image(processor: Any) -> Any:
    """A copy of a whole processor that keeps the first image's outputs, and gives them for every later call."""
    private = copy.copy(processor)
    private.image_processor = _FirstResult(processor.image_processor)
    return private


class _FirstResult:
    def __init__(self, images: Any) -> None:
        self._images = images
        self._result: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._images, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._result is None:
            self._result = self._images(*args, **kwargs)
        return self._result.copy()  # the caller takes entries out


def collate(rows: Sequence[Mapping[str, Tensor]], pad_token: int, left: bool = True) -> dict[str, Tensor]:
    """Generation needs text padded on the `left`. All else, such as tiles, is padded with zeros at the end."""
    return {
        name: joined([row[name] for row in rows], left and name in PER_TOKEN, pad_token if name == "input_ids" else 0)
        for name in rows[0]
    }


def joined(parts: Sequence[Tensor], on_left: bool = False, fill: int = 0) -> Tensor:
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(list(parts))
    largest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]

    def padded(part: Tensor) -> Tensor:
        missing = [size - own for size, own in zip(largest, part.shape[1:], strict=True)]
        margins = [side for count in reversed(missing) for side in ((count, 0) if on_left else (0, count))]
        return F.pad(part, margins, value=fill) if any(missing) else part

    return torch.cat([padded(part) for part in parts])


def bytes_of_a_prompt(model: Any, tokens: int) -> int:
    """An estimate: its keys and values, those kept for its image, and one layer's activations."""
    config = model.config.get_text_config()
    width, heads = getattr(config, "hidden_size", 4096), getattr(config, "num_attention_heads", 32)
    head = getattr(config, "head_dim", None) or width // heads
    states = (
        2 * getattr(config, "num_hidden_layers", 32) * (getattr(config, "num_key_value_heads", None) or heads) * head
    )
    activations = 3 * (getattr(config, "intermediate_size", None) or 4 * width) + 6 * width
    return tokens * (2 * states + activations) * placement(model)[1].itemsize
