"""Images of any size are resized as the model's real preprocessing resizes them."""

import numpy as np
import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image

from paattack_plugin import Encoder, VEAttack, save_png
from paattack_plugin.encoders import Session
from paattack_plugin.images import to_tensor
from paattack_plugin.preprocessing.processors import differentiable
from paattack_plugin.preprocessing.resizing import QuickResizing, pillow_filter, resize_along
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
        hf.Idefics3ImageProcessor(
            max_image_size={"longest_edge": 32}, size={"longest_edge": 32}, do_image_splitting=False
        ),
    ),
    "InternVL": transformers_case(
        tiny.internvl, hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}), crop_to_patches=True
    ),  # as its whole processor calls it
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
    feeder = Session(encoder).feeder
    for views in (feeder.views(to_tensor(image)[None]), feeder.views_of_image(image)):
        assert (views.pixels.flatten() - expected.flatten()).abs().max() * min(encoder.normalization.std) < 2.1 / 255
    if encoder.tower.size is not None:
        framed = encoder.normalization.apply(to_tensor(encoder.frame(image)))
        torch.testing.assert_close(framed, expected.view(-1, 3, 32, 32)[-1], atol=1e-5, rtol=0)


def test_a_photo_of_the_encoders_size_is_preprocessed_only_on_request(tmp_path):
    model, transform = CASES["timm center"](tmp_path)
    x = torch.rand(1, 3, 32, 32)
    image, x = tiny.pillow(x[0]), (x * 255).round() / 255
    as_it_is, stock = (model.forward_features(p)[0, 1:] for p in (tiny.normalize(x), transform(image)[None]))
    assert (as_it_is - stock).abs().max() > 0.5
    for encoder in (Encoder(model), Encoder(model, processor="stock").for_files(keep_size=False)):
        torch.testing.assert_close(encoder.tokens(x)[0], as_it_is)
    for encoder in (Encoder(model, processor="stock"), Encoder(model).for_files(keep_size=True)):
        torch.testing.assert_close(Session(encoder).file_tokens([image])[0], stock)
        torch.testing.assert_close(encoder.tokens(x)[0], stock, atol=0.1, rtol=0)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(300, 41), (20, 500), (150, 260)])
def test_quick_resizing_equals_torchs(mode, size):
    x = torch.rand(2, 3, 150, 200, requires_grad=True)
    with QuickResizing():
        ours = F.interpolate(x, size=size, mode=mode, antialias=True)
    stock = F.interpolate(x, size=size, mode=mode, antialias=True)
    assert type(ours.grad_fn) is not type(stock.grad_fn)
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)
    gradients = (torch.autograd.grad(output.sin().sum(), x) for output in (ours, stock))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


@pytest.mark.parametrize("resample", list(Image.Resampling))
@pytest.mark.parametrize("lengths", [(7, 300), (300, 7), (333, 224), (100, 101)])
def test_the_measured_filter_is_pillows(resample, lengths):
    (source, target), rows = lengths, torch.rand(2, lengths[0])
    filter = pillow_filter(source, target, (2, target - 1), resample, rows.device, rows.dtype)
    expected = np.asarray(Image.fromarray(rows.numpy()).resize((target, 2), resample))[:, 2:-1]
    torch.testing.assert_close(resize_along(rows, filter, -1), torch.tensor(expected))


@pytest.mark.parametrize("name", ["timm center", "CLIP"])
def test_a_long_strip_needs_no_large_tensor(name, tmp_path):
    model, x = CASES[name](tmp_path)[0], tiny.images(1, (20, 3001))
    with torch.profiler.profile(profile_memory=True) as profile:
        VEAttack(model, steps=1)(x)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4 * x.nbytes


def test_a_pillow_processor_gives_the_values_and_its_twin_the_gradient():
    processor = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32, **STATS)
    x = tiny.images(1, (50, 70)).requires_grad_()
    pixels = differentiable(processor, x)["pixel_values"]
    assert torch.equal(pixels, processor(tiny.pillow(x[0].detach()), return_tensors="pt")["pixel_values"])
    (gradient,) = torch.autograd.grad(pixels.sum(), x)
    assert gradient[..., 20:50].all() and not gradient[..., :5].any()


def test_a_budget_under_one_level_still_moves_the_tokens(tmp_path):
    model, _ = CASES["CLIP"](tmp_path)
    objective = VEAttack.fast(model, 0.4 / 255, steps=4, precision="fp32").run(tiny.images(1, (50, 70))).objective[0]
    assert objective[-1] > objective[0]


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (hf.CLIPImageProcessor(size={"shortest_edge": 48}, crop_size=48), r"\(48, 48\) pixels.*takes \(32, 32\)"),
        (hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32, do_rescale=False), "do_rescale=True"),
        ("default", "must be a transformers processor"),
    ],
)
def test_processors_that_do_not_fit_are_refused(processor, message, x):
    with pytest.raises((ValueError, TypeError), match=message):
        VEAttack(Encoder(tiny.clip(), processor=processor))(x)


def test_a_processor_that_fails_to_load_is_an_error_until_it_is_mended(tmp_path):
    model, _ = CASES["CLIP"](tmp_path)
    path, x = tmp_path / "preprocessor_config.json", tiny.images(1, (50, 70))
    content, expected = path.read_text(), Encoder(model).tokens(x)
    path.write_text(content[:40])
    encoder = Encoder(model, mean=tiny.MEAN, std=tiny.STD)
    with pytest.raises(ValueError, match=r"processor of .* cannot be loaded"):
        encoder.tokens(x)
    path.write_text(content)
    assert torch.equal(encoder.tokens(x), expected)


def test_large_photos_go_in_small_batches(vit):
    session = Session(Encoder(vit))
    large, small = (session.batch_size.photos(session.feeder.layout(size)) for size in [(3000, 4000), (32, 32)])
    assert large == 1 < small


def test_attack_survives_a_png_and_the_real_preprocessing(case, tmp_path):
    encoder, preprocess = case
    x = tiny.images(1, (53, 70))
    adversarial = VEAttack(encoder, steps=8, seed=0, precision="fp32")(x)
    assert adversarial.shape == x.shape
    assert (adversarial - x).abs().max() <= 4 / 255
    save_png(adversarial[0], x[0], 4 / 255, tmp_path / "attacked.png")

    def real_tokens(image):
        session = Session(encoder)
        views = session.views(x)
        return session.read(views.holding(preprocess(image).view_as(views.pixels)), session.view_layers.read)

    def distance(first, second):
        return 1 - F.cosine_similarity(first, second, dim=-1).mean()

    promised = distance(encoder.tokens(x), encoder.tokens(adversarial))
    real = distance(real_tokens(tiny.pillow(x[0])), real_tokens(Image.open(tmp_path / "attacked.png")))
    assert real > 0.8 * promised > 0
