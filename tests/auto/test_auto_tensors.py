"""As a torchattacks attack."""

from dataclasses import replace

import pytest
import torch
import torchattacks
from torch import nn
from torchvision.transforms import Normalize

from paattack_plugin import Encoder
from paattack_plugin.evaluation import Captions
from paattack_plugin.evaluation.auto import WhiteBoxAuto
from paattack_plugin.evaluation.tasks import Question
from paattack_plugin.evaluation.victims import TransformersVictim
from tests import annotations, tiny
from tests.tiny_vlms import shared
from tests.victims.test_classifiers import transformers_case

X = tiny.images(3)
OTHER = {"mean": (0.1, 0.9, 0.3), "std": (0.2, 0.3, 0.1)}


def wrapped(model, mean=tiny.MEAN, std=tiny.STD):
    return nn.Sequential(Normalize(mean, std), model)


def classes(model, x):
    output = model(x)
    return getattr(output, "logits", output).argmax(1)


@pytest.mark.parametrize("form", ["bare", "wrapped", "encoder", "stated", "transformers", "wrapped transformers"])
def test_a_classifier_is_broken_on_its_own_tensors(form):
    model, processor = transformers_case()[:2] if "transformers" in form else (tiny.vit(), None)
    deployed = wrapped(model, **(OTHER if form == "stated" else {}))
    given = {"bare": model, "encoder": Encoder(model, processor=processor)}.get(form, deployed)
    if form in ("stated", "transformers"):
        given = Encoder(model, processor=processor, **({} if processor else OTHER))
    labels = classes(deployed, X)
    found = WhiteBoxAuto(given, 32 / 255, seed=0)(X, labels)
    assert (classes(deployed, found) != labels).all() and (found - X).abs().max() <= 32 / 255
    torch.testing.assert_close(found * 255, (found * 255).round())


def test_under_one_level_it_keeps_floats(vit):
    model, x = wrapped(vit), X[:1]
    top, second = model(x)[0].topk(2).indices
    vit.head.bias.data[second] += model(x)[0, top] - model(x)[0, second] - 0.01
    found = WhiteBoxAuto(model, 0.3 / 255, seed=0, precision="fp32", steps=2)(x, top[None])
    assert classes(model, found) != top and 0 < (found - x).abs().max() <= 0.3 / 255
    with pytest.raises(ValueError, match="under one 8-bit level"):
        WhiteBoxAuto(model, 0.3 / 255, defence="jpeg:75")(x, top[None])
    with pytest.raises(ValueError, match="under one 8-bit level"):
        WhiteBoxAuto(model, 0.3 / 255).attack_questions([])


def test_declared_normalisation_multi_attack_and_save(vit, tmp_path):
    attack, inputs = WhiteBoxAuto(vit, 32 / 255, seed=0), tiny.normalize(X, **OTHER)
    attack.set_normalization_used(**OTHER)
    labels = classes(vit, inputs)
    found = attack(inputs, labels)
    assert (classes(vit, found) != labels).all()
    assert ((found - inputs) * torch.tensor(OTHER["std"]).view(3, 1, 1)).abs().max() <= 32 / 255 + 1e-6

    model = wrapped(vit)
    attack, labels = WhiteBoxAuto(model, 32 / 255, seed=0), classes(model, X)
    found = torchattacks.MultiAttack([attack, torchattacks.VANILA(model)])(X, labels)
    assert attack.save([(X, labels)], tmp_path / "saved.pt", False, True, save_type="int")[0] == 0
    assert torch.equal(torch.load(tmp_path / "saved.pt")["adv_inputs"], (found * 255).round().byte())


def test_a_language_model_takes_a_question_for_each_image(tmp_path):
    victim, images = TransformersVictim(*shared("llava")), [tiny.pillow(x) for x in X[:2]]
    asked = [Question("", "what ?", ("?",))] * 2
    before = victim.answer(images, asked, 10)
    attack = WhiteBoxAuto(victim, 16 / 255, seed=0)
    found = attack(X[:2], [replace(each, references=(answer,)) for each, answer in zip(asked, before, strict=True)])
    assert all(map(str.__ne__, before, victim.answer([tiny.pillow(x) for x in found], asked, 10)))
    assert (found - X[:2]).abs().max() <= 16 / 255
    task = Captions(*annotations.captions(tmp_path))
    assert attack(X[:1], [(task, task.questions[0])]).shape == X[:1].shape
    with pytest.raises(ValueError, match="give the label as"):
        attack(X[:1], task.questions[:1])
    with pytest.raises(TypeError, match="no classes of its own"):
        attack(X[:1], [0])


@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [(X, None, "one label for each"), (X, [0, 1, 5], "from 0 to 4"), (X * 255, [0, 1, 2], r"lie in \[0, 1\]")],
)
def test_bad_input_is_refused(vit, x, labels, message):
    with pytest.raises(ValueError, match=message):
        WhiteBoxAuto(vit)(x, labels)
