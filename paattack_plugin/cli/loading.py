"""Loading a command's models: in which type, and where."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

_DTYPES = ("auto", "fp32", "bf16", "fp16", "float32", "bfloat16", "float16")
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def add_loading_arguments(add: Callable[..., Any]) -> None:
    add("--device", help="default: a GPU if there is one")
    add(
        "--dtype",
        choices=_DTYPES,
        metavar="TYPE",
        help="of the weights: fp32, bf16, fp16, or auto for the checkpoint's (default: fp32 on the CPU, else auto)",
    )
    add(
        "--device-map",
        type=_device_map,
        metavar="MAP",
        help=f"spreads hf: models over devices: {', '.join(_STRATEGIES)}, or JSON that gives each module's device",
    )


def _device_map(text: str) -> Any:
    try:
        places = text if text in _STRATEGIES else json.loads(text)
    except ValueError:
        places = None
    if text not in _STRATEGIES and not (places and isinstance(places, dict)):
        raise argparse.ArgumentTypeError(
            f"give {', '.join(_STRATEGIES)}, or JSON that maps modules to devices. For one device, use --device."
        )
    return places


def check_loading_flags(arguments: argparse.Namespace, victims: Sequence[str] = ()) -> None:
    if arguments.device_map is None:
        return
    if not any(name.startswith("hf:") for name in (arguments.model, *victims)):
        raise ValueError("--device-map places only hf: models, and there is none; use --device.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("With --device-map every process would fill the same devices; run one process, or drop it.")


def load_models(arguments: argparse.Namespace, victims: Sequence[str] = ()) -> dict[str, nn.Module]:
    """The attacked model and the victims, each once, with any --victim-encoder in its tower.

    The attacked encoder stays on the device, and several victims take turns there.
    """
    from ..encoders import load_model
    from ..encoders.locate import locate
    from ..encoders.visual_weights import load_visual_weights, read_visual_weights
    from ..execution.turns import take_turns
    from ..runs import shards

    device = shards.choose_device(arguments.device)
    weights = arguments.victim_encoder and read_visual_weights(arguments.victim_encoder)
    mapped = [name for name in (arguments.model, *victims) if arguments.device_map and name.startswith("hf:")]
    unmapped = [name for name in victims if name not in mapped]
    in_turn = unmapped if len(unmapped) > 1 and device.type != "cpu" else []
    models = {}
    for name in dict.fromkeys([arguments.model, *victims]):
        if name in in_turn:
            models[name] = load_model(name, "cpu", dtype=arguments.dtype or "auto")
        else:
            places = arguments.device_map if name in mapped else None
            models[name] = load_model(name, device, name not in victims, dtype=arguments.dtype, device_map=places)
        if arguments.victim_encoder:
            load_visual_weights(models[name], weights)
    attacked = locate(models[arguments.model])[0].vision_modules() if arguments.model in in_turn else []
    take_turns([models[name] for name in in_turn], device, staying=attacked)
    return models
