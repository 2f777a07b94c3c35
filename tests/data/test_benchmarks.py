"""Seven benchmarks, each in a small file of its published shape, against a score worked out by hand."""

import base64
import csv
import itertools
import json
from dataclasses import dataclass, replace

import numpy as np
import pytest

from paattack_plugin.cli import main
from paattack_plugin.cli.task_flags import RULES
from paattack_plugin.evaluation.tasks import (
    TASKS,
    Choices,
    Classes,
    Pope,
    Vqa,
    dump_questions,
    load_questions,
    restore_task,
)
from paattack_plugin.evaluation.tasks.class_words import class_words, imagenet_info
from tests import chat_server
from tests.annotations import picture, save, write

NAMES = ["a.png", "b.png", "c.png", "7/image.png", "9/image.png", "ILSVRC2012_val_1.JPEG", "ILSVRC2012_val_2.JPEG"]


def as_cell(value):
    return (
        base64.b64encode(value).decode()
        if isinstance(value, bytes)
        else float(value)
        if isinstance(value, int)
        else value
    )


@dataclass
class Benchmark:
    task: type
    file: str
    columns: tuple
    lines: list  # the cells of a row, then what the model replies
    metric: str
    score: float
    rule: str | None = None

    @property
    def rows(self):
        return [dict(zip(self.columns, line, strict=False)) for line in self.lines]

    def publish(self, folder):
        path, rows = folder / self.file, self.rows
        if self.file == "val.txt":
            path.write_text("".join("{image} {label}\n".format(**row) for row in rows))
        elif "id" in self.columns:
            write(path, {row.pop("id"): row for row in rows})
        elif "questionId" in self.columns:
            write(path, {"dataset_name": "SP-DocVQA", "data": rows})
        else:
            save(path, rows)
        return path

    def save_again(self, folder):
        """With a mark at its start, semicolons, capitals, whole numbers as floats, and an empty row."""
        lines = [list(map(as_cell, line[:-1])) for line in self.lines]
        header = [] if self.file == "val.txt" else [[name.upper() for name in self.columns]]
        with (folder / "sheet.csv").open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";").writerows([*header, *lines, [""] * len(self.columns)])
        return folder / "sheet.csv"

    def replies(self):
        return [line[-1] for line in self.lines if line[-1] is not None]

    def answered(self, task, replies=None):
        reply = dict(zip(task.questions, replies or self.replies(), strict=True))
        return {name: [(each, reply[each]) for each in asked] for name, asked in task.match(NAMES).items()}


MME = Benchmark(
    Pope,
    "mme.parquet",
    ("question_id", "image", "category", "question", "answer"),
    [
        ("color/1.png", picture(1), "color", "Is it red? Please answer yes or no.", "Yes", "**Yes**"),
        ("color/1.png", picture(1), "color", "Is it blue? Please answer yes or no.", "No", "No."),
        ("color/2.png", picture(2), "color", "Is it grey? Please answer yes or no.", "Yes", "Yes"),
        ("color/2.png", picture(2), "color", "Is it pink? Please answer yes or no.", "No", "Yes"),
        ("count/1.png", picture(1), "count", "Are there two? Please answer yes or no.", "Yes", "Yes"),
        ("count/1.png", picture(1), "count", "Are there six? Please answer yes or no.", "No", "No"),
    ],
    "MME score",
    100 * (5 / 6 + 2 / 3),
    "mme",
)
SCIENCE_QA = Benchmark(
    Choices,
    "problems.json",
    ("id", "image", "question", "choices", "answer", "hint", "lecture", "solution"),
    [
        ("7", "image.png", "Which is a solid?", ["air", "ice"], 1, "Look.", "", "", "B"),
        ("8", None, "Which is a verb?", ["run", "red"], 1, "", "", "", None),
        ("9", "image.png", "How many poles?", ["1", "3", "2"], 2, "", "", "", "B"),
    ],
    "accuracy",
    50,
)
GQA = Benchmark(
    Vqa,
    "questions.json",
    ("id", "imageId", "question", "answer"),
    [("07", "a", "What is on the desk?", "lamp", "Lamp."), ("08", "b", "Who rides?", "man", "a man")],
    "exact match",
    50,
    "exact",
)
CHART_QA = Benchmark(
    Vqa,
    "test_human.json",
    ("imgname", "query", "label"),
    [
        ("a.png", "How tall?", "12.5", "Answer: 13"),
        ("a.png", "What change?", "-5", "5"),
        ("b.png", "Which years?", "[2014, 2016]", "[2014, 2016]"),
        ("b.png", "Which lands?", "[Chad, Mali]", "[chad, mali]"),
    ],
    "relaxed accuracy",
    75,
    "relaxed",
)
DOC_VQA = Benchmark(
    Vqa,
    "val.json",
    ("questionId", "image", "question", "answers"),
    [
        (1, "documents/a.png", "Who signed?", ["J. Smith", "Smith"], "smyth"),
        (2, "documents/b.png", "When?", ["1975"], "May"),
    ],
    "ANLS",
    (80 + 0) / 2,
    "anls",
)
MMBENCH = Benchmark(
    Choices,
    "dev.tsv",
    ("index", "image", "question", "A", "B", "answer"),
    [
        (1, picture(1), "Which animal?", "cat", "dog", "A", "A"),
        (2, picture(2), "Which colour?", "red", "blue", "B", "B"),
        (1000001, 1, "Which animal?", "dog", "cat", "B", "A"),
        (1000002, 2, "Which colour?", "blue", "red", "A", "A"),
    ],
    "circular accuracy",
    50,
    "circular",
)
IMAGENET = Benchmark(Classes, "val.txt", ("image", "label"), [(NAMES[5], 2, "2"), (NAMES[6], 10, "2")], "accuracy", 50)
ALL = [MME, SCIENCE_QA, GQA, CHART_QA, DOC_VQA, MMBENCH, IMAGENET]


@pytest.mark.parametrize("case", ALL, ids=lambda each: each.file)
def test_as_published_and_as_a_spreadsheet_saves_it(case, tmp_path):
    for task in (
        case.task(case.publish(tmp_path)),
        case.task(case.save_again(tmp_path), rule=case.rule),
    ):
        assert task.left_out == ({"no picture": 1} if case is SCIENCE_QA else {})
        answered, restored = case.answered(task), restore_task(task.name)
        stored = load_questions(json.loads(json.dumps(dump_questions(task.match(NAMES)))))
        scored = restored.scored(
            {
                name: [(each, reply) for each, (_, reply) in zip(stored[name], pairs, strict=True)]
                for name, pairs in answered.items()
            }
        )
        assert (restored.metric_of(task.questions), scored.score) == (case.metric, pytest.approx(case.score))
        assert scored.resample(np.full((1, len(answered)), 2)) == pytest.approx([case.score])


@pytest.mark.parametrize(
    ("case", "rule", "metric", "score"),
    [(MME, "f1", "F1", 600 / 7), (GQA, "vqa", "VQA accuracy", 100), (MMBENCH, "plain", "accuracy", 75)],
)
def test_the_user_can_choose_the_rule(case, rule, metric, score, tmp_path):
    task = case.task(case.publish(tmp_path), rule=rule)
    assert (task.metric_of(task.questions), task.scored(case.answered(task)).score) == (
        metric,
        pytest.approx(score),
    )


def test_the_flag_knows_every_rule():
    assert {rule: task.name for task in TASKS for rule in task.rules} == RULES
    with pytest.raises(ValueError, match="no rule 'anls'; it has f1, mme"):
        Pope(MME.rows, rule="anls")


def test_mme_adds_up_its_categories_and_needs_pairs():
    rows = [{**row, "question_id": index} for index, row in enumerate(MME.rows)]  # as VLMEvalKit has them
    task = Pope(rows)
    assert task.scored(MME.answered(task)).details["mme_total"] == (75 + 50) + (100 + 100)
    for unpaired in (rows[1:], MME.rows[1:]):
        with pytest.raises(ValueError, match="has no partner"):
            Pope(unpaired, rule="mme")
    with pytest.raises(ValueError, match="used 2 times"):
        Pope(MME.rows[:1] * 2)


def test_turns_must_be_there_and_share_their_image():
    with pytest.raises(ValueError, match="has no turns"):
        Choices(MMBENCH.rows[:2], rule="circular")
    with pytest.raises(ValueError, match="1000001 turns the options of 1, but has another image"):
        Choices([{**row, "image": f"{row['index']}.png"} for row in MMBENCH.rows])


@pytest.mark.parametrize(("case", "replies"), [(MME, ["Yes", "No"]), (MMBENCH, ["A", "B"])])
def test_the_worst_case_of_groups_is_the_lowest_of_all_mixtures(case, replies):
    task, generator = case.task(case.rows), np.random.default_rng(0)
    for attacks in generator.choice(replies, (5, 2, len(task.questions))).tolist():
        mixtures = itertools.product(*map(set, zip(*attacks, strict=True)))
        lowest = min(task.scored(case.answered(task, each)).score for each in mixtures)
        assert task.scored(task.worst([case.answered(task, each) for each in attacks])).score == lowest


def test_imagenet_indices_are_asked_and_answered_in_words(tmp_path):
    task = Classes(IMAGENET.publish(tmp_path))
    assert task.questions[0].prompt.endswith("great white shark; brambling")
    assert task.is_right(task.questions[0], "A great white shark.")
    (tmp_path / "val.txt").write_text("a b.jpg 2\n\nc.jpg\n")
    with pytest.raises(ValueError, match=r"val\.txt, line 3"):
        Classes(tmp_path / "val.txt")


@pytest.mark.parametrize("by_id", [False, True])
def test_each_of_imagenet_s_classes_has_a_short_name_of_its_own(by_id, tmp_path):
    labels = imagenet_info().label_names() if by_id else range(1000)
    (tmp_path / "val.txt").write_text("".join(f"ILSVRC2012_val_{each}.JPEG {each}\n" for each in labels))
    task = Classes(tmp_path / "val.txt")
    names = task.questions[0].prompt.partition("names: ")[2].split("; ")
    assert [names[place] for place in (0, 134, 517)] == ["tench", "crane bird", "construction crane"]
    assert max(len(name.split()) for name in names) <= 5
    for question, name in zip(task.questions, names, strict=True):
        assert task.is_right(question, name) and task.is_right(question, f"{name.capitalize()}.")
    assert not task.is_right(task.questions[134], "crane") and not task.is_right(task.questions[134], names[517])


def test_a_stored_prompt_with_wordnet_s_glosses_still_scores():
    ids = ["n01440764", "n02012849", "n03126707"]
    task = Classes([{"image": f"{each}.png", "label": each} for each in ids])
    prompt = f"{task.questions[0].bare}\nAnswer with one of these names: {'; '.join(class_words(ids))}"
    assert task.is_right(replace(task.questions[0], prompt=prompt), "tench")


@pytest.mark.parametrize(
    ("kind", "mark", "cell", "answer"),
    [
        (Vqa, ";", "12,5", "12.5"),
        (Vqa, ";", "-0,125", "-0.125"),
        (Vqa, ";", "1.234,5", "1234.5"),
        (Vqa, ",", '"12,5"', "12.5"),
        (Vqa, ",", '"1,234"', "1234"),
        (Choices, ";", "12,5", "12.5"),
    ],
)
def test_a_decimal_comma_is_a_point(kind, mark, cell, answer, tmp_path):
    (tmp_path / "chart.csv").write_text(f"imgname{mark}query{mark}label\na.png{mark}How?{mark}{cell}\n")
    task = kind(tmp_path / "chart.csv")
    assert task.is_right(task.questions[0], answer) and not task.is_right(task.questions[0], "125")


@pytest.mark.parametrize(("cell", "rule"), [("1,234", "relaxed"), ("12,5", "anls")])
def test_a_comma_that_may_be_a_decimal_one_names_its_row(cell, rule, tmp_path):
    (tmp_path / "chart.csv").write_text(f"image;question;answer\na.png;How?;{cell}\n")
    with pytest.raises(ValueError, match=r"chart\.csv, line 2: the comma"):
        Vqa(tmp_path / "chart.csv", rule=rule)


@pytest.mark.parametrize("benchmarks", [(MME, MMBENCH), (SCIENCE_QA, GQA, IMAGENET), (CHART_QA,), (DOC_VQA,)])
def test_from_the_command_line(benchmarks, llava_name, tmp_path, monkeypatch, capsys):
    for seed, name in enumerate(NAMES):
        (tmp_path / "photos" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "photos" / name).write_bytes(picture(seed + 10))
    command = ["evaluate", tmp_path / "photos", "--model", llava_name, "--attack", "noise", "--out", tmp_path / "out"]
    with chat_server.serving(monkeypatch) as server:
        command += ["--victim", "openai:oracle", "--base-url", server.url, "--max-new-tokens", 33]
        for each in benchmarks:
            command += [
                f"--{each.task.name}",
                file := each.publish(tmp_path),
                *(["--rule", each.rule] if each.rule else []),
            ]
            server.answers.update(
                zip((asked.prompt for asked in each.task(file).questions), each.replies(), strict=True)
            )
        assert main(list(map(str, command))) == 0
    assert {body["max_tokens"] for body, _ in server.requests} == {33}
    rows = json.loads((tmp_path / "out" / "results.json").read_text())["rows"]
    assert {row["metric"]: row["clean"] for row in rows} == pytest.approx(
        {each.metric: each.score for each in benchmarks}
    )
    printed = capsys.readouterr()
    assert all(each.metric in printed.out for each in benchmarks)
    assert ("no picture" in printed.out + printed.err) == (SCIENCE_QA in benchmarks)
