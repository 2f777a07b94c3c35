"""What classes are called in a sentence, where users name them by WordNet id or folder."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

SYNSET = re.compile(r"n\d{8}(?!\d)")


def class_words(classes: Sequence[str]) -> list[str]:
    """What each class is called in a sentence."""
    if all(map(str.isdecimal, classes)):
        raise ValueError(
            f"A zero-shot model needs words, and the classes are numbers such as {classes[0]}. Give them names "
            "or WordNet ids, or pass ZeroShotVictim(model, names=...)."
        )
    words = [_words(name, detailed=False) for name in classes]
    counts = Counter(words)  # ImageNet has two cranes
    words = [
        word if counts[word] == 1 else _words(name, detailed=True) for name, word in zip(classes, words, strict=True)
    ]
    if repeated := [name for name, word in zip(classes, words, strict=True) if counts[word] > 1]:
        raise ValueError(f"The classes {repeated[0]!r} and {repeated[1]!r} read the same; rename one.")
    return words


def _words(name: str, detailed: bool) -> str:
    if not (synset := SYNSET.match(name)):
        return name.replace("_", " ").strip()
    try:
        description = imagenet_info().label_name_to_description(synset[0], detailed)
    except KeyError:
        raise ValueError(f"The class {name!r} is no ImageNet id; give it a name.") from None
    return description if detailed else description.partition(",")[0]


@cache
def imagenet_info(subset: str = "imagenet-1k") -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo(subset)
