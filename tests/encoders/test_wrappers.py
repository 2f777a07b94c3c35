import pytest
import timm
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchvision.transforms import Normalize, Resize

from paattack_plugin import AttackVLM, Encoder, PAAttack, VEAttack
from tests import tiny


class Holder(nn.Module):
    def __init__(self, vit):
        super().__init__()
        self.backbone = vit

    def forward(self, x):
        return self.backbone.forward_features(tiny.normalize(x)).mean(1)


def normalized(vit):
    return nn.Sequential(Normalize(tiny.MEAN, tiny.STD), vit)


def already_compiled(vit):
    compiled = torch.compile(vit, backend="eager")
    compiled(tiny.images())
    return compiled


def checkpointed(vit):
    vit.set_grad_checkpointing()
    return vit


def attack(model, prototypes):
    return PAAttack(model, prototypes, steps=(2, 2), seed=0, precision="fp32")


@pytest.mark.parametrize(
    "wrap",
    [
        normalized,
        Holder,
        nn.DataParallel,
        already_compiled,
        checkpointed,
        lambda vit: nn.DataParallel(normalized(vit)),
        lambda vit: normalized(nn.DataParallel(vit)),
        lambda vit: normalized(already_compiled(vit)),
    ],
)
@pytest.mark.parametrize("size", [(32, 32), (50, 40)])
def test_wrapped_model_gives_the_bare_models_attack(wrap, size, vit, prototypes):
    x = tiny.images(2, size)
    expected, embedding = attack(vit, prototypes)(x), Encoder(vit).embedding(x)
    wrapped = wrap(vit)
    assert attack(wrapped, prototypes).model is wrapped
    assert torch.equal(attack(wrapped, prototypes)(x), expected)
    torch.testing.assert_close(Encoder(wrapped).embedding(x), embedding)


def test_distributed_data_parallel_still_trains_afterwards(vit, prototypes, x, tmp_path):
    expected = attack(vit, prototypes)(x)
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(vit)
        for model in (parallel, normalized(parallel)):
            adversarial = attack(model, prototypes)(x)
            assert torch.equal(adversarial, expected)
            model(adversarial).sum().backward()
        assert vit.blocks[0].attn.qkv.weight.grad.any()
    finally:
        dist.destroy_process_group()


def test_adversarial_training_under_fsdp2_takes_the_unsharded_models_steps(prototypes, x, tmp_path):
    def train(model):
        optimizer, encoder, seen = torch.optim.SGD(model.parameters(), 0.1), Encoder(model), []
        for loss in (
            lambda images: model(images).square().mean(),
            lambda images: encoder.tokens(images).sin().mean(),
        ) * 2:
            seen.append(attack(model, prototypes)(x))
            optimizer.zero_grad()
            loss(seen[-1]).backward()
            optimizer.step()
        return torch.stack(seen), tiny.prototypes(model)

    expected, expected_prototypes = train(tiny.vit())
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        sharded, mesh = tiny.vit(), dist.init_device_mesh("cpu", (1,))
        for module in (*sharded.blocks, sharded):
            fully_shard(module, mesh=mesh)
        seen, built = train(sharded)
    finally:
        dist.destroy_process_group()
    assert ((seen - expected).abs() < 1e-6).float().mean() > 0.99
    assert not torch.equal(seen[1], seen[2])
    torch.testing.assert_close(built.tokens, expected_prototypes.tokens)


def test_a_wrappers_own_resizing_is_used(vit):
    x, resize = tiny.images(2, (16, 20)), Resize((32, 32))
    tokens = Encoder(nn.Sequential(resize, normalized(vit))).tokens(x)
    torch.testing.assert_close(tokens, Encoder(vit).tokens(resize(x)))


def test_wrapper_that_normalises_differently_does_not_fit_the_prototypes(vit, prototypes, x):
    for wrapper in (nn.Sequential(vit), normalized(normalized(vit))):
        with pytest.raises(ValueError, match="normalisation"):
            attack(wrapper, prototypes)(x)


def test_users_hooks_and_adapters_are_attacked(vit, x):
    plain = VEAttack(vit, steps=1, seed=0)
    before = plain(x)
    vit.blocks[1].register_forward_hook(lambda _m, _i, output: output.flip(-1))
    hooked = plain(x)
    vit.blocks[2].mlp = nn.Sequential(vit.blocks[2].mlp, tiny.lively(nn.Linear(32, 32)))
    assert not torch.equal(before, hooked)
    assert not torch.equal(hooked, plain(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: timm.create_model("resnet10t"),
        lambda: timm.create_model("swin_tiny_patch4_window7_224", depths=(1, 1, 1, 1)),
        lambda: hf.BeitModel(hf.BeitConfig(**tiny.SQUARE)),
    ],
)
def test_unsupported_model_is_named_with_the_way_out(make):
    model = make()
    with pytest.raises(TypeError, match=f"{type(model).__name__} is not a supported.*Encoder.custom"):
        Encoder(model)


def test_two_vits_are_ambiguous(vit):
    with pytest.raises(ValueError, match="holds 2 vision transformers"):
        Encoder(nn.ModuleList([vit, tiny.vit()]))


def test_unknown_normalisation_is_asked_for(x):
    attack = AttackVLM(tiny.clip(), steps=1)
    with pytest.raises(ValueError, match=r"mean=.*set_normalization_used"):
        attack(x)
    attack.set_normalization_used(tiny.MEAN, tiny.STD)
    assert not torch.equal(attack(tiny.normalize(x)), tiny.normalize(x))


def test_attention_that_cannot_be_read_is_an_error(vit, x):
    vit.blocks[2] = nn.Identity()
    with pytest.raises(RuntimeError, match="Expected one attention map"):
        Encoder(vit).attention(x)


def test_custom_encoder_matches_the_built_in_one(vit, prototypes, x):
    custom = Encoder.custom(
        vit,
        tokens=lambda model, pixels: model.forward_features(pixels)[:, 1:],
        attention=lambda model, pixels: Encoder(model, mean=0, std=1).attention(pixels),
        size=32,
        grid=4,
        mean=tiny.MEAN,
        std=tiny.STD,
    )
    assert torch.equal(attack(custom, prototypes.tokens)(x), attack(vit, prototypes)(x))
    result = PAAttack(custom, tiny.prototypes(custom), steps=4, precision="bf16").run(x)
    assert (result.objective[:, -1] > result.objective[:, 0]).all()
