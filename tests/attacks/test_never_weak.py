"""Whatever would give a weak attack either gives the full one or is refused before the first step."""

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from paattack_plugin import Encoder, PAAttack, VEAttack, to_uint8
from tests import tiny


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantised_vit_is_refused(vit, x):
    quantised = torch.ao.quantization.quantize_dynamic(vit, {nn.Linear})
    with pytest.raises(ValueError, match=r"DynamicQuantizedLinear.*pass no gradient"):
        VEAttack(quantised)(x)


class RoundingLinear(nn.Linear):
    def forward(self, x):
        step = x.abs().max() / 127
        return super().forward((x / step).round() * step)


def test_so_is_one_that_rounds_its_activations(vit, x):
    vit.blocks[1].mlp.fc1 = RoundingLinear(32, 128)
    with pytest.raises(ValueError, match="RoundingLinear"):
        VEAttack(vit)(x)


@pytest.mark.parametrize("size", [(48, 64), (24, 24)])
@pytest.mark.parametrize("wrap", [False, True])
def test_a_vit_of_any_size_is_attacked_at_the_size_it_is_given(size, wrap):
    from torchvision.transforms import Normalize

    vit, x = tiny.vit(dynamic_img_size=True), tiny.images(2, size)
    model = nn.Sequential(Normalize(tiny.MEAN, tiny.STD), vit) if wrap else vit

    def drift(images):
        before, after = (vit.forward_features(tiny.normalize(each))[:, 1:] for each in (x, images))
        return 1 - F.cosine_similarity(before, after, dim=-1).mean()

    prototypes = tiny.prototypes(model)
    result = PAAttack.fast(model, prototypes, seed=0).run(x)
    through_stock = PAAttack.fast(Encoder(model, processor="stock"), prototypes, seed=0)(x)
    assert result.stage_weights.shape[2] == size[0] * size[1] // 64
    assert drift(result.images) > 3 * drift(through_stock)


class Flipping(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + super().forward(x.flip(-1))


def test_a_wrapper_that_calls_its_vit_twice_is_refused(vit, x):
    with pytest.raises(ValueError, match="more than once"):
        VEAttack(Flipping(vit))(x)


def test_offloaded_vision_weights_are_refused_and_an_offloaded_language_model_is_not(x):
    model = tiny.llava()
    attack = VEAttack(Encoder(model, mean=0.5, std=0.5), steps=1, seed=0)
    expected = attack(x)
    accelerate.cpu_offload(model.model.language_model, "cpu")
    assert torch.equal(attack(x), expected)
    accelerate.cpu_offload(attack.encoder.tower.blocks[1], "cpu")
    for call in (lambda: attack(x), lambda: tiny.prototypes(attack.encoder)):
        with pytest.raises(ValueError, match=r"offloaded.*one device"):
            call()


@pytest.mark.parametrize("make", [VEAttack, VEAttack.fast])
def test_steps_that_cannot_cross_a_level_are_refused(make, vit):
    with pytest.raises(ValueError, match="of an 8-bit level"):
        make(vit, alpha=1e-5)
    make(vit, eps=0.1 / 255, alpha=0.05 / 255)  # a budget under a level is the user's own choice


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_images_keep_the_whole_attack_in_8_bits(dtype, vit):
    x = tiny.images(2).clamp(2 / 255, 253 / 255)
    adversarial = VEAttack(vit, 1 / 255, 2 / 255, steps=2, seed=0)(x.to(dtype))
    change = (to_uint8(adversarial, x.to(dtype), 1 / 255) - (x * 255).round()).abs()
    assert change.max() == 1
    assert change.mean() > 0.97


def test_a_budget_that_16_bits_cannot_hold_is_refused(vit):
    with pytest.raises(ValueError, match=r"can hold only 0%.*x.float"):
        VEAttack(vit, eps=0.5 / 255)(torch.full((1, 3, 32, 32), 0.75).bfloat16())
