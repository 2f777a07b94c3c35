"""Each supported family of vision-language model, with small random weights and its real processor."""

from functools import cache, partial

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.tiny import MEAN, SQUARE, STD, VISION, lively

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "<video>", "<img>", "</img>"]
SPECIAL += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
PROMPTS = "user assistant Question Answer answer caption en question Short : ? . Yes No or is there what the word"
WORDS = [*SPECIAL, *"yes no a dog cat red two on grass".split(), *PROMPTS.split()]  # noqa: SIM905
WORDS += [f"w{index}" for index in range(64 - len(WORDS))]
IMAGE, VIDEO, START, END = map(WORDS.index, ("<image>", "<video>", "<img>", "</img>"))

IDS = {"vocab_size": len(WORDS), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, **IDS}
LANGUAGE = {**TEXT, "num_key_value_heads": 2}
COLOURS = {"image_mean": MEAN, "image_std": STD}
TILE = {"size": {"height": 32, "width": 32}, **COLOURS}
GRIDS = [[32, 64], [64, 32], [64, 64]]


def tokenizer(template="<s> $A", **named_tokens):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    names = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=names, extra_special_tokens=named_tokens, **special
    )


def chat(image="<image>"):
    return (
        "{% for turn in messages %}{{ turn['role'] }} : {% for part in turn['content'] %}"
        "{% if part['type'] == 'image' %}" + image + "{% else %}{{ part['text'] }}{% endif %} {% endfor %}"
        "{% if turn['role'] == 'assistant' %}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}assistant :{% endif %}"
    )


def talkative(model, seed):
    """Random weights would say special tokens, which decode to nothing, and BLIP's would ignore the image."""
    lively(model, seed)
    with torch.no_grad():
        for name, module in model.named_modules():
            if name.endswith(("lm_head", "predictions.decoder")):
                module.weight[: len(SPECIAL)] = 0
            elif hasattr(model, "text_encoder") and name.endswith(
                ("crossattention.self.query", "crossattention.self.value")
            ):
                module.weight *= 3
    return model


def llava(seed=0):
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**SQUARE),
        text_config=hf.LlamaConfig(**LANGUAGE),
        image_token_index=IMAGE,
        image_seq_length=16,
    )
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32, **COLOURS)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = hf.LlavaProcessor(images, tokenizer(image_token="<image>"), chat_template=chat(), **options)
    return talkative(hf.LlavaForConditionalGeneration(config), seed), processor


def llava_next(seed=0):
    config = hf.LlavaNextConfig(
        vision_config=hf.CLIPVisionConfig(**SQUARE),
        text_config=hf.LlamaConfig(**LANGUAGE),
        image_token_index=IMAGE,
        image_grid_pinpoints=GRIDS,
    )
    images = hf.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=32, image_grid_pinpoints=GRIDS, **COLOURS)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = hf.LlavaNextProcessor(images, tokenizer(image_token="<image>"), chat_template=chat(), **options)
    return talkative(hf.LlavaNextForConditionalGeneration(config), seed), processor


def llava_onevision(seed=0):
    config = hf.LlavaOnevisionConfig(
        vision_config=hf.SiglipVisionConfig(**SQUARE, vision_use_head=False),
        text_config=hf.Qwen2Config(**LANGUAGE),
        image_token_index=IMAGE,
        video_token_index=VIDEO,
        image_grid_pinpoints=GRIDS,
    )
    processor = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(image_grid_pinpoints=GRIDS, **TILE),
        tokenizer("$A", image_token="<image>", video_token="<video>"),
        hf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=chat(),
    )
    return talkative(hf.LlavaOnevisionForConditionalGeneration(config), seed), processor


def idefics3(seed=0, family="Idefics3"):
    """SmolVLM gets Idefics3's processor around its own image processor, as its own needs the package num2words."""
    config = getattr(hf, f"{family}Config")(
        vision_config=SQUARE, text_config=LANGUAGE, pad_token_id=0, image_token_id=IMAGE, scale_factor=2
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    images = getattr(hf, f"{family}ImageProcessor")(**sizes, **COLOURS)
    processor = hf.Idefics3Processor(images, tokenizer("$A"), image_seq_len=4, chat_template="<s>" + chat())
    return talkative(getattr(hf, f"{family}ForConditionalGeneration")(config), seed), processor


def internvl(seed=0):
    config = hf.InternVLConfig(
        vision_config={**SQUARE, "use_qk_norm": True, "use_mean_pooling": False},
        text_config=LANGUAGE,
        image_token_id=IMAGE,
        image_seq_length=4,
    )
    names = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<image>"}
    processor = hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(max_patches=4, **TILE),  # as in the checkpoints, the whole processor turns tiling on
        tokenizer("$A", video_token="<video>", **names),
        hf.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=chat(),
    )
    return talkative(hf.InternVLForConditionalGeneration(config), seed), processor


def qwen(family, vision, videos, seed):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = getattr(hf, f"{family}Config")(
        vision_config={"depth": 4, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 8}
        | {"out_hidden_size": 32, **vision},
        text_config={**LANGUAGE, "head_dim": 16, "rope_parameters": rope},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    processor = getattr(hf, f"{family}Processor")(
        hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 32 * 32, "longest_edge": 96 * 96}, **COLOURS),
        tokenizer("$A", image_token="<image>", video_token="<video>"),
        videos,
        chat_template=chat("<img><image></img>"),
    )
    return talkative(getattr(hf, f"{family}ForConditionalGeneration")(config), seed), processor


def qwen2_5_vl(seed=0):
    """Windows of 32 px, so any larger photo has several."""
    return qwen("Qwen2_5_VL", {"window_size": 32, "fullatt_block_indexes": [1, 3]}, hf.Qwen2VLVideoProcessor(), seed)


def qwen3_vl(seed=0):
    vision = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 2]}
    return qwen("Qwen3VL", vision, hf.Qwen3VLVideoProcessor(), seed)


def paligemma(seed=0):
    config = hf.PaliGemmaConfig(
        vision_config={**SQUARE, "model_type": "siglip_vision_model", "vision_use_head": False},
        text_config={**LANGUAGE, "model_type": "gemma", "head_dim": 16, "tie_word_embeddings": False},
        image_token_index=IMAGE,
        vocab_size=len(WORDS),
        projection_dim=32,
        hidden_size=32,
        tie_word_embeddings=False,
    )
    images = hf.SiglipImageProcessor(image_seq_length=16, **TILE)
    processor = hf.PaliGemmaProcessor(images, tokenizer("$A", image_token="<image>"))
    return talkative(hf.PaliGemmaForConditionalGeneration(config), seed), processor


def gemma3(seed=0):
    config = hf.Gemma3Config(
        vision_config={**SQUARE, "vision_use_head": False},
        text_config={**LANGUAGE, "head_dim": 16, "query_pre_attn_scalar": 16, "tie_word_embeddings": False},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=START,
        eoi_token_index=END,
        tie_word_embeddings=False,
    )
    processor = hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(**TILE),
        tokenizer(image_token="<image>", boi_token="<img>", eoi_token="</img>"),
        chat_template="<s>" + chat("<img>"),
        image_seq_length=4,
    )
    return talkative(hf.Gemma3ForConditionalGeneration(config), seed), processor


def blip(seed=0, head="QuestionAnswering"):
    text = {**TEXT, "encoder_hidden_size": 32, "sep_token_id": 2, "tie_word_embeddings": False}
    config = hf.BlipConfig(vision_config=SQUARE, text_config=text, tie_word_embeddings=False)
    processor = hf.BlipProcessor(hf.BlipImageProcessor(**TILE), tokenizer("<s> $A </s>"))
    return talkative(getattr(hf, f"BlipFor{head}")(config), seed), processor


def queried(family, t5, seed):
    """BLIP-2 and InstructBLIP, with either kind of language model."""
    if t5:
        shape = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
        text = hf.T5Config(**shape, **IDS, decoder_start_token_id=0)
    elif family == "Blip2":
        text = hf.OPTConfig(**TEXT, ffn_dim=32, word_embed_proj_dim=32, tie_word_embeddings=False)
    else:
        text = hf.LlamaConfig(**LANGUAGE)
    config = getattr(hf, f"{family}Config")(
        vision_config=SQUARE,
        qformer_config={**VISION, "num_hidden_layers": 2, "encoder_hidden_size": 32, "vocab_size": len(WORDS)},
        text_config=text.to_dict(),
        num_query_tokens=4,
        image_token_index=IMAGE,
    )
    tokenizers = [tokenizer("$A </s>" if t5 else "<s> $A")]
    tokenizers += [tokenizer("<s> $A </s>")] if family == "InstructBlip" else []
    processor = getattr(hf, f"{family}Processor")(hf.BlipImageProcessor(**TILE), *tokenizers, num_query_tokens=4)
    return talkative(getattr(hf, f"{family}ForConditionalGeneration")(config), seed), processor


VLMS = {
    "llava": llava,
    "llava_next": llava_next,
    "llava_onevision": llava_onevision,
    "idefics3": idefics3,
    "smolvlm": partial(idefics3, family="SmolVLM"),
    "internvl": internvl,
    "qwen2_5_vl": qwen2_5_vl,
    "qwen3_vl": qwen3_vl,
    "paligemma": paligemma,
    "gemma3": gemma3,
    "blip_vqa": blip,
    "blip_captioner": partial(blip, head="ConditionalGeneration"),
    "blip2": lambda seed=0: queried("Blip2", False, seed),
    "blip2_t5": lambda seed=0: queried("Blip2", True, seed),
    "instructblip": lambda seed=0: queried("InstructBlip", False, seed),
    "instructblip_t5": lambda seed=0: queried("InstructBlip", True, seed),
}


@cache
def shared(name):
    """Built once, for tests that do not change it."""
    return VLMS[name]()


def save(name, folder, seed=0):
    """A folder that `hf:FOLDER` loads."""
    for part in VLMS[name](seed):
        part.save_pretrained(folder)
    return f"hf:{folder}"
