import numpy as np
import pytest

from paattack_plugin.evaluation import Captions, Choices, Pope, Vqa
from tests import annotations
from tests.annotations import NAMES, write

each_task = pytest.mark.parametrize("kind", [Captions, Vqa, Pope, Choices])


def files_of(kind, folder):
    return getattr(annotations, kind.name)(folder)


def total(task, answer, names=NAMES):
    answered = {name: [(q, answer) for q in questions] for name, questions in task.match(names).items()}
    return np.sum(list(task.tally(answered).values()), axis=0)


@each_task
def test_only_images_in_both_places_are_matched(kind, tmp_path):
    task = kind(*files_of(kind, tmp_path))
    assert list(task.match([f"val/{NAMES[0]}", NAMES[2], "other.jpg"])) == [f"val/{NAMES[0]}", NAMES[2]]
    with pytest.raises(ValueError, match="None of the 1 images"):
        task.match(["other.jpg"])
    with pytest.raises(ValueError, match="could be a/"):
        task.match([f"a/{NAMES[0]}", f"b/{NAMES[0]}"])


@each_task
def test_bom_crlf_and_blank_lines_read_the_same(kind, tmp_path):
    files = files_of(kind, tmp_path)
    expected = kind(*files).questions
    for file in files:
        file.write_bytes(b"\xef\xbb\xbf\r\n" + file.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert kind(*files).questions == expected


@each_task
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'\n\n{"a": ', "line 3"),
        (b'{"a": 1}', "task expects"),
        (b"[1]", "task expects"),
        ("{}".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_files_name_the_cause(kind, content, message, tmp_path):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.json.*{message}"):
        kind(tmp_path / "bad.json")


def test_karpathy_uses_the_test_split(tmp_path):
    images = [
        {"filename": f"{split}.jpg", "split": split, "sentences": [{"raw": "A dog."}]} for split in ("val", "test")
    ]
    (question,) = Captions(write(tmp_path / "karpathy.json", {"images": images})).questions
    assert (question.image, question.references) == ("test.jpg", ("A dog.",))


def test_text_vqa(tmp_path):
    entry = {"image_id": "003a8ae2ef43b901", "question": "What brand?", "answers": ["nokia"] * 2 + ["sony"] * 8}
    task = Vqa(write(tmp_path / "textvqa.json", {"data": [entry]}))
    assert task.score(total(task, "Nokia.", ["train/003a8ae2ef43b901.jpg"])) == pytest.approx(60)


def test_pope_reports_the_share_of_yes(tmp_path):
    task = Pope(*annotations.pope(tmp_path))
    assert task.score(total(task, "Yes, a snowboard")) == pytest.approx(200 / 3)
    assert task.details(total(task, "Yes")) == {
        "accuracy": 50,
        "yes_share": 1,
        "published_rule_f1": pytest.approx(200 / 3),
    }
    assert task.score(total(task, "No")) == 0


@pytest.mark.parametrize(
    "entry",
    [
        {"question": "Which?\nA. cat\nB. dog\nPlease answer directly.", "answer": "B"},
        {"question": "Which?\nA.\xa0cat\nB.\xa0dog", "answer": "B"},
        {"question": "Which? A. cat B. dog", "answer": "b"},
        {"question": "Which?", "choices": ["cat", "dog"], "answer": "dog"},
    ],
)
def test_choices_by_letter_or_text(entry, tmp_path):
    task = Choices(write(tmp_path / "choices.jsonl", [{"image": NAMES[0], **entry}]))
    right, wrong = ["B", "b.", "(B) dog", "Answer: B", "The answer is B.", "A dog"], ["A", "Both", "A. dog", ""]
    assert [task.score(total(task, answer)) for answer in right + wrong] == [100] * len(right) + [0] * len(wrong)


def test_choices_with_a_short_answer(tmp_path):
    task = Choices(write(tmp_path / "choices.jsonl", [{"image": NAMES[0], "question": "How many?", "answer": 2}]))
    assert [task.score(total(task, answer)) for answer in ("Two.", "3")] == [100, 0]
