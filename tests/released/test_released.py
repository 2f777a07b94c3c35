"""What the first release stored opens today, and its finished work is not done again."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from paattack_plugin import Encoder, Prototypes, VEAttack, load_model, read_image
from paattack_plugin.cli import main
from paattack_plugin.evaluation import Pope, Vqa, evaluate
from paattack_plugin.images import open_image
from paattack_plugin.runs.dataset import AdversarialDataset
from tests import annotations, tiny, tiny_vlms

PHOTO, ENCODER_SIZED = annotations.NAMES[:2]
MODEL = ["--model", "hf:model", "--precision", "fp32"]
ATTACK = ["attack", "photos", *MODEL, "--prototypes", "prototypes.safetensors", "--steps", "1,2", "--out"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent, tmp_path / "released"))


def stamps(*patterns):
    return {path: path.stat().st_mtime_ns for pattern in patterns for path in Path().glob(pattern)}


def edit_settings(folder, **changes):
    path = Path(folder, "settings.json")
    stored = json.loads(path.read_text())
    version = changes.pop("format_version", stored["format_version"])
    path.write_text(json.dumps({**stored, "format_version": version, "settings": {**stored["settings"], **changes}}))


def test_prototype_file(capsys):
    prototypes, model = Prototypes.load("prototypes.safetensors"), load_model("hf:model")
    assert (prototypes.tokens.shape, prototypes.settings["k"]) == ((2, 16, 8), 2)
    prototypes.check_fits(Encoder(model), weights=True)
    with pytest.raises(ValueError, match="weights"):
        prototypes.check_fits(Encoder(tiny.lively(model, seed=1)), weights=True)
    assert prototypes.recognises(open_image("guidance/1.png"))
    assert not prototypes.recognises(open_image(f"photos/{PHOTO}"))
    before = stamps("prototypes.safetensors")
    assert main(["prototypes", "guidance", *MODEL, "--k", "2", "--out", "prototypes.safetensors"]) == 0
    assert "already holds" in capsys.readouterr().out
    assert stamps("prototypes.safetensors") == before


def test_attack_folder_continues_with_no_keep_size(capsys):
    before = stamps("attack/*/*")
    assert main([*ATTACK, "attack"]) == 2
    assert "Continue it with --no-keep-size" in capsys.readouterr().err
    assert main([*ATTACK, "attack", "--no-keep-size", "--processor", "resample=2"]) == 2
    assert "resample was 3, now 2" in capsys.readouterr().err
    tiny.write_images(Path("photos"), ["new.png"], seed=5)
    for _ in range(2):  # the second time, its settings have been brought up to date
        assert main([*ATTACK, "attack", "--no-keep-size"]) == 0
    assert stamps("attack/*/*").items() > before.items()
    assert list(AdversarialDataset(Path("attack")).rows()) == [PHOTO, ENCODER_SIZED, "new.png"]
    assert json.loads(Path("attack/settings.json").read_text())["format_version"] == 2


def test_keep_size_folder_redoes_only_the_photo_that_skipped_preprocessing():
    before = stamps("attack_keep_size/*/*.png")
    assert main([*ATTACK, "attack_keep_size"]) == 0
    redone = stamps("attack_keep_size/*/*.png").items() - before.items()
    assert [path.as_posix() for path, _ in redone] == [f"attack_keep_size/adversarial/{ENCODER_SIZED}.png"]


def test_a_folder_that_recorded_auto_keeps_the_precision_of_its_rows(capsys):
    edit_settings("attack", precision="auto")
    assert main([*ATTACK, "attack", "--no-keep-size", "--precision", "bf16"]) == 2
    assert "precision was fp32, now bf16" in capsys.readouterr().err
    assert main([*ATTACK, "attack", "--no-keep-size"]) == 0


@pytest.mark.parametrize(
    ("family", "flags", "refusal"),
    [
        ("smolvlm", ["--processor", "do_image_splitting=false"], "with --processor do_image_splitting=false"),
        ("qwen3_vl", [], "inner features"),
    ],
)
def test_a_folder_is_not_continued_by_another_attack(capsys, family, flags, refusal):
    model = tiny_vlms.save(family, Path(family))
    command = ["attack", "photos", "--model", model, "--attack", "veattack", "--steps", "1", "--out", "out"]
    assert main([*command, *flags]) == 0
    edit_settings("out", format_version=1, preprocessing=None)
    assert main(command) == 2
    assert refusal in capsys.readouterr().err
    assert not flags or main([*command, *flags]) == 0


def test_evaluation_folder_keeps_its_images_answers_and_scores():
    """Its answers are asked again, since a version 1 key does not cover all that can change them."""
    released = json.loads(Path("evaluation/results.json").read_text())["rows"]
    images, answers = stamps("evaluation/images/*/*/*"), stamps("evaluation/answers/*")
    run = partial(
        evaluate,
        "photos",
        load_model("hf:model"),
        [Pope("pope.jsonl"), Vqa("q.json", "a.json")],
        out="evaluation",
        prototypes="prototypes.safetensors",
        victims={
            "function": lambda _, prompts: ["yes" if "dog" in p else "no" if "car" in p else "dog" for p in prompts]
        },
        model_name="hf:model",
        steps=(1, 2),
        precision="fp32",
    )
    with pytest.raises(ValueError, match="--no-keep-size"):
        run()
    rows = {(row["victim"], row["task"], row["attack"]): row for row in run(keep_size=False)["rows"]}
    assert stamps("evaluation/images/*/*/*") == images
    assert stamps("evaluation/answers/*").items() >= answers.items()
    for old in released:
        new = rows[old["victim"], old["task"], old["attack"]]
        assert (new["clean"], new["adversarial"]) == (old["clean"], old["adversarial"])


def test_saved_data_set():
    ((adversarial, labels, clean),) = VEAttack.load("saved.pt", load_clean_inputs=True)
    assert torch.equal(clean[0], read_image(f"photos/{ENCODER_SIZED}"))
    assert 0 < round(float((adversarial - clean).abs().max()) * 255) <= 4
    assert labels.tolist() == [3]
