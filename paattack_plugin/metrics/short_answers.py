"""Rules for a short answer beside VQA's: exact match, ChartQA's relaxed accuracy and DocVQA's ANLS."""

import re
import unicodedata
from collections.abc import Sequence

from .replies import cached, final_answer
from .vqa import normalize_answer, without_zero_fraction
from .yes_no import read_yes_no

_NUMBER = re.compile(r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,2})?")
_TOLERANCE = 0.05
_LEAST_SIMILARITY = 0.5


def exact_match(answer: str, references: Sequence[str]) -> float:
    """GQA's accuracy, apart from letter case and a closing full stop."""
    return 100.0 * (_plain(answer) in map(_plain, references))


def relaxed_accuracy(answer: str, references: Sequence[str]) -> float:
    """ChartQA's: a number is right within 5%, and other text by exact match."""
    wanted = [number for reference in references for number in _numbers(reference)]
    is_near = any(
        abs(given - each) <= (_TOLERANCE + 1e-12) * abs(each) for given in _numbers(answer) for each in wanted
    )
    return 100.0 if is_near else exact_match(answer, references)


def anls(answer: str, references: Sequence[str]) -> float:
    """DocVQA's: the best 1 - normalised edit distance, and 0 under a half."""
    best = max(_similarity(_folded(answer), _folded(reference)) for reference in references)
    return 100 * best if best >= _LEAST_SIMILARITY else 0.0


@cached
def matches_short_answer(answer: str, reference: str, question: str = "") -> bool:
    """For an open question among multiple-choice ones."""
    expected = signed_words(reference)
    if expected in ("yes", "no"):
        return read_yes_no(answer, question) is (expected == "yes")
    return bool(final := final_answer(answer)) and expected in (signed_words(answer), signed_words(final))


@cached
def signed_words(text: str) -> str:
    """VQA's normalisation, but that -5 is not 5, and 2.0 is 2."""
    words = normalize_answer(re.sub(r"(?<!\w)[-\u2212](?=\d)", "minus", text.replace(":", " ")))
    return without_zero_fraction(words)


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def _plain(text: str) -> str:
    return without_zero_fraction(_folded(text).replace("\u2212", "-").removesuffix("."))


def _numbers(text: str) -> list[float]:
    """Charts' labels give 12% both as 12 and as 0.12."""
    digits = (plain := _plain(text)).removesuffix("%").rstrip()
    if not _NUMBER.fullmatch(digits):
        return []
    number = float(digits.replace(",", ""))
    return [number] if digits == plain else [number, number / 100]


def _similarity(one: str, other: str) -> float:
    shorter, longer = sorted((one, other), key=len)
    if len(shorter) < _LEAST_SIMILARITY * len(longer) or not longer:
        return 0.0
    distances = list(range(len(shorter) + 1))
    for row, letter in enumerate(longer, 1):
        above, distances = distances, [row]
        for column, its in enumerate(shorter):
            distances.append(min(above[column] + (letter != its), above[column + 1] + 1, distances[column] + 1))
    return 1 - distances[-1] / len(longer)
