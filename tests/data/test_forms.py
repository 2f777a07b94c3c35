"""One set of questions reads the same from every kind of file, however it was saved."""

import json

import pytest

from paattack_plugin.evaluation.tasks import Captions, Choices, Classes, Detection, Pope, Vqa
from tests.annotations import FORMS, save, write

ROWS = {
    Captions: [
        {"image": "a.png", "caption": ['a "big" dog, running', "it's a café"]},
        {"image": "b.png", "caption": ["two\nlines"]},
    ],
    Vqa: [
        {"image": "a.png", "question": "What's that?", "answers": ["None", "NA", "1,000", "it's"]},
        {"image": "b.png", "question": "How many;\tall told?", "answers": ["2"] * 10},
    ],
    Pope: [
        {"image": "a.png", "question": "Is there a dog?", "answer": "yes", "category": "random"},
        {"image": "b.png", "question": "Is there a car, or a bus?", "answer": "no", "category": "popular"},
    ],
    Choices: [
        {"image": "a.png", "question": "Which?", "A": "None", "B": "NA", "C": "1, 2", "answer": "NA"},
        {"image": "b.png", "question": "Who?", "A": "John F. Kennedy", "B": "Lincoln", "C": None, "answer": "A"},
    ],
    Classes: [{"image": "a.png", "label": 10}, {"image": "b.png", "label": 9}],
    Detection: [
        {"image": name, "width": 200, "height": 100, "class": "dog", "xmin": 1.5, "ymin": 2, "xmax": 30, "ymax": 40}
        for name in ("a.png", "a.png", "b.png")
    ],
}
TABLE = "image,question,answer\na.png,Is there a dog?,yes\nb.png,Is there a café?,no\n"


def read(tmp_path, content, kind=Pope, name="file.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return kind(tmp_path / name).questions


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ROWS)
def test_every_form_gives_the_same_questions(kind, form, tmp_path):
    questions = kind(save(tmp_path / f"file.{form}", ROWS[kind])).questions
    assert questions == kind(iter(ROWS[kind])).questions
    assert [question.image for question in questions] == ["a.png", "b.png"]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace(",", " | "),
        "My questions, second draft,\n,,\n" + TABLE + ",,\n\n",
        TABLE.replace("image,question,answer", '"File Name", QUESTION ,Ground-Truth'),
        TABLE.replace("\n", ",,\n"),
        TABLE.replace("yes\n", "TRUE\nimage,question,answer\n").replace(",no", ",0"),
    ],
)
def test_tables_as_spreadsheets_save_them(content, tmp_path):
    assert read(tmp_path, content) == read(tmp_path, TABLE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "photo,frage,antwort\na.png,Hund?,yes",
            'no "question" among the columns "photo", "frage", "antwort".*expects',
        ),
        ("x;y\n1;2", 'no "image" among the columns "x", "y".*expects rows with "image"'),
        (TABLE + "c.png, ,yes", 'line 4: "question" is empty'),
        (TABLE + "c.png,Is it?,maybe", "line 4: its label is 'maybe'"),
        (TABLE + "c.png,A dog, or a cat?,yes", "line 4.*4 cells under 3 columns"),
        (TABLE + 'c.png,"A dog?,yes\nd.png,A cat?,no', "line 4: not a valid table"),
        ("image,question,answer,Answer\na.png,Dog?,yes,no", 'two columns are named "Answer"'),
        ("id,image,question,answer\n7,a.png,Dog?,yes\n7,b.png,Dog?,no", "the id 7 is used 2 times"),
        ("image,question,answer\n", "holds no questions"),
        ("", "holds no questions"),
        (TABLE.encode("cp1252"), "not UTF-8"),
        (b"PK\x03\x04\x14\x00", "workbook"),
        (b"PAR1\x15\x00", "damaged parquet"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_table_names_its_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=rf"file\.csv.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "cell", ['["red", "it\'s"]', "['red', \"it's\"]", "['red'\n \"it's\"]", "red; it's", [{"answer": "red"}, "it's"]]
)
def test_lists_inside_a_cell(cell):
    (question,) = Vqa([{"image": 1, "question": "Q?", "answers": cell}]).questions
    assert question.references == ("red", "it's")


@pytest.mark.parametrize("cell", ["red, red, blue", "[red, blue]", [""] * 10])
def test_doubtful_lists_are_refused(cell):
    with pytest.raises(ValueError, match="row 1"):
        Vqa([{"image": 1, "question": "Q?", "answers": cell}])


def test_captions_by_row_by_column_and_in_brackets():
    texts = ["[sic] a dog [sic]", "a pup"]
    by_row = Captions([{"id": 1, "image": "a.png", "caption": text} for text in texts]).questions
    assert by_row == Captions([{"image": "a.png", "caption_1": texts[0], "Caption 2": texts[1]}]).questions
    assert by_row[0].references == tuple(texts)


def test_json_is_told_from_json_lines_by_its_content(tmp_path):
    rows, expected = ROWS[Pope], Pope(ROWS[Pope]).questions
    assert read(tmp_path, "\n".join(map(json.dumps, rows)), name="coco_pope_random.json") == expected
    assert read(tmp_path, json.dumps(rows, indent=2), name="array.jsonl") == expected
    assert Pope(write(tmp_path / "one.jsonl", rows[:1])).questions == expected[:1]


def splits_of(*files):
    return [question.split for question in Pope(*files).questions]


def test_files_are_splits_and_shards_are_not(tmp_path):
    def saved(*names, **columns):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return [save(tmp_path / name, [{"image": 1, "text": "Q?", "label": "no", **columns}]) for name in names]

    assert splits_of(*saved("random.json", "popular.csv", question_id=1)) == ["random", "popular"]
    assert splits_of(*saved("x/test/q.json", "y/test/q.json")) == ["x", "y"]
    assert splits_of(*saved("1.csv", "2.csv", category="c")) == ["1/c", "2/c"]
    assert splits_of(*saved("s/test-00000-of-00002.parquet", "s/test-00001-of-00002.parquet")) == ["", ""]
    saved("t/0000.parquet", "t/0001.parquet", "u/a-00000-of-00001.parquet", "u/b-00000-of-00001.parquet")
    saved("v/first.parquet", "v/second.parquet", "v/.cache/partial.parquet")
    assert [splits_of(tmp_path / each) for each in "stuv"] == [["", ""], ["", ""], ["a", "b"], ["", ""]]
    assert splits_of(*saved("kit.tsv", category="popular,random")) == ["popular", "random"]
    with pytest.raises(ValueError, match="the id 1 is used 2 times"):
        Pope(*saved("w/0.parquet", "w/1.parquet", question_id=1))
    with pytest.raises(ValueError, match="given twice"):
        Pope(*saved("again.csv") * 2)


def test_an_empty_caption_is_an_error_only_where_the_image_has_no_other(tmp_path):
    assert read(tmp_path, "image,caption\na.png,\na.png,a dog", Captions)[0].references == ("a dog",)
    with pytest.raises(ValueError, match=r"every caption of the image b\.png is empty"):
        read(tmp_path, "image,caption\nb.png,\na.png,a dog", Captions)


def test_ids_and_labels_that_a_table_turned_to_floats(tmp_path):
    floats = read(tmp_path, "image_id,label\n11.0,3.0\n12.00,10.0", Classes)
    assert floats == read(tmp_path, "image_id,label\n11,3\n12,10", Classes)


def test_one_name_typed_in_several_ways():
    typed = ["caf\u00e9", "cafe\u0301", "caf\u00e9.", "\uff43af\u00e9", "tea"]
    rows = [{"image": 1, "label": label, "split": split} for label, split in zip(typed, "aaAbb", strict=True)]
    questions = Classes(rows).questions
    assert [each.references[0] for each in questions] == [typed[0]] * 4 + ["tea"]
    assert [each.split for each in questions] == list("aaabb")
    with pytest.raises(ValueError, match="'tea' and 'Tea' differ only in case"):
        Classes([*rows, {"image": 1, "label": "Tea"}])


@pytest.mark.parametrize(
    ("columns", "cells", "references"),
    [
        ("answer,answer2", "dog,puppy", ("dog", "puppy")),
        ("answer,answer.1,answer.2", "dog,dog,puppy", ("dog", "dog", "puppy")),
        ("answer,answer_1,answer_2", "dog,puppy,dog", ("puppy", "dog")),
        ("Reference 1,Reference 2,Reference 3", "dog,,puppy", ("dog", "puppy")),
        ("answer,label2", "dog,easy", ("dog",)),
        ("answers,answer", ",dog", ("dog",)),
        ("answer", "2.0", ("2",)),
        ("answers", "-2.0; 2.5", ("-2", "2.5")),
    ],
)
def test_every_reference_is_kept(columns, cells, references, tmp_path):
    (question,) = read(tmp_path, f"image,question,{columns}\na.png,Q?,{cells}", Vqa)
    assert question.references == references


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("option1,option2,option3,option4", "pear,,plum,lime,C"),
        ("option4,option1,option3", "lime,pear,plum,plum"),
        ("choice_0,choice_1,choice_2", "pear,plum,lime,B"),
        ("A,B,C,D,E", "pear,,plum,lime,,C"),
    ],
)
def test_options_keep_their_places(columns, cells, tmp_path):
    (question,) = read(tmp_path, f"image,question,{columns},answer\na.png,Which?,{cells}", Choices)
    assert (question.options, question.references) == (("pear", "plum", "lime"), ("B",))


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        (Choices, "A,B,C,answer\na.png,Q?,x,,z,B", "line 2: its answer is the option B, which is empty"),
        (Choices, "A,B,C,D,answer\na.png,Q?,x,,z,A and C,D", "line 2: its option B is empty"),
        (Choices, "A,C,answer\na.png,Q?,x,z,A", "line 2: it has an option C, and no option B"),
        (Choices, "alt1,alt2,answer\na.png,Q?,x,y,y", 'line 2: it has no options, unless in "alt1", "alt2"'),
        (Choices, "first,second,answer\na.png,Q?,x,y,B", 'line 2: .*unless in "first", "second"'),
        (Choices, "candidates,answer\na.png,Q?,x; y,A", 'line 2: .*unless in "candidates"'),
        (Vqa, "answer,label\na.png,Q?,dog,easy\nb.png,Q?,,hard", 'line 3: "answer" is empty'),
        (Vqa, "question2,answer\na.png,Q?,R?,dog", 'line 2: it has both "question" and "question2"'),
        (Pope, "answer,answer2\na.png,Q?,yes,no", 'line 2: it has both "answer" and "answer2"'),
        (Vqa, "answer,,\na.png,Red, or blue?,red,", "line 2.*cells under 3 columns"),
        (Vqa, 'answer\na.png,Q?,"open\nb.png,Q?,12"\nc.png,Q?,dog', "line 2.*a stray quote"),
        (Vqa, "answers\na.png,Q?," + ";".join(["dog"] * 201), "line 2: it has 201 references"),
        (Captions, "caption" + "\na.png,,a dog" * 201, r"the image a\.png has 201 references"),
    ],
    ids=lambda value: str(value)[-20:],
)
@pytest.mark.parametrize("delimiter", ",\t")
def test_no_cell_is_dropped_or_shifted_without_a_word(kind, content, message, delimiter, tmp_path):
    with pytest.raises(ValueError, match=rf"file\.csv.*{message}"):
        read(tmp_path, f"image,question,{content}".replace(",", delimiter), kind)


def test_an_open_question_may_have_other_columns():
    row = {"image": 1, "question": "How many?", "answer": "2", "level": 2, "topic": "maths"}
    rows = [row, {**row, "options": "[]", "img_type": ["Tables", "Plots"]}]
    assert [each.references for each in Choices(rows).questions] == [("2",)] * 2


def test_a_cell_of_several_lines_with_commas_is_no_stray_quote(tmp_path):
    question = "Red, green, or blue?\nA. red, dark, matt\nB. green, or blue"
    assert read(tmp_path, f'image,question,answer\na.png,"{question}",B', Choices)[0].prompt == question
