import json
import re
import subprocess

import pytest
import skimage.data
import torch
from PIL import Image

from tests import annotations, tiny
from tests.cli.test_attack import TORCHRUN


@pytest.fixture
def command(tmp_path, llava_name, prototype_file):
    photos = tiny.write_images(tmp_path / "photos", annotations.NAMES)
    tasks = [[f"--{name}", *getattr(annotations, name)(tmp_path)] for name in ("captions", "vqa", "pope", "choices")]
    flags = ["--model", llava_name, "--prototypes", prototype_file, "--steps", "1,2", "--out", tmp_path / "out"]
    return ["evaluate", photos, *flags, *(part for task in tasks for part in task)]


def rows(out):
    return json.loads((out / "results.json").read_text())["rows"]


def test_every_task_attack_budget_and_victim(paattack, command, llava_name, tmp_path):
    other = tiny.save_llava(tmp_path / "other", seed=1)
    flags = ["--attack", "pa", "--attack", "veattack-fast", "--eps", "2/255", "--eps", "8/255", "--limit", "2"]
    status, output, errors = paattack(*command, *flags, "--victim", llava_name, "--victim", other)
    assert status == 0
    assert "evaluating 2 of the 4 images" in errors
    assert output.count("| veattack-fast 8/255") == 2
    found = rows(tmp_path / "out")
    assert len({(row["victim"], row["attack"], row["eps"], row["task"]) for row in found}) == 2 * 3 * 2 * 4
    assert all(0 < row["linf"] <= row["eps"] for row in found)


def test_two_processes_give_the_same_answers(paattack, command, tmp_path):
    command = [*command, "--precision", "fp32", "--batch-size", "1", "--answer-batch-size", "1"]
    subprocess.run([*TORCHRUN, "-m", "paattack_plugin", *command], check=True, timeout=300)
    paattack(*command, "--out", tmp_path / "alone")
    assert (tmp_path / "out/answers.jsonl").read_text() == (tmp_path / "alone/answers.jsonl").read_text()


def test_a_resumed_run_shares_out_what_is_left(paattack, command, tmp_path):
    paattack(*command)
    for seed, name in enumerate(sorted(annotations.NAMES)[::2], 5):  # both were the first process's
        tiny.write_images(tmp_path / "photos", [name], seed=seed)
    run = subprocess.run([*TORCHRUN, "-m", "paattack_plugin", *command], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    first_process = dict(re.findall(r"(PAAttack|answers).*?\| \d+/(\d+)", run.stderr))
    assert first_process == {"PAAttack": "1", "answers": str(3 * 4)}  # one image: in three versions, for four tasks


def test_victim_encoder_is_the_one_attacked(paattack, command, guidance, llava_name, tmp_path):
    torch.save(tiny.open_clip_model(seed=5).visual.state_dict(), tmp_path / "fare.pt")
    defended = ["--victim-encoder", tmp_path / "fare.pt"]
    assert "weights (fingerprint" in paattack(*command, *defended)[2]
    paattack("prototypes", guidance, "--model", llava_name, *defended, "--k", "2", "--out", tmp_path / "p")
    assert paattack(*command, *defended, "--prototypes", tmp_path / "p", "--limit", "1")[0] == 0


def test_files_and_arguments_are_checked_before_any_model_loads(paattack, command, tmp_path):
    command = [*command, "--model", "timm:absent"]
    assert "writes no text" in paattack(*command)[2]
    assert "absent.jsonl" in paattack(*command, "--pope", tmp_path / "absent.jsonl")[2]
    assert "at least one of --captions" in paattack(*command[:10], "--model", "timm:absent")[2]


@pytest.mark.pretrained
def test_real_smolvlm(paattack, tmp_path):
    Image.fromarray(skimage.data.chelsea()).save(tmp_path / "cat.png")
    questions = [{"image": "cat.png", "text": "Is there a cat in the image?", "label": "yes"}]
    status, _, _ = paattack(
        *("evaluate", tmp_path, "--model", "hf:HuggingFaceTB/SmolVLM-256M-Instruct", "--out", tmp_path / "out"),
        *("--pope", annotations.write(tmp_path / "pope.jsonl", questions), "--attack", "veattack-fast", "--steps", "2"),
    )
    assert status == 0
    noise, attacked = rows(tmp_path / "out")
    assert (noise["clean"], noise["adversarial"], attacked["linf"]) == (100, 100, 2 / 255)
