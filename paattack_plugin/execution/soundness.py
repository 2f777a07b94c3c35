"""Refusing a model that would run, but give a weak attack or a raw error."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn


def check_placement(modules: Iterable[nn.Module]) -> None:
    devices = {weight.device for module in modules for weight in module.parameters(recurse=False)}
    if torch.device("meta") in devices or len(devices) > 1:
        cause = "offloaded" if torch.device("meta") in devices else f"split over {', '.join(sorted(map(str, devices)))}"
        raise ValueError(
            f"The vision encoder's weights are {cause}. Put all of them on one device, with a device_map that "
            "names the encoder; the language model may stay where it is."
        )


def check_gradients_pass(modules: Iterable[nn.Module], device: torch.device) -> None:
    """A quantised layer passes no gradient, but the residual stream does, so the attack would only be weak."""
    for module in modules:
        weight = getattr(module, "_parameters", {}).get("weight")
        ordinary = type(module).__module__ == nn.Linear.__module__ and type(weight) is nn.Parameter
        if not ordinary and _is_linear_layer(module) and not _passes_gradients(module, device):
            raise ValueError(
                f"The encoder's {module._get_name()} layers pass no gradient, as after quantisation. Attack "
                "the float model, and score the quantised one as the victim."
            )


def _is_linear_layer(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features") and hasattr(module, "weight")


def _passes_gradients(layer: nn.Module, device: torch.device) -> bool:
    floats = (weight.dtype for weight in layer.parameters() if weight.is_floating_point())
    inputs = torch.linspace(-1, 1, int(layer.in_features), device=device)[None]  # type: ignore[arg-type]
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own word on a missing gradient
        inputs = inputs.to(next(floats, torch.float32)).requires_grad_()
        try:
            outputs = layer.forward(inputs)
        except (TypeError, ValueError, IndexError):  # not called on one row of features, so it cannot be told
            return True
        if not (isinstance(outputs, Tensor) and outputs.requires_grad):
            return not isinstance(outputs, Tensor)
        (gradient,) = torch.autograd.grad(outputs.sum(), inputs, allow_unused=True)
    if type(layer.weight) is nn.Parameter and not layer.weight.any():  # a new adapter
        return True
    # Rounded activations still pass a little through their scale.
    return gradient is not None and bool(gradient.count_nonzero() > gradient.numel() // 2)
