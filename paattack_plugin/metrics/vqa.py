"""The VQA benchmark's accuracy and answer normalisation (Antol et al., 2015)."""

import re
from collections.abc import Callable, Sequence

from .replies import cached

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_ARTICLES = ("a", "an", "the")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBERS = {"none": "0"} | {word: str(value) for value, word in enumerate(_NUMBER_WORDS)}
# Stems by ending. Forms that are other words without their apostrophe (we're, it's, she'd) are left out.
_CONTRACTED = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who you",
    "'ll": "how it somebody someone something they what who why you",
    "'re": "there they what why you",
    "'s": "he how somebody someone that there what when where who why",
}
_APOSTROPHED = [stem + ending for ending, stems in _CONTRACTED.items() for stem in stems.split()]
_RESTORED = {
    word[:index] + word[index + 1 :]: word
    for word in (*_APOSTROPHED, "ma'am", "o'clock", "'twas", "y'all", "y'all'll")
    for index, letter in enumerate(word)
    if letter == "'"
}


@cached
def normalize_answer(answer: str) -> str:
    answer = re.sub(r"[\n\t]", " ", answer).strip()
    has_grouped_digits = re.search(r"\d,\d", answer)
    replacements = {
        ord(mark): "" if has_grouped_digits or f"{mark} " in answer or f" {mark}" in answer else " "
        for mark in _PUNCTUATION
    }
    words = re.sub(r"\.(?!\d)", "", answer.translate(replacements)).lower().split()
    return " ".join(_RESTORED.get(word, _NUMBERS.get(word, word)) for word in words if word not in _ARTICLES)


@cached
def normalize_text_vqa(answer: str) -> str:
    """TextVQA's evaluator first deletes commas and question marks, and makes 's a word of its own."""
    return normalize_answer(re.sub("[,?]", "", answer.lower()).replace("'s", " 's"))


def without_zero_fraction(text: str) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def vqa_accuracy(answer: str, references: Sequence[str], normalize: Callable[[str], str] = normalize_answer) -> float:
    """min(matches / 3, 1), averaged over every way to leave one of the human answers out.

    With under four references that could never reach 100, so then any match is right.
    """
    given, normalized = normalize(answer), list(map(normalize, references))
    if len(references) < 4:
        return 100.0 * (given in normalized or without_zero_fraction(given) in normalized)
    matches, others = normalized.count(given), len(references) - normalized.count(given)
    return 100 * (matches * min(1, (matches - 1) / 3) + others * min(1, matches / 3)) / len(references)
