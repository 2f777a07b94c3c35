import json

import numpy as np
import pytest

from paattack_plugin.evaluation.tasks import Detection
from tests import annotations
from tests.annotations import NAMES, write

DOG, CAT = ("dog", [0, 0, 500, 1000]), ("cat", [600, 100, 900, 600])


def reply(*boxes):
    return json.dumps([{"bbox_2d": corners, "label": label} for label, corners in boxes])


def truth(question, shift=0):
    boxes = [DOG, CAT] if str(question.image).endswith(NAMES[0]) else [DOG]
    return reply(
        *((label, [x1 + shift * (x2 - x1), y1, x2 + shift * (x2 - x1), y2]) for label, (x1, y1, x2, y2) in boxes)
    )


def answered(task, answer, names=NAMES):
    return {name: [(each, answer(each)) for each in asked] for name, asked in task.match(names).items()}


@pytest.fixture
def task(tmp_path):
    return Detection(*annotations.detection(tmp_path))


@pytest.mark.parametrize(("shift", "expected"), [(0, 100), (0.1, 70), (0.2, 40), (0.5, 0)])
def test_true_and_shifted_boxes(task, shift, expected):
    """A shift of s widths leaves an IoU of (1 - s) / (1 + s), which passes that many of the ten thresholds."""
    assert task.scored(answered(task, lambda question: truth(question, shift))).score == pytest.approx(expected)


def test_the_prompt_the_target_and_the_mark(task):
    first = task.questions[0]
    assert "dog, cat" in first.prompt and task.target(first) == reply(DOG, CAT)
    answers = [
        f"Found [2]:\n```json\n{reply(CAT, ('Dog', DOG[1]), ('bus', DOG[1]))}\n```",
        reply(DOG),
        reply(DOG, CAT, CAT),
    ]
    assert [task.is_right(first, answer) for answer in answers] == [True, False, False]
    assert task.is_readable(first, "[]") and task.is_readable(first, reply(("dog", [9, 9, 1, 1])))


@pytest.mark.parametrize(
    "answer",
    ["", "a dog", reply(DOG, CAT)[:-9], '[{"label": "dog"}]', reply(("dog", [0, 0, float("nan"), 9])), "[{" * 9999],
)
def test_an_answer_that_cannot_be_parsed_has_no_boxes(task, answer):
    assert not task.is_readable(task.questions[0], answer)
    assert task.scored(answered(task, lambda question: answer)).score == 0


def test_the_score_is_the_mean_over_subsets_that_reuse_file_names(tmp_path):
    names = [f"large/test/{name}" for name in NAMES] + [f"small/test/{NAMES[1]}"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    task = Detection(*(annotations.detection(tmp_path / each / "test")[0] for each in ("large", "small")))
    answers = answered(task, lambda question: truth(question) if question.split == "large" else "[]", names)
    assert task.scored(answers).score == pytest.approx(50)
    assert {name: round(task.scored(part).score) for name, part in task.splits(answers).items()} == {
        "large": 100,
        "small": 0,
    }
    assert len(task.missing(names)) == 3


def random_task(tmp_path, generator):
    """Twelve images with crowds, three classes, and ids that do not follow their names."""
    images = [
        {"id": (5 * index) % 12, "file_name": f"{index}.png", "width": 1000, "height": 1000} for index in range(12)
    ]
    boxes = [
        {
            "image_id": int(generator.integers(11)),
            "category_id": int(generator.integers(3)),
            "bbox": generator.integers(100, 500, 4).tolist(),
            "iscrowd": int(generator.random() < 0.15),
            "area": 1,
            "id": number,
        }
        for number in range(1, 40)
    ]
    content = {"images": images, "annotations": boxes, "categories": [{"id": i, "name": f"c{i}"} for i in range(3)]}
    task = Detection(write(tmp_path / "random.json", content))

    def guess(question):
        kept = [box for box in question.boxes for _ in range(generator.integers(3))]
        return reply(*((box.label, (box.corners + generator.normal(0, 20, 4)).tolist()) for box in kept))

    return task, content, lambda: answered(task, guess, [image["file_name"] for image in images])


def stock_precision(content, answers, counts):
    """pycocotools as its manual runs it, on a data set with each image repeated."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    images, boxes, found = [], [], []
    for ((question, answer),), count in zip(answers.values(), counts, strict=True):
        for image in range(100 * int(question.id), 100 * int(question.id) + count):
            images.append({"id": image})
            boxes += [
                {**box, "image_id": image} for box in content["annotations"] if box["image_id"] == int(question.id)
            ]
            for box in json.loads(answer):
                x1, y1, x2, y2 = box["bbox_2d"]
                label = int(box["label"][1])
                found.append({"image_id": image, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": 1})
    coco = COCO()
    boxes = [{**box, "id": number} for number, box in enumerate(boxes, 1)]
    coco.dataset = {**content, "info": {}, "images": images, "annotations": boxes}
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(found), "bbox")
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    return 100 * evaluator.stats[0]


@pytest.mark.parametrize("seed", range(3))
def test_the_score_and_each_resample_are_what_pycocotools_gives(seed, tmp_path):
    generator = np.random.default_rng(seed)
    task, content, attack = random_task(tmp_path, generator)
    answers, counts = attack(), [[1] * 12, *generator.multinomial(12, [1 / 12] * 12, 3)]
    expected = [stock_precision(content, answers, row) for row in counts]
    scored = task.scored(answers)
    assert 5 < scored.score == pytest.approx(expected[0])
    assert scored.resample(np.array(counts)) == pytest.approx(expected)


def test_the_worst_case_is_below_every_attack(tmp_path):
    task, _, attack = random_task(tmp_path, np.random.default_rng(0))
    attacks = [attack() for _ in range(3)]
    worst = task.worst(attacks)
    assert task.scored(worst).score < min(task.scored(each).score for each in attacks) - 5
    assert all(worst[image] in [each[image] for each in attacks] for image in attacks[0])


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("images", {"id": 1}, "the id 1 is used twice"),
        ("images", {"width": 0}, "above 0"),
        ("annotations", {"category_id": 8}, "not listed"),
        ("annotations", {"bbox": [1, 2, 3]}, "bbox"),
        ("annotations", {"bbox": [9, 9, -1, 3]}, "ends before it starts"),
    ],
)
def test_bad_boxes_name_their_entry(field, change, message, tmp_path):
    (file,) = annotations.detection(tmp_path)
    content = json.loads(file.read_text())
    content[field][0] |= change
    with pytest.raises(ValueError, match=rf"entry \d of {field}: .*{message}"):
        Detection(write(file, content))
