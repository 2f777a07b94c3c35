"""Real model classes with small random weights, and small pictures to feed them."""

import numpy as np
import open_clip
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from paattack_plugin import Prototypes

MEAN, STD = (0.48, 0.46, 0.41), (0.27, 0.26, 0.28)
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
SQUARE = {**VISION, "image_size": 32, "patch_size": 8}
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 32,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
LANGUAGE = {**TEXT, "num_key_value_heads": 2}
WORDS = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "yes", "no", "a", "dog", "cat", "red", "two", "on", "grass"]


def images(count=2, size=(32, 32), seed=0):
    """Smooth pictures on the 8-bit grid, with some pure black and white."""
    coarse = torch.rand(count, 3, 5, 5, generator=torch.Generator().manual_seed(seed)) * 1.3 - 0.15
    return (F.interpolate(coarse, size, mode="bilinear").clamp(0, 1) * 255).round() / 255


def pillow(image):
    return Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy())


def write_images(folder, names, size=(40, 48), seed=0):
    for name, image in zip(names, images(len(names), size, seed), strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pillow(image).save(folder / name)
    return folder


def levels(path):
    return np.asarray(Image.open(path)).astype(int)


def normalize(x, mean=MEAN, std=STD):
    return (x - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def lively(model, seed=0):
    """Default initialisation gives almost uniform attention and equal norms, which would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim > 1:
                weight.copy_(noise * (1.2 if weight.shape[0] > 1 else 3) / weight[0].numel() ** 0.5)
            else:
                weight.copy_(0.2 * noise + ("bias" not in name))
    return model.eval()


def vit(name="vit_tiny_patch16_224", seed=0, **options):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 2, "num_classes": 5}
    model = timm.create_model(name, **{**shape, **options})
    model.pretrained_cfg = {**model.pretrained_cfg, "mean": MEAN, "std": STD}
    return lively(model, seed)


def prototypes(model, k=3):
    return Prototypes.build(model, images(8, seed=99), k=k, precision="fp32")


def clip():
    return lively(hf.CLIPModel(hf.CLIPConfig(vision_config=SQUARE, text_config=TEXT, projection_dim=16)))


def siglip():
    return lively(hf.SiglipModel(hf.SiglipConfig(vision_config=SQUARE, text_config=TEXT)))


def open_clip_model(seed=0, **vision):
    vision = {"image_size": 32, "patch_size": 8, "width": 32, "layers": 4, "head_width": 16, "mlp_ratio": 2, **vision}
    model = open_clip.CLIP(16, vision, {"width": 16, "heads": 2, "layers": 1}, quick_gelu=True)
    open_clip.set_model_preprocess_cfg(model, {"mean": MEAN, "std": STD, "size": 32})
    return lively(model, seed)


def llava(seed=0):
    vision, text = hf.CLIPVisionConfig(**SQUARE), hf.LlamaConfig(**LANGUAGE)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=4, image_seq_length=16)
    model = lively(hf.LlavaForConditionalGeneration(config), seed)
    model.lm_head.weight.data[:5] = 0  # or it says only special tokens, which decode to nothing
    return model


def smolvlm(family="Idefics3"):
    config = getattr(hf, f"{family}Config")(vision_config=SQUARE, text_config=LANGUAGE, pad_token_id=0)
    return lively(getattr(hf, f"{family}ForConditionalGeneration")(config))


def internvl():
    vision = {**SQUARE, "use_qk_norm": True, "use_mean_pooling": False}
    return lively(hf.InternVLForConditionalGeneration(hf.InternVLConfig(vision_config=vision, text_config=LANGUAGE)))


def qwen():
    vision = {"depth": 4, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 8}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [1]}
    config = hf.Qwen3VLConfig(vision_config=vision, text_config={**LANGUAGE, "head_dim": 16})
    return lively(hf.Qwen3VLForConditionalGeneration(config))


def tokenizer(**options):
    words = [*WORDS, *(f"w{index}" for index in range(32 - len(WORDS)))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, **special, **options)


def save_llava(folder, seed=0):
    """A folder that `hf:FOLDER` loads, with a processor that would resample a 32 px image."""
    image_processor = hf.CLIPImageProcessor(size={"shortest_edge": 36}, crop_size=32, image_mean=MEAN, image_std=STD)
    hf.LlavaProcessor(
        image_processor,
        tokenizer(extra_special_tokens={"image_token": "<image>"}),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="<image> {{ messages[0]['content'][1]['text'] }}",
    ).save_pretrained(folder)
    llava(seed).save_pretrained(folder)
    return f"hf:{folder}"
