"""From annotation files to results.json."""

import json
from functools import partial

import pytest

from paattack_plugin.cli import main
from paattack_plugin.evaluation import Detection, evaluate, rescore
from tests import annotations, tiny, tiny_vlms
from tests.annotations import FORMS, NAMES, picture, save


def figures(results):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in results["rows"]]


def test_five_forms_give_one_result_from_the_command_line(tmp_path):
    """The parquet and TSV files hold the pictures, and the others name files in a folder."""
    model, photos = tiny_vlms.save("llava", tmp_path / "model"), tmp_path / "photos"
    photos.mkdir()
    for seed in range(4):
        (photos / f"{seed}.png").write_bytes(picture(seed, side=32))

    def run(form, answers):
        embeds, out = form in ("parquet", "tsv"), tmp_path / form
        rows = [
            {"image": picture(seed, 32) if embeds else f"{seed}.png", "question": "What is it?", "answers": [answer]}
            for seed, answer in enumerate(answers)
        ]
        command = ["evaluate", *([] if embeds else [photos]), "--vqa", save(tmp_path / f"questions.{form}", rows)]
        command += ["--model", model, "--attack", "veattack", "--steps", 2, "--eps", "16/255", "--out", out]
        assert main(list(map(str, command))) == 0
        return json.loads((out / "results.json").read_text())

    run("jsonl", "abcd")  # a random model knows no right answer, so its own become the references
    lines = map(json.loads, (tmp_path / "jsonl" / "answers.jsonl").read_text().splitlines())
    answers = [line["answer"] for line in lines if line["attack"] == "clean"]
    first, *others = (figures(run(form, [*answers[:3], "wrong"])) for form in FORMS)
    assert others == [first] * 4
    assert first[-1]["clean"] == 75 > first[-1]["adversarial"]


@pytest.mark.parametrize(("shift", "expected"), [(0, 100), (100, 40)])
def test_detection_with_a_victim_that_knows_the_boxes(shift, expected, tmp_path):
    """Moved by a fifth of their width, boxes keep an IoU of 2/3, which passes four of the ten thresholds."""
    (file,) = annotations.detection(tmp_path)
    content = json.loads(file.read_text())
    annotations.write(file, {**content, "annotations": content["annotations"][:4]})
    answer = f"```json\n{json.dumps([{'bbox_2d': [shift, 0, 500 + shift, 1000], 'label': 'dog'}])}\n```"
    results = evaluate(
        tiny.write_images(tmp_path / "photos", NAMES),
        tiny.vit(),
        [Detection(file)],
        victims={"oracle": lambda images, prompts: [answer] * len(prompts)},
        attacks=["noise"],
        out=tmp_path / "out",
    )
    (row,) = results["rows"]
    assert (row["clean"], row["adversarial"]) == pytest.approx((expected, expected))
    assert row["interval"] == pytest.approx([0, 0])
    file.unlink()
    assert figures(rescore(tmp_path / "out")) == figures(results)


def test_boxes_in_pixels_stop_the_run_until_their_scale_is_stated(tmp_path):
    def in_pixels(images, prompts):
        return [json.dumps({"bbox_2d": [0, 0, each.width / 2, each.height], "label": "dog"}) for each in images]

    photos, task = tiny.write_images(tmp_path / "photos", NAMES[1:]), Detection(*annotations.detection(tmp_path))
    run = partial(
        evaluate, photos, tiny.vit(), [task], victims={"own": in_pixels}, attacks=["noise"], out=tmp_path / "out"
    )
    with pytest.raises(ValueError, match="--box-scale pixels"):
        run()
    assert [row["clean"] for row in run(box_scale="pixels")["rows"]] == [pytest.approx(100)]
