"""PAAttack is Algorithm 1, and the baselines optimise what they say."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from examples.benchmarks.plain_loop import class_attention, mean_objective, plain_pa_attack
from paattack_plugin import AttackVLM, Encoder, MixAttack, PAAttack, SignNoise, VEAttack
from paattack_plugin.attacks import EncoderAttack
from paattack_plugin.attacks.cosine import CosineToTarget, ViewObjective, mean_along, unit
from tests import tiny

EPS = 4 / 255


def agreement(vit, prototypes, x, shared, **only_ours):
    shared = {"steps": (1, 1), "random_start": False, **shared}
    ours = PAAttack(vit, prototypes, EPS, precision="fp32", **{**shared, **only_ours})(x)
    oracle = torch.stack([plain_pa_attack(vit, image, prototypes.tokens, EPS, **shared) for image in x])
    return ((ours - oracle).abs() < 1e-6).float().mean()


def first_point(attack, x):
    """The images at which the first gradient is taken."""
    fed = []
    with attack.model.patch_embed.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0])):
        attack(x)
    return attack.encoder.normalization.undo(next(pixels for pixels in fed if pixels.requires_grad).detach())


SHARP = {"temperature": 1 / 200, "alpha": 4 / 255}


@pytest.mark.parametrize("shared", [{}, SHARP, {"guidance_weight": 0.3}, {"steps": (1, 1, 1), **SHARP}])
def test_takes_the_same_steps_as_the_plain_loop(vit, prototypes, shared):
    assert agreement(vit, prototypes, tiny.images(4), shared) > 0.999


@pytest.mark.parametrize(
    "mistake", [{"token_weights": "uniform"}, {"steps": (2,)}, {"selection": "nearest"}, {"attention_layer": 1}]
)
def test_the_comparison_notices_a_wrong_method(vit, prototypes, mistake):
    assert agreement(vit, prototypes, tiny.images(4), SHARP, **mistake) < 0.99


def test_defaults_are_the_papers(vit, prototypes):
    attack = PAAttack(vit, prototypes)
    assert (attack.eps, attack.alpha, attack.steps, attack.random_start) == (4 / 255, 1 / 255, (50, 100), True)
    assert attack.step_rule is None
    assert (VEAttack(vit).steps, VEAttack(vit).alpha) == (100, 1 / 255)


def test_one_number_of_steps_is_a_total(vit, prototypes):
    assert PAAttack.fast(vit, prototypes, steps=48).stage_steps == (16, 32)
    assert [PAAttack(vit, prototypes, steps=total).stage_steps for total in (1, 2)] == [(1,), (1, 1)]
    assert PAAttack(vit, prototypes, steps=150).stage_steps == (50, 100)
    assert PAAttack(vit, prototypes, steps=(6,)).stage_steps == VEAttack(vit, steps=6).stage_steps == (6,)


def test_stage_one_is_weighted_by_the_clean_image_despite_the_random_start(vit, prototypes, x):
    result = PAAttack(vit, prototypes, steps=(2, 1), precision="fp32").run(x)
    expected = torch.stack([(class_attention(vit, image) * 20).softmax(0) for image in x])
    torch.testing.assert_close(result.stage_weights[:, 0], expected)
    assert result.objective.shape == (2, 3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.images = x


def test_norm_weights_without_a_class_token(x):
    encoder = Encoder(tiny.vit(class_token=False, global_pool="avg"))
    prototypes, options = tiny.prototypes(encoder), {"precision": "fp32", "seed": 0}
    after_stage_one = PAAttack(encoder, prototypes, steps=(2,), **options)(x)
    weights = PAAttack(encoder, prototypes, steps=(2, 1), **options).run(x).stage_weights
    for stage, images in enumerate((x, after_stage_one)):
        norms = encoder.tokens(images).norm(dim=-1)
        norms = norms - norms.amin(1, keepdim=True)
        torch.testing.assert_close(weights[:, stage], (norms / norms.amax(1, keepdim=True) / 2).softmax(1))


def test_each_image_gets_its_own_prototype(vit):
    x = tiny.images(3)
    opposite = -Encoder(vit).tokens(x).detach()
    assert PAAttack(vit, opposite[[2, 0, 1]], steps=1).run(x).prototype_indices.tolist() == [1, 2, 0]


@pytest.mark.parametrize("make", [PAAttack, PAAttack.fast, PAAttack.strong])
def test_later_stages_stay_around_the_original_and_beat_noise(make, vit, prototypes, x):
    attack = make(vit, prototypes, eps=2 / 255, steps=(6, 6, 6), seed=0)
    fed = []  # what the loop tries, before the base class's last clamp
    with vit.patch_embed.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].detach())):
        attack(x)
    assert 1.9 / 255 < (attack.encoder.normalization.undo(torch.stack(fed)) - x).abs().max() <= 2.001 / 255
    clean, noisy, attacked = (
        mean_objective(vit, x, images, prototypes.tokens) for images in (x, SignNoise(vit, 2 / 255)(x), attack(x))
    )
    assert attacked - clean > max(5 * abs(noisy - clean), 0.01)


def test_random_start_fills_the_ball(vit, prototypes):
    x = torch.full((1, 3, 32, 32), 0.5)
    start = (first_point(PAAttack(vit, prototypes, steps=1), x) - x) / EPS
    assert start.min() < -0.99 < 0.99 < start.max()
    assert start.abs().mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(("attack", "features"), [(VEAttack, Encoder.tokens), (AttackVLM, Encoder.embedding)])
def test_baselines_step_down_their_cosine(attack, features, vit, x):
    options = {"steps": 1, "seed": 0, "precision": "fp32"}
    start = first_point(attack(vit, **options), x).requires_grad_()
    cosine = F.cosine_similarity(features(Encoder(vit), start), features(Encoder(vit), x).detach(), dim=-1)
    step = -torch.autograd.grad(cosine.sum(), start)[0].sign() / 255
    expected = (start + step).clamp(x - EPS, x + EPS).clamp(0, 1)
    assert ((attack(vit, **options)(x) - expected).abs() < 1e-6).float().mean() > 0.995


@pytest.mark.parametrize("family", ["transformers", "open_clip", "given"])
def test_mix_lowers_the_cross_entropy_of_its_first_word(family, x):
    words = ["dog", "red grass", "cat"]
    if family == "open_clip":
        import open_clip

        encoder, options = Encoder(tiny.open_clip_model()), {"words": words}
        text = encoder.model.encode_text(open_clip.tokenize(words))
    else:
        encoder = Encoder(tiny.clip(), mean=tiny.MEAN, std=tiny.STD)
        tokens = tiny.tokenizer()(words, padding=True, return_tensors="pt")
        text = encoder.model.text_projection(encoder.model.text_model(**tokens).pooler_output)
        options = {"text_embeddings": text} if family == "given" else {"words": words, "tokenizer": tiny.tokenizer()}
    result = MixAttack(encoder, steps=5, random_start=False, precision="fp32", **options).run(x)
    cosines = (F.normalize(encoder.embedding(images)) @ F.normalize(text).T for images in (x, result.images))
    before, after = (F.cross_entropy(each, torch.tensor([0, 0]), reduction="none") for each in cosines)
    torch.testing.assert_close(result.objective[:, 0], -before)
    assert (after < before - 0.003).all()


def test_mix_needs_text(vit, x):
    with pytest.raises(ValueError, match=r"no text tower.*text_embeddings"):
        MixAttack(vit)
    with pytest.raises(ValueError, match="7 values"):
        MixAttack(vit, text_embeddings=torch.ones(7))(x)


def test_sign_noise_is_plus_or_minus_eps(vit):
    x = torch.full((1, 3, 32, 32), 0.5)
    change = SignNoise(vit, EPS)(x) - x
    torch.testing.assert_close(change.abs(), torch.full_like(x, EPS))
    assert change.sign().mean().abs() < 0.1


@pytest.mark.pretrained
def test_fast_beats_the_papers_rule_in_the_same_steps():
    import skimage.data

    from paattack_plugin import Prototypes, load_model

    vit = load_model("timm:vit_small_patch16_224.augreg_in21k_ft_in1k")
    x = torch.from_numpy(skimage.data.chelsea()[:224, 100:324]).permute(2, 0, 1)[None] / 255
    prototypes = Prototypes.synthetic(vit, k=3, count=12)
    fast = PAAttack.fast(vit, prototypes, seed=0)
    attacks = (fast, PAAttack(vit, prototypes, steps=fast.steps, seed=0))
    ours, papers = (mean_objective(vit, x, attack(x), prototypes.tokens) for attack in attacks)
    assert ours > papers + 0.1


@pytest.mark.parametrize("by_view", [True, False])
def test_an_attack_of_your_own_needs_only_its_objective(by_view, vit, x):
    class GreyAttack(EncoderAttack):
        def objective(self, encoder, clean):
            if by_view:
                return ViewObjective(encoder.view_layers, mean_along, unit(encoder.view_layers(clean * 0 + 0.5)))
            return CosineToTarget(encoder.tokens, unit(encoder.tokens(clean * 0 + 0.5)))

    grey, before, after = map(Encoder(vit).tokens, (x * 0 + 0.5, x, GreyAttack.fast(vit)(x)))
    assert (F.cosine_similarity(after, grey, dim=-1).mean(1) > F.cosine_similarity(before, grey, dim=-1).mean(1)).all()
