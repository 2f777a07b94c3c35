"""How the files beside this one were written. It needs release 0.1.0 (commit e3076d9), first on the path:

cd tests/released && PYTHONPATH=RELEASE python -P make.py
"""

from pathlib import Path

import torch
import transformers as hf

from paattack_plugin import VEAttack, load_model, read_image
from paattack_plugin.cli import main
from paattack_plugin.evaluation import Pope, TransformersVictim, Vqa, evaluate
from tests import annotations, tiny

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
vision = hf.CLIPVisionConfig(**SMALL, num_hidden_layers=3, image_size=16, patch_size=4)
text = hf.LlamaConfig(**{**tiny.LANGUAGE, **SMALL})
config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=4, image_seq_length=16)
model = tiny.lively(hf.LlavaForConditionalGeneration(config))
model.lm_head.weight.data[:5] = model.lm_head.weight.data[7:] = 0
model.lm_head.weight.data[6] = -model.lm_head.weight.data[5]  # so every word is yes or no
model.save_pretrained("model")
hf.LlavaProcessor(
    hf.CLIPImageProcessor(size={"shortest_edge": 18}, crop_size=16, image_mean=tiny.MEAN, image_std=tiny.STD),
    tiny.tokenizer(extra_special_tokens={"image_token": "<image>"}),
    patch_size=4,
    vision_feature_select_strategy="default",
    num_additional_image_tokens=1,
    chat_template="<image> {{ messages[0]['content'][1]['text'] }}",
).save_pretrained("model")

names = annotations.NAMES[:2]
tiny.write_images(Path("photos"), names[:1], (20, 24))
tiny.write_images(Path("photos"), names[1:], (16, 16), seed=1)
tiny.write_images(Path("guidance"), [f"{index}.png" for index in range(3)], (20, 20), seed=9)

shared = ["--model", "hf:model", "--precision", "fp32"]
assert main(["prototypes", "guidance", *shared, "--k", "2", "--out", "prototypes.safetensors"]) == 0
attack = ["attack", "photos", *shared, "--prototypes", "prototypes.safetensors", "--steps", "1,2"]
assert main([*attack, "--out", "attack"]) == 0
assert main([*attack, "--keep-size", "--out", "attack_keep_size"]) == 0


def function_victim(images, prompts):
    return ["yes" if "dog" in prompt else "no" if "car" in prompt else "dog" for prompt in prompts]


model = load_model("hf:model")
evaluate(
    "photos",
    model,
    [Pope(*annotations.pope(Path())), Vqa(*annotations.vqa(Path()))],
    out="evaluation",
    prototypes="prototypes.safetensors",
    victims={"hf:model": TransformersVictim(model), "function": function_victim},
    model_name="hf:model",
    steps=(1, 2),
    precision="fp32",
)

batches = [(read_image(Path("photos", names[1]))[None], torch.tensor([3]))]
VEAttack(model, steps=2, seed=0).save(batches, "saved.pt", verbose=False, save_clean_inputs=True, save_type="int")
