"""Images of any size are resized as the model's real preprocessing resizes them."""

import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image

from paattack_plugin import Encoder, VEAttack, save_png
from paattack_plugin.images import to_tensor
from tests import tiny

STATS = {"image_mean": tiny.MEAN, "image_std": tiny.STD}


def timm_case(crop_mode):
    def make(folder):
        model = tiny.vit()
        model.pretrained_cfg |= {"crop_mode": crop_mode, "input_size": (3, 32, 32)}
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        model.pretrained_cfg["input_size"] = (3, 224, 224)  # stale, as after img_size=32
        return model, transform

    return make


def open_clip_case(mode):
    def make(folder):
        model = tiny.open_clip_model()
        model.visual.preprocess_cfg["resize_mode"] = mode
        return model, open_clip.image_transform(32, False, tiny.MEAN, tiny.STD, resize_mode=mode)

    return make


def transformers_case(make_model, processor, **call_options):
    def make(folder):
        model = make_model()
        processor.save_pretrained(folder)
        model.config.save_pretrained(folder)
        model.name_or_path = str(folder)
        return model, lambda image: processor(image, return_tensors="pt", **call_options)["pixel_values"].squeeze()

    return make


CASES = {
    **{f"timm {mode}": timm_case(mode) for mode in ("center", "squash", "border")},
    **{f"open_clip {mode}": open_clip_case(mode) for mode in ("shortest", "squash", "longest")},
    "CLIP": transformers_case(tiny.clip, hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32, **STATS)),
    "LLaVA, padded": transformers_case(
        tiny.llava, hf.LlavaImageProcessor(do_pad=True, size={"shortest_edge": 32}, crop_size=32, **STATS)
    ),
    "SigLIP": transformers_case(tiny.siglip, hf.SiglipImageProcessor(size={"height": 32, "width": 32})),
    "DINOv2 at its processor's size": transformers_case(
        lambda: tiny.lively(hf.Dinov2Model(hf.Dinov2Config(**{**tiny.SQUARE, "image_size": 64}))),
        hf.BitImageProcessor(size={"shortest_edge": 37}, crop_size=32, **STATS),
    ),
    "SmolVLM": transformers_case(
        tiny.smolvlm,
        hf.Idefics3ImageProcessor(max_image_size={"longest_edge": 32}),
        do_image_splitting=False,
        size={"longest_edge": 32},
    ),
    "InternVL": transformers_case(tiny.internvl, hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32})),
    "Qwen3-VL": transformers_case(
        tiny.qwen, hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 1024, "longest_edge": 2048})
    ),
}


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    model, preprocess = CASES[request.param](tmp_path)
    return Encoder(model), preprocess


@pytest.mark.parametrize("size", [(47, 64), (75, 50), (53, 80), (21, 26)])
def test_pixels_match_the_real_preprocessing(case, size):
    encoder, preprocess = case
    image = tiny.pillow(0.2 + 0.6 * torch.rand(3, *size))  # noise shows a shift of one pixel
    expected = preprocess(image)
    for framed in (encoder.framing(size).apply(to_tensor(image)[None]), to_tensor(encoder.frame(image))[None]):
        pixels = encoder.normalization.apply(framed)
        pixels = encoder.tower.patches(pixels) if encoder.tower.size is None else pixels[0]
        assert (pixels - expected).abs().max() * min(encoder.normalization.std) < 2.1 / 255


def test_large_photos_go_in_small_batches(vit):
    assert Encoder(vit).batch_size(torch.empty(0, 3, 3000, 4000)) == 1 < Encoder(vit).batch_size(tiny.images())


def test_attack_survives_a_png_and_the_real_preprocessing(case, tmp_path):
    encoder, preprocess = case
    x = tiny.images(1, (53, 70))
    adversarial = VEAttack(encoder, steps=8, seed=0, precision="fp32")(x)
    assert adversarial.shape == x.shape
    assert (adversarial - x).abs().max() <= 4 / 255
    save_png(adversarial[0], x[0], 4 / 255, tmp_path / "attacked.png")

    def real_tokens(image):
        pixels = preprocess(image)
        if encoder.tower.size is None:
            return encoder.tower.module(pixels, torch.tensor([[1, *encoder.grid(x)]])).last_hidden_state
        return encoder.tower.tokens(lambda: encoder.tower.run(pixels[None]), pixels[None], encoder.feature_layer)

    def distance(first, second):
        return 1 - F.cosine_similarity(first, second, dim=-1).mean()

    promised = distance(encoder.tokens(x), encoder.tokens(adversarial))
    real = distance(real_tokens(tiny.pillow(x[0])), real_tokens(Image.open(tmp_path / "attacked.png")))
    assert real > 0.8 * promised > 0
