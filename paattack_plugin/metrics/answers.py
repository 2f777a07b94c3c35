"""Yes-or-no and multiple-choice answers."""

import re
from collections.abc import Mapping

from .vqa import normalize_answer

# A capital that stands as a label: "B", "B.", "(B)", "The answer is B". Not the article in "A dog".
_LETTER = re.compile(r"(?:^|(?i:answer|option)(?: is)?:?\s*)[(*]*([A-Z])(?:[.):*,\n]|$)")


def is_yes(answer: str) -> bool:
    """POPE's rule: yes, unless the first sentence has the word "no" or "not"."""
    return not re.search(r"\b(no|not)\b", answer.partition(".")[0].lower())


def f1_score(true_positives: float, false_positives: float, false_negatives: float) -> float:
    return true_positives and 200 * true_positives / (2 * true_positives + false_positives + false_negatives)


def matches_choice(answer: str, reference: str, options: Mapping[str, str]) -> bool:
    """`reference` is a letter of `options`, which may be named by letter or by text, or a short answer."""
    answer = answer.strip()
    if reference not in options:
        return normalize_answer(answer) == normalize_answer(reference)
    if letter := _LETTER.search(answer.upper() if len(answer.strip("().")) == 1 else answer):
        return letter[1] == reference
    return bool(options[reference]) and normalize_answer(answer) == normalize_answer(options[reference])
