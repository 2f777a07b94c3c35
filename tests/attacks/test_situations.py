"""The situations in which attack libraries go wrong, for every attack that we ship."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from paattack_plugin import AttackVLM, CentroidAttack, MixAttack, PAAttack, SignNoise, VEAttack
from tests import tiny

GRADIENT_ATTACKS = ["pa", "pa-fast", "centroid", "veattack", "attackvlm", "mix"]
needs_gradient = pytest.mark.parametrize("make", GRADIENT_ATTACKS, indirect=True)


@pytest.fixture(params=[*GRADIENT_ATTACKS, "noise"])
def make(request, prototypes):
    build, own = {
        "pa": (PAAttack, {"prototypes": prototypes}),
        "pa-fast": (PAAttack.fast, {"prototypes": prototypes}),
        "centroid": (CentroidAttack, {"prototypes": prototypes}),
        "veattack": (VEAttack, {}),
        "attackvlm": (AttackVLM, {}),
        "mix": (MixAttack, {"text_embeddings": torch.arange(32.0)}),
        "noise": (SignNoise, {}),
    }[request.param]
    return lambda model, **options: build(model, **{"steps": (1, 2), "seed": 0, "precision": "fp32", **own, **options})


def state(model):
    modules = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m))) for m in model.modules()]
    weights = [
        (id(w), w.requires_grad, w.grad is None or w.grad.sum().item(), w.sum().item()) for w in model.parameters()
    ]
    modes = (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch._C._len_torch_function_stack())
    return modules, weights, modes


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_callers_mode_makes_no_difference(make, vit, context):
    x = tiny.images(2, (40, 44))
    with context():
        inside = make(copy.deepcopy(vit))(x.clone())
    assert torch.equal(inside, make(vit)(x))


def test_zero_eps_returns_the_input(make, vit, x):
    attack = make(vit, eps=0)
    assert torch.equal(attack(x), x)
    attack.set_normalization_used(tiny.MEAN, tiny.STD)
    assert torch.equal(attack(tiny.normalize(x)), tiny.normalize(x))


def test_odd_batches(make, vit, x):
    attack = make(vit)
    assert attack(x[:0]).shape == (0, 3, 32, 32)
    assert attack(x[:1]).shape == (1, 3, 32, 32)
    assert torch.equal(attack(x.mT.contiguous().mT), attack(x))
    assert not attack(x.clone().requires_grad_()).requires_grad


def test_rounding_errors_are_accepted(make, vit, x):
    adversarial = make(vit)(x * (1 + 2e-6) - 1e-6)
    assert 0 <= adversarial.min() <= adversarial.max() <= 1


def test_normalised_batch_names_the_method(make, vit, x):
    with pytest.raises(ValueError, match="set_normalization_used"):
        make(vit)(tiny.normalize(x))


@needs_gradient
@pytest.mark.parametrize("first_bad_pass", [0, 2])
def test_nan_gradient_is_an_error(make, vit, x, first_bad_pass):
    passes = []

    def spoil(_module, _inputs, output):
        if output.requires_grad:
            passes.append(None)
            return output * (torch.nan if len(passes) > first_bad_pass else 1)

    vit.blocks[0].register_forward_hook(spoil)
    with pytest.raises(RuntimeError, match="NaN"):
        make(vit)(x)


class UnderNoGrad(nn.Sequential):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(tiny.normalize(x))


class Quantising(nn.Sequential):
    def forward(self, x):
        return super().forward(tiny.normalize((x * 256).round() / 256))


@needs_gradient
@pytest.mark.parametrize(("wrapper", "message"), [(UnderNoGrad, "No gradient"), (Quantising, "zero everywhere")])
def test_missing_gradient_is_an_error(make, vit, x, wrapper, message):
    with pytest.raises(RuntimeError, match=message):
        make(wrapper(vit))(x)


@needs_gradient
def test_fp16_gradients_do_not_underflow(make, vit, x):
    # Massive activations, as in real ViTs, make the final norm shrink every gradient below fp16's range.
    vit.blocks[-1].register_forward_hook(lambda _m, _i, output: output + 1e5 * torch.arange(32.0).cos())
    vit.norm.register_forward_hook(lambda _m, _i, output: output - output[:, -1:].detach() + 1)
    signs = [(make(vit, steps=1, precision=p, alpha=8 / 255, eps=4 / 255)(x) - x).sign() for p in ("fp16", "fp32")]
    assert (signs[0] == signs[1]).float().mean() > 0.8


@needs_gradient
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("failing_pass", [1, 2, 3])
def test_interruption_leaves_nothing_behind(make, vit, x, error, failing_pass):
    attack = make(vit.train(), precision="bf16")
    attack.set_normalization_used(tiny.MEAN, tiny.STD)
    expected, before, passes = attack(tiny.normalize(x)), state(vit), []

    def interrupt(*_):
        passes.append(None)
        if len(passes) == failing_pass:
            raise error

    with vit.blocks[2].attn.proj.register_forward_hook(interrupt), pytest.raises(error):
        attack(tiny.normalize(x))
    assert state(vit) == before
    assert torch.equal(attack(tiny.normalize(x)), expected)


def test_model_in_training_is_left_as_found(make, x):
    vit = tiny.vit(drop_path_rate=0.5, proj_drop_rate=0.5)
    expected = make(vit)(x)
    vit.train().blocks[1].eval().requires_grad_(False)
    vit.blocks[0](torch.rand(1, 4, 32)).sum().backward()
    before = state(vit)
    assert torch.equal(make(vit)(x), expected)
    assert state(vit) == before


@needs_gradient
def test_next_call_attacks_the_trained_weights(make, vit, x):
    attack = make(vit, precision="bf16")
    before = attack(x)
    tiny.lively(vit, seed=7)
    assert not torch.equal(attack(x), before)
    assert torch.equal(attack(x), make(tiny.vit(seed=7), precision="bf16")(x))


def test_seed_repeats_per_image_and_spares_the_global_generator(make, vit):
    x, generator = tiny.images(3), torch.get_rng_state()
    together = make(vit)(x)
    assert torch.equal(torch.get_rng_state(), generator)
    assert ((make(vit, batch_size=1)(x.flip(0)).flip(0) - together).abs() < 1e-4).float().mean() > 0.99
    assert not torch.equal(make(vit, seed=1)(x), together)


def test_no_seed_follows_the_global_generator(make, vit, x):
    attack = make(vit, seed=None)
    torch.manual_seed(3)
    first, second = attack(x), attack(x)
    torch.manual_seed(3)
    assert torch.equal(attack(x), first)
    assert not torch.equal(first, second)


@needs_gradient
@pytest.mark.parametrize("capacity", [0, 2])
def test_batch_backs_off_when_memory_runs_out(make, vit, capacity):
    x = tiny.images(5)
    expected = make(vit, batch_size=2)(x)

    def limit(_module, inputs):
        if len(inputs[0]) > capacity:
            raise torch.OutOfMemoryError

    vit.blocks[0].register_forward_pre_hook(limit)
    with contextlib.nullcontext() if capacity else pytest.raises(torch.OutOfMemoryError):
        assert torch.equal(make(vit)(x), expected)


def test_a_halved_batch_is_remembered(vit):
    attack, sizes = VEAttack(vit, steps=1), []

    def limit(_module, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > 2:
            raise torch.OutOfMemoryError

    vit.blocks[0].register_forward_pre_hook(limit)
    attack(tiny.images(8))
    assert sizes[:3] == [8, 4, 2]
    sizes.clear()
    attack(tiny.images(8))
    assert set(sizes) == {2}
