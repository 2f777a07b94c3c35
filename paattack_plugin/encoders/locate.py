"""Finding the one supported ViT in whatever the user passed."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..execution.borrowing import PARALLEL_WRAPPERS
from .families import FAMILIES
from .tower import Tower, is_a

_OTHER_ENCODERS = "For any other encoder, supply its tokens with Encoder.custom (see docs/models.md)."


def locate(model: nn.Module) -> tuple[Tower, nn.Module | None]:
    """The tower, and the user's own wrapper around it if there is one."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module or an Encoder, not {type(model).__name__}.")
    model = _unwrap(model)
    towers = list({id(tower.module): tower for tower in _towers(model)}.values())
    name = type(model).__name__
    if not towers:
        inside = dict.fromkeys(type(part).__name__ for part in model.children())
        held = f" (of {', '.join(inside)})" if type(model) is nn.Sequential else ""
        raise TypeError(f"{name}{held} is not a supported vision transformer and holds none. {_OTHER_ENCODERS}")
    if len(towers) > 1:
        raise ValueError(f"{name} holds {len(towers)} vision transformers; pass the one to attack.")
    if towers[0].owner is model:
        return towers[0], None
    if towers[0].size is None:
        raise TypeError(f"{name} wraps a {towers[0].kind}, which takes no plain images; pass that model itself.")
    return towers[0], model


def _unwrap(model: Any) -> nn.Module:
    """Strip the wrappers that hand their input on unchanged, so that the model inside counts as bare."""
    if isinstance(model, PARALLEL_WRAPPERS):
        return _unwrap(model.module)
    if is_a(model, "torch", "OptimizedModule"):
        return _unwrap(model._orig_mod)
    if is_a(model, "peft", "PeftModel"):
        return _unwrap(model.get_base_model())
    return model


def _towers(module: nn.Module) -> Iterator[Tower]:
    for recognise in FAMILIES:
        if tower := recognise(module):
            yield tower
            return
    # An unknown transformers model may hold a known tower, but its layer and preprocessing would be a guess.
    if not is_a(module, "transformers", "PreTrainedModel"):
        for child in module.children():
            yield from _towers(child)
