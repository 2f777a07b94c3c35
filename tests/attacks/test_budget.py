"""The budget and the pixel range hold over shapes, dtypes, eps and options."""

from functools import cache, partial

import torch
from hypothesis import given, reject
from hypothesis import strategies as st

from paattack_plugin import AttackVLM, PAAttack, SignNoise, VEAttack, to_uint8
from tests import tiny

dtypes = st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16])
budgets = st.one_of(st.integers(0, 32).map(lambda levels: levels / 255), st.floats(0, 0.99))
batches = st.builds(
    tiny.images, st.integers(1, 3), st.tuples(st.integers(8, 50), st.integers(8, 50)), st.integers(0, 100)
)


@cache
def makers():
    vit = tiny.vit()
    with_prototypes = [partial(make, vit, tiny.prototypes(vit)) for make in (PAAttack, PAAttack.fast, PAAttack.strong)]
    return [*with_prototypes, *(partial(make, vit) for make in (VEAttack, AttackVLM.fast, SignNoise))]


@st.composite
def attacks(draw):
    return makers()[draw(st.integers(0, 5))](
        eps=draw(budgets.filter(lambda eps: eps == 0 or eps > 1e-4)),
        alpha=draw(st.floats(1 / 255, 0.9)),
        steps=draw(st.lists(st.integers(1, 2), min_size=1, max_size=3)),
        precision=draw(st.sampled_from(["auto", "fp32", "bf16"])),
        batch_size=draw(st.sampled_from([None, 1, 2])),
        seed=draw(st.integers(0, 2**70)),
    )


def attacked(attack, x):
    try:
        return attack(x)
    except ValueError as error:
        if x.element_size() == 2 and "can hold only" in str(error):
            reject()
        raise


@given(attacks(), batches, dtypes)
def test_result_is_within_eps_and_range_exactly(attack, x, dtype):
    x = x.to(dtype)
    original = x.clone()
    adversarial = attacked(attack, x)
    assert torch.equal(x, original)
    assert (adversarial.shape, adversarial.dtype) == (x.shape, dtype)
    assert (adversarial.double() - x.double()).abs().max().item() <= attack.eps
    assert (adversarial - x).abs().max().item() <= attack.eps
    assert 0 <= adversarial.min() <= adversarial.max() <= 1
    assert attack.eps < 1 / 255 or not torch.equal(adversarial, x)


@given(attacks(), batches, dtypes)
def test_eps_stays_in_pixels_for_normalised_inputs(attack, x, dtype):
    attack.set_normalization_used(tiny.MEAN, tiny.STD)
    inputs = tiny.normalize(x).to(dtype)
    mean, std = (torch.tensor(values).view(3, 1, 1).double() for values in (tiny.MEAN, tiny.STD))
    before, after = (images.double() * std + mean for images in (inputs, attacked(attack, inputs)))
    assert (after - before).abs().max() <= attack.eps + 1e-12
    assert (after >= before.clamp(max=0) - 1e-12).all()
    assert (after <= before.clamp(min=1) + 1e-12).all()


@given(st.floats(1 / 255, 0.5), st.booleans(), st.integers(0, 100))
def test_8_bit_conversion_keeps_the_budget(eps, on_grid, seed):
    torch.manual_seed(seed)
    clean = tiny.images(1, seed=seed) if on_grid else torch.rand(1, 3, 32, 32)
    levels = to_uint8((clean + eps * torch.randn_like(clean).sign()).clamp(0, 1), clean, eps).double()
    assert (levels / 255 - clean).abs().max() <= eps + 1e-5
    assert (levels - (clean * 255).round()).abs().max() == int(eps * 255 + 1e-6)
