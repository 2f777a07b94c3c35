"""No answer is stale, borrowed or asked for twice."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import ImageFilter

from paattack_plugin import Encoder, load_model
from paattack_plugin.evaluation import answers as answers_module
from paattack_plugin.evaluation.answers import Answer, AnswerStore
from paattack_plugin.evaluation.asking import ask_victim, probe
from paattack_plugin.evaluation.tasks import Pope, Vqa
from paattack_plugin.evaluation.victims import TransformersVictim, as_victim
from paattack_plugin.images import open_image
from tests import tiny, tiny_vlms

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture
def run(tmp_path):
    """Asks the released evaluation's questions about its images, into a copy of its folder."""
    folder = shutil.copytree(RELEASED / "evaluation", tmp_path / "out")
    sets = [(folder / "images/pa_eps2" / kind) for kind in ("clean", "adversarial")]
    names = sorted(path.name for path in (RELEASED / "photos").iterdir())
    tasks = [Pope(RELEASED / "pope.jsonl"), Vqa(RELEASED / "q.json", RELEASED / "a.json")]

    class Run:
        root = folder / "answers"
        questions = tuple((task, task.match(names)) for task in tasks)
        files = tuple(lambda name, each=each: next(each.glob(f"{Path(name).stem}.*")) for each in sets)
        keys = json.loads((folder / "results.json").read_text())["settings"]["victims"]

        def ask(self, name, victim):
            victim = as_victim(victim)
            store = AnswerStore.of(self.root, name, victim)
            ask_victim(victim, store, self.files, self.questions, 3)
            return store.victim_key

        def read(self, key):
            store = AnswerStore(self.root, key)
            return [
                answer
                for file in self.files
                for task, asked in self.questions
                for name, group in asked.items()
                for answer in store.answers(task, file(name), group)
            ]

    return Run()


def saying(rule, log=None):
    def answer(images, prompts):
        (log if log is not None else []).extend(prompts)
        return [rule(prompt) for prompt in prompts]

    return answer


def released_rule(prompt):
    return "yes" if "dog" in prompt else "no" if "car" in prompt else "dog"


def key_of(victim, name="model"):
    return AnswerStore.of(Path(), name, victim).victim_key


def released_victim():
    model = load_model(f"hf:{RELEASED / 'model'}")
    photo = tiny.pillow(tiny.images(1)[0])
    return TransformersVictim(model).facing(Encoder(model).for_files(False), False, photo)


def count_generated(monkeypatch, model):
    counts, generate = [], type(model).generate
    monkeypatch.setattr(type(model), "generate", lambda m, **k: counts.append(len(k["input_ids"])) or generate(m, **k))
    return counts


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


def test_the_key_covers_the_name_and_a_defence_but_not_the_folder(tmp_path):
    parts = tiny_vlms.llava()
    plain = TransformersVictim(*parts)
    keys = [key_of(plain), key_of(plain, "other"), key_of(Blurring(*parts)), key_of(Blurring(*parts, radius=2))]
    assert len(set(keys)) == 4 and Blurring(*parts).may_change_unseen()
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


def test_a_finished_model_is_asked_nothing_and_a_torn_line_only_its_question(run, monkeypatch):
    victim = TransformersVictim(*tiny_vlms.llava())
    key = run.ask("model", victim)
    whole, generated = run.read(key), count_generated(monkeypatch, victim.model)
    assert run.ask("model", victim) == key and not generated
    file = next((run.root / key).iterdir())
    file.write_bytes(file.read_bytes()[:-3])
    assert run.read(key).count(None) == 1
    run.ask("model", victim)
    assert generated == [1] and run.read(key) == whole


def test_a_changed_image_is_asked_about_again(run):
    key = run.ask("size", lambda images, prompts: [str(image.width) for image in images])
    task, asked = run.questions[0]
    name = next(iter(asked))
    open_image(run.files[0](name)).resize((9, 9)).save(run.files[0](name))
    run.ask("size", lambda images, prompts: [str(image.width) for image in images])
    assert AnswerStore(run.root, key).answers(task, run.files[0](name), asked[name])[0].text == "9"


def test_a_function_that_changed_stops_the_run_and_loses_nothing(run):
    key = run.ask("mine", saying(released_rule))
    stored = run.read(key)
    assert run.ask("mine", saying(released_rule)) == key
    with pytest.raises(ValueError, match=r"no longer gives its stored answers.*new name"):
        run.ask("mine", saying(lambda prompt: "yes"))
    assert run.read(key) == stored
    assert {answer.text for answer in run.read(run.ask("renamed", saying(lambda prompt: "yes")))} == {"yes"}


def test_each_file_is_hashed_once_and_nothing_is_synced(run, monkeypatch):
    hashed, sha256 = [], answers_module.sha256
    monkeypatch.setattr(answers_module, "sha256", lambda content: hashed.append(1) or sha256(content))
    monkeypatch.delattr(os, "fsync")
    run.read(run.ask("mine", saying(released_rule)))
    assert len(hashed) == len({file(name) for file in run.files for _, asked in run.questions for name in asked})


def test_one_file_for_all_names_is_asked_each_prompt_once(run):
    grey, log = run.files[0](next(iter(run.questions[0][1]))), []
    run.files = [lambda name: grey]
    assert None not in run.read(run.ask("mine", saying(released_rule, log)))
    assert len(log) == len(set(log))


def test_version_1_answers_are_read_with_no_model(run):
    assert all(answer.text == released_rule(answer.prompt) for answer in run.read(run.keys["function"]))
    assert all(isinstance(answer, Answer) for answer in run.read(run.keys["hf:model"]))


def test_version_1_answers_are_taken_over_after_a_check(run, monkeypatch):
    monkeypatch.setattr("paattack_plugin.evaluation.asking.CHECKED_ANSWERS", 1)
    victim, log = released_victim(), []
    generated = count_generated(monkeypatch, victim.model)
    assert run.read(run.ask("hf:model", victim)) == run.read(run.keys["hf:model"])
    assert run.read(run.ask("function", saying(released_rule, log))) == run.read(run.keys["function"])
    assert sum(generated) == len(log) == 4  # one for each task and image set


def test_version_1_answers_are_not_lent_to_another_victim(run):
    victim, own = released_victim(), run.read(run.keys["hf:model"])
    for file in run.root.glob("*.json"):  # as a defence left them, under the same weights
        file.write_text(json.dumps(dict.fromkeys(json.loads(file.read_text()), "defended")))
    assert run.read(run.ask("hf:model", victim)) == own

    defended = Blurring(victim.model, victim.processor)
    defended.keep_size = False
    assert defended.version_1_key("hf:model") is None
    assert TransformersVictim(victim.model).version_1_key("hf:model") is None  # which resizes and tiles
    victim.processor.chat_template += " be brief"
    assert victim.version_1_key("hf:model") is None


def test_a_changed_function_is_not_given_its_version_1_answers(run):
    with pytest.raises(ValueError, match="no longer gives its stored answers"):
        run.ask("function", saying(lambda prompt: "no"))


def test_the_probe_names_what_is_wrong(run):
    task, asked = run.questions[0]
    arguments = task, next(iter(asked.values()))[0], tiny.pillow(tiny.images(1)[0])
    assert probe("mine", as_victim(saying(str.upper)), *arguments) == arguments[1].prompt.upper()
    with pytest.raises(TypeError, match="list of 1 strings"):
        probe("mine", as_victim(lambda images, prompts: "yes"), *arguments)
    with pytest.raises(RuntimeError, match="victim mine failed on its first pope question"):
        probe("mine", as_victim(lambda images, prompts: torch.ones(2) @ torch.ones(3)), *arguments)
