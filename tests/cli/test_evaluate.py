import itertools
import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import skimage.data
import torch
import transformers as hf
from PIL import Image

from paattack_plugin.cli.task_flags import TASK_FLAGS
from paattack_plugin.evaluation.tasks import TASKS
from paattack_plugin.options import STANDARD
from tests import annotations, tiny
from tests.cli.test_attack import TORCHRUN
from tests.evaluation.scripted import by_attack, save_yes_or_no_llava


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_yes_or_no_llava(tmp_path_factory.mktemp("model"))


@pytest.fixture
def photos(tmp_path):
    return tiny.write_images(tmp_path / "photos", annotations.NAMES)


@pytest.fixture
def bare(tmp_path, model):
    """With no images, task or attack."""
    return ["evaluate", "--model", model, "--steps", "3", "--precision", "fp32", "--out", tmp_path / "out"]


@pytest.fixture
def command(bare, photos, tmp_path):
    tasks = [[f"--{name}", *getattr(annotations, name)(tmp_path)] for name in ("vqa", "pope")]
    return [*bare, photos, "--attack", "veattack", *(part for task in tasks for part in task)]


def results(out):
    return json.loads((out / "results.json").read_text())


def lines(out):
    return list(map(json.loads, (out / "answers.jsonl").read_text().splitlines()))


def on_absent_model(command):
    return [*command[:2], "hf:absent", *command[3:]]


def test_a_photo_that_is_too_large_is_refused_before_any_model_loads(paattack, command, photos):
    Image.new("1", (6000, 5000)).save(photos / annotations.NAMES[0], "PNG")
    assert "Shrink them with --max-side" in paattack(*on_absent_model(command))[2]


def test_fail_under_gates_on_the_lowest_attacked_score(paattack, bare, photos, tmp_path):
    dogs = [{"image": name, "question": "Is there a dog?", "answer": "yes"} for name in annotations.NAMES]
    command = [*bare, photos, "--pope", annotations.write(tmp_path / "p.jsonl", dogs), "--eps=32/255"]
    status, _, errors = paattack(*command, "--attack=auto", "--defence=bits:7", "--fail-under=10")
    assert (status, "pope is 0.0 for" in errors, "behind bits:7 under auto 32/255, below 10" in errors) == (
        3,
        True,
        True,
    )
    assert [paattack("report", tmp_path / "out", f"--fail-under={score}")[0] for score in (10, 0, 0.5)] == [3, 0, 2]


def test_fail_under_passes_no_task_without_a_white_box_attack(paattack, bare, photos, tmp_path):
    dogs = [{"image": name, "question": "Is there a dog?", "answer": "yes"} for name in annotations.NAMES]
    command = [*bare, photos, "--pope", annotations.write(tmp_path / "p.jsonl", dogs), "--fail-under=0", "--steps=1"]
    status, _, errors = paattack(*command, "--attack=veattack")
    assert status == 2 and "on pope at 2/255: no white-box attack ran" in errors
    assert paattack(*command, "--attack=apgd")[0] == 0
    assert "at 4/255: no white-box" in paattack(*command, "--attack=veattack", "--eps=4/255")[2]


def test_every_task_has_its_flag():
    assert list(TASK_FLAGS) == [task.name for task in TASKS]


def test_every_attack_budget_and_victim(paattack, command, model, prototype_file, tmp_path):
    other = save_yes_or_no_llava(tmp_path / "other", seed=1)
    flags = ["--attack", "standard", "--prototypes", prototype_file, "--eps", "2/255", "--eps", "0.031", "--limit", "2"]
    status, output, errors = paattack(*command, *flags, "--victim", model, "--victim", other)
    assert status == 0, errors
    assert "evaluating 2 of the 4 images" in errors
    assert "Budgets: 2/255, 8/255" in errors
    assert output.count("| veattack minus noise, 8/255") == 2
    found = results(tmp_path / "out")["rows"]
    expected = itertools.product(
        [model, other], ["noise", "veattack", *STANDARD, "worst-case"], [2 / 255, 8 / 255], ["vqa", "pope"]
    )
    assert sorted((row["victim"], row["attack"], row["eps"], row["task"]) for row in found) == sorted(expected)
    assert all(0 < row["linf"] <= row["eps"] for row in found)
    assert paattack("report", tmp_path / "out")[:2] == (0, output)


def test_one_set_of_questions_gives_one_result_in_every_form(paattack, bare, photos, tmp_path):
    def scores(file, *images):
        out = tmp_path / f"out of {file.name}"
        status, _, errors = paattack(*bare, *images, "--attack=veattack", "--eps=32/255", "--pope", file, "--out", out)
        assert status == 0, errors
        assert len(list((out / "images/veattack_eps32/adversarial").iterdir())) == 4
        found = results(out)
        return [{**row, "seconds": 0} for row in found["rows"]], found["averages"], found["comparisons"]

    named = [
        {"image": name, "question": f"Is there a {kind}?", "answer": answer, "category": kind}
        for name in annotations.NAMES
        for kind, answer in {"dog": "yes", "cat": "no", "red dog on grass": "yes"}.items()
    ]
    expected = scores(annotations.save(tmp_path / "named.csv", named), photos)
    attacked = expected[0][-1]
    assert attacked["interval"][0] < attacked["interval"][1]
    assert len(attacked["splits"]) == 3
    embedded = [{**row, "image": (photos / row["image"]).read_bytes()} for row in named]
    for form in annotations.FORMS:
        assert scores(annotations.save(tmp_path / f"pope.{form}", embedded)) == expected


def test_the_attacked_model_answers_through_the_processor_that_was_attacked(paattack, command, tmp_path):
    inverted = ["--processor", "image_mean=[0.9, 0.1, 0.9]", "--out", tmp_path / "other"]
    assert paattack(*command)[0] == paattack(*command, *inverted)[0] == 0
    stock, changed = ([each for each in lines(tmp_path / out) if each["attack"] == "clean"] for out in ("out", "other"))
    assert stock != changed


def test_apgd_attacks_the_questions_of_one_task(paattack, bare, photos, tmp_path):
    dogs = [{"image": name, "question": "Is there a dog?", "answer": "yes"} for name in annotations.NAMES]
    command = [
        *bare,
        photos,
        "--vqa",
        *annotations.vqa(tmp_path),
        "--pope",
        annotations.write(tmp_path / "p.jsonl", dogs),
    ]
    flags = ["--attack", "apgd", "--eps", "32/255", "--steps", "6"]
    status, output, errors = paattack(*command, *flags, "--apgd-task", "pope")
    assert status == 0, errors
    assert "apgd attacked the whole model on pope" in output
    accuracy = by_attack([row for row in results(tmp_path / "out")["rows"] if row["task"] == "pope"], "accuracy")
    assert accuracy["apgd"] == 0 < accuracy["noise"]
    assert paattack(*command, *flags, "--apgd-task", "vqa")[0] == 0
    threats = {(row["label"], row["task"]): row["threat"] for row in results(tmp_path / "out")["rows"]}
    assert [threats["apgd (task pope)", task] for task in ("vqa", "pope")] == ["transfer", "white-box"]
    assert [threats["apgd (task vqa)", task] for task in ("vqa", "pope")] == ["white-box", "transfer"]


def test_apgd_gives_no_score_on_images_that_it_has_no_questions_for(paattack, bare, photos, tmp_path):
    one = [{"image": annotations.NAMES[0], "question": "Is there a dog?", "answer": "yes"}]
    tasks = ["--vqa", *annotations.vqa(tmp_path), "--pope", annotations.write(tmp_path / "one.jsonl", one)]
    assert "apgd gets no vqa score" in paattack(*bare, photos, *tasks, "--attack=apgd", "--apgd-task=pope")[2]
    assert [row["task"] for row in results(tmp_path / "out")["rows"] if row["attack"] == "apgd"] == ["pope"]


def test_m_attack_takes_its_surrogates_and_target(paattack, command, photos, llava_name, tmp_path):
    command = [*command, "--attack", "m-attack", "--surrogate", llava_name, "--limit", "1", "--target"]
    assert paattack(*command, photos / annotations.NAMES[0])[0] == 0
    assert len(set(re.findall(r"m-attack \(target #\w+\)", paattack(*command, photos / annotations.NAMES[1])[1]))) == 2


def test_a_folder_of_classes_with_classifiers_as_victims(paattack, tmp_path):
    for name, seed in (("attacked", 0), ("other", 1)):
        config = hf.ViTConfig(**tiny.SQUARE, id2label={0: "cat", 1: "dog"})
        tiny.lively(hf.ViTForImageClassification(config), seed).save_pretrained(tmp_path / name)
        hf.ViTImageProcessor(size=32).save_pretrained(tmp_path / name)
    photos = tiny.write_images(tmp_path / "pets", ["cat/1.png", "cat/2.png", "dog/1.png", "dog/2.png"])
    flags = ["--model", f"hf:{tmp_path / 'attacked'}", "--attack=veattack", "--steps=1", "--out", tmp_path / "out"]
    assert paattack("evaluate", *flags, "--classes", photos)[0] == 0
    assert paattack("evaluate", photos, *flags, "--classes", "--victim", f"hf:{tmp_path / 'other'}")[0] == 0
    rows = results(tmp_path / "out")["rows"]
    assert [(row["task"], row["images"], row["blind"]) for row in rows] == [("classes", 4, 50)] * 4


class FindsTheDog(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        boxes = json.dumps([{"bbox_2d": [0, 0, 500, 1000], "label": "dog"}])
        self.wfile.write(json.dumps({"choices": [{"message": {"content": boxes}}]}).encode())

    def log_message(self, *_):
        pass


def test_detection_by_a_served_victim(paattack, bare, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-made-up-for-this-test")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), FindsTheDog) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        flags = ["--victim", "openai:org/name", "--base-url", f"http://127.0.0.1:{server.server_port}/v1"]
        task = ["--detection", *annotations.detection(tmp_path)]
        status, output, errors = paattack(*bare, photos, "--attack", "veattack", *flags, *task)
        server.shutdown()
    assert status == 0, errors
    row = results(tmp_path / "out")["rows"][-1]
    assert (row["victim"], row["clean"], row["srr"]) == ("openai:org/name", pytest.approx(50), 0)
    assert not any(key.encode() in path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))
    assert paattack("report", tmp_path / "out")[:2] == (0, output)


def test_two_processes_give_the_same_answers_and_share_out_what_is_left(paattack, command, tmp_path):
    command = [*command, "--batch-size", "1", "--answer-batch-size", "1"]
    paattack(*command, "--limit", "2")
    run = subprocess.run([*TORCHRUN, "-m", "paattack_plugin", *command], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    first_process = dict(re.findall(r"(veattack|answers).*?\| \d+/(\d+)", run.stderr))
    assert first_process == {"veattack": "1", "answers": "3"}  # one of the two new images, and its questions
    paattack(*command, "--out", tmp_path / "alone")
    assert lines(tmp_path / "out") == lines(tmp_path / "alone")


def test_victim_encoder_is_the_one_attacked(paattack, command, guidance, model, prototype_file, tmp_path):
    torch.save(tiny.open_clip_model(seed=5).visual.state_dict(), tmp_path / "fare.pt")
    defended = ["--victim-encoder", tmp_path / "fare.pt"]
    command = [*command, *defended, "--attack", "pa", "--limit", "1"]
    assert "weights (fingerprint" in paattack(*command, "--prototypes", prototype_file)[2]
    paattack("prototypes", guidance, "--model", model, *defended, "--k", "2", "--out", tmp_path / "p")
    assert paattack(*command, "--prototypes", tmp_path / "p")[0] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--victim timm:absent", "writes no text"),
        ("--pope absent.jsonl", "absent.jsonl"),
        ("--victim openai:name", "needs --base-url"),
        ("--base-url http://127.0.0.1:1/v1", "--base-url has no effect"),
        ("--attack apgd --victim hf:other", "add --victim hf:absent"),
        ("--apgd-task vqa", "no effect without --attack apgd"),
        ("--attack apgd --apgd-task choices", "give --choices too"),
        ("--temperature 1", "--temperature would have no effect"),
    ],
)
def test_files_and_flags_are_checked_before_any_model_loads(paattack, command, tmp_path, flags, message):
    status, _, errors = paattack(*on_absent_model(command), *flags.split())
    assert status == 2
    assert message in errors
    assert not (tmp_path / "out").exists()


def test_missing_tasks_images_and_evaluations_are_named(paattack, bare, tmp_path):
    assert "at least one of --captions" in paattack(*bare)[2]
    assert "holds no pictures" in paattack(*bare, "--attack", "veattack", "--pope", *annotations.pope(tmp_path))[2]
    assert "holds no evaluation" in paattack("report", tmp_path)[2]


@pytest.mark.pretrained
def test_real_blip(paattack, tmp_path):
    Image.fromarray(skimage.data.chelsea()).save(tmp_path / "cat.png")
    questions = [{"image": "cat.png", "text": "Is there a cat in the image?", "label": "yes"}]
    status, _, errors = paattack(
        *("evaluate", tmp_path, "--model", "hf:Salesforce/blip-vqa-base", "--out", tmp_path / "out"),
        *("--pope", annotations.write(tmp_path / "pope.jsonl", questions), "--attack", "veattack-fast", "--steps", "2"),
        "--attack=auto",
    )
    assert status == 0, errors
    noise, attacked, auto, _ = results(tmp_path / "out")["rows"]
    assert (noise["clean"], noise["adversarial"], noise["unreadable"], attacked["linf"]) == (100, 100, 0, 2 / 255)
    assert (auto["adversarial"], auto["unreadable"]) == (0, 0)
    drift = [
        1 - json.loads((tmp_path / "out" / row["folder"] / "manifest.jsonl").read_text())["cosine"]
        for row in (noise, attacked)
    ]
    assert drift[1] > 3 * drift[0]
