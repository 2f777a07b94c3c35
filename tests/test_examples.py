import json
import re
import runpy
from pathlib import Path

import pytest
import torch

from examples import ablation
from examples.benchmarks import answer_probability
from paattack_plugin import Encoder, load_model, load_processor
from paattack_plugin.evaluation import Pope, TransformersVictim, evaluate
from paattack_plugin.images import open_image
from tests import annotations, tiny
from tests.evaluation.scripted import save_yes_or_no_llava


def numbers(script, capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / script))
    return [float(number) for number in re.findall(r"(?<= )-?\d+\.?\d*", capsys.readouterr().out)]


@pytest.mark.pretrained
def test_quickstart(capsys):
    linf, cosine = numbers("quickstart.py", capsys)
    assert linf == 4
    assert cosine < 0.3


@pytest.mark.pretrained
def test_robustness_loop(capsys):
    clean, pgd, ours = numbers("robustness_loop.py", capsys)[::2]
    assert clean > pgd == ours == 0


@pytest.mark.pretrained
def test_adversarial_training(capsys):
    losses = numbers("adversarial_training.py", capsys)[1::2]
    assert losses[-1] < losses[0]


@pytest.mark.pretrained
def test_custom_encoder(capsys):
    first, last = numbers("custom_encoder.py", capsys)
    assert last > first + 0.3


@pytest.fixture
def ablation_arguments(tmp_path):
    photos = tiny.write_images(tmp_path / "photos", annotations.NAMES[:1])
    guidance = tiny.write_images(tmp_path / "guidance", [f"{index}.png" for index in range(9)], seed=1)
    model = save_yes_or_no_llava(tmp_path / "model")
    arguments = [photos, "--model", model, "--guidance", guidance, "--pope", *annotations.pope(tmp_path)]
    return [*map(str, arguments), "--k=2", "--max-images=9", f"--out={tmp_path}/out"]


def test_ablation_under_the_fast_preset(ablation_arguments, tmp_path):
    ablation.main([*ablation_arguments, "--study=components", "--fast", "--no-keep-size", "--step-share=0.5"])
    attacks = json.loads((tmp_path / "out/components/results.json").read_text())["settings"]["attacks"]
    assert [attacks[f"{label}_eps4"]["steps"] for label in ("PG 100", "none 150", "PG+AE+TS 150")] == [
        [8],
        [12],
        [4, 8],
    ]
    assert attacks["PG 100_eps4"]["step_rule"] and not attacks["PG 100_eps4"]["keep_size"]


def test_ablation_runs_every_study(ablation_arguments, tmp_path):
    ablation.main([*ablation_arguments, "--step-share=0.02"])
    variants = {}
    for path in tmp_path.glob("out/*/results.json"):
        attacks = json.loads(path.read_text())["settings"]["attacks"].values()
        variants[path.parent.name] = len({json.dumps(each) for each in attacks if each["attack"] == "PAAttack"})
    assert variants.pop("construction") >= 4  # on nine images, both PCA sizes keep every component
    expected = {"components": 7, "lambda": 3, "target": 5, "guidance-set": 2, "stages": 4, "temperature": 5, "layer": 2}
    assert variants == expected


def test_the_drop_in_the_right_answers_probability(tmp_path, capsys):
    llava_name = save_yes_or_no_llava(tmp_path / "model")
    photos, out = tiny.write_images(tmp_path / "photos", annotations.NAMES), tmp_path / "out"
    task = Pope([{"image": name, "question": "Is there a dog?", "answer": "yes"} for name in annotations.NAMES])
    model, command = load_model(llava_name, "cpu"), [str(out), "--model", llava_name, "--device=cpu"]
    with pytest.raises(SystemExit, match="holds no attack"):
        answer_probability.main(command)
    evaluate(photos, model, [task], out=out, attacks=["veattack", "apgd"], eps=32 / 255, steps=3)
    victim = TransformersVictim(model)

    def probability(files):
        images = list(map(open_image, files))
        with torch.no_grad():
            logits = model(**victim.inputs(images, [task.questions[0].prompt] * len(images))).logits[:, -1]
        spellings = {victim.processor.tokenizer.convert_tokens_to_ids(word) for word in ("yes", "Yes")}
        return 100 * logits.softmax(1)[:, list(spellings)].sum(1).mean().item()

    drop = probability(photos.iterdir()) - probability(out.glob("images/apgd_eps32/adversarial/*"))
    answer_probability.main([*command, "--against=veattack", "--sets=2"])
    lines = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| apgd")]
    alone, worst = (float(line[1].split()[0]) for line in lines)
    assert alone == pytest.approx(drop, abs=0.06) and worst >= alone > 0.3

    enlarging = Encoder(model, processor=load_processor(model, {"size": {"shortest_edge": 64}}))
    for name, encoder in {"other processor": enlarging, "a defence": Encoder(model, defence="bits:7")}.items():
        evaluate(photos, encoder, [task], out=tmp_path / name, attacks=["veattack"], steps=1)
        with pytest.raises(SystemExit, match=name):
            answer_probability.main([str(tmp_path / name), *command[1:]])
