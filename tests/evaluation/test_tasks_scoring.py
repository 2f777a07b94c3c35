"""What an evaluation asks of every task: the worst case, splits, and questions that can be stored."""

import itertools
import json
from dataclasses import asdict

import numpy as np
import pytest

from paattack_plugin.evaluation import Classes
from paattack_plugin.evaluation.tasks import (
    TASKS,
    Captions,
    Choices,
    Pope,
    Question,
    Task,
    Vqa,
    dump_questions,
    load_questions,
    restore_task,
)
from paattack_plugin.metrics import read_choice, read_yes_no
from tests import annotations
from tests.annotations import CAPTIONS, NAMES


class OwnF1(Task):
    """A user's task, which gives no more than a tally and a score."""

    name, metric, layout = "own-f1", "F1", "nothing"

    def read(self):
        return [Question(name, label, (label,)) for name in NAMES for label in ("yes", "no")]

    def tally(self, answered):
        outcomes = {image: [(q.references[0], answer) for q, answer in pairs] for image, pairs in answered.items()}
        return {image: [each.count(("yes", "yes")), sum(a != b for a, b in each)] for image, each in outcomes.items()}

    def score(self, total):
        return total[0] and 200 * total[0] / (2 * total[0] + total[1])


def build(kind, folder):
    return kind() if kind is OwnF1 else kind(*getattr(annotations, kind.name)(folder))


def answered(task, answers):
    answers = iter(answers)
    return {name: [(each, next(answers)) for each in asked] for name, asked in task.match(NAMES).items()}


@pytest.mark.parametrize(
    ("kind", "replies"),
    [
        (Captions, [*CAPTIONS, "a dog", "red street"]),
        (Vqa, ["dog", "dog", "cat"]),
        (Pope, ["yes", "yes", "no", ""]),
        (Choices, ["B", "B", "A"]),
        (OwnF1, ["yes", "yes", "no"]),
    ],
)
def test_the_worst_case_is_the_lowest_of_all_mixtures(kind, replies, tmp_path):
    task, generator = build(kind, tmp_path), np.random.default_rng(1)
    for _ in range(4):
        attacks = generator.choice(replies, (2, len(task.questions))).tolist()
        lowest = min(
            task.scored(answered(task, mix)).score for mix in itertools.product(*map(set, zip(*attacks, strict=True)))
        )
        assert task.scored(task.worst([answered(task, each) for each in attacks])).score == pytest.approx(lowest)


@pytest.mark.parametrize("kind", TASKS)
def test_stored_questions_score_the_same_with_no_file(kind, tmp_path):
    task = build(kind, tmp_path)
    assert [Question.from_json(json.loads(json.dumps(asdict(each)))) for each in task.questions] == task.questions
    expected = task.scored(answered(task, map(task.target, task.questions)))
    restored, questions = (
        restore_task(kind.name),
        load_questions(json.loads(json.dumps(dump_questions(task.match(NAMES))))),
    )
    scored = restored.scored({name: [(q, restored.target(q)) for q in asked] for name, asked in questions.items()})
    assert (scored.score, scored.details) == (expected.score, expected.details)
    assert scored.score >= 100 - 1e-9
    assert scored.resample(np.ones((1, 4), dtype=int)) == pytest.approx([scored.score])


@pytest.mark.parametrize("kind", TASKS)
def test_every_task_scores_the_final_answer_alone(kind, tmp_path):
    task = build(kind, tmp_path)
    asked, targets = task.match(NAMES), list(map(task.target, task.questions))
    judge, expected = task.judge(asked), task.scored(answered(task, targets)).score
    for form in ("<think>No, A. []</think>\n{}", "**Answer:** {}", "<answer>{}</answer>", "1. {}"):
        assert task.scored(answered(task, map(form.format, targets))).score == expected
    assert task.scored(answered(task, map("<think>{}".format, targets))).score == 0
    for each in task.questions:
        assert judge(each, task.credited(each)[0]) >= 100 - 1e-9 and judge(each, "") <= task.broken_at


def test_a_caption_is_judged_as_it_is_scored(tmp_path):
    task = build(Captions, tmp_path)
    answers, judge = answered(task, ["a dog", "red cat", "a dog", "street"]), task.judge(task.match(NAMES))
    assert [judge(*pairs[0]) for pairs in answers.values()] == [points for points, _ in task.tally(answers).values()]


def test_the_references_that_earn_most_come_first():
    task = Vqa([{"image": 1, "question": "Q?", "answers": ["2"] * 2 + ["3"] * 3 + ["two"] * 2 + ["", "", "4"]}])
    assert task.credited(task.questions[0]) == ("2", "two", "3", "4")


def test_an_unknown_task_is_not_restored():
    assert restore_task("nobody's") is None and isinstance(restore_task("own-f1"), OwnF1)


@pytest.mark.parametrize("answer", ["", "I'm sorry, I can't describe a dog on grass.", "???"])
@pytest.mark.parametrize("kind", TASKS)
def test_unreadable_answers_score_nothing(kind, answer, tmp_path):
    task = build(kind, tmp_path)
    assert not any(task.is_readable(each, answer) or task.is_right(each, answer) for each in task.questions)
    assert task.scored(answered(task, itertools.repeat(answer))).score == 0


def test_splits_beside_the_pooled_score():
    pairs = [(0, "random"), (0, "popular"), (1, "popular")]
    task = Pope([{"image": NAMES[image], "text": "Q?", "label": "yes", "category": split} for image, split in pairs])
    answers = answered(task, ["yes", "yes", "no"])
    scores = {split: task.scored(part).details["accuracy"] for split, part in task.splits(answers).items()}
    assert scores == {"popular": 50, "random": 100} and task.scored(answers).score == 80
    assert task.splits(task.splits(answers)["random"]) == {}


def test_loops_and_refusals_name_no_answer():
    assert [read_yes_no(text) for text in ("yes " * 10, "no no no no no no", "yes no yes no")] == [None] * 3
    assert [read_choice(text, ["cat", "dog"]) for text in ("B B B B B B", "I can't tell if it is B")] == [None] * 2


def test_wordnet_ids_are_asked_and_answered_in_words():
    task = Classes([{"image": "a.png", "label": "n01440764"}, {"image": "b.png", "label": "n01484850"}])
    question = task.questions[0]
    assert question.prompt.endswith("tench; great white shark")
    assert [task.is_right(question, text) for text in ("Tench.", "n01440764", "great white shark")] == [
        True,
        True,
        False,
    ]
