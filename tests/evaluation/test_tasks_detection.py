import itertools
import json

import numpy as np
import pytest
from PIL import Image

from paattack_plugin.evaluation.tasks import Detection
from paattack_plugin.evaluation.victims import make_victim
from paattack_plugin.evaluation.victims.box_scales import box_scale_of, seen_size
from tests import annotations, tiny_vlms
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
    ["", "a dog", reply(DOG)[:-9], '[{"label": "dog"}]', reply(("dog", [0, 0, float("nan"), 9])), "[{" * 9999],
    ids=lambda answer: answer[:20],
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


def random_task(tmp_path, generator, is_confident=False):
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
        listed = [{"bbox_2d": (box.corners + generator.normal(0, 20, 4)).tolist(), "label": box.label} for box in kept]
        return json.dumps([{**each, "confidence": generator.random()} if is_confident else each for each in listed])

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
                label, score = int(box["label"][1]), box.get("confidence", 1)
                found.append(
                    {"image_id": image, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
                )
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
    answers = attack()
    assert 5 < task.scored(answers).score == pytest.approx(stock_precision(content, answers, [1] * 12))
    # With confidences, an image's copies have one order.
    task, content, attack = random_task(tmp_path, generator, is_confident=True)
    answers, counts = attack(), [[1] * 12, *generator.multinomial(12, [1 / 12] * 12, 3)]
    expected = [stock_precision(content, answers, row) for row in counts]
    for repeats in (1, 1000):  # many resamples are taken in several steps
        assert task.scored(answers).resample(np.tile(counts, (repeats, 1))) == pytest.approx(expected * repeats)


def test_the_worst_case_is_below_every_attack(tmp_path):
    task, _, attack = random_task(tmp_path, np.random.default_rng(0))
    attacks = [attack() for _ in range(3)]
    worst = task.worst(attacks)
    assert task.scored(worst).score < min(task.scored(each).score for each in attacks) - 5
    assert all(worst[image] in [each[image] for each in attacks] for image in attacks[0])


def test_the_worst_case_is_near_the_lowest_of_all_mixtures(tmp_path):
    task, _, attack = random_task(tmp_path, np.random.default_rng(1), is_confident=True)
    attacks = [dict(itertools.islice(attack().items(), 6)) for _ in range(2)]
    mixtures = itertools.product(*zip(*(each.items() for each in attacks), strict=True))
    assert task.scored(task.worst(attacks)).score < min(task.scored(dict(each)).score for each in mixtures) + 0.5


@pytest.mark.parametrize(
    "answer",
    [
        reply(DOG)[1:-1] + "\n" + reply(CAT)[1:-1],
        f"```json\n{reply(DOG)}\n```\nAnd:\n{reply(CAT)}",
        reply(DOG, CAT, CAT)[:-9],
        f'{{"objects": {reply(DOG, CAT)}}}'.replace('"', "'"),
        f"<think>{reply(CAT, CAT)}</think>{reply(DOG, CAT)}",
        '[{"label": "dog", "bbox": [[0, 0, 500, 1000]]}, {"label": "cat", "box_2d": [100, 600, 600, 900]}]',
        "<ref>dog</ref><box>[[0, 0, 500, 1000]]</box>\n<ref>cat</ref><box>[[600, 100, 900, 600]]</box>",
        "Found:\n1. **dog**(0,0),(500,1000)\n2. cat: [600, 100, 900, 600]",
        "<loc0000><loc0000><loc1000><loc0500> dog ; <loc0100><loc0600><loc0600><loc0900> cat",
    ],
    ids=lambda answer: answer[:20],
)
def test_every_box_is_read(task, answer):
    assert task.is_right(task.questions[0], answer)


@pytest.mark.parametrize(("confidences", "expected"), [((0.9, 0.2), 50), ((0.2, 0.9), 100), (("20%", 0.9), 100)])
@pytest.mark.parametrize("key", ["score", "confidence_score", "Probability"])
def test_a_confidence_ranks_the_boxes(task, key, confidences, expected):
    boxes = zip((CAT[1], DOG[1]), confidences, strict=True)
    answer = json.dumps([{"bbox_2d": corners, "label": "dog", key: score} for corners, score in boxes])
    assert task.scored(answered(task, lambda question: answer, NAMES[1:2])).score == pytest.approx(expected)


@pytest.mark.parametrize(("scale", "corners"), [("pixels", [0, 0, 98, 112]), ("1", [0, 0, 0.5, 1])])
def test_another_scale_is_converted_or_named(task, scale, corners):
    clean = [(each, reply(("dog", corners)), (196, 112)) for each in task.questions[1:]]
    assert task.judge({})(clean[0][0], task.on_common_scale(*clean[0][:2], scale, (196, 112))) == pytest.approx(100)
    assert task.scale_fault("qwen", clean, scale) is None
    assert task.scale_fault("qwen", clean, "1000").endswith(f"--box-scale {scale}.")
    assert task.scale_fault("qwen", [(each, "I see none", seen) for each, _, seen in clean], "1000") is None


@pytest.mark.parametrize(
    ("written", "assumed", "seen", "far_corner"),
    [
        ("pixels28", "pixels", (208, 120), (196, 112)),
        ("pixels", "pixels28", (208, 120), (208, 120)),
        ("1000", "pixels", (1080, 940), (1000, 1000)),
        ("1000", "pixels28", (1080, 940), (1000, 1000)),
    ],
)
def test_a_scale_that_is_only_a_little_off_is_named(task, written, assumed, seen, far_corner):
    clean = [(task.questions[1], reply(("dog", [0, 0, far_corner[0] / 2, far_corner[1]])), seen)] * 6
    assert task.judge({})(clean[0][0], task.on_common_scale(*clean[0][:2], written, seen)) == pytest.approx(100)
    assert task.scale_fault("qwen", clean, written) is None
    assert task.scale_fault("qwen", clean, assumed).endswith(f"--box-scale {written}.")
    assert task.scale_fault("qwen", clean[:2], assumed) is None


def test_a_weak_model_that_obeys_the_prompt_is_not_read_in_fractions(task):
    answers = [reply(("dog", [0, 0, 500, 520]))] * 6 + ["[]"] * 6
    clean = [(task.questions[1], answer, (200, 100)) for answer in answers]
    assert task.scale_fault("llava", clean, "1").endswith("--box-scale 1000.")


def test_qwen_writes_in_the_pixels_of_its_resized_image():
    image, (model, processor) = Image.new("RGB", (333, 101)), tiny_vlms.qwen2_5_vl()
    victim, resizer = make_victim(model, processor), processor.image_processor
    width, height = seen_size(victim, image)
    patches = resizer(image, return_tensors="pt")["pixel_values"]
    assert width > height and width * height == len(patches) * resizer.patch_size**2
    served = [make_victim(f"openai:{name}", base_url="http://127.0.0.1/v1") for name in ("Qwen2.5-VL-7B", "Qwen3-VL")]
    assert list(map(box_scale_of, [victim, *served])) == ["pixels", "pixels28", "1000"]
    assert seen_size(served[0], image) == image.size


def test_a_parent_with_no_boxes_is_not_asked_for(tmp_path):
    (file,) = annotations.detection(tmp_path)
    content = json.loads(file.read_text())
    children = [{**each, "supercategory": "pets"} for each in [*content["categories"], {"id": 3, "name": "fish"}]]
    content["categories"] = [{"id": 0, "name": "pets", "supercategory": "none"}, *children]
    assert Detection(write(file, content)).questions[0].options == ("dog", "cat", "fish")


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("images", {"id": 1}, "the id 1 is used twice"),
        ("images", {"width": 0}, "above 0"),
        ("annotations", {"category_id": 8}, "not listed"),
        ("annotations", {"bbox": [1, 2, 3]}, "bbox"),
        ("annotations", {"bbox": [9, 9, -1, 3]}, "ends before it starts"),
        ("annotations", {"bbox": [120, 10, 180, 60]}, "outside its image of 200 x 100"),
        ("annotations", {"bbox": [0.1, 0.1, 0.5, 0.5]}, "in fractions"),
    ],
)
def test_bad_boxes_name_their_entry(field, change, message, tmp_path):
    (file,) = annotations.detection(tmp_path)
    content = json.loads(file.read_text())
    content[field][0] |= change
    with pytest.raises(ValueError, match=rf"entry \d of {field}: .*{message}"):
        Detection(write(file, content))
