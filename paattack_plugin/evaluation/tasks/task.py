import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import ClassVar

import numpy as np

from ...files import StrPath


@dataclass(frozen=True)
class Question:
    image: str | int  # a path, a file name with or without its suffix, or a COCO id
    prompt: str
    references: tuple[str, ...]


Answered = Mapping[str, Sequence[tuple[Question, str]]]  # by image


class Task(ABC):
    """A subclass reads its files into questions, and scores each image's answers."""

    name: ClassVar[str]
    metric: ClassVar[str]
    layout: ClassVar[str]  # the files it expects, for help and errors
    max_new_tokens: ClassVar[int] = 10

    def __init__(self, *files: StrPath) -> None:
        self.files = [Path(file) for file in files]
        named = " and ".join(map(str, self.files))
        try:
            self.questions = list(self.read(*self.files))
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{named}: {cause}. The {self.name} task expects {self.layout}.") from error
        if not self.questions:
            raise ValueError(f"{named} holds no questions. The {self.name} task expects {self.layout}.")

    @abstractmethod
    def read(self, *files: Path) -> Iterable[Question]: ...

    @abstractmethod
    def tally(self, answered: Answered) -> dict[str, list[float]]:
        """For each image, numbers that add up over images. By default: points, and questions."""

    def score(self, total: np.ndarray) -> float:
        return float(total[1] and total[0] / total[1])

    def details(self, total: np.ndarray) -> dict[str, float]:
        return {}

    def match(self, names: Sequence[str]) -> dict[str, list[Question]]:
        """The questions of each image that is in both the folder and the annotations."""
        index: dict[str | int, list[str]] = defaultdict(list)
        for name in names:
            path = PurePosixPath(name)
            coco_id = re.fullmatch(r"(?:COCO_\w+_)?(\d+)", path.stem)
            for key in {name, path.name, path.stem, int(coco_id[1]) if coco_id else name}:
                index[key].append(name)
        matched = defaultdict(list)
        for question in self.questions:
            key = question.image
            found = index.get(key, [])
            if isinstance(key, str) and not found:  # annotations may carry the publisher's own folders
                found = [n for n in index.get(PurePosixPath(key).name, []) if _same_tail(n, key)]
            if key in found:
                found = [str(key)]
            if len(found) > 1:
                raise ValueError(f"{self.files[0]} names the image {key}, which could be {found[0]} or {found[1]}.")
            if found:
                matched[found[0]].append(question)
        if not matched:
            raise ValueError(
                f"None of the {len(names)} images is in {self.files[0]}: it names images like "
                f"{self.questions[0].image}, and the folder has {names[0]}."
            )
        return dict(matched)


def _same_tail(first: str, second: str) -> bool:
    return all(a == b for a, b in zip(first.split("/")[::-1], second.split("/")[::-1], strict=False))
