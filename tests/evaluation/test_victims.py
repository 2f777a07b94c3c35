import pytest
import torch
import transformers as hf

from paattack_plugin import Encoder, load_model
from paattack_plugin.evaluation import TransformersVictim
from tests import tiny


def assert_sees_exact_pixels(victim, encoder, size):
    x = (torch.rand(2, 3, *size) * 255).round() / 255
    inputs = victim.inputs([tiny.pillow(image) for image in x], ["a dog", "a red cat on grass"])
    expected = encoder.normalization.apply(x)
    expected = encoder.tower.patches(expected) if encoder.tower.size is None else expected
    torch.testing.assert_close(inputs["pixel_values"].reshape(expected.shape), expected, atol=1e-5, rtol=0)


def test_llava_sees_the_attacked_pixels(llava_name):
    model = load_model(llava_name)
    assert_sees_exact_pixels(TransformersVictim(model), Encoder(model), (32, 32))


def test_internvl_sees_the_attacked_pixels():
    names = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<image>"}
    tokenizer = tiny.tokenizer(extra_special_tokens={**names, "video_token": "<video>"})
    images = hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, crop_to_patches=True, min_patches=2)
    victim = TransformersVictim(tiny.internvl(), hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor()))
    assert_sees_exact_pixels(victim, Encoder(victim.model, mean=images.image_mean, std=images.image_std), (32, 32))


def test_qwen_sees_the_attacked_pixels():
    images = hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 256, "longest_edge": 4096})
    tokenizer = tiny.tokenizer(extra_special_tokens={"image_token": "<image>"})
    victim = TransformersVictim(tiny.qwen(), hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor()))
    assert_sees_exact_pixels(victim, Encoder(victim.model, mean=images.image_mean, std=images.image_std), (32, 48))


@pytest.mark.pretrained
def test_smolvlm_sees_the_attacked_pixels():
    model = load_model("hf:HuggingFaceTB/SmolVLM-256M-Instruct")
    assert_sees_exact_pixels(TransformersVictim(model), Encoder(model), (512, 512))


def test_batched_answers_equal_single_ones(llava_name, x):
    victim = TransformersVictim(load_model(llava_name))
    images, prompts = [tiny.pillow(image) for image in x], ["dog", "a red cat on grass"]
    answers = victim(images, prompts, max_new_tokens=5)
    assert answers == [victim([image], [prompt], 5)[0] for image, prompt in zip(images, prompts, strict=True)]
    assert 0 < max(len(answer.split()) for answer in answers) <= 5


def test_a_victim_of_another_size_resizes_as_usual(llava_name):
    inputs = TransformersVictim(load_model(llava_name)).inputs([tiny.pillow(tiny.images(1, (64, 64))[0])], ["dog"])
    assert inputs["pixel_values"].shape == (1, 3, 32, 32)
