import json
import re
import runpy
from pathlib import Path

import pytest

from examples import ablation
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
