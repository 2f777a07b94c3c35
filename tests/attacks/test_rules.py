"""The step rules, against their definitions and on objectives whose optimum is known."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchattacks
import transformers as hf
from torch import nn
from torchvision.transforms import Normalize

from paattack_plugin import Encoder, VEAttack, WhiteBoxAPGD, bands
from paattack_plugin.evaluation.tasks import Question
from paattack_plugin.evaluation.victims import ClassifierVictim
from paattack_plugin.optimization import ApgdRule, MomentumRule, Objective, ascend
from paattack_plugin.optimization.rules import Course
from tests import tiny

EPS = 4 / 255


def course(x, alpha, steps, eps=EPS):
    return Course(x, eps, alpha, steps)


@pytest.mark.parametrize("band", [1, 2**18])
def test_the_momentum_rule_is_the_documented_one(band, monkeypatch):
    monkeypatch.setitem(bands._VALUES_PER_BAND, "cpu", band)
    x, gradients = tiny.images(2, (32, 40)), torch.randn(5, 2, 3, 32, 40) * torch.linspace(0.01, 5, 40)
    box = course(x, alpha=1.9 * math.sqrt(4) / 255, steps=5)
    assert MomentumRule().default_alpha(EPS) == pytest.approx(box.alpha)
    walk, position, velocity = MomentumRule().walk(x.clone(), box), x, 0
    lower, upper = (x - EPS).clamp(0, 1), (x + EPS).clamp(0, 1)
    for step, gradient in enumerate(gradients):
        walk.step(step, None, gradient.clone())
        for top in (0, 16):
            for left in (0, 16, 32):
                square = gradient[:, :, top : top + 16, left : left + 16]
                square /= square.abs().mean((1, 2, 3), keepdim=True)
        momentum = 0.4 + 0.4 * step / 5
        velocity = momentum * velocity + (1 - momentum) * gradient
        relative = velocity.abs() / velocity.abs().mean((1, 2, 3), keepdim=True)
        size = box.alpha * ((1 + math.cos(math.pi * step / 5)) / 2) ** 0.6
        position = (position + size * velocity.sign() * relative**0.7).clamp(lower - EPS / 4, upper + EPS / 4)
        torch.testing.assert_close(walk.images, position.clamp(lower, upper), atol=1e-6, rtol=0)


def test_strong_comes_nearer_a_known_optimum_than_the_default():
    """The token turns from the clean one by an angle that peaks at pi, at `best`, where the objective is 1."""
    x = torch.full((1, 3, 16, 16), 0.5)
    best = x + EPS * (1.6 * torch.rand_like(x) - 0.8)

    def tokens(_model, pixels):
        distance = (pixels - best).square().mean((1, 2, 3)) / (x - best).square().mean()
        angle = math.pi / (1 + distance.sqrt()) * (pixels != x).any()
        return torch.stack([angle.cos(), angle.sin()], 1)[:, None]

    encoder = Encoder.custom(nn.Linear(1, 1), tokens=tokens, size=16, grid=1, mean=0, std=1)
    options = {"eps": EPS, "steps": 150, "random_start": True, "seed": 0, "precision": "fp32"}
    default, strong = (-encoder.tokens(make(encoder, **options)(x))[0, 0, 0] for make in (VEAttack, VEAttack.strong))
    assert default < 0.9 < 0.99 < strong <= 1


class CrossEntropy(Objective):
    def __init__(self, model, labels):
        self.model, self.labels = model, labels

    def __call__(self, images):
        return F.cross_entropy(self.model(images), self.labels, reduction="none")


@pytest.mark.parametrize("steps", [10, 40])
def test_apgd_takes_torchattacks_steps(vit, steps):
    model, x = nn.Sequential(Normalize(tiny.MEAN, tiny.STD), vit).double(), tiny.images(4).double()
    labels, fed = model(x).argmax(1), []
    with model.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].detach().clone())):
        best, _, loss, _ = torchattacks.APGD(model, eps=16 / 255, steps=steps).attack_single_run(x, labels)
    objective = CrossEntropy(model, labels)
    walk = ApgdRule().walk(fed[0], course(x, ApgdRule().default_alpha(16 / 255), steps, 16 / 255))
    ours = ascend(objective, [walk], [steps], lambda: None).stacks[0]
    assert ((ours - best).abs() < 1e-6).float().mean() > 0.99
    torch.testing.assert_close(objective(ours), loss, atol=1e-3, rtol=0)


def test_white_box_apgd_fools_a_classifier_that_an_encoder_attack_does_not(vit):
    x = tiny.images(6)
    labels = vit(tiny.normalize(x)).argmax(1)

    def loss(attack):
        return F.cross_entropy(vit(tiny.normalize(attack(x, labels))), labels, reduction="none")

    assert (loss(WhiteBoxAPGD(vit, steps=10, seed=0)) > loss(VEAttack.fast(vit, steps=10, seed=0))).all()
    with pytest.raises(ValueError, match="one label for each image"):
        WhiteBoxAPGD(vit)(x)
    with pytest.raises(ValueError, match="class indices"):
        WhiteBoxAPGD(vit)(x, [-100] * len(x))  # which torch would pass over
    with pytest.raises(ValueError, match="no classifier"):
        WhiteBoxAPGD(tiny.vit(num_classes=0))(x, labels)


@pytest.mark.parametrize("with_victim", [False, True])
def test_apgd_under_half_a_level_moves_a_transformers_classifier(with_victim):
    model = tiny.lively(hf.ViTForImageClassification(hf.ViTConfig(**tiny.SQUARE)))
    processor, x = hf.ViTImageProcessor(size={"height": 32, "width": 32}), tiny.images(2, (40, 50))
    labels = [[Question("a", "", ("LABEL_0",), options=("LABEL_0", "LABEL_1"))]] * 2 if with_victim else [0, 0]
    loss = ClassifierVictim(model, processor).loss if with_victim else None
    attack = WhiteBoxAPGD(Encoder(model, processor=processor), 0.4 / 255, loss=loss, steps=4, precision="fp32")
    objective = attack.run(x, labels).objective
    assert (objective[:, -1] > objective[:, 0] + 1e-3).all()


def test_apgd_copies_a_victims_weights_once(vit, x):
    classes, weights = tuple("abcde"), []
    vit.head.register_forward_pre_hook(lambda head, _: weights.append(head.weight))
    attack = WhiteBoxAPGD(vit, loss=ClassifierVictim(vit, labels=classes).loss, steps=3)
    attack(x, [[Question("a", "", ("b",), options=classes)]] * 2)
    assert len(weights) >= 8
    assert len({weight.data_ptr() for weight in weights} - {vit.head.weight.data_ptr()}) == 1
