"""Victims, `auto` and the commands on a second device. Like checks.py, it is run by test_devices.py."""

import json
from contextlib import nullcontext

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from paattack_plugin.cli import demo, loading, main
from paattack_plugin.evaluation.auto import WhiteBoxAuto
from paattack_plugin.evaluation.tasks import Question
from paattack_plugin.evaluation.victims import TransformersVictim, make_victim
from tests import annotations, tiny
from tests.auto.trials import CLASSES, classifier, levels_moved, real_score, right_trials
from tests.evaluation.scripted import save_yes_or_no_llava
from tests.tiny_vlms import VLMS
from tests.victims.test_classifiers import dual_case, open_clip_case, timm_case, transformers_case

PHOTOS = [tiny.images(1, size, seed) for seed, size in enumerate([(50, 70), (70, 30)])]
IMAGES = [tiny.pillow(photo[0]) for photo in PHOTOS]
CLASSIFIERS = {
    "timm": lambda: timm_case(tiny.vit()),
    "transformers": transformers_case,
    "clip": lambda: dual_case("CLIP"),
    "open_clip": open_clip_case,
}


@pytest.mark.parametrize("name", [*(name for name in VLMS if not name.endswith("_t5")), *CLASSIFIERS])
def test_a_victim_answers_and_gives_its_loss_as_on_the_cpu(device, name):
    victim = make_victim(*(VLMS | CLASSIFIERS)[name]()[:2])
    texts = ["", "", ""] if name == "blip_captioner" else ["is there a dog ?", "what ?", "what ?"]
    asked = [Question("", text, ("dog",), bare=text, options=CLASSES if name in CLASSIFIERS else ()) for text in texts]
    images = [IMAGES[0], *IMAGES]
    answers, loss = victim.answer(images, asked, 2), victim.loss(PHOTOS[0], asked[:1]).item()
    victim = make_victim(victim.model.to(device.DEVICE), victim.processor)
    photo = PHOTOS[0].to(device.DEVICE).requires_grad_()
    assert victim.answer(images, asked, 2) == answers
    found = victim.loss(photo, asked[:1])
    assert found.item() == pytest.approx(loss, rel=0.05) and torch.autograd.grad(found, photo)[0].any()


def test_a_token_of_an_answer_costs_one_wait(device):
    model, processor = VLMS["llava"]()
    victim, waits = TransformersVictim(model.to(device.DEVICE), processor), []
    for tokens in (2, 5):
        with device.counting() as found:
            victim(IMAGES[:1] * 2, ["what ?", "is there a dog ?"], tokens)
        waits.append(sum(count for (kind, _), count in found.items() if kind == "wait"))
    assert waits[1] - waits[0] == 3


@pytest.mark.parametrize("kind", ["classifier", "llava"])
def test_auto_breaks_a_victim(device, kind):
    victim = classifier() if kind == "classifier" else TransformersVictim(*VLMS[kind]())
    victim.model.to(device.DEVICE)
    for outcome in WhiteBoxAuto(victim, 32 / 255, seed=0).attack_questions(right_trials(victim, 2)):
        assert real_score(victim, outcome) == 0 and 0 < levels_moved(outcome) <= 32


def test_the_answering_batch_suits_the_memory(simulated):
    model, processor = VLMS["llava"]()
    victim, sizes = TransformersVictim(model.to(simulated.DEVICE), processor), []
    for room in (2**18, 2**20, 2**30):
        with simulated.room_for(room):
            sizes.append(victim.prompts_at_once(IMAGES[0], Question("", "what ?", ()), 10))
    assert 1 < sizes[0] < sizes[1] < sizes[2] == 128


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return tiny.write_images(tmp_path_factory.mktemp("photos"), annotations.NAMES)


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return [save_yes_or_no_llava(tmp_path_factory.mktemp("llava"), seed) for seed in range(2)]


def paattack(device, *arguments):
    assert main([*map(str, arguments), "--device", str(device.DEVICE)]) == 0


@pytest.fixture(autouse=True)
def tracebacks(monkeypatch):
    monkeypatch.setenv("PAATTACK_TRACEBACK", "1")


def test_prototypes_and_attack(device, photos, names, tmp_path):
    model, file = ["--model", names[0], "--dtype", "bf16"], tmp_path / "p.safetensors"
    paattack(device, "prototypes", photos, *model, "--k", 2, "--out", file)
    with getattr(device, "like_mps", nullcontext)():
        paattack(device, "attack", photos, *model, "--prototypes", file, "--steps", 2, "--out", tmp_path / "out")
    rows = map(json.loads, (tmp_path / "out" / "manifest.jsonl").read_text().splitlines())
    assert [row["linf_levels"] for row in rows] == [4] * 4


def test_demo(device, names, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "MODEL", names[0])
    monkeypatch.setattr(demo, "UNTILED", {})
    monkeypatch.setattr(demo, "GPU_PROTOTYPES", (2, 4))
    paattack(device, "demo", "--image", photos / annotations.NAMES[0], "--out", tmp_path)
    assert "PA-Attack, L-inf 4/255" in capsys.readouterr().out


def test_in_evaluate_one_language_model_at_a_time_is_on_the_device(device, photos, names, tmp_path, monkeypatch):
    heads, seen, load = [], [], loading.load_models

    def recording(*arguments):
        models = load(*arguments)
        heads.extend(model.lm_head for model in models.values())
        return models

    def note(module, _):
        if module in heads:
            seen.append((heads.index(module), [not head.weight.is_cpu for head in heads]))

    monkeypatch.setattr(loading, "load_models", recording)
    task = ["--pope", *annotations.pope(tmp_path), "--limit", 2, "--victim", names[0], "--victim", names[1]]
    attacks = ["--attack", "veattack", "--attack", "apgd", "--attack", "auto", "--steps", 1, "--eps", "32/255"]
    with register_module_forward_pre_hook(note):
        paattack(device, "evaluate", photos, "--model", names[0], *task, *attacks, "--out", tmp_path / "out")
    assert {which for which, _ in seen} == {0, 1}
    assert all(present == [which == 0, which == 1] for which, present in seen)
