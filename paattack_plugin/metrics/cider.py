"""CIDEr-D (Vedantam et al., 2015), with document frequencies from the references that are scored."""

import math
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain, repeat
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")
References = tuple[str, ...]

_ORDERS = 4
_LENGTH_SIGMA = 6.0
# Close to the Penn Treebank's rules: hyphenated words stay whole, and 's is a word of its own.
_WORD = re.compile(r"'s\b|\w+(?:[-/]\w+)*")


class _Sentence(NamedTuple):
    grams: list[list[str]]  # by order
    norms: list[float]  # of their TF-IDF weights


class Cider:
    """Scores one caption at a time, by the document frequencies of `corpus`, which has an entry an image."""

    def __init__(self, corpus: Sequence[References]) -> None:
        grams = {text: [list(map(sys.intern, each)) for each in _grams(text)] for text in set(chain(*corpus))}
        frequency = Counter(chain.from_iterable({*chain(*chain(*map(grams.__getitem__, texts)))} for texts in corpus))
        self._rarest = math.log(len(corpus))
        self._rarity = {gram: math.log(len(corpus) / count) for gram, count in frequency.items() if count > 1}
        self._references = {text: self._weigh(each) for text, each in grams.items()}
        self.score = lru_cache(maxsize=2**18)(self._score)

    def _score(self, caption: str, references: References) -> float:
        candidate, total = self._weigh(_grams(caption)), 0.0
        distinct = list(map(set, candidate.grams))
        for text in references:
            reference = self._references.get(text) or self._weigh(_grams(text))
            gap = len(candidate.grams[0]) - len(reference.grams[0])
            total += math.exp(-(gap**2) / (2 * _LENGTH_SIGMA**2)) * self._cosines(candidate, distinct, reference)
        return 1000 * total / (_ORDERS * len(references))

    def _cosines(self, candidate: _Sentence, distinct: list[set[str]], reference: _Sentence) -> float:
        """The sum over the orders, with each count clipped to the reference's."""
        total = 0.0
        for order, its in enumerate(reference.grams):
            if not (shared := distinct[order].intersection(its)):
                break  # nor is any longer gram shared
            overlap = 0.0
            for gram in sorted(shared):
                count, rarity = its.count(gram), self._rarity.get(gram, self._rarest)
                overlap += min(candidate.grams[order].count(gram), count) * count * rarity * rarity
            total += overlap and overlap / (candidate.norms[order] * reference.norms[order])
        return total

    def _weigh(self, grams: list[list[str]]) -> _Sentence:
        return _Sentence(grams, list(map(self._norm, grams)))

    def _norm(self, grams: list[str]) -> float:
        if len(set(grams)) == len(grams):
            return math.hypot(*map(self._rarity.get, grams, repeat(self._rarest)))
        return math.hypot(*(count * self._rarity.get(gram, self._rarest) for gram, count in Counter(grams).items()))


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


def _grams(text: str) -> list[list[str]]:
    words = _WORD.findall(text.lower())
    grams = [words]
    for order in range(1, _ORDERS):
        grams.append(list(map(" ".join, zip(grams[-1], words[order:], strict=False))))
    return grams
