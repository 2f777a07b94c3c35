"""A job like the paper's that needs no download: a LLaVA with random weights, and made-up photos of COCO's sizes."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from paattack_plugin.evaluation import Captions, Vqa

IMAGE_TOKENS, QUESTIONS = 576, 6
ATTACKS, STEPS = 3, 24  # of `standard`
_USUAL_SIZES = {(640, 480): 24, (640, 427): 14, (640, 426): 6, (427, 640): 4, (480, 640): 4, (500, 375): 4}  # in 100
_THINGS = ("dog", "cat", "red car", "person", "dining table", "traffic light", "kite", "bowl", "tennis racket")
_TEMPLATE = (
    "{% for turn in messages %}{{ turn['role'] | upper }}: {% for part in turn['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


@dataclass(frozen=True)
class Stack:
    width: int
    layers: int
    heads: int
    inner: int

    def config(self) -> dict[str, int]:
        names = "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"
        return dict(zip(names, vars(self).values(), strict=True))


@dataclass(frozen=True)
class Shape:
    vision: Stack
    language: Stack
    patch: int
    vocabulary: int


SHAPES = {
    "7b": Shape(Stack(1024, 24, 16, 4096), Stack(4096, 32, 32, 11008), 14, 32064),
    # As in 7b, a prompt costs the language model about twenty times what its image costs the tower.
    "small": Shape(Stack(64, 3, 1, 256), Stack(256, 6, 4, 688), 14, 1024),
    "tiny": Shape(Stack(8, 2, 1, 8), Stack(8, 1, 1, 8), 2, 64),
}


class ShortVqa(Vqa):
    max_new_tokens = 3  # random weights never stop, and a trained model's answer is about this long


def make_llava(shape: Shape, device: torch.device, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    words = ["<pad>", "<s>", "</s>", "<unk>", "<image>", *" ".join(_THINGS).split()]
    words += [f"w{index}" for index in range(shape.vocabulary - len(words))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), words, strict=False))
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens={"image_token": "<image>"},
        **special,
    )
    side = 24 * shape.patch
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side),
        tokenizer,
        patch_size=shape.patch,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATE,
    )
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**shape.vision.config(), image_size=side, patch_size=shape.patch),
        text_config=hf.LlamaConfig(**shape.language.config(), vocab_size=len(words), pad_token_id=0),
        image_token_index=words.index("<image>"),
    )
    torch.manual_seed(0)
    with device:
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    model.lm_head.weight.data[: words.index("<image>") + 1] = 0  # so that it says words
    return model, processor


def coco_sizes(count: int) -> list[tuple[int, int]]:
    """Over half are a few usual ones, and 500 photos have about 130 in all."""
    chance, usual = random.Random(0), [size for size, share in _USUAL_SIZES.items() for _ in range(share)]

    def rare() -> tuple[int, int]:
        return (640, round(chance.gauss(450, 28)))[:: chance.choice((1, 1, 1, -1))]

    return [usual[draw] if (draw := chance.randrange(100)) < len(usual) else rare() for _ in range(count)]


def write_photos(folder: Path, sizes: list[tuple[int, int]]) -> list[str]:
    """Smooth colours with grain, which cost PNG about what a photo does."""
    folder.mkdir()
    chance, names = np.random.default_rng(0), [f"{index}.jpg" for index in range(len(sizes))]
    for name, size in zip(names, sizes, strict=True):
        smooth = Image.fromarray(chance.integers(16, 240, (12, 16, 3), np.uint8)).resize(size)
        grain = chance.integers(-8, 9, (size[1], size[0], 1), np.int16)
        Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8)).save(folder / name, quality=90)
    return names


def questions(seed: str) -> list[str]:
    return [f"Is there a {thing} in the image?" for thing in random.Random(seed).sample(_THINGS, QUESTIONS)]


def tasks(names: list[str]) -> list[Any]:
    """A caption and six questions a photo."""
    rows = [{"image": name, "question": text, "answer": "yes"} for name in names for text in questions(name)]
    return [
        Captions([{"image": name, "caption": random.Random(name).choice(_THINGS)} for name in names]),
        ShortVqa(rows),
    ]


def plain_answer(model: Any, processor: Any, image: Image.Image, prompt: str, max_new_tokens: int) -> str:
    """The model's documented call."""
    turns = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": prompt}]}]
    inputs = processor.apply_chat_template(
        turns, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(model.device, model.dtype)
    tokens = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)[0]
    return processor.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
