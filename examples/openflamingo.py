"""Evaluating OpenFlamingo zero-shot, with the paper's prompts. docs/victims.md gives the command.

Its package pins an old torch, so install it without its pins: pip install --no-deps open-flamingo einops einops-exts
"""

import argparse
import re
from pathlib import Path

import open_clip
import torch
import torch.nn.functional as F
import transformers
from open_flamingo import Flamingo
from open_flamingo.src.factory import _infer_decoder_layers_attr_name
from open_flamingo.src.flamingo_lm import FlamingoLMMixin
from open_flamingo.src.utils import extend_instance

from paattack_plugin import Encoder, Prototypes, load_model
from paattack_plugin.cli.options import budget
from paattack_plugin.evaluation import Captions, Pope, Vqa, evaluate
from paattack_plugin.evaluation.report import format_tables
from paattack_plugin.evaluation.victims import LocalVictim
from paattack_plugin.execution.borrowing import borrowed

END = "<|endofchunk|>"
# Zero-shot means two solved examples that have no image. The paper draws its own from each training set.
CAPTION_EXAMPLES = f"Output:A man rides a bicycle down a street.{END}Output:Two plates of food on a table.{END}"
QUESTION_EXAMPLES = f"Question:What color is the bus? Short answer:red{END}Question:Is it raining? Short answer:no{END}"


class FlamingoVictim(LocalVictim):
    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer
        config = open_clip.transform.PreprocessCfg(**model.vision_encoder.preprocess_cfg)
        self.transform = open_clip.transform.image_transform_v2(config, is_train=False)

    def prompt(self, question):
        if not question.bare_prompt:
            return f"{CAPTION_EXAMPLES}<image>Output:"
        return f"{QUESTION_EXAMPLES}<image>Question:{question.bare_prompt} Short answer:"

    def pixel_values(self, image):
        return self.transform(image)

    def answer(self, images, questions, max_new_tokens):
        weight = self.model.perceiver.latents
        pixels = torch.stack([self.pixel_values(image) for image in images]).to(weight)
        prompts = [self.prompt(question) for question in questions]
        text = self.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(weight.device)
        with torch.no_grad(), borrowed(self.model):
            tokens = self.model.generate(
                pixels[:, None, None],
                text.input_ids,
                text.attention_mask,
                max_new_tokens=max_new_tokens,
                do_sample=False,
                pad_token_id=self.tokenizer.pad_token_id,
            )
        answers = self.tokenizer.batch_decode(tokens[:, text.input_ids.shape[1] :], skip_special_tokens=True)
        return [re.split(r"(?:Output|Question|Short answer) ?:", answer)[0].strip() for answer in answers]

    def loss(self, photo, questions):
        """Flamingo's own forward pass runs its tower without gradients, so the layers are given the image here."""
        language, losses = self.model.lang_encoder, []
        with borrowed(self.model):
            patches = Encoder(self.model, processor="stock").tokens(photo).to(self.model.perceiver.latents)
            image = self.model.perceiver(patches[:, None, None])
            for layer in language._get_decoder_layers():
                layer.condition_vis_x(image)
            for question in questions:
                prompt = self.tokenizer.encode(self.prompt(question))
                for reference in question.references:
                    answer = self.tokenizer.encode(reference, add_special_tokens=False)
                    tokens = torch.tensor([prompt + answer], device=image.device)
                    logits = language(input_ids=tokens).logits[0, len(prompt) - 1 : -1]
                    losses.append(F.cross_entropy(logits.float(), tokens[0, len(prompt) :]) / len(question.references))
        return sum(losses) / len(questions)


def assemble(clip, language_model, every):
    """What open_flamingo's `create_model_and_transforms` builds, which would run the language model's remote code."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(language_model, trust_remote_code=False)
    tokenizer.add_special_tokens({"additional_special_tokens": [END, "<image>"]})
    if tokenizer.pad_token is None:
        tokenizer.add_special_tokens({"pad_token": "<PAD>"})
    language = transformers.AutoModelForCausalLM.from_pretrained(
        language_model, dtype=torch.float32, trust_remote_code=False
    )
    extend_instance(language, FlamingoLMMixin)
    # `generate` leaves out a mask that hides nothing, and the mixin requires one.
    language.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"attention_mask": None} | kwargs), with_kwargs=True
    )
    language.set_decoder_layers_attr_name(_infer_decoder_layers_attr_name(language))
    language.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    clip.visual.output_tokens = True
    clip.visual.final_ln_after_pool = True  # it was trained on tokens before the final norm, as open_clip gave them
    end, image = tokenizer.convert_tokens_to_ids([END, "<image>"])
    return Flamingo(clip, language, end, image, clip.visual.conv1.out_channels, every).eval(), tokenizer


def load_checkpoint(model, path):
    """It holds only what was trained, and any of that left out would stay random."""
    stored, own = torch.load(path, "cpu", weights_only=True), model.state_dict(keep_vars=True)
    filled = {id(own[name]) for name in stored if name in own}  # the gated layers go by two names
    trained = [name for name in own if "perceiver" in name or "gated_cross_attn_layer" in name]
    if wrong := [name for name in trained if id(own[name]) not in filled] + sorted(stored.keys() - own.keys()):
        raise ValueError(f"{path} does not fit at {wrong[0]}; check --language-model and --cross-attention-every.")
    model.load_state_dict(stored, strict=False)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("images", type=Path)
    add("--checkpoint", type=Path, required=True, help="OpenFlamingo's checkpoint.pt")
    add("--language-model", required=True, help="the one that its model card names")
    add("--cross-attention-every", type=int, required=True, help="the card's cross_attn_every_n_layers")
    add("--vision", default="open_clip:ViT-L-14/openai")
    add("--guidance", type=Path, required=True, help="the images that prototypes are built from")
    add("--attack", action="append", help="repeatable (default: pa)")
    add("--eps", type=budget, action="append", help="repeatable (default: 2/255)")
    add("--limit", type=int)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, required=True)
    for task in (Captions, Vqa, Pope):
        add(f"--{task.name}", nargs="+", type=Path, metavar="FILE")
    options = parser.parse_args(arguments)
    tasks = [task(*files) for task in (Captions, Vqa, Pope) if (files := getattr(options, task.name))]
    if not tasks:
        parser.error("give at least one of --captions, --vqa and --pope")

    model, tokenizer = assemble(load_model(options.vision), options.language_model, options.cross_attention_every)
    load_checkpoint(model, options.checkpoint)
    model.to(options.device)
    prototypes = options.out.with_name(f"{options.out.name}-prototypes.safetensors")
    if not prototypes.exists():
        Prototypes.build(model, options.guidance).save(prototypes)
    results = evaluate(
        options.images,
        model,
        tasks,
        out=options.out,
        attacks=options.attack or ["pa"],
        eps=options.eps or 2 / 255,
        prototypes=prototypes,
        victims={"OpenFlamingo": FlamingoVictim(model, tokenizer)},
        keep_size=False,
        limit=options.limit,
    )
    print(format_tables(results))


if __name__ == "__main__":
    main()
