"""CIDEr-D (Vedantam et al., 2015), with document frequencies from the references that are scored."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key")
Gram = tuple[str, ...]

_ORDERS = (1, 2, 3, 4)
_LENGTH_SIGMA = 6.0
# Close to the Penn Treebank's rules: hyphenated words stay whole, and 's is a word of its own.
_WORD = re.compile(r"'s\b|\w+(?:[-/]\w+)*")


def cider(captions: Mapping[Key, str], references: Mapping[Key, Sequence[str]]) -> float:
    """The mean over the captioned images, on the 0 to 100+ scale."""
    scores = cider_by_image(captions, references)
    return sum(scores.values()) / len(scores)


def cider_by_image(captions: Mapping[Key, str], references: Mapping[Key, Sequence[str]]) -> dict[Key, float]:
    if not captions:
        raise ValueError("There are no captions to score.")
    for key in captions:
        if not references.get(key) or isinstance(references[key], str):
            raise ValueError(f"The image {key!r} needs a list of one or more reference captions.")
    words = {key: [_WORD.findall(text.lower()) for text in references[key]] for key in captions}
    frequency = Counter(
        gram
        for sentences in words.values()
        for gram in {gram for sentence in sentences for order in _ORDERS for gram in _grams(sentence, order)}
    )

    def tf_idf(sentence: list[str], order: int) -> dict[Gram, float]:
        counts = _grams(sentence, order).items()
        return {gram: count * math.log(len(captions) / max(1, frequency[gram])) for gram, count in counts}

    def similarity(candidate: list[str], reference: list[str]) -> float:
        cosines = [_clipped_cosine(tf_idf(candidate, order), tf_idf(reference, order)) for order in _ORDERS]
        penalty = math.exp(-((len(candidate) - len(reference)) ** 2) / (2 * _LENGTH_SIGMA**2))
        return penalty * sum(cosines) / len(cosines)

    return {
        key: 1000 * sum(similarity(_WORD.findall(caption.lower()), ref) for ref in words[key]) / len(words[key])
        for key, caption in captions.items()
    }


def _grams(sentence: list[str], order: int) -> Counter[Gram]:
    return Counter(tuple(sentence[start : start + order]) for start in range(len(sentence) - order + 1))


def _clipped_cosine(candidate: dict[Gram, float], reference: dict[Gram, float]) -> float:
    overlap = sum(
        min(weight, reference[gram]) * reference[gram] for gram, weight in candidate.items() if gram in reference
    )
    return overlap and overlap / (math.hypot(*candidate.values()) * math.hypot(*reference.values()))
