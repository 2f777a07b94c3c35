"""One contract for every family. Each case gives the model's own tokens and its own eager attention."""

import copy
import pickle
from functools import cache, partial

import pytest
import torch
import transformers as hf
from torch import nn
from torchvision.transforms import CenterCrop, Normalize, Resize

from paattack_plugin import AttackVLM, Encoder, PAAttack, Prototypes, VEAttack
from paattack_plugin.encoders.tower import is_a
from tests import tiny
from tests.snapshots import snapshot
from tests.tiny_vlms import VLMS


def timm_reference(model, pixels):
    model = copy.deepcopy(model)
    maps = []
    model.blocks[2].attn.fused_attn = False
    model.blocks[2].attn.attn_drop.register_forward_hook(lambda _m, _i, output: maps.append(output))
    prefix = model.num_prefix_tokens
    tokens = model.forward_features(pixels)[:, prefix:]
    return tokens, maps[0][:, :, 0, prefix:].mean(1) if model.cls_token is not None else None


def transformers_reference(path, prefix, layer=None):
    def reference(model, pixels):
        model = copy.deepcopy(model)
        model.set_attn_implementation("eager")
        vision = model.get_submodule(path)
        output = vision(pixels, output_hidden_states=True, output_attentions=True)
        tokens = output.last_hidden_state if layer is None else output.hidden_states[layer]
        return tokens[:, prefix:], output.attentions[2][:, :, 0, prefix:].mean(1) if prefix else None

    return reference


def open_clip_reference(model, pixels):
    visual = copy.deepcopy(getattr(model, "visual", model))
    visual.output_tokens = True
    block, inputs = visual.transformer.resblocks[2], []
    block.ln_1.register_forward_hook(lambda _m, _i, output: inputs.append(output))
    tokens = visual(pixels)[1]
    eager = nn.MultiheadAttention(32, 2, batch_first=True)
    eager.load_state_dict(block.attn.state_dict())
    return tokens, eager(inputs[0], inputs[0], inputs[0])[1][:, 0, 1:]


def qwen_reference(model, pixels):
    processor = hf.Qwen2VLImageProcessor(patch_size=8, do_resize=False, do_rescale=False, do_normalize=False)
    inputs = processor(list(pixels), return_tensors="pt")
    hidden = model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).last_hidden_state
    return hidden.view(len(pixels), -1, 32), None


def unfused_vit():
    model = tiny.vit()
    for block in model.blocks:
        block.attn.fused_attn = False
    return model


def open_clip_with_torch_attention():
    """As open_clip 3 builds it."""
    model = tiny.open_clip_model()
    for block in model.visual.transformer.resblocks:
        block.attn = nn.MultiheadAttention(32, 2, batch_first=True)
        block.attention = partial(call_torch_attention, block)
    return tiny.lively(model)


def call_torch_attention(block, q_x, **_):
    return block.attn(q_x, q_x, q_x, need_weights=False)[0]


def open_clip_with_timm_trunk():
    model = tiny.open_clip_model(timm_model_name="test_vit", timm_pool="token", timm_proj="linear")
    model.visual.trunk = tiny.vit(embed_dim=64, num_classes=0)
    return model


def tower(name, config=None, **options):
    config_class = getattr(hf, config) if config else getattr(hf, name).config_class
    return lambda: tiny.lively(getattr(hf, name)(config_class(**tiny.SQUARE, **options)))


def classifier(family):
    config = getattr(hf, f"{family}Config")(vision_config=tiny.SQUARE, text_config=tiny.TEXT)
    return lambda: tiny.lively(getattr(hf, f"{family}ForImageClassification")(config))


def vlm(name):
    return lambda: VLMS[name]()[0]


CASES = {
    "timm ViT": (tiny.vit, timm_reference),
    "timm unfused": (unfused_vit, timm_reference),
    "timm qk-norm": (partial(tiny.vit, qk_norm=True), timm_reference),
    "timm DeiT": (partial(tiny.vit, "deit_tiny_distilled_patch16_224"), timm_reference),
    "timm CLIP": (partial(tiny.vit, "vit_base_patch16_clip_224"), timm_reference),
    "timm SigLIP": (partial(tiny.vit, "vit_base_patch16_siglip_224"), timm_reference),
    "timm DINOv2 registers": (partial(tiny.vit, "vit_small_patch14_reg4_dinov2"), timm_reference),
    "timm registers only": (partial(tiny.vit, class_token=False, reg_tokens=2, global_pool="avg"), timm_reference),
    "timm Eva rotary": (partial(tiny.vit, "eva02_tiny_patch14_224"), timm_reference),
    "CLIPModel": (tiny.clip, transformers_reference("vision_model", 1)),
    "CLIPVisionModel": (tower("CLIPVisionModel"), transformers_reference("", 1)),
    "CLIP eager": (tower("CLIPVisionModel", attn_implementation="eager"), transformers_reference("", 1)),
    "CLIP projection": (tower("CLIPVisionModelWithProjection"), transformers_reference("vision_model", 1)),
    "CLIP classifier": (classifier("CLIP"), transformers_reference("vision_model", 1)),
    "SiglipModel": (tiny.siglip, transformers_reference("vision_model", 0)),
    "SiglipVisionModel": (tower("SiglipVisionModel"), transformers_reference("", 0)),
    "SigLIP classifier": (classifier("Siglip"), transformers_reference("vision_model", 0)),
    "Dinov2Model": (tower("Dinov2Model"), transformers_reference("", 1)),
    "DINOv2 registers": (tower("Dinov2WithRegistersModel"), transformers_reference("", 5)),
    "DINOv2 classifier": (tower("Dinov2ForImageClassification"), transformers_reference("dinov2", 1)),
    "ViTModel": (tower("ViTModel"), transformers_reference("", 1)),
    "ViT classifier": (tower("ViTForImageClassification"), transformers_reference("vit", 1)),
    "open_clip": (tiny.open_clip_model, open_clip_reference),
    "open_clip visual": (lambda: tiny.open_clip_model().visual, open_clip_reference),
    "open_clip torch attention": (open_clip_with_torch_attention, open_clip_reference),
    "open_clip timm": (open_clip_with_timm_trunk, lambda model, pixels: timm_reference(model.visual.trunk, pixels)),
    "LLaVA": (tiny.llava, transformers_reference("model.vision_tower", 1, layer=-2)),
    "Idefics3": (tiny.smolvlm, transformers_reference("model.vision_model", 0)),
    "SmolVLM": (partial(tiny.smolvlm, "SmolVLM"), transformers_reference("model.vision_model", 0)),
    "InternVL": (tiny.internvl, transformers_reference("model.vision_tower", 1)),
    "LLaVA-NeXT": (vlm("llava_next"), transformers_reference("model.vision_tower", 1, layer=-2)),
    "LLaVA-OneVision": (vlm("llava_onevision"), transformers_reference("model.vision_tower", 0, layer=-1)),
    "PaliGemma": (vlm("paligemma"), transformers_reference("model.vision_tower", 0)),
    "Gemma 3": (vlm("gemma3"), transformers_reference("model.vision_tower", 0)),
    "BLIP": (vlm("blip_vqa"), transformers_reference("vision_model", 1)),
    "BLIP-2": (vlm("blip2"), transformers_reference("vision_model", 1)),
    "InstructBLIP": (vlm("instructblip"), transformers_reference("vision_model", 1)),
    "Qwen2.5-VL": (vlm("qwen2_5_vl"), qwen_reference),
    "Qwen3-VL": (tiny.qwen, qwen_reference),
}


@pytest.fixture(params=CASES, scope="module")
def case(request):
    make, reference = CASES[request.param]
    model = make()
    stated = {"mean": tiny.MEAN, "std": tiny.STD} if is_a(model, "transformers", "PreTrainedModel") else {}
    return Encoder(model, **stated), reference


@cache
def prototypes_of(encoder):
    return Prototypes.build(encoder, tiny.images(4, seed=99), k=2, precision="fp32")


def test_tokens_and_attention_are_the_models_own(case, x):
    encoder, reference = case
    tokens, attention = reference(encoder.model, tiny.normalize(x))
    assert encoder.grid(x) == (4, 4)
    torch.testing.assert_close(encoder.tokens(x), tokens, atol=1e-4, rtol=1e-4)
    if attention is None:
        with pytest.raises(ValueError, match="no class token"):
            encoder.attention(x)
    else:
        torch.testing.assert_close(encoder.attention(x), attention, atol=1e-5, rtol=0)


def test_tuned_path_has_the_stock_gradient(case, x):
    encoder, _ = case

    def gradient(encoder):
        image = x.clone().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(encoder.tokens(image).sin().sum(), image)[0]

    stock = gradient(encoder)
    with encoder.session("fp32") as session:
        assert (gradient(session) - stock).norm() < 1e-3 * stock.norm()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_attack_raises_its_objective_within_budget(case, x, precision):
    encoder, _ = case
    attack = PAAttack(encoder, prototypes_of(encoder), steps=(3, 3), precision=precision, seed=0)
    before = snapshot(encoder.model)
    result = attack.run(x)
    assert snapshot(encoder.model) == before
    assert (result.objective[:, 2] > result.objective[:, 0] + 1e-3).all()
    assert (result.objective[:, 5] > result.objective[:, 3]).all()
    assert 3 / 255 < (result.images - x).abs().max() <= 4 / 255
    assert torch.equal(pickle.loads(pickle.dumps(attack))(x), result.images)


def test_half_precision_weights_are_attacked_like_their_fp32_copy(case, x):
    encoder = copy.deepcopy(case[0])
    attack = AttackVLM(encoder, steps=1, precision="fp32", seed=0)
    encoder.model.bfloat16().float()
    expected = attack(x)
    encoder.model.bfloat16()
    assert (attack(x) == expected).float().mean() > 0.9
    assert encoder.embedding(x).ndim == 2
    assert {weight.dtype for weight in encoder.model.parameters()} == {torch.bfloat16}


class Holder(nn.Module):
    """A user's module that holds the whole model, and calls its vision transformer."""

    def __init__(self, encoder):
        super().__init__()
        self.model, self.vision = encoder.model, [encoder.tower.module]

    def forward(self, pixels):
        return self.vision[0](pixels)


def test_every_kind_of_wrapper_gives_the_bare_models_tokens(case):
    encoder, x, normalize = case[0], tiny.images(1, (40, 56)), Normalize(tiny.MEAN, tiny.STD)
    resize, crop, held = Resize((32, 32)), nn.Sequential(Resize(36), CenterCrop(32)), Holder(encoder)
    expected = encoder.tokens(x)
    for transparent in (nn.DataParallel(encoder.model), torch.compile(encoder.model, backend="eager")):
        assert torch.equal(Encoder(transparent, mean=tiny.MEAN, std=tiny.STD).tokens(x), expected)
    if encoder.tower.size is None:
        with pytest.raises(TypeError, match="takes no plain images"):
            Encoder(held)
        return
    torch.testing.assert_close(Encoder(nn.Sequential(normalize, held)).tokens(x), expected, atol=1e-4, rtol=0)
    for framing, inner in ((crop, nn.DataParallel(held)), (resize, held)):
        wrapper = nn.Sequential(framing, normalize, inner)
        for processor in (None, "stock"):
            assert torch.equal(Encoder(wrapper, processor=processor).tokens(x), encoder.tokens(framing(x)))
    objective = VEAttack(wrapper, steps=2, seed=0, precision="fp32").run(x).objective
    assert objective[0, 1] > objective[0, 0]


@pytest.mark.parametrize("layer", [0, 1, -2, -1, 4])
def test_feature_layer_indexes_like_hidden_states(layer, x):
    model = tower("Dinov2Model")()
    tokens = Encoder(model, layer, tiny.MEAN, tiny.STD).tokens(x)
    torch.testing.assert_close(tokens, model(tiny.normalize(x), output_hidden_states=True).hidden_states[layer][:, 1:])


def test_nothing_past_the_feature_layer_runs_or_is_copied(x):
    model = tiny.llava().half()
    encoder = Encoder(model, mean=tiny.MEAN, std=tiny.STD)
    ran, language_dtypes = [], set()
    for module in (encoder.tower.blocks[3], model.model.multi_modal_projector, model.model.language_model):
        module.register_forward_pre_hook(lambda module, _: ran.append(module))
    encoder.tower.blocks[0].register_forward_pre_hook(lambda *_: language_dtypes.add(model.lm_head.weight.dtype))
    PAAttack(encoder, tiny.prototypes(encoder), steps=(1, 1))(x)
    assert not ran
    assert language_dtypes == {torch.float16}


def test_clip_embedding_is_projected(x):
    model = tiny.clip()
    expected = model.visual_projection(model.vision_model(tiny.normalize(x)).pooler_output)
    torch.testing.assert_close(Encoder(model, mean=tiny.MEAN, std=tiny.STD).embedding(x), expected)


def test_qwen_takes_any_shape_with_pooled_prototypes():
    encoder = Encoder(tiny.qwen(), mean=tiny.MEAN, std=tiny.STD)
    prototypes, x = tiny.prototypes(encoder), tiny.images(2, (32, 64))
    assert prototypes.tokens.shape == (3, 32)
    torch.testing.assert_close(encoder.tokens(x), qwen_reference(encoder.model, tiny.normalize(x))[0])
    assert PAAttack(encoder, prototypes, steps=(1, 1)).run(x).stage_weights.shape == (2, 2, 32)
