"""An attack goes through the encoder's defence, and averages over whatever is random."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from paattack_plugin import AttackVLM, CentroidAttack, Encoder, MAttack, PAAttack, VEAttack, WhiteBoxAPGD
from paattack_plugin.defences import Defence, drawn
from paattack_plugin.optimization import DRAWS, MomentumRule
from tests import tiny

EXACT = {"seed": 0, "precision": "fp32"}


def mirror(photos):
    return photos.flip(-1)


def shift(photos, generator=None):
    return photos.roll(3 * int(torch.randint(4, (), generator=generator)), -1)


def cross_entropy(vit, photos, labels):
    return F.cross_entropy(vit(tiny.normalize(photos)), torch.as_tensor(labels).view(-1))


@pytest.mark.parametrize("name", ["pa", "centroid", "veattack", "attackvlm", "m-attack", "apgd", "apgd with a loss"])
def test_every_attack_optimises_what_the_model_sees_behind_the_defence(name, vit, prototypes, x):
    kind, options = {
        "pa": (PAAttack, {"prototypes": prototypes}),
        "centroid": (CentroidAttack, {"prototypes": prototypes}),
        "veattack": (VEAttack, {}),
        "attackvlm": (AttackVLM, {}),
        "m-attack": (MAttack, {"target": x[0]}),
        "apgd": (WhiteBoxAPGD, {}),
        "apgd with a loss": (WhiteBoxAPGD, {"loss": lambda photo, label: cross_entropy(vit, photo, label)}),
    }[name]
    options |= {"eps": 4 / 255, "alpha": 2 / 255, "steps": (2,), "random_start": False, **EXACT}
    defended, plain = kind(Encoder(vit, defence=mirror), **options), kind(vit, **options)
    assert (defended.settings()["defence"]["name"], plain.settings()["defence"]) == (Defence(mirror).name, None)
    if name in ("veattack", "attackvlm"):  # at the clean image their gradient is rounding noise
        defended._starts = lambda cleans: [cleans[0] + (x * 9).cos().sign() / 255]
        plain._starts = lambda cleans: [cleans[0] + mirror((x * 9).cos().sign()) / 255]
    first, expected = defended.run(x, [0, 1]), plain.run(mirror(x), [0, 1])
    torch.testing.assert_close(first.objective[:, 0], expected.objective[:, 0], atol=1e-3, rtol=0)
    assert ((mirror(first.images) - expected.images).abs() < 1e-5).float().mean() > 0.9


def test_only_the_attack_and_the_tokens_meet_the_defence(vit, prototypes, x):
    plain, image = Encoder(vit), tiny.pillow(tiny.images(1, (40, 50))[0])
    defended = plain.with_defence(mirror)
    assert plain.defence is None is defended.with_defence(None).defence
    torch.testing.assert_close(defended.for_files(False).tokens(x), plain.tokens(mirror(x)))
    assert defended.frame(image) == plain.frame(image)
    assert torch.equal(tiny.prototypes(defended).tokens, prototypes.tokens)
    with pytest.raises(AttributeError):
        plain.defence = defended.defence
    with pytest.raises(ValueError, match="under one level"):
        VEAttack(defended, eps=0.4 / 255)(x)


class Shifting(nn.Sequential):
    generator = None

    def forward(self, x):
        return super().forward(tiny.normalize(shift(x, self.generator)))


def hooked(vit):
    vit.patch_embed.register_forward_pre_hook(lambda _, inputs: shift(inputs[0]))
    return Encoder(vit)


@pytest.mark.parametrize("make", [lambda vit: Encoder(vit, defence=shift), lambda vit: Encoder(Shifting(vit)), hooked])
def test_each_draw_is_compared_with_the_clean_image_under_the_same_draw(make, vit, x):
    encoder = make(vit)
    result = VEAttack(encoder, eps=1 / 255, steps=6, draws=3, **EXACT).run(x)
    assert result.draws == 3
    assert result.objective.max() < -0.98  # another draw's tokens would be unrelated
    assert torch.equal(VEAttack(encoder, eps=1 / 255, steps=6, draws=3, **EXACT)(x), result.images)


def test_a_random_path_is_attacked_at_every_draw(vit, x):
    encoder = Encoder(Shifting(vit))
    attack = VEAttack.fast(encoder, eps=8 / 255, **EXACT)
    assert (attack.settings()["draws"], VEAttack(vit).settings()["draws"]) == (DRAWS, None)

    def least_drift(images):
        drifts = []
        for seed in range(12):
            with drawn(seed):
                before = encoder.tokens(x)
            with drawn(seed):
                drifts.append(1 - F.cosine_similarity(encoder.tokens(images), before, dim=-1).mean())
        return min(drifts)

    assert least_drift(attack(x)) > 1.5 * least_drift(VEAttack.fast(vit, eps=8 / 255, **EXACT)(x))


def test_a_wrapper_with_a_generator_of_its_own_is_random_and_only_apgd_can_take_it(vit, x):
    wrapper = Shifting(vit)
    wrapper.generator = torch.Generator().manual_seed(0)
    assert Encoder(wrapper).is_random
    assert not Encoder(nn.Sequential(vit)).is_random
    assert WhiteBoxAPGD(wrapper, steps=1, draws=3).run(x, [0, 1]).draws == 3
    with pytest.raises(ValueError, match="global generator"):
        VEAttack(wrapper)(x)


@pytest.mark.parametrize("make", [lambda vit: Encoder(vit, defence=shift), hooked])
def test_apgd_takes_momentum_steps_on_a_random_path(make, vit, x):
    encoder = make(vit)
    default, momentum = (
        WhiteBoxAPGD(encoder, steps=3, **EXACT, **rule) for rule in ({}, {"step_rule": MomentumRule()})
    )
    assert torch.equal(default(x, [0, 1]), momentum(x, [0, 1]))
