"""Each of these fails if the attack's particular idea is taken out."""

from pathlib import Path

import open_clip
import pytest
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans

from paattack_plugin import CentroidAttack, Encoder, MAttack, Prototypes, VTAttack
from paattack_plugin.attacks import centroid
from paattack_plugin.attacks.vt import cluster_centres
from paattack_plugin.encoders import Session
from tests import tiny
from tests.tiny_vlms import VLMS

EXACT = {"random_start": False, "precision": "fp32", "seed": 0}


def test_vt_attack_adds_its_three_aims():
    encoder, x, captions = Encoder(tiny.open_clip_model()), tiny.images(2), ["a dog", "two red cats"]
    tokens, text = encoder.tokens(x).detach(), encoder.model.encode_text(open_clip.tokenize(captions))
    centres = torch.stack([cluster_centres(each, 3) for each in tokens])
    moved = VTAttack(encoder, steps=1, clusters=3, **EXACT)(x, captions)
    features, relations = (F.cosine_similarity(encoder.tokens(moved), t, dim=-1).mean(1) for t in (tokens, centres))
    meaning = F.cosine_similarity(encoder.embedding(moved), text)
    objective = VTAttack(encoder, steps=4, clusters=3, **EXACT).run(x, captions).objective
    torch.testing.assert_close(objective[:, 1], -features - relations - meaning)
    assert (objective.diff() > 0).all()


@pytest.mark.parametrize("layer", [None, -2])
def test_tokens_and_embedding_from_one_pass_have_the_gradient_of_two(layer, x):
    encoder, x = Encoder(tiny.open_clip_model(), layer), x.clone().requires_grad_()
    apart = torch.cat([encoder.tokens(x).flatten(1), encoder.embedding(x)], 1)
    calls = []
    with encoder.tower.blocks[0].mlp.register_forward_hook(lambda *_: calls.append(None)):
        together = Session(encoder).view_layers_and_embeddings(x)
    assert len(calls) == 1
    torch.testing.assert_close(together, apart)
    gradients = (torch.autograd.grad(features.sin().sum(), x)[0] for features in (together, apart))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_vt_attacks_centres_are_those_of_k_means():
    tokens = 5 * torch.randn(3, 8)[torch.arange(30) % 3] + torch.randn(30, 8)
    found = KMeans(3, n_init=5, random_state=0).fit(tokens.numpy())
    torch.testing.assert_close(cluster_centres(tokens, 3), torch.from_numpy(found.cluster_centers_[found.labels_]))


def test_vt_attack_needs_a_text_tower_and_captions(vit, x):
    with pytest.raises(ValueError, match="no text tower"):
        VTAttack(vit)
    with pytest.raises(TypeError, match="caption"):
        VTAttack(tiny.open_clip_model())(x, torch.tensor([0, 1]))


def test_m_attack_draws_every_surrogate_toward_the_target():
    models, x, target = [tiny.vit(seed=0), tiny.vit(seed=1)], tiny.images(1), tiny.images(1, (40, 50), seed=7)

    def gains(attack):
        moved = attack(x)
        cosines = [[F.cosine_similarity(*map(Encoder(m).embedding, (i, target))) for i in (moved, x)] for m in models]
        return [(after - before).item() for after, before in cosines]

    both, first = (gains(MAttack(each, target=target[0], steps=40, **EXACT)) for each in (models, models[0]))
    assert min(both) > 0.01
    assert both[1] > first[1] + 0.005


def test_m_attack_steps_on_a_new_crop_of_half_to_nine_tenths_of_the_image(vit):
    x = torch.full((1, 3, 64, 64), 0.5) + torch.rand(1, 3, 64, 64) / 4
    encoder = Encoder.custom(vit, tokens=lambda m, p: m.forward_features(p)[:, 1:], size=32, grid=4, mean=0.5, std=0.2)
    options = {**EXACT, "target": tiny.images(1)[0]}
    areas = [(MAttack(encoder, steps=1, **{**options, "seed": seed})(x) != x).float().mean() for seed in range(8)]
    assert 0.48 < min(areas) < max(areas) - 0.1 < 0.82
    assert (MAttack(encoder, steps=9, **options)(x) != x).float().mean() > areas[0]
    with pytest.raises(ValueError, match="targeted"):
        MAttack(vit)
    with pytest.raises(ValueError, match="target must be one"):
        MAttack(vit, target=x)


def test_centroid_attack_lowers_each_local_centroids_best_match_among_the_tokens(vit, x):
    encoder, guidance = Encoder(vit), tiny.images(8, seed=99)
    prototypes = tiny.prototypes(vit)
    assert len(set(torch.tensor([image.cluster for image in prototypes.guidance]).bincount().tolist())) > 1
    mu = F.normalize(encoder.tokens(guidance), dim=-1).mean((0, 1))
    moved = CentroidAttack(vit, prototypes, steps=1, **EXACT)(x)
    clean, now = (F.normalize(F.normalize(encoder.tokens(each), dim=-1) - mu, dim=-1) for each in (x, moved))
    expected = []
    for t, moved_t in zip(clean, now, strict=True):
        likeness = [[torch.exp((one @ other - 1) / 0.2) for other in t] for one in t]
        sums = [sum(share * t[j] for j, share in enumerate(row) if j != i) for i, row in enumerate(likeness)]
        matches = [0.12 * torch.logsumexp(moved_t @ (each / each.norm()) / 0.12, 0) for each in sums]
        weights = [1 / sum(row) for row in likeness]
        expected.append(-sum(w * match for w, match in zip(weights, matches, strict=True)) / sum(weights))
    objective = CentroidAttack(vit, prototypes, steps=3, **EXACT).run(x).objective
    torch.testing.assert_close(objective[:, 1], torch.stack(expected))
    assert (objective.diff() > 0).all()


@pytest.mark.parametrize("side", [1, 16, 17, 24, 32, 128])
def test_centroids_are_bounded_and_spread_over_the_whole_view(side):
    chosen = centroid.anchors(side * side, torch.device("cpu"))
    assert len(chosen.unique()) == len(chosen) == min(side * side, 256)
    assert len((chosen // side).unique()) == side and len((chosen % side).unique()) > 0.8 * side
    centroids, weights = centroid.local_centroids(F.normalize(torch.randn(2, 3, side * side, 8), dim=-1))
    torch.testing.assert_close(centroids.norm(dim=-1), torch.ones(2, 3, len(chosen)))
    torch.testing.assert_close(weights.sum(-1), torch.ones(2, 3))


@pytest.mark.parametrize("name", ["llava_next", "qwen3_vl"])
def test_centroid_attack_serves_tiles_pooled_prototypes_and_inner_layers(name):
    model, processor = VLMS[name]()
    encoder, x = Encoder(model, processor=processor), tiny.images(2, (45, 70))
    attack = CentroidAttack.fast(encoder, Prototypes.synthetic(encoder, 2, 4), 16 / 255, steps=6, seed=0)
    together = attack.run(x).objective
    assert (together[:, -1] > together[:, 0] + 0.02).all()
    attack.batch_size = 1
    torch.testing.assert_close(attack.run(x[1:]).objective[0, 0], together[1, 0], atol=0.01, rtol=0)


def test_centroid_attack_takes_a_version_1_file(vit, x):
    attack = CentroidAttack.fast(vit, Path(__file__).parents[1] / "prototypes/version_1.safetensors", seed=0)
    objective = attack.run(x).objective
    assert (objective[:, -1] > objective[:, 0] + 0.1).all()
