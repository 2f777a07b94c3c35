"""Pretrained models by name: timm:NAME, hf:ID_OR_FOLDER, open_clip:ARCH/TAG, open_clip:hf-hub:ID."""

import os

import torch
from torch import nn

from ..optional import require


def parse_model_name(name: str) -> tuple[str, str]:
    source, _, rest = name.partition(":")
    if source not in _LOADERS or not rest:
        raise ValueError(
            f"Cannot tell where the model {name!r} comes from. Write timm:NAME, hf:ID_OR_FOLDER, "
            "open_clip:ARCH/TAG or open_clip:hf-hub:ID."
        )
    return source, rest


def load_model(name: str, device: torch.device | str = "cpu") -> nn.Module:
    """The model in eval mode. A name with no pretrained weights is an error, and no remote code runs."""
    source, rest = parse_model_name(name)
    return _LOADERS[source](rest, torch.device(device)).to(device).eval()


def _load_timm(name: str, device: torch.device) -> nn.Module:
    import timm

    if ":" not in name and timm.is_model(name) and not timm.get_pretrained_cfg(name).has_weights:  # type: ignore[union-attr]
        raise ValueError(f"timm has no pretrained weights for {name}; see timm.list_pretrained().")
    return timm.create_model(name, pretrained=True)


def _load_transformers(name: str, device: torch.device) -> nn.Module:
    name = os.path.expanduser(name)  # the shell leaves ~ alone after "hf:"
    if name.startswith(("/", ".")) and not os.path.isdir(name):
        raise FileNotFoundError(f"No model folder at {name}.")
    transformers = require("transformers", "vlm")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved_class = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    model, report = saved_class.from_pretrained(
        name, dtype=torch.float32 if device.type == "cpu" else "auto", output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} lacks {len(missing)} weights, such as {missing[0]}; they would be random.")
    return model


def _load_open_clip(name: str, device: torch.device) -> nn.Module:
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


_LOADERS = {"timm": _load_timm, "hf": _load_transformers, "open_clip": _load_open_clip}
