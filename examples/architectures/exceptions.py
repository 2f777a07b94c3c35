"""What the rules of small_models.py cannot work out. Many default configs do not build or run as they stand."""

_LETTERS = str.maketrans("0123456789", "ABCDEFGHIJ")

# Settings of the shrunk config, by dotted path.
CONFIGS = {
    "apertus1p5": {"image_token_offset": 64, "audio_token_offset": 384, "text_config.vocab_size": 704},
    "aria": {
        "vision_config.image_size": 490,
        "vision_config.patch_size": 70,
        "projector_patch_to_query_dict": {49: 16},
    },
    "chameleon": {"vocabulary_map": {f"IMGIMG{str(code).translate(_LETTERS)}Z": code for code in range(320)}},
    "cohere_compass": {"text_config.rope_parameters": {"full_attention": None}},
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense"] * 32},
    "ernie4_5_vl_moe": {"text_config.rope_parameters.mrope_section": [3, 3, 2]},
    "fast_vlm": {
        "vision_config.model_args": {"layers": [1] * 5, "embed_dims": [8, 16, 32, 32, 32], "inference_mode": True}
    },
    "gemma3n": {
        "vision_config.model_args": {"channel_multiplier": 0.1},
        "vision_config.hidden_size": 2048,
        "vision_config.vocab_offset": 0,
    },
    "granite4_vision": {"downsample_rate": "2/4", "deepstack_layer_map": [[-1, 0], [-2, 1]]},
    "hunyuan_vl": {"text_config.head_dim": 16},
    "inkling_mm_model": {"vision_config.patch_size": 8},
    "kosmos-2.5": {"vision_config.patch_embed_hidden_size": 768},
    "llama4": {"vision_config.intermediate_size": 256},
    "muse_glimmer": {"out_hidden_size": 256},
    "muse_spark": {"out_hidden_size": 256},
    "molmo2": {"vision_config.num_position_embeddings": 64},
    "molmo3": {"vision_config.num_position_embeddings": 64},
    "qwen4_exp": {"text_config.layer_types": ["linear_attention"], "text_config.num_hidden_layers": 1},
}

# Arguments of the image processor.
PROCESSORS = {
    "aria": {"max_image_size": 490},
    "fast_vlm": {"size": {"shortest_edge": 256}, "crop_size": 256},
    "gemma3n": {"size": {"height": 256, "width": 256}},
    "inkling2": {"size": {"height": 40, "width": 40}},
    "inkling2_loop": {"size": {"height": 40, "width": 40}},
    "inkling_mm_model": {"size": {"height": 8, "width": 8}},
    "kimi_k25": {"max_patches": 64},
    "kosmos-2.5": {"max_patches": 64, "patch_size": {"height": 16, "width": 16}},
    "llava_onevision1_5": {"temporal_patch_size": 1},
    "step3p7": {"max_image_size": 3024, "patch_size": 56},
}

# transformers lists no image processor for these. Their checkpoints name that of a relative.
PROCESSOR_OF = {
    "fast_vlm": "clip",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm46v",
    "qwen2_5_omni_thinker": "qwen2_vl",
    "qwen3_omni_moe_thinker": "qwen2_vl",
    "qwen3_vl_moe": "qwen2_vl",
}
