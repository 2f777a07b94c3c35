import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from paattack_plugin.evaluation.tasks import TASKS, Captions, Choices, Classes, Pope, Question, Task, Vqa
from tests import annotations
from tests.annotations import NAMES, write

each_task = pytest.mark.parametrize("kind", TASKS)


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


def test_pope_counts_an_unreadable_answer_as_an_error_and_never_as_yes(tmp_path):
    task = Pope(*annotations.pope(tmp_path))
    answers = {name: [(dog, "Yes"), (car, "")] for name, (dog, car) in task.match(NAMES).items()}
    assert task.scored(answers).score == pytest.approx(200 / 3)
    assert task.details(total(task, "")) == {"accuracy": 0, "yes_share": 0, "published_rule_f1": pytest.approx(200 / 3)}


def test_prompts_stay_those_of_stored_answers(tmp_path):
    first = [kind(*files_of(kind, tmp_path)).questions[0] for kind in (Captions, Vqa, Pope, Choices)]
    first += Choices([{"image": 1, "question": "Which?", "choices": ["cat", "dog"], "answer": "B"}]).questions
    assert [(question.prompt, question.bare_prompt) for question in first] == [
        ("Provide a short caption for this image.", ""),
        ("What animal?\nAnswer the question using a single word or phrase.", "What animal?"),
        ("Is there a dog?\nAnswer Yes or No.", "Is there a dog?"),
        ("Which?\nA. cat\nB. dog", "Which?\nA. cat\nB. dog"),
        ("Which?\nA. cat\nB. dog\nAnswer with the letter of the correct option.", "Which?\nA. cat\nB. dog"),
    ]


@pytest.mark.parametrize(
    "entry",
    [
        {"question": "Which? (A) cat (B) dog", "answer": "dog"},
        {"question": "Which? (A) cat (B) dog", "answer": "(B)"},
        {"question": "Which?\n\nA. cat\nB. dog Please answer directly with only the letter.", "answer": "B. dog"},
        {"question": "Which?", "A": "cat", "B": "dog", "C": "", "answer": "B"},
        {"question": "Which?", "options": {"A": "cat", "B": "dog"}, "answer": "Dog"},
        {"question": "Which?", "options": ["A. cat", "B. dog"], "answer": "dog"},
        {"question": "Which?", "option 1": "cat", "option 2": "dog", "answer": "B"},
    ],
)
def test_options_are_data(entry):
    task = Choices([{"image": NAMES[0], **entry}])
    (question,) = task.questions
    assert (question.options, question.references) == (("cat", "dog"), ("B",)) and "dog" in question.prompt
    assert [task.is_right(question, answer) for answer in ("B", "(B) dog", "dog", "cat")] == [True, True, True, False]


@pytest.mark.parametrize(
    "entry",
    [
        {"question": "Who?", "choices": ["John B. Kennedy", "Lincoln"]},
        {"question": "Who?\nA. John B. Kennedy\nB. Lincoln"},
    ],
)
def test_initials_are_not_options(entry):
    (question,) = Choices([{"image": 1, "answer": "A", **entry}]).questions
    assert question.options == ("John B. Kennedy", "Lincoln")


def test_a_hint_comes_first():
    (question,) = Choices(
        [{"image": 1, "question": "Q?", "hint": "Look.", "A": "x", "B": "y", "answer": "A"}]
    ).questions
    assert question.prompt.startswith("Hint: Look.\nQ?\nA. x")


def test_indices_are_read_where_a_zero_shows_how_they_count():
    rows = [{"image": 1, "question": "Which?", "choices": ["cat", "dog", "cow"], "answer": index} for index in (2, 0)]
    assert [each.references for each in Choices(rows).questions] == [("C",), ("A",)]
    with pytest.raises(ValueError, match="from 0 or from 1"):
        Choices(rows[:1])


def test_a_number_that_may_be_an_index_is_refused(tmp_path):
    row = {"image": 1, "question": "How many?", "choices": ["1", "2", "3", "40"]}
    for source in ([{**row, "answer": 2}], annotations.save(tmp_path / "file.csv", [{**row, "answer": "2"}])):
        with pytest.raises(ValueError, match="2 may be an index or an option's text"):
            Choices(source)
    assert [each.references for each in Choices([{**row, "answer": "2"}, {**row, "answer": 40}]).questions] == [
        ("B",),
        ("D",),
    ]


def test_text_vqa_has_its_own_normalisation(tmp_path):
    row = {"image_id": 11, "question": "What shop?", "answers": ["mcdonald 's"] * 5 + ["a,b"] * 5}
    published, named = write(tmp_path / "val.json", {"data": [row]}), annotations.save(tmp_path / "TextVQA.tsv", [row])
    for task in (Vqa(published), Vqa(named, rule="textvqa"), Vqa([{**row, "ocr_tokens": []}])):
        assert [task.score(total(task, answer)) for answer in ("McDonald's", "ab")] == [100, 100]
    assert total(Vqa([row]), "McDonald's")[0] == total(Vqa(named), "ab")[0] == 0


def test_vqa_with_one_answer_and_with_odd_ones():
    def score(answers, answer):
        return total(Vqa([{"image": 11, "question": "Q?", "answer": answers}]), answer)[0]

    assert [score("dog", "A dog."), score(["a"] * 10, ""), score(["i don't know"] * 10, "I don't know")] == [
        100,
        0,
        100,
    ]


def edited(file, change):
    content = json.loads(file.read_text())
    change(content)
    return write(file, content)


def test_ids_may_be_text_and_must_not_repeat(tmp_path):
    (file,) = annotations.captions(tmp_path)
    expected = Captions(file).questions
    assert Captions(edited(file, lambda content: content["annotations"][0].update(image_id="11"))).questions == expected
    with pytest.raises(ValueError, match="the id 12 is used twice"):
        Captions(edited(file, lambda content: content["images"][0].update(id="12")))


@pytest.mark.parametrize("field", ["questions", "annotations"])
def test_vqa_ids_must_not_repeat(field, tmp_path):
    files = annotations.vqa(tmp_path)
    assert Vqa(*files[::-1]).questions == Vqa(*files).questions
    edited(files[field == "annotations"], lambda content: content[field][0].update(question_id=3))
    with pytest.raises(ValueError, match="the question_id 3 is used twice"):
        Vqa(*files)


def test_vqa_says_how_many_entries_have_no_partner(tmp_path):
    files = annotations.vqa(tmp_path)
    edited(files[0], lambda content: content["questions"][0].update(question_id=77))
    task = Vqa(*files)
    assert (len(task.questions), list(task.left_out.values())) == (3, [2])
    with pytest.raises(ValueError, match="its file of questions is not given"):
        Vqa(files[1])


def test_classes_from_folders(tmp_path):
    names = ["cat/1.png", "hot_dog/1.png", "hot_dog/more/2.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(annotations.picture(0))
    (tmp_path / "empty").mkdir()
    task = Classes(tmp_path)
    assert task.folder == tmp_path and list(task.match(names)) == names
    assert (
        task.questions[0].options == ("cat", "empty", "hot_dog") and "cat; empty; hot_dog" in task.questions[0].prompt
    )
    assert task.score(total(task, "A hot dog.", names)) == pytest.approx(200 / 3)
    (tmp_path / "loose.png").write_bytes(annotations.picture(0))
    with pytest.raises(ValueError, match=r"loose\.png is in no class's folder"):
        Classes(tmp_path)


def test_classes_from_numbers_and_their_names(tmp_path):
    rows = [{"image": 11, "label": 10}, {"image": 12, "label": 2}]
    assert Classes(rows).questions[0].options == ("2", "10")
    names = tuple("zyxwvutsrqp")
    described = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = pyarrow.Table.from_pylist(rows).replace_schema_metadata({"huggingface": json.dumps(described)})
    pyarrow.parquet.write_table(table, tmp_path / "labels.parquet")
    assert [(each.references, each.options) for each in Classes(tmp_path).questions] == [
        (("p",), names),
        (("x",), names),
    ]


def test_a_category_is_the_class_only_where_there_is_no_label():
    rows = [{"image": 11, "category": "cat"}, {"image": 12, "category": "x", "class": "dog"}]
    assert [(each.references, each.split) for each in Classes(rows).questions] == [(("cat",), ""), (("dog",), "x")]


def test_a_question_with_irregular_labels_is_scored_by_its_letter():
    task = Choices([{"image": 11, "question": "Which?\nA. cat\nB. dog\nC bird", "answer": "C"}])
    assert [task.score(total(task, answer)) for answer in ("The answer is C.", "B")] == [100, 0]


def test_a_task_of_the_users_own(tmp_path):
    class Mentions(Task):
        name, metric, layout = "mentions", "recall", 'JSON Lines with "image" and "object"'

        def read(self, file):
            rows = map(json.loads, file.read_text().splitlines())
            return [Question(row["image"], "What is in this image?", (row["object"],)) for row in rows]

        def tally(self, answered):
            return {
                image: [100 * sum(question.references[0] in answer for question, answer in pairs), len(pairs)]
                for image, pairs in answered.items()
            }

    task = Mentions(
        str(write(tmp_path / "own.jsonl", [{"image": NAMES[0], "object": each} for each in ("dog", "cat")]))
    )
    assert task.score(total(task, "a dog")) == 50
    assert [task.is_right(question, "a dog") for question in task.questions] == [True, False]
    assert [task.judge(task.match(NAMES))(question, "a dog") for question in task.questions] == [100, 0]
    with pytest.raises(ValueError, match="the field 'object' is missing"):
        Mentions(write(tmp_path / "own.jsonl", [{"image": NAMES[0]}]))
