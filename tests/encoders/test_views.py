"""Vision-language models are attacked through their own processor: every tile, and the thumbnail."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from paattack_plugin import Encoder, PAAttack, Prototypes, SignNoise, VEAttack, to_uint8
from paattack_plugin.attacks.cosine import ViewObjective
from paattack_plugin.encoders import Session
from paattack_plugin.images import to_pillow, to_tensor
from paattack_plugin.preprocessing.processors import configured, image_processor_of
from paattack_plugin.preprocessing.views import THUMBNAIL_SHARE
from tests import tiny
from tests.tiny_vlms import VLMS

SIZE = (45, 70)
PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 8,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
TILED = ["llava_next", "llava_onevision", "smolvlm", "internvl", "gemma3"]


def encoder_of(name):
    model, processor = VLMS[name]()
    return Encoder(model, processor=configured(processor, PAN_AND_SCAN) if name == "gemma3" else processor)


@torch.no_grad()
def own_features(encoder, image):
    """What the language model reads, by the model's own calls."""
    model, processor = encoder.model, encoder.processor
    marker = getattr(processor, "boi_token", None) or getattr(processor, "image_token", "")
    if "Blip" in type(model).__name__:
        return model.vision_model(processor(images=image, text="a", return_tensors="pt")["pixel_values"])[0][0]
    inputs = processor(images=[image], text=[f"{marker} a"], return_tensors="pt")
    extras = {key: inputs[key] for key in ("image_sizes", "image_grid_thw", "pixel_attention_mask") if key in inputs}
    features = model.base_model.get_image_features(inputs["pixel_values"], **extras).pooler_output
    return torch.cat([part.flatten(0, -2) for part in features])


@pytest.mark.parametrize("name", [name for name in VLMS if not name.endswith("_t5")])
def test_the_saved_attack_moves_what_the_language_model_reads(name):
    encoder, x = encoder_of(name), tiny.images(1, SIZE)
    clean = own_features(encoder, tiny.pillow(x[0]))

    def drift(attack):
        image = to_pillow(to_uint8(attack(x), x, attack.eps)[0])
        return 1 - F.cosine_similarity(own_features(encoder, image), clean).mean()

    attack = PAAttack.fast(encoder, tiny.prototypes(encoder), steps=9, seed=0)
    assert drift(attack) > 4 * drift(SignNoise(encoder, seed=0)) > 0
    torch.testing.assert_close(encoder.tokens(x)[0], Session(encoder).file_tokens([tiny.pillow(x[0])])[0])


@pytest.mark.parametrize("name", TILED)
def test_prototypes_and_frames_come_from_the_thumbnail(name):
    encoder, x = encoder_of(name), tiny.images(1, SIZE)
    layout, image = encoder.layout(x), tiny.pillow(x[0])
    assert layout.count > 2
    assert (sum(layout.shares), layout.shares[layout.whole]) == pytest.approx((1, THUMBNAIL_SHARE))
    squashed = F.interpolate(x, (32, 32), mode="bicubic", antialias=True)
    assert (to_tensor(encoder.frame(image)) - squashed).abs().mean() < 0.01
    views = encoder.tokens(x).view(layout.count, 16, 32)
    for source in (image, x[0]):
        similarity = F.cosine_similarity(views, Session(encoder).whole_tokens([source])[0], dim=-1).mean(1)
        assert similarity.argmax() == layout.whole
        assert similarity.max() > 0.99


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["internvl", "qwen3_vl"])
def test_views_in_chunks_give_the_whole_gradient(name, precision):
    encoder, x = encoder_of(name), tiny.images(2, SIZE)
    layout = encoder.layout(x)
    direction = torch.randn_like(Session(encoder).view_layers(x))

    def value(layers, direction):
        return (layers.float() * direction).flatten(1).mean(1)

    images = x.clone().requires_grad_()
    expected = value(Session(encoder).view_layers(images), direction).view(2, -1) @ torch.tensor(layout.shares)
    (gradient,) = torch.autograd.grad(expected @ torch.tensor([1.0, 3.0]), images)
    with encoder.session(precision, batch_size=1) as session, torch.enable_grad():
        values = ViewObjective(session.view_layers, value, direction)(images)
        (ours,) = torch.autograd.grad(values @ torch.tensor([1.0, 3.0]), images)
    assert (ours - gradient).norm() < (1e-3 if precision == "fp32" else 0.03) * gradient.norm()
    torch.testing.assert_close(values, expected, atol=1e-3, rtol=0)


def test_tiles_back_off_when_memory_runs_out():
    encoder, x = encoder_of("smolvlm"), tiny.images(2, SIZE)
    options = {"steps": 1, "seed": 0, "precision": "fp32"}
    expected = VEAttack(encoder, **options)(x)

    def limit(_module, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    encoder.tower.blocks[0].register_forward_pre_hook(limit)
    assert (VEAttack(encoder, **options)(x) == expected).float().mean() > 0.99


def test_one_prototype_a_photo_and_weights_within_each_view():
    encoder, x = encoder_of("internvl"), tiny.images(3, SIZE)
    opposite = -torch.stack(Session(encoder).whole_tokens(list(x))).detach()
    result = PAAttack(encoder, Prototypes(opposite[[2, 0, 1]]), steps=(1, 1), precision="fp32").run(x)
    assert result.prototype_indices.tolist() == [1, 2, 0]
    weights = (encoder.attention(x).view(3, -1, 16) * 20).softmax(-1)
    assert weights.shape[1] == encoder.layout(x).count > 2
    torch.testing.assert_close(result.stage_weights[:, 0], weights.flatten(1))


def test_a_tile_of_padding_carries_no_weight():
    model, processor = VLMS["llava_next"]()
    encoder = Encoder(model, processor=configured(processor, {"image_grid_pinpoints": [[96, 32]]}))
    assert encoder.layout(tiny.images(1, (30, 32))).shares == (THUMBNAIL_SHARE, 0, 1 - THUMBNAIL_SHARE, 0)


def test_a_model_that_always_tiles_has_no_size_to_bring_images_to():
    with pytest.raises(ValueError, match="no one input size"):
        encoder_of("llava_next").for_files(keep_size=False)


def test_qwen3s_objective_covers_its_inner_features():
    encoder, x = encoder_of("qwen3_vl"), tiny.images(1, SIZE)
    visual, layers = encoder.model.model.visual, Session(encoder).view_layers(x)
    inputs = image_processor_of(encoder.processor)(tiny.pillow(x[0]), return_tensors="pt")
    inner = visual(inputs["pixel_values"], inputs["image_grid_thw"]).deepstack_features
    merged = [merger(layer) for merger, layer in zip(visual.deepstack_merger_list, layers[0, 1:].flip(0), strict=True)]
    torch.testing.assert_close(merged, inner)
    options = {"seed": 0, "precision": "fp32"}
    after_one_step = VEAttack(encoder, steps=1, **options)(x)
    cosines = F.cosine_similarity(Session(encoder).view_layers(after_one_step), layers, dim=-1)
    torch.testing.assert_close(VEAttack(encoder, steps=2, **options).run(x).objective[0, 1], -cosines.mean())


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_qwens_tokens_are_laid_out_where_they_lie(name):
    encoder, x = Encoder(encoder_of(name).model, 0, processor=encoder_of(name).processor), tiny.images(1, (80, 96))
    marked = x.clone()
    marked[..., 40:48, 72:80] = 1 - marked[..., 40:48, 72:80]
    change = (encoder.tokens(marked) - encoder.tokens(x)).norm(dim=-1)
    maps = encoder.tower.to_grid(change, encoder.grid(x))
    assert (maps[0] > 1e-3).nonzero().tolist() == [[5, 9]]


def test_a_victim_with_another_pixel_cap_is_refused():
    encoder, image = encoder_of("qwen3_vl"), tiny.pillow(tiny.images(1, SIZE)[0])
    encoder.check_reads_as(image, encoder.processor.image_processor(image, return_tensors="pt")["pixel_values"], "it")
    capped = hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 256, "longest_edge": 1024})
    with pytest.raises(ValueError, match="configured differently"):
        encoder.check_reads_as(image, capped(image, return_tensors="pt")["pixel_values"], "it")
