"""What a command was asked to do: enough to score it with no model and no annotations."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ...files import name_hash
from ..tasks import Answered, Question, Task, dump_questions, load_questions, restore_task

Asked = dict[str, list[Question]]  # by image

# A random victim is scored on some draws, and its worst case is chosen on others, so that luck cannot lower a score.
SCORING_DRAWS = range(4)
CHOOSING_DRAWS = range(4, 8)


class Photo(NamedTuple):
    source: str  # the SHA-256 of the user's file
    pixels: str  # the key of its clean image
    file: str  # the SHA-256 of that image's file
    rank: str  # its place in the bootstrap, which must not depend on what it is called


def kind_of(task: Task) -> str:
    return type(task).__qualname__


def question_key(question: Question) -> str:
    """Of all that decides how an answer is asked for and scored."""
    return name_hash(
        _long_parts_key(question.prompt, question.options), question.references, question.boxes, question.rule
    )


@lru_cache(maxsize=256)
def _long_parts_key(prompt: str, options: tuple[str, ...]) -> str:
    """Both may list the same thousand classes in every question."""
    return name_hash(prompt, options)


@dataclass
class QuestionSet:
    """One task's questions on one sample of clean images."""

    task: str
    kind: str  # the task's class
    max_new_tokens: int
    questions: Asked
    photos: dict[str, Photo]

    @cached_property
    def key(self) -> str:
        asked = [(image, question_key(question), question.split, question.group) for image, question in self]
        images = [self.photos[image][:2] for image in self.questions]
        return name_hash(self.task, self.kind, self.max_new_tokens, asked, images)

    def __iter__(self) -> Iterator[tuple[str, Question]]:
        """Each question with its image, in the order that all lists of answers follow."""
        return ((image, question) for image, questions in self.questions.items() for question in questions)

    def answered(self, answers: Iterable[str]) -> Answered:
        each = iter(answers)
        return {image: list(zip(questions, each, strict=False)) for image, questions in self.questions.items()}

    def scorer(self, given: Sequence[Task]) -> Task:
        """The given task of this kind, or one made again from its class."""
        found = (*given, restore_task(self.task))
        if task := next(
            (each for each in found if each and (each.name, kind_of(each)) == (self.task, self.kind)), None
        ):
            return task
        raise ValueError(
            f"This folder holds the task {self.task}, which only your own code can score. Use it from Python, "
            "and give that task to evaluate() or rescore()."
        )

    def to_json(self) -> bytes:
        fields = {name: getattr(self, name) for name in ("task", "kind", "max_new_tokens", "photos")}
        return json.dumps({**fields, "questions": dump_questions(self.questions)}).encode()

    @classmethod
    def from_json(cls, key: str, stored: dict[str, Any]) -> "QuestionSet":
        photos = {name: Photo(*photo) for name, photo in stored["photos"].items()}
        found = cls(**{**stored, "questions": load_questions(stored["questions"]), "photos": photos})
        found.key = key
        return found


@dataclass
class TaskEntry:
    questions: str  # a QuestionSet's key
    grey: str | None  # the key of the image behind the blind score
    files: dict[str, str]  # each annotation file's SHA-256
    not_found: list[str]
    rows_left_out: dict[str, int] = field(default_factory=dict)


@dataclass
class VictimEntry:
    key: str  # of its answers
    runs_encoder: bool  # whether it is known to give its images to the attacked encoder as the attacks do
    defence: dict[str, Any] | None = None
    is_random: bool = False
    box_scale: str = "1000"

    @property
    def scoring_draws(self) -> range:
        return SCORING_DRAWS if self.is_random else range(1)

    @property
    def choosing_draws(self) -> range:
        return CHOOSING_DRAWS if self.is_random else range(0)


@dataclass
class Goals:
    """What each image of an attack folder was made for."""

    digests: dict[str, list[str]]  # by image: one, or one for each question
    task: str | None = None  # whose questions those were
    questions: str | None = None  # and the key of their set


class Scoring(NamedTuple):
    """One victim answers one task on the images of one attack folder."""

    victim: str
    task: str
    folder: str  # its id
    goals: int | None = None  # among the run's


@dataclass
class Run:
    model: str
    projector_attacked: bool
    protocol: dict[str, Any]  # keep_size, max_side and seed: only runs that agree in these share a table
    limit: int | None
    tasks: dict[str, TaskEntry]
    victims: dict[str, VictimEntry]
    guidance: list[str]  # left out, since the prototypes have seen them
    unreadable: list[str]
    versions: dict[str, str]
    attacks: list[str] = field(default_factory=list)  # the names that it was given
    prototypes: list[str] = field(default_factory=list)  # the checksums of those whose guidance images it left out
    scorings: list[Scoring] = field(default_factory=list)
    goals: list[Goals] = field(default_factory=list)

    def goals_of(self, scoring: Scoring) -> Goals | None:
        return None if scoring.goals is None else self.goals[scoring.goals]

    def add(self, victim: str, task: str, folder: str, goals: Goals | None) -> None:
        if goals is not None and goals not in self.goals:
            self.goals.append(goals)
        self.scorings.append(Scoring(victim, task, folder, None if goals is None else self.goals.index(goals)))

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Run":
        parts = {
            "tasks": {name: TaskEntry(**each) for name, each in stored["tasks"].items()},
            "victims": {name: VictimEntry(**each) for name, each in stored["victims"].items()},
            "scorings": [Scoring(*each) for each in stored["scorings"]],
            "goals": [Goals(**each) for each in stored["goals"]],
        }
        return cls(**{**stored, **parts})
