"""The general route, on a sample of what `python -m examples.architectures` tries."""

import pytest
import torch
import transformers as hf

from examples.architectures.small_models import architectures, small_model, small_processor
from examples.architectures.trial import REFUSED, WORKS, features, pictures, pillow, try_architecture, try_model
from paattack_plugin import Encoder, VEAttack
from paattack_plugin.encoders import Session
from tests import tiny

PHOTOS = pictures(2)


def built(name):
    model = small_model(name)
    return model, small_processor(name, model.config)


@pytest.mark.parametrize(
    "name",
    [
        "aya_vision",  # tiles
        "glm4v",  # packed patches
        "granite4_vision",  # inner features only
        "kosmos-2.5",  # no pixel_values, and each image is standardised
        "llama4",  # bf16 pixels, and no base model
        "minicpmv4_6",  # the outer method has no signature
        "step3p7",  # two pixel tensors
        "t5gemma2",  # the tower is inside a text encoder
    ],
)
def test_the_attacks_beat_noise_through_the_real_processor(name):
    assert name in architectures()
    outcome = try_architecture(name)
    assert outcome.verdict == WORKS, outcome.detail


@pytest.mark.parametrize(
    ("name", "cause"),
    [("apertus1p5", "quantiser"), ("molmo3", "needs image_position_ids"), ("video_llava", "image processor")],
)
def test_the_rest_are_refused_by_name_with_the_cause(name, cause):
    outcome = try_architecture(name)
    assert outcome.verdict == REFUSED
    assert cause in outcome.detail


def test_one_branch_under_no_grad_is_refused_though_the_others_give_a_gradient():
    model, processor = built("cosmos3_omni")
    merger = model.model.visual.deepstack_merger_list[0]
    merger.forward = torch.no_grad()(merger.forward)
    with pytest.raises(ValueError, match=r"Cosmos3Omni\w+ cannot be attacked.*no_grad"):
        VEAttack.fast(Encoder(model, processor=processor))(PHOTOS)


def test_a_processor_that_detaches_is_refused():
    class Detaching(hf.CLIPImageProcessor):
        def resize(self, image, *args, **kwargs):
            return super().resize(image.detach(), *args, **kwargs)

    outcome = try_model(small_model("vipllava"), Detaching(size=112, crop_size=112))
    assert outcome.verdict == REFUSED
    assert "no gradient passes its image processor" in outcome.detail


@pytest.mark.parametrize(("name", "layers"), [("cosmos3_omni", 4), ("gemma4", 1), ("video_llama_3", 1)])
def test_the_attacked_tokens_are_those_that_enter_the_language_model(name, layers):
    class Entered(Exception):
        pass

    def stop(_module, _args, kwargs):
        raise Entered(kwargs["inputs_embeds"][0], *kwargs.get("deepstack_visual_embeds", ()))

    model, processor = built(name)
    attacked = Session(Encoder(model, processor=processor)).view_layers(PHOTOS[:1])[0]
    ids = torch.full((1, attacked.shape[1]), model.config.image_token_id)
    model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True)
    with pytest.raises(Entered) as entered:
        model(ids, position_ids=torch.zeros_like(ids), **processor([pillow(PHOTOS[0])], return_tensors="pt"))
    assert len(attacked) == layers
    torch.testing.assert_close(attacked, torch.stack(entered.value.args))


@pytest.mark.parametrize("name", ["florence2", "qwen3_omni_moe_thinker"])
def test_the_vision_side_is_what_runs_and_starts_at_the_stem(name):
    model, processor = built(name)
    tower, ran = Encoder(model, processor=processor).tower, []
    layers = [
        module for module in model.modules() if isinstance(module, torch.nn.Linear | torch.nn.modules.conv._ConvNd)
    ]
    for layer in layers:
        layer.register_forward_pre_hook(lambda module, _: ran.append(module))
    features(model, processor, pillow(PHOTOS[0]))
    assert set(ran) == set(layers) & set(tower.vision_modules())
    assert ran[0] is tower.stem


def test_in_16_bits_a_photos_tokens_do_not_depend_on_its_place_in_the_batch():
    model, processor = built("glm4v")
    with Encoder(model, processor=processor).session("bf16") as session:
        assert torch.equal(session.tokens(PHOTOS)[1], session.tokens(PHOTOS[1:])[0])


def test_mistral_photos_are_resized_as_its_whole_processor_does(tmp_path):
    model, images = built("mistral3")
    tokenizer = tiny.tokenizer(extra_special_tokens={"image_token": "<image>"})
    whole = hf.PixtralProcessor(images, tokenizer, patch_size=14, spatial_merge_size=2)
    whole.save_pretrained(tmp_path)
    model.name_or_path = str(tmp_path)
    expected = features(model, whole, pillow(PHOTOS[0]))
    for processor in (whole, "stock"):
        torch.testing.assert_close(Encoder(model, processor=processor).tokens(PHOTOS[:1])[0], expected)
