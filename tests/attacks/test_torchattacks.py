import math

import pytest
import torch
import torchattacks
from torch import nn
from torch.utils.data import DataLoader
from torchattacks.attack import Attack

from paattack_plugin import Encoder, PAAttack, VEAttack
from tests import tiny


@pytest.fixture
def attack(vit, prototypes):
    return PAAttack(vit, prototypes, steps=(3, 3), seed=0, precision="fp32")


def test_is_an_attack_that_ignores_labels(attack, vit, x):
    assert isinstance(attack, Attack)
    assert attack.model is vit
    assert torch.equal(attack(x), attack(x, torch.tensor([1, 2])))
    assert torch.equal(attack(x), attack(x, ["a caption", "another"]))
    assert repr(attack).startswith("PAAttack(")
    assert "eps=" in repr(attack)
    assert "tensor" not in repr(attack)


@pytest.mark.parametrize("wrap", [lambda vit: vit, nn.Sequential])
def test_set_normalization_used_normalises_exactly_once(wrap, attack, vit, prototypes, x):
    expected = tiny.normalize(attack(x))
    vit.pretrained_cfg |= {"mean": (0, 0, 0), "std": (1, 1, 1)}  # outranked
    attack.set_model(wrap(vit))
    attack.set_normalization_used(tiny.MEAN, tiny.STD)
    assert ((attack(tiny.normalize(x)) - expected).abs() < 1e-5).float().mean() > 0.99


def test_set_model_training_mode(x):
    vit = tiny.vit(proj_drop_rate=0.2)
    attack, modes, generator = VEAttack(vit, steps=1, seed=0), set(), torch.get_rng_state()
    block = vit.blocks[0]
    block.register_forward_pre_hook(lambda *_: modes.add((block.training, block.attn.proj_drop.training)))
    for options, expected in [({}, (False, False)), ({"model_training": True}, (True, False))]:
        attack.set_model_training_mode(**options)
        attack(x)
        assert modes.pop() == expected
    attack.set_model_training_mode(model_training=True, dropout_training=True)
    assert torch.equal(attack(x), attack(x))
    assert modes == {(True, True)}
    assert torch.equal(torch.get_rng_state(), generator)
    assert not vit.training


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_model_moved_to_another_dtype(attack, vit, x, dtype):
    expected = attack(x)
    vit.to(dtype)
    assert ((attack(x) - expected).abs() < 1e-6).float().mean() > 0.9


def test_device_follows_the_model(attack, vit):
    vit.to("meta")
    assert attack.encoder.device.type == "meta"


def test_an_encoder_stands_in_for_the_model(vit, capsys):
    attack = VEAttack(Encoder(vit, feature_layer=2))
    assert (attack.model, attack.device, attack.encoder.feature_layer) == (vit, torch.device("cpu"), 2)
    assert capsys.readouterr().out == ""


def test_targeted_modes_are_refused(attack):
    for set_mode in (attack.set_mode_targeted_random, attack.set_mode_targeted_by_label):
        with pytest.raises(ValueError, match="Targeted mode is not supported"):
            set_mode()


def test_multi_attack(attack, vit):
    x = tiny.normalize(tiny.images(6))
    labels = vit(x).argmax(1)
    attack.eps = eps = 24 / 255
    multi = torchattacks.MultiAttack([attack, torchattacks.PGD(vit, eps=eps, steps=20)])
    multi.set_normalization_used(tiny.MEAN, tiny.STD)
    adversarial = multi(x, labels)
    assert ((adversarial - x) * torch.tensor(tiny.STD).view(3, 1, 1)).abs().max() <= eps + 1e-6
    assert (vit(adversarial).argmax(1) != labels).all()


LABELS = {
    "classes": [0, 1, 2, 3],
    "captions": ["a", "b", "c", "d"],
    "several captions": [["a", "b", "c"]] * 4,
    "none": None,
}


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("save_type", ["float", "int"])
def test_save_and_load(attack, kind, save_type, tmp_path):
    x, labels = tiny.images(4), LABELS[kind]
    loader = DataLoader(list(x) if labels is None else list(zip(x, labels, strict=True)), batch_size=2)
    attack.save(loader, tmp_path / "set.pt", save_clean_inputs=True, save_type=save_type)
    adversarial, *loaded, clean = next(iter(attack.load(tmp_path / "set.pt", load_clean_inputs=True)))
    assert torch.equal(clean, x)
    assert (adversarial - attack(x)).abs().mean() < 0.3 / 255
    assert 3 / 255 < (adversarial - x).abs().max() <= 4 / 255 + 1e-7
    expected = [] if labels is None else [next(iter(DataLoader(labels, batch_size=4)))]
    assert [list(column) for column in loaded] == [list(column) for column in expected]


def test_save_reports_accuracy_and_torchattacks_reads_the_file(attack, vit, tmp_path):
    x = tiny.images(4)
    labels = vit(tiny.normalize(attack(x))).argmax(1)
    labels[0] += 1
    attack.set_normalization_used(tiny.MEAN, tiny.STD)
    loader = DataLoader(list(zip(tiny.normalize(x), labels, strict=True)), batch_size=4)
    accuracy, _, _ = attack.save(loader, tmp_path / "set.pt", return_verbose=True, save_predictions=True)
    adversarial, saved_labels, predictions = next(iter(Attack.load(tmp_path / "set.pt", load_predictions=True)))
    assert accuracy == 75
    assert (predictions == saved_labels).tolist() == [False, True, True, True]
    assert (adversarial - x).abs().max() <= 4 / 255 + 1e-6


def test_save_claims_no_accuracy_for_an_encoder_and_keeps_finished_batches(x, tmp_path):
    attack = VEAttack(Encoder(tiny.llava(), mean=0.5, std=0.5), steps=1)
    assert math.isnan(attack.save([(x, torch.tensor([0, 1]))], return_verbose=True)[0])
    with pytest.raises(ValueError, match="Pixels"):
        attack.save([x, x * 255], tmp_path / "set.pt")
    assert len(attack.load(tmp_path / "set.pt").dataset) == 2
