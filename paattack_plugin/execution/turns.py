"""Models that take turns on a device, for a command that has loaded several itself."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

_Weights = list[
    tuple[dict[str, Any], str, Tensor]
]  # a module's parameters or buffers, a name there, and the CPU's tensor


class _Turns:
    """The CPU keeps every weight, so to leave the device costs nothing. A model stays until another needs it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._present: _Weights = []

    @torch.inference_mode(False)
    def give_to(self, weights: _Weights) -> None:
        if weights is self._present:
            return
        for store, name, tensor in self._present:
            store[name] = tensor
        self._present, copies = weights, {}
        for store, name, tensor in weights:
            if tensor not in copies:  # tied weights stay tied
                copy = tensor.detach().to(self.device)
                copies[tensor] = nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
            store[name] = copies[tensor]


_waiting: WeakKeyDictionary[nn.Module, tuple[_Turns, _Weights]] = WeakKeyDictionary()


def take_turns(models: Sequence[nn.Module], device: torch.device, staying: Iterable[nn.Module]) -> None:
    """`models` are on the CPU, and their weights must not change from now on. `staying` go to the device for good."""
    move_modules(staying, device)
    turns = _Turns(device)
    for model in models:
        stores: list[dict] = [store for module in model.modules() for store in (module._parameters, module._buffers)]
        slots = ((store, name, tensor) for store in stores for name, tensor in store.items() if tensor is not None)
        _waiting[model] = turns, [slot for slot in slots if slot[2].is_cpu]


def take_turn(model: nn.Module) -> None:
    """Before the whole model is borrowed. One that takes no turns stays where it is."""
    if model in _waiting:
        turns, weights = _waiting[model]
        turns.give_to(weights)


def device_in_turn(model: nn.Module) -> torch.device | None:
    return _waiting[model][0].device if model in _waiting else None


def move_modules(modules: Iterable[nn.Module], device: torch.device | str) -> None:
    """Each one's own tensors, and not its children's."""
    for module in modules:
        module._apply(lambda tensor: tensor.to(device), recurse=False)
