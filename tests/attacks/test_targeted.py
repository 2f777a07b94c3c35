import pytest
import torch
import torch.nn.functional as F

from paattack_plugin import AttackVLM, Encoder, VEAttack, WhiteBoxAPGD
from paattack_plugin.runs.attack_batches import CleanTokens, Job, attack_images
from tests import tiny

OPTIONS = {"eps": 48 / 255, "steps": 12, "seed": 0, "precision": "fp32"}


@pytest.mark.parametrize("mode", ["by_label", "least_likely", "random", "by_function", "with a loss"])
def test_apgd_reaches_its_target(mode, vit):
    x, encoder = tiny.images(3), Encoder(vit)
    logits = encoder.logits(x).detach()
    labels, targets = logits.argmax(1), logits.argsort(1)[:, 1]

    def loss(photo, label):
        return F.cross_entropy(vit(tiny.normalize(photo))[0], label)

    attack = WhiteBoxAPGD(vit, loss=loss if mode == "with a loss" else None, **OPTIONS)
    if mode == "least_likely":
        attack.set_mode_targeted_least_likely(2, quiet=True)
    elif mode == "random":
        attack.set_mode_targeted_random(quiet=True)
    elif mode == "by_function":
        attack.set_mode_targeted_by_function(lambda images, labels: targets, quiet=True)
    else:
        attack.set_mode_targeted_by_label(quiet=True)
        labels = targets
    result = attack.run(x, labels.tolist() if mode == "least_likely" else labels)
    if mode == "random":
        assert (encoder.logits(result.images).argmax(1) != labels).all()
        assert (result.objective[:, -1] > result.objective[:, 0]).all()
    else:
        assert torch.equal(encoder.logits(result.images).argmax(1), targets)
    assert attack.settings()["targeted"].startswith("targeted")


@pytest.mark.parametrize(("kind", "features"), [(VEAttack, Encoder.tokens), (AttackVLM, Encoder.embedding)])
def test_encoder_attacks_approach_given_images(kind, features, vit, x):
    attack, targets = kind.fast(vit, **OPTIONS), tiny.images(2, (40, 50), seed=5)
    attack.set_mode_targeted_by_label(quiet=True)

    def distances(images):
        return 1 - F.cosine_similarity(*(features(Encoder(vit), each) for each in (images, targets)), dim=-1)

    moved = attack(x, targets)
    assert distances(moved).mean() < 0.6 * distances(x).mean()
    attack.set_normalization_used(tiny.MEAN, tiny.STD)
    assert (attack(tiny.normalize(x), tiny.normalize(targets)) - tiny.normalize(moved)).abs().mean() < 0.02
    with pytest.raises(ValueError, match="target_images"):
        attack(tiny.normalize(x), torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="knows no classes"):
        attack.set_mode_targeted_random()
    with pytest.raises(ValueError, match="takes tensors"):  # an evaluation would aim it at the right answers
        next(attack_images(attack, [Job("a", tiny.pillow(x[0]), "a")], True, CleanTokens()))
