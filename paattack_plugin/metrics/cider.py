"""CIDEr-D (Vedantam et al., 2015), with document frequencies from the references that are scored."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")
Gram = tuple[str, ...]
References = tuple[str, ...]

_ORDERS = (1, 2, 3, 4)
_LENGTH_SIGMA = 6.0
# Close to the Penn Treebank's rules: hyphenated words stay whole, and 's is a word of its own.
_WORD = re.compile(r"'s\b|\w+(?:[-/]\w+)*")


class _Sentence(NamedTuple):
    length: int
    weights: dict[Gram, float]  # TF-IDF
    norms: list[float]  # by order


class Cider:
    """Scores one caption at a time, by the document frequencies of `corpus`, which has an entry an image."""

    def __init__(self, corpus: Sequence[References]) -> None:
        frequency = Counter(gram for texts in corpus for gram in {gram for text in texts for gram in _grams(text)})
        self._rarest = math.log(len(corpus))
        self._rarity = {gram: math.log(len(corpus) / count) for gram, count in frequency.items()}
        self._reference = lru_cache(maxsize=2**15)(self._weigh)
        self.score = lru_cache(maxsize=2**18)(self._score)

    def _score(self, caption: str, references: References) -> float:
        candidate = self._weigh(caption)
        return 1000 * sum(_similarity(candidate, self._reference(text)) for text in references) / len(references)

    def _weigh(self, text: str) -> _Sentence:
        weights: dict[Gram, float] = {}
        squares = [0.0] * len(_ORDERS)
        for gram in _grams(text):
            weights[gram] = weights.get(gram, 0.0) + self._rarity.get(gram, self._rarest)
        for gram, weight in weights.items():
            squares[len(gram) - 1] += weight * weight
        return _Sentence(len(_WORD.findall(text.lower())), weights, list(map(math.sqrt, squares)))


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
    corpus = tuple(tuple(references[key]) for key in captions)
    score = _cider_of(corpus).score
    return {key: score(caption, texts) for (key, caption), texts in zip(captions.items(), corpus, strict=True)}


_cider_of = lru_cache(maxsize=4)(Cider)  # every row of a table has the same references


def _grams(text: str) -> list[Gram]:
    words = tuple(_WORD.findall(text.lower()))
    return [words[start : start + order] for order in _ORDERS for start in range(len(words) - order + 1)]


def _similarity(candidate: _Sentence, reference: _Sentence) -> float:
    """The mean clipped cosine over the orders, with a penalty for another length."""
    cosines = 0.0
    for gram in filter(reference.weights.__contains__, candidate.weights):
        if weight := reference.weights[gram]:
            order = len(gram) - 1
            cosines += min(candidate.weights[gram], weight) * weight / (candidate.norms[order] * reference.norms[order])
    return math.exp(-((candidate.length - reference.length) ** 2) / (2 * _LENGTH_SIGMA**2)) * cosines / len(_ORDERS)
