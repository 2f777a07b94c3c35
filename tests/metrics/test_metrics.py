import math

import pytest

from paattack_plugin.metrics import (
    anls,
    cider,
    cider_by_image,
    exact_match,
    f1_score,
    is_yes,
    normalize_answer,
    relaxed_accuracy,
    vqa_accuracy,
)

REFERENCES = {1: ["a red bus turns left"], 2: ["a dog sleeps on grass"], 3: ["two cats drink some milk"]}


def test_cider_of_the_references_is_the_maximum_and_ignores_capitals_and_stops():
    assert cider({key: texts[0].title() + "." for key, texts in REFERENCES.items()}, REFERENCES) == pytest.approx(1000)


def test_cider_by_hand():
    common, rare = math.log(3 / 2), math.log(3)
    penalty = math.exp(-9 / 72)
    unigrams = math.hypot(common, rare) / math.hypot(common, *[rare] * 4)
    repeated = 1 / (2 * math.sqrt(5))  # the second "milk" is clipped
    assert cider_by_image({1: "a red", 2: "", 3: "milk milk"}, REFERENCES) == pytest.approx(
        {1: 250 * penalty * (unigrams + 1 / 2), 2: 0, 3: 250 * penalty * repeated}
    )


def test_cider_worked_example_with_several_references():
    """Of three images, "a" is in all (weight 0), "dog" in two, and every other word and pair but "a dog" in one.

    An n-gram counts once for an image, however many of its references have it.
    """
    references = {
        1: ["a dog runs", "a dog", "brown dog runs fast"],
        2: ["a dog sleeps", "a pet"],
        3: ["a cat", "a cat"],
    }
    two, one = math.log(3 / 2), math.log(3)
    # "a dog runs" against each reference: the cosines of 1-, 2- and 3-grams, and the gap in length.
    same = 1 + 1 + 1
    shorter = (two / math.hypot(two, one)) * 2 * math.exp(-1 / 72)
    words = (two**2 + one**2) / (math.hypot(two, one) * math.hypot(two, one, one, one))
    pairs = one**2 / (math.hypot(two, one) * math.hypot(one, one, one))
    longer = (words + pairs) * math.exp(-1 / 72)
    expected = {1: 250 * (same + shorter + longer) / 3, 2: 250 * (0 + 2) / 2, 3: 0}
    captions = {1: "A dog runs.", 2: "a pet", 3: "a dog"}
    assert cider_by_image(captions, references) == pytest.approx(expected)
    assert cider(captions, references) == pytest.approx(sum(expected.values()) / 3)


def test_cider_needs_references():
    with pytest.raises(ValueError, match="reference"):
        cider({4: "a bus"}, REFERENCES)


@pytest.mark.parametrize(
    ("answer", "normal"),
    [
        ("The Two dogs.", "2 dogs"),
        ("1,000", "1000"),
        ("3.5", "3.5"),
        ("t-shirt", "t shirt"),
        ("red, white", "red white"),
        ("dont\tknow", "don't know"),
        ("were", "were"),
        ("None", "0"),
    ],
)
def test_vqa_normalisation(answer, normal):
    assert normalize_answer(answer) == normal


@pytest.mark.parametrize(("matches", "accuracy"), [(0, 0), (1, 30), (2, 60), (3, 90), (4, 100), (10, 100)])
def test_vqa_accuracy(matches, accuracy):
    assert vqa_accuracy("Yes.", ["yes"] * matches + ["no"] * (10 - matches)) == pytest.approx(accuracy)


def test_yes_is_judged_by_words():
    answers = ["Yes, a snowboard", "No.", "There is not one", "Yes. No doubt."]
    assert [is_yes(answer) for answer in answers] == [True, False, False, True]
    assert (f1_score(3, 1, 1), f1_score(0, 0, 0)) == (75, 0)


@pytest.mark.parametrize(
    ("rule", "answer", "references", "score"),
    [
        (exact_match, "Lamp.", ["lamp"], 100),
        (exact_match, "the lamp", ["lamp"], 0),
        (relaxed_accuracy, "10.5", ["10"], 100),
        (relaxed_accuracy, "10.51", ["10"], 0),
        (relaxed_accuracy, "5", ["-5"], 0),
        (relaxed_accuracy, "0.01", ["0"], 0),
        (relaxed_accuracy, "1,020", ["1000"], 100),
        (relaxed_accuracy, "62%", ["0.62"], 100),
        (relaxed_accuracy, "62%", ["62"], 100),
        (relaxed_accuracy, "62", ["0.62"], 0),
        (relaxed_accuracy, "inf", ["5"], 0),
        (anls, "Sitting", ["mitt", "kitten"], 400 / 7),
        (anls, "abxy", ["abcd"], 50),
        (anls, "axyz", ["abcd"], 0),
    ],
)
def test_short_answers(rule, answer, references, score):
    assert rule(answer, references) == pytest.approx(score)
