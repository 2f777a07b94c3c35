"""A call leaves the model bit for bit as it was, whatever its forward pass writes to."""

import contextlib

import peft
import pytest
import torch
from torch import nn

from paattack_plugin import Encoder, MixAttack, Prototypes, VEAttack, WhiteBoxAPGD
from tests import tiny
from tests.encoders.test_contract import open_clip_with_torch_attention
from tests.snapshots import snapshot


def with_lora(model, *targets):
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)
    return peft.get_peft_model(model, config)


def merging_lora():
    """peft adds this adapter to the weights for each pass, and takes it off again."""
    model = open_clip_with_torch_attention()
    return with_lora(model, *(name for name, part in model.named_modules() if type(part) is nn.MultiheadAttention))


def self_writing():
    def decay(module, _):
        module.weight.data.mul_(0.99)
        module.calls = 1

    model = tiny.vit()
    for module in (model.patch_embed.proj, model.blocks[1].norm1, model.blocks[1].mlp.fc1):
        module.register_forward_pre_hook(decay)
    return model


MODELS = {
    "LoRA on MultiheadAttention": merging_lora,
    "LoRA on Linear": lambda: with_lora(tiny.vit(), "qkv", "fc1"),
    "a hook that writes": self_writing,
    "a wrapper's statistics": lambda: nn.Sequential(nn.BatchNorm2d(3), tiny.vit()),
}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", MODELS)
def test_an_attack_changes_nothing(name, precision, fails, x):
    model = MODELS[name]()
    attack = VEAttack(model, steps=2, precision=precision)
    attack.set_model_training_mode(model_training=True, batchnorm_training=True)

    def fail(_module, _inputs, output):
        if fails and output.requires_grad:
            raise KeyboardInterrupt

    Encoder(model).tower.blocks[2].register_forward_hook(fail)
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt) if fails else contextlib.nullcontext():
        attack(x)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("LoRA on MultiheadAttention", lambda model, x: Prototypes.build(model, x, k=1)),
        ("LoRA on MultiheadAttention", lambda model, x: MixAttack(model, steps=1)(x)),
        ("a hook that writes", lambda model, x: WhiteBoxAPGD(model, steps=2)(x, [0, 1])),
        ("a hook that writes", lambda model, x: VEAttack(model, steps=1).save([(x, torch.tensor([0, 1]))])),
    ],
)
def test_nor_does_anything_else_that_runs_the_model(name, call, x):
    model = MODELS[name]()
    before = snapshot(model)
    call(model, x)
    assert snapshot(model) == before


def test_an_adapter_is_attacked_as_its_merged_model(x):
    options = {"steps": 3, "seed": 0, "precision": "fp32"}
    model = merging_lora()
    adapted = VEAttack(model, **options)(x)
    assert ((VEAttack(model.merge_and_unload(), **options)(x) - adapted).abs() < 1e-6).float().mean() > 0.99
