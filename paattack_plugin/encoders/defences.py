"""Loading a defended encoder, such as FARE or TeCoA, from open_clip's layout into a transformers CLIP tower."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from .families.clip import ClipTower
from .loading import load_model
from .locate import locate

_RENAMES = {
    "class_embedding": "embeddings.class_embedding",
    "positional_embedding": "embeddings.position_embedding.weight",
    r"conv1\.": "embeddings.patch_embedding.",
    r"ln_pre\.": "pre_layrnorm.",
    r"ln_post\.": "post_layernorm.",
    r"transformer\.resblocks\.(\d+)\.ln_([12])\.": r"encoder.layers.\1.layer_norm\2.",
    r"transformer\.resblocks\.(\d+)\.attn\.": r"encoder.layers.\1.self_attn.",
    r"transformer\.resblocks\.(\d+)\.mlp\.c_fc\.": r"encoder.layers.\1.mlp.fc1.",
    r"transformer\.resblocks\.(\d+)\.mlp\.c_proj\.": r"encoder.layers.\1.mlp.fc2.",
}


def read_visual_weights(source: str) -> dict[str, Tensor]:
    """From an `open_clip:` name, or a state dict file of a whole open_clip model or of its `.visual`."""
    if source.startswith("open_clip:"):
        state = load_model(source).state_dict()
    elif not Path(source).is_file():
        raise FileNotFoundError(f"No encoder weights at {source}; give a file or an open_clip: name.")
    else:
        try:
            if source.endswith(".safetensors"):
                state = safetensors.torch.load_file(source)
            else:
                state = torch.load(source, map_location="cpu", weights_only=True)
        except (
            pickle.UnpicklingError,
            safetensors.SafetensorError,
            RuntimeError,
            EOFError,
            KeyError,
        ) as error:
            raise ValueError(f"{source} is damaged, or holds more than plain tensors.") from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{source} holds a {type(state).__name__}, not a state dict.")
    state = {key.removeprefix("module."): value for key, value in state.get("state_dict", state).items()}
    return {key.removeprefix("visual."): value for key, value in state.items() if key.startswith("visual.")} or state


def load_visual_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Replace every weight of the model's CLIP tower, or none."""
    tower, _ = locate(model)
    if not isinstance(tower, ClipTower):
        raise ValueError(f"open_clip weights fit a transformers CLIP tower, and this model has a {tower.kind}.")
    converted = _to_transformers(weights)
    own = tower.module.state_dict()
    if misfits := sorted(
        key
        for key in {*own, *converted}
        if key not in own or key not in converted or own[key].shape != converted[key].shape
    ):
        raise ValueError(
            f"The encoder weights do not fit the tower: {len(misfits)} are missing, extra or of another shape, "
            f"such as {misfits[0]}. Both must have the same architecture and resolution."
        )
    tower.module.load_state_dict(converted, strict=True)
    if hasattr(tower.owner, "visual_projection") and "proj" in weights:
        tower.owner.visual_projection.load_state_dict({"weight": weights["proj"].T})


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
