"""What each goal gives an attack beside the photo, and the digest under which its image is then stored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..files import name_hash, sha256
from .store import Asked, Goals, QuestionSet
from .store.records import question_key
from .tasks import Question, Task


class Labels(NamedTuple):
    goals: Goals
    values: Mapping[str, Sequence[Any]]  # as `goals.digests`


def caption_labels(captions: Mapping[str, str]) -> Labels:
    digests = {image: [sha256(ascii(caption).encode())] for image, caption in captions.items()}
    return Labels(Goals(digests), {image: [caption] for image, caption in captions.items()})


def photo_labels(task: Task, questions: QuestionSet, asked: Asked) -> Labels:
    """All of a photo's questions. `asked` may also have photos that only other tasks evaluate."""
    values = {
        image: [tuple(replace(each, image=image, references=(task.target(each),), split="", id="") for each in own)]
        for image, own in asked.items()
    }
    digests = {image: [name_hash(*map(question_key, label))] for image, (label,) in values.items()}
    return Labels(Goals(digests, task.name, questions.key), values)


def question_labels(task: Task, questions: QuestionSet) -> Labels:
    """Each question alone, with what tells whether it is broken."""
    judge = task.judge(questions.questions)

    def digest(question: Question) -> str:
        sample = questions.key if task.is_right(question, "") is None else None  # a caption is scored against them all
        return name_hash(questions.task, questions.kind, questions.max_new_tokens, question_key(question), sample)

    digests = {image: list(map(digest, own)) for image, own in questions.questions.items()}
    values = {image: [(task, question, judge) for question in own] for image, own in questions.questions.items()}
    return Labels(Goals(digests, task.name, questions.key), values)
