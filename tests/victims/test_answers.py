"""No answer is stale, borrowed or asked for twice."""

import os
import random

import pytest
import torch
from PIL import ImageFilter

from paattack_plugin import load_model
from paattack_plugin.evaluation import Captions, Pope, Victim, Vqa, rescore
from paattack_plugin.evaluation.store import Answer, AnswerLog, answer_key
from paattack_plugin.evaluation.victims import TransformersVictim
from paattack_plugin.files import name_hash
from tests import tiny, tiny_vlms
from tests.annotations import NAMES
from tests.evaluation.scripted import GREEN, RED, Setting, transcript


@pytest.fixture
def setting(tmp_path):
    return Setting(tmp_path)


def key_of(victim):
    return name_hash(victim.identity())


class Blurring(TransformersVictim):
    def __init__(self, *parts, radius=1):
        super().__init__(*parts)
        self.radius = radius

    def __call__(self, images, prompts, max_new_tokens=20):
        blurred = [image.filter(ImageFilter.GaussianBlur(self.radius)) for image in images]
        return super().__call__(blurred, prompts, max_new_tokens)


CHANGES = {
    "one weight": lambda m, p: m.lm_head.weight.data[33, 7].add_(1e-4),
    "a buffer": lambda m, p: m.model.language_model.rotary_emb.inv_freq.mul_(2),
    "dtype": lambda m, p: m.bfloat16(),
    "layer": lambda m, p: setattr(m.config, "vision_feature_layer", -1),
    "end token": lambda m, p: setattr(m.generation_config, "eos_token_id", 12),
    "hook": lambda m, p: m.model.vision_tower.register_forward_hook(lambda *_: None),
    "template": lambda m, p: setattr(p, "chat_template", "be brief " + p.chat_template),
    "image processor": lambda m, p: setattr(p.image_processor, "resample", 0),
    "tokenizer": lambda m, p: p.tokenizer.add_tokens(["zebra"]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_key_follows_all_that_can_change_an_answer(change):
    victim = TransformersVictim(*tiny_vlms.llava())
    before = key_of(victim)
    CHANGES[change](victim.model, victim.processor)
    assert key_of(victim) != before


def test_the_key_covers_a_subclass_but_not_the_folder(tmp_path):
    parts = tiny_vlms.llava()
    plain = TransformersVictim(*parts)
    keys = [key_of(plain), key_of(Blurring(*parts)), key_of(Blurring(*parts, radius=2))]
    assert len(set(keys)) == 3 and Blurring(*parts).may_change_unseen()
    here, there = (TransformersVictim(load_model(tiny_vlms.save("llava", tmp_path / name))) for name in "ab")
    here([tiny.pillow(tiny.images(1)[0])], ["dog"], max_new_tokens=1)
    assert key_of(here) == key_of(there)
    with pytest.raises(TypeError, match="its own `loss`"):
        Blurring(*parts).loss(tiny.images(1), [])


def test_the_key_reads_quantised_weights():
    victim, keys = TransformersVictim(*tiny_vlms.llava()), set()
    for head in (torch.nn.Linear(32, 64), torch.nn.Linear(32, 64)):
        victim.model.lm_head = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(head))[0]
        keys.add(key_of(victim))
    assert len(keys) == 2


def test_the_key_follows_the_adapter_in_use():
    peft = pytest.importorskip("peft")
    model, processor = tiny_vlms.llava()
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=64)
    model = peft.get_peft_model(model, config)
    model.add_adapter("second", config)
    victim, seen = TransformersVictim(model, processor), []

    def note():
        seen.append((key_of(victim), victim([tiny.pillow(tiny.images(1)[0])], ["dog"], max_new_tokens=6)[0]))

    note()
    model.set_adapter("second")
    note()
    with model.disable_adapter():
        note()
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [3, 3]


class Known(Victim):
    """Its identity says all, so it is never checked."""

    def __init__(self, function):
        self.function = function

    def answer(self, images, questions, max_new_tokens):
        return self.function(images, [question.prompt for question in questions])

    def identity(self):
        return {}

    def may_change_unseen(self):
        return False


def test_a_finished_victim_is_only_probed_and_a_torn_line_costs_one_answer(setting):
    brittle = setting.victim()
    whole = setting.run(Known(brittle))
    brittle.seen.clear()
    assert (setting.run(Known(brittle)), len(brittle.seen)) == (whole, 1)
    (log,) = setting.out.glob("answers/*/*")
    log.write_bytes(log.read_bytes()[:-3])
    assert "lacks answers in answers/" in rescore(setting.out)["missing"]["figures"][0]
    assert (setting.run(Known(brittle)), len(brittle.seen)) == (whole, 3)
    setting.run({"another name": Known(brittle)})
    assert len(brittle.seen) == 3 + 1 + 3 * 4 + 1


def test_answers_are_not_synced_and_a_long_prompt_is_written_once(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "fsync")
    answers = {answer_key(name, "a prompt", 10): Answer("long " * 1000, name, (3, 4)) for name in NAMES}
    AnswerLog(tmp_path).add(answers.items())
    assert {key: AnswerLog(tmp_path).get(key) for key in answers} == answers
    assert next(tmp_path.iterdir()).stat().st_size < 6000


def test_a_changed_photo_is_asked_about_again(setting):
    def width(images, prompts):
        return [str(image.width) for image in images]

    setting.run(width, attacks=[])
    tiny.write_images(setting.photos, NAMES[:1], (9, 9))
    setting.run(width, attacks=[])
    assert [line["answer"] for line in transcript(setting.out)] == ["9", "48", "48", "48"] * 2


def test_a_function_that_changed_stops_the_run_and_loses_nothing(setting):
    def yes(images, prompts):
        return ["yes"] * len(prompts)

    first = setting.run(setting.victim(), (Pope,))
    with pytest.raises(ValueError, match=r"no longer gives its stored answers.*new name"):
        setting.run(yes, (Pope,))
    assert rescore(setting.out) == first
    assert setting.run({"renamed": yes}, (Pope,))["rows"][-1]["yes_share"] == 1


@pytest.mark.parametrize("flips", [0, 0.05, 0.2])
def test_a_victim_that_does_not_repeat_itself_resumes_until_its_scores_change(setting, flips):
    chance = random.Random(0)
    tasks = [
        Pope([{"image": name, "question": f"Is dog {n} there?", "answer": "yes"} for name in NAMES for n in range(6)])
    ]

    def saying(usual, other):
        def answer(images, prompts):
            return [chance.choice(other if chance.random() < flips else usual) for _ in prompts]

        return answer

    yes, no = ["Yes", "Yes.", "Yes, it is."], ["No", "No."]
    for attacks in ({"red": RED}, {"green": GREEN}, {"red": RED}):
        assert setting.run(saying(yes, no), tasks=tasks, attacks=attacks)["rows"]
    with pytest.raises(ValueError, match="score otherwise"):
        setting.run(lambda images, prompts: ["No"] * len(prompts), tasks=tasks)
    if not flips:
        with pytest.raises(ValueError, match="score otherwise"):
            setting.run(lambda images, prompts: chance.choices(["Yes", "No"], k=len(prompts)), tasks=tasks)


def test_the_grey_image_is_asked_each_prompt_once(setting):
    victim = setting.victim()
    setting.run(victim, (Vqa, Pope, Captions))
    grey = [prompt for pixels, prompt in victim.seen if len(set(pixels)) == 1]
    assert len(grey) == len(set(grey)) == 4


def test_a_victim_must_give_a_list(setting):
    with pytest.raises(TypeError, match="list of 1 strings"):
        setting.run(lambda images, prompts: "yes")
