"""Pretrained models by name: timm:NAME, hf:ID_OR_FOLDER, open_clip:ARCH/TAG, open_clip:hf-hub:ID."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..checks import check_choice
from ..execution.precision import DTYPES
from ..execution.turns import move_modules
from ..optional import require
from ..options import parse_model_name
from ..preprocessing.processors import configured, image_processor_of
from .families.transformers_tower import TransformersTower
from .locate import locate


def load_model(
    name: str,
    device: torch.device | str = "cpu",
    vision_only: bool = False,
    *,
    dtype: torch.dtype | str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
) -> nn.Module:
    """The model in eval mode. A name with no pretrained weights is an error, and no remote code runs.

    Arguments:
        vision_only: all that an encoder attack does not run stays on the CPU.
        dtype: of the weights, such as "bf16". By default fp32 on the CPU, and elsewhere "auto", the checkpoint's own.
        device_map: transformers' own, for an hf: model. It takes the place of `device` and `vision_only`.
    """
    source, rest = parse_model_name(name)
    if device_map is not None and source != "hf":
        raise ValueError(f"device_map places only hf: models; give {name} a device.")
    on_cpu = device_map is None and torch.device(device).type == "cpu"
    kind = _weight_type(dtype or ("fp32" if on_cpu else "auto"))
    if source == "hf":
        model = _load_transformers(rest, kind, device_map).eval()
    else:
        model = (_load_timm if source == "timm" else _load_open_clip)(rest).to(dtype=kind).eval()
    if device_map is not None:
        named = {name for name, _ in (*model.named_modules(), *model.named_parameters(remove_duplicate=False))}
        if isinstance(device_map, Mapping) and (unknown := sorted(device_map.keys() - named)):
            parts = ", ".join(dict(model.named_children()))
            raise ValueError(f"The device map names {unknown[0]!r}, which {name} does not have. It has {parts}.")
        return model
    if not vision_only:
        return model.to(device)
    move_modules(locate(model)[0].vision_modules(), device)
    return model


def _weight_type(dtype: torch.dtype | str) -> torch.dtype | None:
    """None for the checkpoint's own."""
    names = {**DTYPES, **{str(each).removeprefix("torch."): each for each in DTYPES.values()}, "auto": None}
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, tuple(names))
    return names[name]


def load_processor(model: Any, overrides: Mapping[str, Any] | None = None) -> Any:
    """The processor saved with a transformers model, fitted to its tower, with `overrides` for its images."""
    if not (name := getattr(model, "name_or_path", "")):
        raise ValueError(f"{type(model).__name__} was not loaded with a transformers processor, so none can be set.")
    transformers = require("transformers", "vlm")
    kind = transformers.AutoProcessor if hasattr(model, "generate") else transformers.AutoImageProcessor
    processor = kind.from_pretrained(name, trust_remote_code=False)
    try:
        tower = locate(model)[0]
    except TypeError:  # a victim's encoder need not be one that can be attacked
        tower = None
    fitting = tower.fitting_settings(image_processor_of(processor)) if isinstance(tower, TransformersTower) else {}
    return configured(processor, {**fitting, **(overrides or {})})


def _load_timm(name: str) -> nn.Module:
    import timm

    if ":" not in name and timm.is_model(name) and not timm.get_pretrained_cfg(name).has_weights:  # type: ignore[union-attr]
        raise ValueError(f"timm has no pretrained weights for {name}; see timm.list_pretrained().")
    return timm.create_model(with_trained_activation(name), pretrained=True)


def with_trained_activation(name: str) -> str:
    """timm builds OpenAI's and some other CLIP weights with GELU, though they were trained with QuickGELU."""
    import timm

    if ":" in name or not timm.is_model(name):
        return name
    tag = timm.get_pretrained_cfg(name).tag  # type: ignore[union-attr]
    twin = f"{name.partition('.')[0].replace('_clip_', '_clip_quickgelu_')}.{tag}"
    return twin if "_clip_" in name and timm.is_model_pretrained(twin) else name


def _load_transformers(name: str, dtype: torch.dtype | None, device_map: Any) -> nn.Module:
    name = os.path.expanduser(name)  # the shell leaves ~ alone after "hf:"
    if name.startswith(("/", ".")) and not os.path.isdir(name):
        raise FileNotFoundError(f"No model folder at {name}.")
    transformers = require("transformers", "vlm")
    if device_map is not None:
        require("accelerate", "vlm")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved_class = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    model, report = saved_class.from_pretrained(
        name, dtype=dtype or "auto", device_map=device_map, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} lacks {len(missing)} weights, such as {missing[0]}; they would be random.")
    return model


def _load_open_clip(name: str) -> nn.Module:
    open_clip = require("open_clip", "open_clip")
    if name.startswith("hf-hub:"):
        return open_clip.create_model(name, require_pretrained=True)
    architecture, _, tag = name.partition("/")
    if not tag:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
        raise ValueError(f"open_clip:{name} names no pretrained weights. Write ARCH/TAG; its tags: {tags}.")
    # OpenAI's weights were trained with QuickGELU; open_clip only warns if the architecture has GELU.
    quick_gelu = bool(open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu"))
    return open_clip.create_model(architecture, tag, force_quick_gelu=quick_gelu, require_pretrained=True)
