"""Loading a robust encoder, such as FARE or TeCoA, from open_clip's weights into a transformers CLIP tower."""

import json
import math
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ..preprocessing.normalization import Normalization
from .families.clip import ClipTower
from .loading import load_model
from .locate import locate

_POSITIONS = "embeddings.position_embedding.weight"
_RENAMES = {
    "class_embedding": "embeddings.class_embedding",
    "positional_embedding": _POSITIONS,
    r"conv1\.": "embeddings.patch_embedding.",
    r"ln_pre\.": "pre_layrnorm.",
    r"ln_post\.": "post_layernorm.",
    r"transformer\.resblocks\.(\d+)\.ln_([12])\.": r"encoder.layers.\1.layer_norm\2.",
    r"transformer\.resblocks\.(\d+)\.attn\.": r"encoder.layers.\1.self_attn.",
    r"transformer\.resblocks\.(\d+)\.mlp\.c_fc\.": r"encoder.layers.\1.mlp.fc1.",
    r"transformer\.resblocks\.(\d+)\.mlp\.c_proj\.": r"encoder.layers.\1.mlp.fc2.",
}


@dataclass(frozen=True)
class VisualWeights:
    """With how they were trained, where their source says so."""

    state: Mapping[str, Tensor]
    activation: str | None = None  # by transformers' name
    normalization: Normalization | None = None


def read_visual_weights(source: str) -> VisualWeights:
    """From an `open_clip:` name, or a state dict file of a whole open_clip model or of its `.visual`."""
    if source.startswith("open_clip:"):
        tower = locate(load_model(source))[0]
        is_quick = any(type(module).__name__ == "QuickGELU" for module in tower.module.modules())
        return VisualWeights(tower.module.state_dict(), "quick_gelu" if is_quick else "gelu", tower.normalization)
    state = {key.removeprefix("module."): value for key, value in _read_state(source).items()}
    state = {key.removeprefix("visual."): value for key, value in state.items() if key.startswith("visual.")} or state
    if not (path := Path(source).with_name("open_clip_config.json")).is_file():
        return VisualWeights(state)
    config = json.loads(path.read_bytes())
    stated = config.get("preprocess_cfg", {})
    normalization = Normalization.of(stated["mean"], stated.get("std")) if "mean" in stated else None
    return VisualWeights(
        state, "quick_gelu" if config.get("model_cfg", {}).get("quick_gelu") else "gelu", normalization
    )


def _read_state(source: str) -> Mapping[str, Tensor]:
    if not Path(source).is_file():
        raise FileNotFoundError(f"No encoder weights at {source}; give a file or an open_clip: name.")
    try:
        if source.endswith(".safetensors"):
            state = safetensors.torch.load_file(source)
        else:
            state = torch.load(source, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError, KeyError) as error:
        raise ValueError(f"{source} is damaged, or holds more than plain tensors.") from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{source} holds a {type(state).__name__}, not a state dict.")
    return state.get("state_dict", state)  # type: ignore[arg-type, return-value]


def load_visual_weights(model: nn.Module, weights: VisualWeights) -> None:
    """Replace every weight of the model's CLIP tower, or none. The tower takes their resolution and activation."""
    tower, _ = locate(model)
    if not isinstance(tower, ClipTower):
        raise ValueError(f"open_clip weights fit a transformers CLIP tower, and this model has a {tower.kind}.")
    converted = _to_transformers(weights.state)
    _check_fit(tower, converted, weights.normalization)
    if (positions := len(converted[_POSITIONS])) != tower.module.embeddings.num_positions:
        _set_resolution(tower, math.isqrt(positions - 1))
    if weights.activation not in (None, tower.module.config.hidden_act):
        _set_activation(tower, weights.activation)
    tower.module.load_state_dict(converted, strict=True)
    if hasattr(tower.owner, "visual_projection") and "proj" in weights.state:
        tower.owner.visual_projection.load_state_dict({"weight": weights.state["proj"].T})


def _check_fit(tower: ClipTower, converted: Mapping[str, Tensor], trained: Normalization | None) -> None:
    tiles_are_fixed = bool(getattr(tower.owner.config, "image_grid_pinpoints", None))
    own, theirs = (
        {key: w.shape[1:] if key == _POSITIONS and not tiles_are_fixed else w.shape for key, w in state.items()}
        for state in (tower.module.state_dict(), converted)
    )
    if misfits := sorted(key for key in {*own, *theirs} if own.get(key) != theirs.get(key)):
        raise ValueError(
            f"The encoder weights do not fit the tower: {len(misfits)} are missing, extra or of another shape, "
            f"such as {misfits[0]}. Both must have the same architecture."
        )
    used = tower.normalization
    if trained and used and not np.allclose(trained.mean + trained.std, used.mean + used.std, rtol=0, atol=3e-3):
        raise ValueError(
            f"The encoder weights were trained with mean {trained.mean} and std {trained.std}, but the model's "
            f"processor normalises with {used.mean} and {used.std}. Use weights that were made for this tower."
        )


def _set_resolution(tower: ClipTower, side: int) -> None:
    """New embeddings, still to be loaded. The stock processor follows the tower, and the token count follows it."""
    config, old = tower.module.config, tower.module.embeddings
    config.image_size = side * config.patch_size
    weight = old.patch_embedding.weight
    tower.module.embeddings = type(old)(config).to(weight.device, weight.dtype).train(old.training)
    if hasattr(tower.owner.config, "image_seq_length"):
        tower.owner.config.image_seq_length = side**2


def _set_activation(tower: ClipTower, name: Any) -> None:
    from transformers.activations import ACT2FN

    tower.module.config.hidden_act = name
    for block in tower.blocks:
        block.mlp.activation_fn = ACT2FN[name]  # type: ignore[union-attr]


def _to_transformers(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    converted: dict[str, Tensor] = {}
    for key, weight in weights.items():
        for pattern, replacement in _RENAMES.items():
            key = re.sub(f"^{pattern}", replacement, key)
        if "in_proj_" in key:
            converted |= {
                key.replace("in_proj_", f"{part}_proj."): w for part, w in zip("qkv", weight.chunk(3), strict=True)
            }
        elif key != "proj":  # the projection is not part of the tower
            converted[key] = weight
    return converted
