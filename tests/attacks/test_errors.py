import pytest
import torch

from paattack_plugin import Encoder, PAAttack
from tests import tiny


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": -0.1}, "eps is negative"),
        ({"eps": 4}, "Did you mean 4/255"),
        ({"eps": float("nan")}, "finite"),
        ({"eps": "4/255"}, "must be a number"),
        ({"alpha": 1}, "Did you mean 1/255"),
        ({"alpha": 0}, "never move"),
        ({"steps": ()}, "at least 1"),
        ({"steps": (5, -1)}, "steps must be at least"),
        ({"steps": 2.5}, "whole number"),
        ({"temperature": 0}, "above 0"),
        ({"guidance_weight": -1}, "negative"),
        ({"token_weights": "cls"}, "attention, norm, uniform"),
        ({"selection": "random"}, "farthest, nearest"),
        ({"precision": "int8"}, "fp32, bf16"),
        ({"batch_size": 0}, "at least 1"),
        ({"attention_layer": 4}, "below 4"),
        ({"attention_layer": 1, "token_weights": "norm"}, "no effect"),
    ],
)
def test_bad_options(vit, prototypes, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PAAttack(vit, prototypes, **options)


def test_options_assigned_later_are_checked(vit, prototypes, x):
    attack = PAAttack(vit, prototypes)
    attack.eps = 8
    with pytest.raises(ValueError, match="8/255"):
        attack(x)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x[0], r"x\[None\]"),
        (lambda x: x.permute(0, 2, 3, 1), "permute"),
        (lambda x: (x * 255).byte(), r"uint8.*/ 255"),
        (lambda x: x * 255, "divide it by 255"),
        (lambda x: x * torch.nan, "NaN"),
        (lambda x: x.numpy(), "tensor"),
    ],
)
def test_bad_batches(vit, prototypes, x, spoil, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PAAttack(vit, prototypes)(spoil(x))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: tiny.vit(img_size=48), "resolution"),
        (lambda: tiny.vit(depth=3), "architecture"),
        (lambda: tiny.vit("eva02_tiny_patch14_224"), "architecture"),
        (lambda: tiny.vit(act_layer="quick_gelu"), r"activation \(gelu against quickgelu"),
        (lambda: tiny.vit(patch_size=16), "shape"),
        (lambda: Encoder(tiny.vit(), feature_layer=-2), "feature layer"),
        (lambda: Encoder(tiny.vit(), mean=0.5, std=0.5), "normalisation"),
    ],
)
def test_prototypes_of_another_encoder(prototypes, x, other, cause):
    with pytest.raises(ValueError, match=f"another encoder.*{cause}.*Rebuild"):
        PAAttack(other(), prototypes)(x)


@pytest.mark.parametrize("tokens", [torch.ones(3, 15, 32), torch.ones(3, 31), torch.zeros(3, 16, 32), [1.0]])
def test_bad_bare_prototypes(vit, tokens):
    with pytest.raises((ValueError, TypeError), match="rototype"):
        PAAttack(vit, tokens)


def test_attention_weights_need_a_class_token():
    vit = tiny.vit(class_token=False, global_pool="avg")
    with pytest.raises(ValueError, match="no class token"):
        PAAttack(vit, tiny.prototypes(vit), token_weights="attention")


@pytest.mark.parametrize("options", [{"feature_layer": 5}, {"feature_layer": -6}, {"mean": 0.5}, {"mean": 0, "std": 0}])
def test_bad_encoder_options(vit, options):
    with pytest.raises(ValueError, match=r"feature_layer|mean"):
        Encoder(vit, **options)
