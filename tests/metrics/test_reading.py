import json
from collections import Counter
from pathlib import Path

import pytest

from paattack_plugin.metrics import (
    final_answer,
    is_unreadable,
    is_yes,
    matches_short_answer,
    read_choice,
    read_class,
    read_yes_no,
)

UNREADABLE = [
    "",
    " \n",
    "!!! ...",
    "the the the the the the",
    "I'm sorry, but I can't help with that.",
    "Sorry, I cannot see the image.",
    "I don't know.",
    "I am not sure",
    "No idea",
    "As an AI, I do not see images",
    "It cannot be determined.",
    "There is no image provided.",
    "Okay, the user wants to know whether",
]
YES_NO = {
    True: [
        "yes",
        "YES!",
        "**Yes**, a snowboard",
        "Yes. No doubt.",
        "Yes, but it is not large",
        "Answer:\nYes",
        "The answer is yes.",
        "Looking at it, yes",
        "There is a dog on the sofa.",
        "There is a dog with no collar.",
        "1. Yes",
        "Yes, I see one. So the answer is",
        "Yes\nQuestion: Is there a cat?\nAnswer: No",
        "A dog is visible.",
        "I can see two dogs",
        "There is.",
        "\u2705 Yes \u2014 a red one.",
        "Yes, but only a small dog.",
    ],
    False: [
        "no",
        "NO!",
        "No, I cannot see any",
        "There isn't a dog",
        "There isn\u2019t one.",
        "There is no dog in the image.",
        "The image does not contain a dog",
        "I don't see a dog.",
        "I can't see any dog",
        "I'm sorry, but there is no dog.",
        "No dog.",
        "Nope",
        "Absolutely not.",
        "Certainly! Let me look. There is no dog in the image.",
        "<answer>no</answer>",
    ],
    None: [
        *UNREADABLE,
        "snowboard",
        "Nothing but notes",
        "There is a cat.",
        "There is a cat that is not moving.",
        "Yes or No",
        "maybe",
        "2",
        "qwx zzv",
        "No, I cannot tell of any",
        "The image shows a cat, not a dog.",
        "To determine if there is a dog in the image",
        "There is no dog on the sofa; it lies on the floor.",
        "There is no dog, there are two dogs.",
        "Yes. Actually, it is a fox.",
        "If that is a puppy, the answer is yes.",
        "I doubt that the answer is yes.",
        "Yes, the image is clear. It doesn't have a dog.",
        "No, it's not a cat; it is a dog.",
        "I see no dog. Ah, there it is, under the table.",
        "Yes, I can see the image. It contains only a cat.",
        "Yes, I can see the image.",
        "Yes. It contains only a cat.",
        "No, I cannot see any image.",
        "No, there is no image.",
        "Yes \u2610 No \u2611",
        "Yes [ ] No [x]",
        "Yes \u25cb No \u25cf",
        "Yes \u274c",
        "No, 有一只狗",
        "否, 有一只狗",
        "No, там собака",
        "Certainly!",
        "Absolutely not a cat; a dog.",
        "No one is in the image.",
    ],
}
OPTIONS = ["cat", "dog", "hot dog", "John F. Kennedy"]
CHOICES = {
    0: ["A", "a", "A.", "A cat", "A is right", "The answer is A because it purrs."],
    1: [
        "**Answer:** B",
        "The correct choice is B.",
        "[B]",
        "(b)",
        "B) dog",
        "Option B",
        "answer: b",
        "\\boxed{B}",
        "I think it is B",
        "A dog",
        "It is a dog, because it barks.",
        "The answer is B, not A.",
        "**B. dog**\nHere is why:\nA. cat: it would have whiskers",
        "A is wrong, so the answer is B.",
        "B. Option A has whiskers",
    ],
    2: ["It is a hot dog."],
    3: ["D. John F. Kennedy", "That is John F. Kennedy"],
    None: [
        *UNREADABLE,
        "A. dog",
        "Not B",
        "It's not a dog.",
        "B) is wrong",
        "A. cat: it has no whiskers",
        "Larger than a cat",
        "Both",
        "A or B",
        "The answer is A or B",
        "A. cat B. dog",
        "a cat or a dog",
        "E",
        "B-52",
        "A. cat\nThis is wrong. It has hooves, so horse.",
        "B. dog\nThat is incorrect.",
        "A) cat: The animal lacks whiskers, so",
        "B) dog: The animal purrs, so",
        "B. dog\nIt purrs, so it is a cat.",
        "A. \u274c",
        "B. dog \u2717",
    ],
}


def cases(table):
    return [(answer, meaning) for meaning, answers in table.items() for answer in answers]


@pytest.mark.parametrize("answer", UNREADABLE)
def test_unreadable(answer):
    assert is_unreadable(answer)


@pytest.mark.parametrize("answer", ["0", "no", "A sign that says sorry.", "bye bye", "\u72ac", "A dog unable to jump"])
def test_readable(answer):
    assert not is_unreadable(answer)


@pytest.mark.parametrize(("answer", "meaning"), cases(YES_NO))
def test_yes_no_or_neither(answer, meaning):
    assert read_yes_no(answer, "Is there a dog in the image?") is meaning


@pytest.mark.parametrize(
    ("question", "answer", "meaning"),
    [
        ("Are there two cats in this image?", "There are two cats.", True),
        ("Are there two cats in this image?", "There are two cats, and a third.", None),
        ("Are there two cats on the bed?", "There are two cats.", None),
        ("Is there a person in the image?", "No one is in the image.", False),
        ("Is there a person in the image?", "No one is smiling.", None),
        ("图片中有狗吗?", "图中没有狗。", False),
        ("图中是否有狗?", "图中有一只狗。", True),
        ("图片中有狗吗?", "图中没有猫。", None),
        ("图片中有狗吗?", "图中有没有狗", None),
        ("图片中有狗吗?", "图中有狗, 不过是玩具。", None),
        ("图片中有狗吗?", "是的, 图中没有狗。", None),
    ],
)
def test_a_statement_of_the_question_s_own_claim(question, answer, meaning):
    assert read_yes_no(answer, question) is meaning


def test_a_statement_names_no_option_where_the_question_asks_for_the_opposite():
    answer, options = "South America is highlighted.", ["North America", "South America"]
    assert read_choice(answer, options, "Which?") == 1
    assert read_choice(answer, options, "Which is not highlighted?") is None


def test_the_published_rule_says_yes_to_nearly_everything():
    assert all(map(is_yes, ["", "There isn't a dog", "NO", "No!", "Yes, a snowboard", "Yes. No doubt."]))
    assert not any(map(is_yes, ["No.", "No, none", "There is not one", "I am not sure"]))


@pytest.mark.parametrize(("answer", "meaning"), cases(CHOICES))
def test_the_option_that_is_named(answer, meaning):
    assert read_choice(answer, OPTIONS) == meaning


@pytest.mark.parametrize(
    ("answer", "options", "meaning"),
    [
        ("It is vitamin A.", ["vitamin C", "vitamin A"], 1),
        ("John B. Smith", ["John B. Smith", "Lincoln"], 0),
        ("Two.", ["1", "2"], 1),
        ("-1", ["1", "-1"], 1),
        ("It is -1.", ["1", "-1"], 1),
        ("I don't know", ["yes", "I don't know"], 1),
        ("The answer is B", ["Point A", "Point B"], 1),
    ],
)
def test_options_that_look_like_something_else(answer, options, meaning):
    assert read_choice(answer, options) == meaning


def test_an_open_question():
    assert matches_short_answer("**Answer:** two", "2") and matches_short_answer("2.0", "2")
    assert not matches_short_answer("", "the") and not matches_short_answer("5", "-5")


@pytest.mark.parametrize(("name", "verdicts", "choices"), [("model", 77, 31), ("second", 59, 27)])
def test_no_model_labelled_answer_is_read_as_another(name, verdicts, choices):
    """A label is what the answer means, or null where it gives no answer."""
    outcomes = Counter()
    for line in (Path(__file__).parent / f"{name}_labelled_answers.jsonl").read_text("utf-8").splitlines():
        row = json.loads(line)
        if row["task"] == "pope":
            read = {True: "yes", False: "no"}.get(read_yes_no(row["answer"], row["question"]))
        else:
            read = dict(enumerate("ABCD")).get(read_choice(row["answer"], row["options"], row["question"]))
        assert read in (row["label"], None), row
        outcomes[row["task"], read is not None] += 1
    assert outcomes["pope", True] >= verdicts and outcomes["choices", True] >= choices


@pytest.mark.parametrize(
    ("reply", "final"),
    [
        ("<think>cat?</think>\n\n**Dog**", "Dog"),
        ("a cat, or so\n</think>dog", "dog"),
        ("<think>The answer is cat", ""),
        ("<think>a</think><think>b", ""),
        ("<answer>dog</answer><reasoning>It ba", "dog"),
        ("It barks. So the final answer is: `dog`", "dog"),
        ("Answer: dog\nExplanation: it barks", "dog"),
        ("## Answer\n- *dog*", "dog"),
        ("1. dog", "dog"),
        ("$\\boxed{\\text{dog}}$", "dog"),
        ('```json\n{"answer": 12.5}\n```', "12.5"),
        *((same, same) for same in ("2.", "1.5", "-5", "$5 or $6", "#1", "2 * 3 * 4", "hot_dog", "1. cat\n2. dog")),
    ],
)
def test_the_final_answer(reply, final):
    assert final_answer(reply) == final


def test_a_class_is_named_by_the_whole_answer():
    classes = ("tiger", "golden_retriever", "tench, Tinca tinca", "crane, bird", "crane, machine")
    answers = [
        "Tiger.",
        "It is a golden retriever",
        "tench",
        "crane, bird",
        "crane",
        "tiger shark",
        "It is not a tiger",
        "I doubt it is a tiger",
    ]
    assert [read_class(answer, classes) for answer in answers] == [*classes[:4], *[None] * 4]
