"""A small random model of a transformers architecture, from its real classes, and its real image processor."""

import re

import torch
import transformers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as MODEL_CLASSES

from .exceptions import CONFIGS, PROCESSOR_OF, PROCESSORS

WIDTH, HEADS, DEPTH, PATCHES_A_SIDE, VOCABULARY = 64, 4, 4, 8, 320
MAX_PARAMETERS = 50_000_000

# The most that a setting may be, by its name. All widths become one number, so those that must agree still do.
LIMITS = {
    r"(.*_)?(hidden_size|hidden_dim|intermediate_size|embed_dim|ffn_dim|output_dim|input_dim|proj_dim)": WIDTH,
    r"d_model|mlp_dim|projection_dim|output_channels|intermediate_size_mlp|share_expert_dim|.*_lora_rank": WIDTH,
    r"hidden_sizes|hidden_size_per_layer_input|(base|latent|downsample)_channels|codebook_dim|output_proj_dims": WIDTH,
    r"(.*_)?(attention_heads|num_heads|n_heads|key_value_heads|key_heads|value_heads)": HEADS,
    r"(.*_)?(num|routed|local)_experts": 8,
    r"num_experts_per_tok": 2,
    r"(.*_)?vocab_size(_.*)?|codebook_size|num_embeddings": VOCABULARY,
    r"(pad|bos|eos)_token_id": 0,
    r"image_token_(id|index)": 5,
    r"num_query_tokens|latent_query_num|resampler_n_latents|mm_tokens_per_image": 16,
}
LOWER_BOUNDS = ("shortest_edge", "min_pixels")
DEPTHS = ("n_layers", "depth", "num_hidden_layers", "encoder_layers", "decoder_layers", "layers")
LAYER_INDICES = (
    r"deepstack_visual_indexes|fullatt_block_indexes|global_attn_indexes|vision_feature_layer|insert_layer_id"
)


def architectures():
    return [
        name for name, model in MODEL_CLASSES.items() if hasattr(getattr(transformers, model), "get_image_features")
    ]


def small_model(name):
    model_class = getattr(transformers, MODEL_CLASSES[name])
    with torch.device("meta"):
        count = sum(weight.numel() for weight in model_class(small_config(name)).parameters())
    if count > MAX_PARAMETERS:
        raise ValueError(f"still has {count:,} parameters")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(small_config(name)).eval()
        for weight in model.parameters():
            if weight.ndim > 1:  # as initialised, narrow blocks hardly act, and some projectors are all zero
                weight.normal_(std=weight[0].numel() ** -0.5)
    return model


def small_config(name):
    config_class = transformers.CONFIG_MAPPING[name]
    settings = config_class().to_dict()
    if "vision_config" in settings and settings["vision_config"] is None:
        settings["vision_config"] = config_class.sub_configs["vision_config"]().to_dict()
    settings = shrink(settings)
    for path, value in CONFIGS.get(name, {}).items():
        *parents, key = path.split(".")
        part = settings
        for parent in parents:
            part = part[parent]
        part[key] = value
    return config_class.from_dict(settings)


def shrink(settings, is_text=False):
    """Only the vision side runs, so a language model keeps its depth and the many settings that depend on it."""
    depth = None if is_text else next((settings[key] for key in DEPTHS if settings.get(key)), None)
    small = {}
    for key, value in settings.items():
        limit = next((limit for names, limit in LIMITS.items() if re.fullmatch(names, key)), None)
        if isinstance(value, dict) and "model_type" in value:
            value = shrink(value, key == "text_config")
        elif limit is not None and type(value) is int:
            value = min(value, limit)
        elif limit is not None and isinstance(value, list | tuple):
            value = [min(each, limit) for each in value]
        elif re.fullmatch(LAYER_INDICES, key) and value is not None:
            value = max(-2, min(value, 1)) if isinstance(value, int) else list(range(DEPTH))[-len(value) - 1 : -1]
        elif depth and key in DEPTHS:
            value = min(value, DEPTH)
        elif depth and isinstance(value, list) and len(value) == depth:
            value = value[:DEPTH]
        elif key == "head_dim" and value and not is_text:
            value = WIDTH // HEADS
        elif key == "image_size" and "patch_size" in settings:
            side = PATCHES_A_SIDE * first(settings["patch_size"])
            value = side if isinstance(value, int) else [side, side]
        small[key] = value
    if "image_grid_pinpoints" in small:
        side = small["vision_config"]["image_size"]
        small["image_grid_pinpoints"] = [[side, 2 * side], [2 * side, side]]
    return small


def small_processor(name, config):
    """The real image processor, with the sizes that the small model takes and at most a few tiles."""
    backends = IMAGE_PROCESSOR_MAPPING_NAMES[PROCESSOR_OF.get(name, name)]
    processor_class = getattr(transformers, backends.get("torchvision") or backends["pil"])
    stock = processor_class().to_dict()
    vision = config.to_dict().get("vision_config") or {}
    patch = first(vision.get("patch_size", 16))
    side = first(vision.get("image_size") or PATCHES_A_SIDE * patch)
    fitted = {
        "size": dict.fromkeys(stock.get("size") or {}, side),
        "crop_size": {"height": side, "width": side},
        "tile_size": side,
        "scale_resolution": side,
        "max_image_size": {"longest_edge": side},
        "patch_size": patch,
        "temporal_patch_size": vision.get("temporal_patch_size") or stock.get("temporal_patch_size"),
        "image_grid_pinpoints": getattr(config, "image_grid_pinpoints", None),
        "crop_to_patches": True,
        "max_patches": 2,
        "max_crops": 2,
        "overlap_margins": [1, 1],
        "max_soft_tokens": 70,
    }
    if "max_pixels" in fitted["size"] or ("merge_size" in stock and "shortest_edge" in fitted["size"]):  # areas
        fitted["size"] = {key: (patch * (4 if key in LOWER_BOUNDS else 10)) ** 2 for key in fitted["size"]}
    elif stock.get("do_image_splitting") and "max_image_size" in stock:
        fitted["size"] = {"longest_edge": 2 * side}
    return processor_class(**{key: value for key, value in fitted.items() if key in stock} | PROCESSORS.get(name, {}))


def first(size):
    return size if isinstance(size, int) else size[0]
