"""A user's own module around a classifier. It gets [0, 1] images, and at their own size if it resizes them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from ...defences import drawn
from ...execution.borrowing import PARALLEL_WRAPPERS
from ...execution.taps import input_of
from .base import placement


def without_parallel(model: Any) -> Any:
    """These hand their input on unchanged, so the model inside counts as bare."""
    return without_parallel(model.module) if isinstance(model, PARALLEL_WRAPPERS) else model


def is_timm(model: nn.Module) -> bool:
    return hasattr(model, "pretrained_cfg")


def classifier_in(model: nn.Module) -> Any:
    """The model if it is a timm or transformers classifier, else the only one that it holds, else None."""
    found = set(_classifiers(model))
    return found.pop() if len(found) == 1 else None


def _classifiers(model: Any) -> Iterator[nn.Module]:
    base = model
    with suppress(AttributeError):
        base = model.get_base_model()
    if is_timm(model):
        if getattr(model, "num_classes", 0):
            yield model
    elif any("ForImageClassification" in kind.__name__ for kind in type(base).__mro__):
        yield model
    elif not any(hasattr(model, name) for name in ("generate", "encode_image", "get_image_features")):
        for child in model.children():
            yield from _classifiers(child)


def resizes(wrapper: nn.Module, classifier: nn.Module, own_size: tuple[int, ...]) -> bool:
    """Whether the classifier gets another size than the wrapper does."""
    device, dtype = placement(wrapper)
    double = torch.zeros(1, 3, *(2 * side for side in own_size), device=device, dtype=dtype)
    with torch.no_grad(), drawn(0):
        return input_of(classifier, partial(wrapper, double)).shape != double.shape
