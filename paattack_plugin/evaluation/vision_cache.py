"""Running a victim's vision tower once an image, however many prompts the image has."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..encoders.identity import fingerprint
from ..encoders.locate import locate
from ..execution.borrowing import replaced_forward


@contextmanager
def each_image_encoded_once(model: nn.Module) -> Iterator[None]:
    """Keeps the tower's output for every image until the block ends, so use it for a few images at a time."""
    vision = _batch_first_vision_model(model)
    if vision is None:
        yield
        return
    forward = vision.forward
    outputs: dict[str, Any] = {}

    def encode_one(inputs: tuple[tuple, dict[str, Any]]) -> Any:
        key = repr(tree_map_only(Tensor, lambda tensor: (tensor.shape, fingerprint([tensor])), inputs))
        if key not in outputs:
            outputs[key] = forward(*inputs[0], **inputs[1])
        return outputs[key]

    def encode(*args: Any, **kwargs: Any) -> Any:
        count = next(len(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        rows = [encode_one(_row((args, kwargs), index)) for index in range(count)]
        return tree_map(lambda *parts: torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0], *rows)

    with replaced_forward(vision, encode):
        yield


def _row(batch: Any, index: int) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[index : index + 1], batch)


def _batch_first_vision_model(model: nn.Module) -> nn.Module | None:
    """None where images may share one sequence: in Qwen3-VL, and in any model that we do not know."""
    try:
        tower, wrapper = locate(model)
    except (TypeError, ValueError):
        return None
    # Not `tower.module`: transformers may collect the hidden states in the model around that.
    return tower.owner.get_encoder("image") if wrapper is None and tower.size is not None else None
