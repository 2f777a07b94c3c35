"""A defence stands before every victim, and a random one is scored on draws that nothing was chosen on."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from paattack_plugin import Encoder
from paattack_plugin.defences import Defence
from paattack_plugin.evaluation import Classes, Pope, evaluate
from paattack_plugin.evaluation.report import format_tables
from paattack_plugin.images import open_image
from tests.annotations import NAMES
from tests.evaluation.scripted import BLUE, GREEN, RED, Setting, by_attack, classified, transcript


@pytest.fixture
def setting(tmp_path):
    return Setting(tmp_path)


def as_jpeg(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB").tobytes()


def test_victims_get_the_defended_image_and_files_stay_the_attackers(setting):
    seen = set()

    def victim(images, prompts):
        seen.update(image.tobytes() for image in images)
        return ["dog"] * len(prompts)

    results = setting.run(victim, defence="jpeg:60")
    files = [open_image(setting.out / line["file"]) for line in transcript(setting.out)]
    assert {as_jpeg(each, 60) for each in files} < seen
    assert not seen & {each.tobytes() for each in files}
    assert {row["defence"] for row in results["rows"]} == {"jpeg:60"}


def test_the_undefended_models_images_show_what_the_defence_is_worth(tmp_path, vit):
    tasks = [Classes(classified(tmp_path / "classes", vit, 16))]
    options = {"attacks": ["apgd"], "eps": 12 / 255, "steps": 6, "precision": "fp32", "out": tmp_path / "out"}
    plain = evaluate(None, vit, tasks, **options)["rows"]
    results = evaluate(None, Encoder(vit, defence="blur:2.0"), tasks, **options)
    assert results["rows"][:2] == plain
    behind = {row["label"]: row for row in results["rows"] if row["defence"]}
    threats = {"noise": "control", "apgd (unaware)": "transfer", "apgd": "white-box", "worst-case": "white-box"}
    assert {label: row["threat"] for label, row in behind.items()} == threats
    assert behind["apgd"]["adversarial"] < behind["apgd (unaware)"]["adversarial"]
    (pair,) = (each for each in results["comparisons"] if (each["first"], each["second"]) == ("apgd", "apgd (unaware)"))
    assert pair["difference"] == pytest.approx(behind["apgd"]["srr"] - behind["apgd (unaware)"]["srr"])
    assert results["victim_comparisons"][-1]["scores"] == [behind["apgd"]["adversarial"], plain[1]["adversarial"]]
    with pytest.raises(ValueError, match="in one place"):
        evaluate(None, Encoder(vit, defence="blur:2.0"), tasks, defence="jpeg:75", **options)


def test_an_attack_that_adapts_to_a_random_defence_keeps_its_label_and_its_comparison(tmp_path, vit):
    tasks = [Classes(classified(tmp_path / "classes", vit, 4))]
    options = {"attacks": ["apgd"], "eps": 12 / 255, "steps": 2, "precision": "fp32", "out": tmp_path / "out"}
    evaluate(None, vit, tasks, **options)
    results = evaluate(None, vit, tasks, defence="noise:0.03", **options)
    assert {row["label"] for row in results["rows"] if row["attack"] == "apgd"} == {"apgd", "apgd (unaware)"}
    through = [row["adversarial"] for row in results["rows"] if row["label"] == "apgd"]
    assert results["victim_comparisons"][-1]["scores"] == through[::-1]


def test_a_changed_function_is_another_defence_and_a_missing_gradient_is_said(setting):
    def victim(images, prompts):
        return ["dog"] * len(prompts)

    for depth in (5, 5, 7):
        results = setting.run(
            victim, defence=Defence.from_pillow(lambda image, bits=depth: ImageOps.posterize(image, bits))
        )
    attacked = [row for row in results["rows"] if row["attack"] == "veattack"]
    assert len({row["defence"] for row in attacked}) == len({row["folder"] for row in attacked}) == 2
    assert "the attacks used the identity's" in format_tables(results)


def coin(images, prompts):
    return ["yes" if torch.rand(()) < 0.7 else "no" for _ in prompts]


def pixel_coin(images, prompts):
    return [
        "yes" if hash((np.asarray(image).sum().item(), int(prompt.split()[2]))) % 10 < 7 else "no"
        for image, prompt in zip(images, prompts, strict=True)
    ]


@pytest.mark.parametrize(("victim", "defence"), [(coin, None), (pixel_coin, "noise:0.1")])
def test_luck_does_not_lower_a_random_victims_worst_case(setting, victim, defence):
    tasks = [
        Pope([{"image": name, "question": f"Is dog {n} there?", "answer": "yes"} for name in NAMES for n in range(12)])
    ]
    options = {"tasks": tasks, "attacks": {"red": RED, "green": GREEN, "blue": BLUE}, "defence": defence}
    results = setting.run(victim, **options)
    accuracy = by_attack(results["rows"], "accuracy")
    assert all(58 < each < 82 for each in accuracy.values()), accuracy  # the lowest of four answers would leave 24
    lines = [line["correct"] for line in transcript(setting.out) if line["attack"] == "red"]
    assert (len(lines), 100 * np.mean(lines)) == (4 * 48, pytest.approx(accuracy["red"]))
    assert setting.run(victim, **options) == results
    assert "the mean over 4 draws" in format_tables(results)
