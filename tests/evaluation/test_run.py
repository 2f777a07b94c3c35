import json

import numpy as np
import pytest
import torch
import torchattacks
from filelock import FileLock
from torchvision.transforms import Normalize
from transformers import SiglipImageProcessor

from examples.architectures.small_models import small_model, small_processor
from paattack_plugin import Encoder, Prototypes
from paattack_plugin.evaluation import Captions, Classes, Detection, Pope, Vqa, evaluate, rescore
from paattack_plugin.evaluation.report import format_tables
from paattack_plugin.goals import Goal
from paattack_plugin.images import open_image
from tests import tiny
from tests.annotations import NAMES
from tests.evaluation.scripted import BLUE, GREEN, RED, Setting, by_attack, classified, fooled_by


@pytest.fixture
def setting(tmp_path):
    return Setting(tmp_path)


def test_scores(setting):
    results = setting.run(setting.victim(), (Vqa, Pope, Captions), eps=[2.5 / 255])
    assert results == json.loads((setting.out / "results.json").read_text())
    assert [row["attack"] for row in results["rows"]] == ["noise"] * 3 + ["veattack"] * 3
    vqa, pope, captions = results["rows"][3:]
    expected = {"victim": "brittle", "clean": 100, "adversarial": 25, "srr": 0.75, "images": 4, "steps": 2, "blind": 0}
    assert vqa.items() >= {**expected, "eps": 2 / 255, "linf": 2 / 255, "task": "vqa", "precision": "fp32"}.items()
    assert vqa["interval"] == [0.25, 1]
    assert (pope["adversarial"], pope["yes_share"], pope["clean_yes_share"]) == (40, 1 / 8, 0.5)
    assert (captions["clean"], captions["srr"], captions["interval"]) == (0, None, None)
    assert results["averages"][1]["srr"] == pytest.approx((0.75 + 0.6) / 2)
    assert results["settings"].items() >= {"keep_size": True, "precision": "fp32", "projector_attacked": False}.items()
    assert all(text in format_tables(results) for text in ("undefined", "intervals are unreliable", "accuracy"))
    assert len((setting.out / "answers.jsonl").read_text().splitlines()) == 3 * (4 + 8 + 4)


@pytest.mark.parametrize(
    ("options", "size"), [({}, (48, 40)), ({"max_side": 24}, (24, 20)), ({"keep_size": False}, (32, 32))]
)
def test_the_victim_gets_the_photo_that_the_protocol_says(setting, options, size):
    seen = []
    results = setting.run(lambda images, prompts: seen.extend(images) or ["dog"] * len(prompts), **options)
    assert {image.size for image in seen} == {size}
    photo = open_image(setting.photos / NAMES[0])
    if "max_side" not in options:
        assert seen[0].tobytes() == (Encoder(setting.model).frame(photo) if options else photo).tobytes()
    assert results["rows"][0]["blind"] == 100
    assert ("as in the paper" in format_tables(results)) == ("keep_size" in options)


def test_worst_case_and_comparisons(setting):
    victim = setting.victim(holds=fooled_by({0, 1}, {1, 2}, {1}))
    results = setting.run(victim, (Vqa, Pope), attacks={"red": RED, "green": GREEN, "blue": BLUE})
    scores = by_attack(results["rows"], "adversarial", task="vqa")
    assert scores == {"noise": 100, "red": 50, "green": 50, "blue": 75, "worst-case": 25}
    assert by_attack(results["averages"], "srr")["worst-case"] == pytest.approx((0.75 + 0.6) / 2)
    assert results["rows"][-1]["attacks"] == ["noise", "red", "green", "blue"]
    pairs = {(each["first"], each["second"]): each for each in results["comparisons"]}
    assert len(pairs) == 6
    assert pairs["blue", "red"]["by_task"]["vqa"] == {"difference": -0.25, "interval": [-0.75, 0]}
    assert pairs["blue", "red"]["difference"] == pytest.approx((-1 / 4 + 1 / 7 - 1 / 3) / 2)
    assert "| blue minus red, 2/255    | -25 [-75, +0]" in format_tables(results)
    pairs["blue", "red"]["by_task"]["vqa"]["interval"][1] = -0.003
    assert "-25.0 [-75.0, -0.3] *" in format_tables(results)


def test_splits_are_scored_beside_the_pooled_task(setting):
    rows = [
        {"image": name, "question": "Is there a dog?", "answer": "yes", "category": "easy" if index < 2 else "hard"}
        for index, name in enumerate(NAMES)
    ]
    results = setting.run(setting.victim(), tasks=[Pope(rows)])
    row = results["rows"][-1]
    splits = {name: (each["images"], each["clean"], each["accuracy"]) for name, each in row["splits"].items()}
    assert (row["accuracy"], splits) == (25, {"easy": (2, 100, 50), "hard": (2, 100, 0)})
    assert "| pope: hard | 2      | 100.0 | 0.0, SRR 100% [100%, 100%]" in format_tables(results)


def test_unreadable_answers_are_wrong_and_counted(setting):
    results = setting.run(setting.victim(wrong=""), (Pope,))
    row = results["rows"][-1]
    assert (row["clean_unreadable"], row["unreadable"], row["accuracy"]) == (0, 0.75, 25)
    assert "75% unreadable" in format_tables(results)


def broken(images, prompts):
    raise RuntimeError("no kernel")


@pytest.mark.parametrize(
    ("victim", "message"),
    [
        (broken, "second failed on its first pope question.*no kernel"),
        (lambda images, prompts: ["Bananas"] * len(prompts), r"8 of the 8 answers of second.*a dog\?.*got 'Bananas'"),
    ],
)
def test_a_victim_that_cannot_be_scored_stops_the_run_before_any_attack(setting, victim, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        setting.run({"first": setting.victim(), "second": victim}, (Pope,))
    assert not (setting.out / "images").exists()
    assert setting.run(setting.victim(), seed=1)["rows"]  # and the folder is bound to no settings


def test_limit_is_a_seeded_sample_that_grows_by_adding(setting):
    def chosen(limit, seed):
        out = setting.root / f"out {limit} {seed}"
        setting.run(setting.victim(), limit=limit, seed=seed, out=out, attacks=[])
        return frozenset(json.loads(line)["image"] for line in (out / "answers.jsonl").read_text().splitlines())

    assert len(chosen(2, 0)) == 2
    assert chosen(2, 0) < chosen(3, 0)
    assert len({chosen(2, seed) for seed in range(4)}) > 1


def test_every_image_that_is_left_out_is_named(setting, capsys):
    victim, guidance = setting.victim(), tiny.write_images(setting.root / "guidance", ["a.png", "b.png"], seed=5)
    open_image(setting.photos / NAMES[1]).save(guidance / "renamed.png")
    (setting.photos / NAMES[2]).write_bytes(b"damaged")
    rows = [{"image": name, "question": "Is there a dog?", "answer": "yes"} for name in [*NAMES, "absent\x1b[2J.jpg"]]
    prototypes = Prototypes.build(setting.model, guidance, k=2)
    assert setting.run(victim, tasks=[Pope(rows)], attacks=[])["rows"][0]["images"] == 3  # it has not screened them
    results = setting.run(victim, tasks=[Pope(rows)], attacks=["pa"], prototypes=prototypes)
    left_out = {"guidance": [NAMES[1]], "unreadable": [NAMES[2]], "not_found": {"pope": ["absent\x1b[2J.jpg"]}}
    left_out["rows"] = {"pope": {}}
    assert results["left_out"] == left_out
    assert {row["images"] for row in results["rows"]} == {2}
    errors = capsys.readouterr().err
    assert "Left out 1 guidance" in errors
    assert r"1 more annotated images were not found, such as absent\x1b[2J.jpg" in errors
    later = setting.run(victim, tasks=[Pope(rows)])  # with no prototypes
    assert (later["left_out"], later["rows"][-1]["attacks"]) == (left_out, ["noise", "pa", "veattack"])


def test_boxes_are_never_scored_on_a_cropped_photo(setting):
    def no_boxes(images, prompts):
        return ["[]"] * len(prompts)

    with pytest.raises(ValueError, match="moves the boxes"):
        setting.run(no_boxes, (Detection,), keep_size=False)
    setting.model = Encoder(tiny.siglip(), processor=SiglipImageProcessor(size={"height": 32, "width": 32}))
    assert setting.run(no_boxes, (Detection,), keep_size=False, attacks=[])["rows"][0]["clean"] == 0


def test_results_say_when_the_projector_was_attacked(setting):
    model = small_model("mistral3")
    setting.model = Encoder(model, processor=small_processor("mistral3", model.config))
    guidance = tiny.write_images(setting.root / "guidance", ["a.png", "b.png"], seed=5)
    results = setting.run(
        setting.victim(), attacks=["pa"], prototypes=Prototypes.build(setting.model, guidance, k=2), limit=1
    )
    assert results["settings"]["projector_attacked"]
    assert "the projector was attacked" in format_tables(results)


def test_a_folder_in_use_is_refused(setting):
    setting.run(setting.victim())
    with FileLock(setting.out / ".paattack.lock"):
        for command in (lambda: setting.run(setting.victim()), lambda: rescore(setting.out)):
            with pytest.raises(OSError, match="Another paattack command"):
                command()


def test_attacks_beat_noise_from_photo_to_score(tmp_path, vit):
    attacks = ["veattack-fast", "attackvlm-fast", "apgd"]
    tasks = [Classes(classified(tmp_path / "classes", vit))]
    results = evaluate(None, vit, tasks, attacks=attacks, eps=8 / 255, steps=10, precision="fp32", out=tmp_path / "out")
    scores = by_attack(results["rows"], "adversarial")
    assert results["rows"][0]["clean"] == 100
    for each in results["comparisons"]:
        assert each["second"] != "noise" or each["interval"][0] > 0, scores
    assert scores["worst-case"] <= scores["apgd"] < scores["encoder-worst-case"]
    assert results["rows"][-3]["attacks"] == ["noise", *attacks[:2]]
    assert [row["threat"] for row in results["rows"]] == ["control", *["encoder"] * 3, *["white-box"] * 2]
    assert results["settings"]["white_box"] == {"apgd": "classes"}


def test_apgd_needs_the_attacked_model_among_the_victims(setting):
    with pytest.raises(ValueError, match="attacked model must be one of the victims"):
        setting.run(setting.victim(), attacks=["apgd"])


def test_an_attack_that_needs_captions_gets_the_first_victims_clean_ones(setting):
    given = {}

    class Recording(RED.func):
        goal = Goal.CAPTION

        def perturb(self, session, clean, labels, *rest):
            given.update(zip(labels, clean, strict=True))
            return super().perturb(session, clean, labels, *rest)

    def victim(images, prompts):
        return [f"brightness {np.asarray(image).sum()}" for image in images]

    setting.run(victim, attacks={"labelled": lambda *args, **options: Recording(0, *args, **options)})
    later = setting.run({"other": lambda images, prompts: ["a dog"] * len(prompts)}, attacks=[])
    assert [row["victim"] for row in later["rows"] if row["attack"] == "labelled"] == ["brittle", "other"]
    assert len(given) == len(NAMES)
    assert all(caption == f"brightness {int((image * 255).round().sum())}" for caption, image in given.items())


@pytest.mark.parametrize(
    "attacks",
    [
        lambda model: [torchattacks.PGD(model)],
        lambda model: {"theirs": torchattacks.PGD},
        lambda model: {"theirs": torchattacks.PGD(model)},
        lambda model: {"theirs": lambda encoder, eps, **_: torchattacks.PGD(model, eps)},
    ],
)
def test_another_librarys_attack_is_refused_by_name(setting, attacks):
    with pytest.raises(TypeError, match=r"PGD.* is not one of this package's attacks"):
        setting.run(setting.victim(), attacks=attacks(setting.model))


def test_a_bare_model_and_a_wrapped_classifier_are_victims(tmp_path, vit):
    wrapped = torch.nn.Sequential(Normalize(tiny.MEAN, tiny.STD), vit)
    tasks = [Classes(classified(tmp_path / "classes", vit, 4))]
    results = evaluate(None, vit, tasks, victims={"bare": vit, "wrapped": wrapped}, attacks=[], out=tmp_path / "out")
    assert [(row["victim"], row["clean"]) for row in results["rows"]] == [("bare", 100), ("wrapped", 100)]


def test_a_strip_stays_readable_when_it_is_shrunk(setting):
    tiny.write_images(setting.photos, NAMES[:1], (10, 2000))
    results = setting.run(lambda images, prompts: ["dog"] * len(prompts), max_side=256)
    assert results["rows"][-1]["images"] == 4
    assert open_image(setting.out / f"images/veattack_eps2/adversarial/{NAMES[0]}.png").size == (256, 2)
