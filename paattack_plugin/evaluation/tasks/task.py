import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ...checks import check_count
from ...data.names import Key, match_names
from ...data.pictures import Pictures
from ...data.rows import LayoutError
from ...data.tables import Source, find_shards, is_path
from ...metrics import is_unreadable
from .question import Answered, Question


@dataclass(frozen=True)
class Scored:
    """One set of answers."""

    images: list[str]
    score: float
    details: dict[str, float]
    resample: Callable[[np.ndarray], np.ndarray]  # (resamples, images) of times drawn, to each resample's score


class Task(ABC):
    """A subclass reads its files into questions, and scores each image's answers."""

    name: ClassVar[str]
    metric: ClassVar[str]
    layout: ClassVar[str]  # the files it expects, for help and errors
    rules: ClassVar[Mapping[str, str]] = {}  # where it scores in several ways: each one's name in the table
    max_new_tokens: int = 10
    rule: str | None = None  # the user's choice. Scoring goes by each question's own, so that it needs no file
    broken_at: ClassVar[float] = 0  # an answer that `judge` scores at or under this needs no further attack
    single_attack_details: ClassVar[tuple[str, ...]] = ()  # those that a worst case does not make the lowest
    folder: Path | None = None  # where its images lie, if the annotations are that folder

    def __init__(self, *files: Source, rule: str | None = None, max_new_tokens: int | None = None) -> None:
        if rule is not None:
            if rule not in self.rules:
                raise ValueError(
                    f"The {self.name} task has no rule {rule!r}; it has {', '.join(self.rules) or 'none'}."
                )
            self.rule = rule
        if max_new_tokens is not None:
            self.max_new_tokens = check_count("max_new_tokens", max_new_tokens)
        sources: list[Any] = [Path(file) if is_path(file) else file for file in files]  # type: ignore[arg-type]
        self.files: list[Path] = list(filter(is_path, sources))
        self.pictures = Pictures()
        self.left_out: dict[str, int] = {}  # the number of rows, by cause
        expected = f"The {self.name} task expects {self.layout}."
        try:
            self.questions = list(self.read(*sources))
        except LayoutError as error:
            raise ValueError(f"{error}. {expected}") from error
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{self._named}: {cause}. {expected}") from error
        if not self.questions:
            raise ValueError(f"{self._named} holds no questions. {expected}")

    @abstractmethod
    def read(self, *files: Any) -> Iterable[Question]: ...

    @abstractmethod
    def tally(self, answered: Answered) -> dict[str, list[float]]:
        """For each image, numbers that add up over images. By default: points, and questions."""

    def score(self, total: np.ndarray) -> float:
        return float(total[1] and total[0] / total[1])

    def details(self, total: np.ndarray) -> dict[str, float]:
        return {}

    def is_readable(self, question: Question, answer: str) -> bool:
        return not is_unreadable(answer)

    def is_right(self, question: Question, answer: str) -> bool | None:
        """None where answers are only better or worse."""
        return self._score_alone(question, answer) > 0

    def target(self, question: Question) -> str:
        """The answer that a white-box attack makes unlikely."""
        return question.references[0]

    def credited(self, question: Question) -> tuple[str, ...]:
        """Every reference answer that earns credit, the best first."""
        return tuple(dict.fromkeys([self.target(question), *question.references]))

    def judge(self, asked: Mapping[str, Sequence[Question]]) -> Callable[[Question, str], float]:
        """A function that gives one answer's own score, from 0 to 100. `asked` is the whole sample, by image."""
        return self._score_alone

    def metric_of(self, questions: Iterable[Question]) -> str:
        """The name of the rule that scores these questions."""
        return " and ".join(sorted({self.rules.get(each.rule, self.metric) for each in questions})) or self.metric

    def on_common_scale(self, question: Question, answer: str, box_scale: str, seen: tuple[int, int]) -> str:
        """The answer as the other methods take it. `seen` is the width and height of the image that the victim saw."""
        return answer

    def scale_fault(
        self, victim_name: str, clean: Sequence[tuple[Question, str, tuple[int, int]]], box_scale: str
    ) -> str | None:
        """A message, if these answers as the victim wrote them fit another scale far better."""
        return None

    def scored(self, answered: Answered) -> Scored:
        tallies = self.tally(answered)
        rows = np.array(list(tallies.values()), dtype=float)
        total = rows.sum(0)

        def resample(counts: np.ndarray) -> np.ndarray:
            return np.array([self.score(each) for each in counts.astype(float) @ rows], dtype=float)

        return Scored(list(tallies), self.score(total), self.details(total), resample)

    def worst(self, alternatives: Sequence[Answered]) -> Answered:
        """For each question, the answer that leaves the lowest score.

        An answer is judged beside all the others, since alone a right "no" and a wrong one both have an F1 of 0.
        """
        rest = np.sum([row for answered in alternatives for row in self.tally(answered).values()], axis=0)

        def score_with(image: str, pair: tuple[Question, str]) -> float:
            return self.score(rest + self.tally({image: [pair]})[image])

        picked = {
            image: [
                min(pairs, key=lambda pair: score_with(image, pair))
                for pairs in zip(*(answered[image] for answered in alternatives), strict=True)
            ]
            for image in alternatives[0]
        }
        # A task of the user's may score an answer by the others, and then a whole set can be lower.
        return min([picked, *alternatives], key=lambda answered: self.scored(answered).score)

    def _lowest_each(self, alternatives: Sequence[Answered], points: Callable[[Question, str], float]) -> Answered:
        """The worst case of a score that never rises when one answer's points fall."""
        return {
            image: [
                min(pairs, key=lambda pair: points(*pair))
                for pairs in zip(*(answered[image] for answered in alternatives), strict=True)
            ]
            for image in alternatives[0]
        }

    def splits(self, answered: Answered) -> dict[str, Answered]:
        """Empty unless the questions name a split, and not all the same."""
        found: dict[str, dict[str, list[tuple[Question, str]]]] = defaultdict(dict)
        for image, pairs in answered.items():
            for question, answer in pairs:
                found[question.split].setdefault(image, []).append((question, answer))
        return {split or "(none)": found[split] for split in sorted(found)} if len(found) > 1 else {}

    @property
    def needs_images(self) -> bool:
        """False if the annotations hold every picture."""
        return any(question.image not in self.pictures for question in self.questions)

    def match(self, names: Sequence[str]) -> dict[str, list[Question]]:
        """The questions of each image that is in the annotations, and in the folder or inside them."""
        files = self._files_of_images(names)
        matched = defaultdict(list)
        for question in self.questions:
            if question.image in files:
                matched[files[question.image]].append(question)
        if not matched:
            like = f"names images like {self.questions[0].image}"
            if not names:
                raise ValueError(f"{self._named} holds no pictures and {like}; give the folder that has them.")
            raise ValueError(
                f"None of the {len(names)} images is in {self._named}: it {like}, and the folder has {names[0]}."
            )
        return dict(matched)

    def missing(self, names: Sequence[str]) -> list[str]:
        """The annotated images that `match` does not find."""
        files = self._files_of_images(names)
        return list(dict.fromkeys(str(each.image) for each in self.questions if each.image not in files))

    def digests(self) -> dict[str, str]:
        """The SHA-256 of each annotation file."""
        files = [each for file in self.files for each in (find_shards(file) if file.is_dir() else [file])]
        are_distinct = len({file.name for file in files}) == len(files)
        return {file.name if are_distinct else file.as_posix(): _digest(file) for file in files}

    @property
    def _named(self) -> str:
        return " and ".join(map(str, self.files)) or "the given rows"

    def _files_of_images(self, names: Sequence[str]) -> dict[Key, str]:
        outside = (question.image for question in self.questions if question.image not in self.pictures)
        try:
            return {**match_names(outside, names), **{name: name for name in self.pictures}}
        except ValueError as error:
            raise ValueError(f"{self._named} {error}.") from error

    def _score_alone(self, question: Question, answer: str) -> float:
        image = str(question.image)
        return self.score(np.array(self.tally({image: [(question, answer)]})[image], dtype=float))


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()
