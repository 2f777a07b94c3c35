"""Trials from a batch of tensors and their labels, as torchattacks passes them."""

from collections import defaultdict
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from PIL import Image
from torch import Tensor

from ..tasks import Choices, Classes, Pope, Question, Task, Vqa
from .trials import Trial


def class_indices(labels: Any) -> list[int] | None:
    """None if the labels are something else."""
    listed = labels.tolist() if hasattr(labels, "tolist") else labels
    is_index = (isinstance(each, Integral) or (isinstance(each, Tensor) and each.ndim == 0) for each in listed)
    return [int(each) for each in listed] if all(is_index) else None


def class_trials(images: Sequence[Image.Image], indices: list[int], classes: tuple[str, ...]) -> list[Trial]:
    if not 0 <= min(indices) <= max(indices) < len(classes):
        raise ValueError(f"Labels must be class indices from 0 to {len(classes) - 1}, not {indices}.")
    task, questions = _unread(Classes), [Question("", "", (classes[index],), options=classes) for index in indices]
    return [
        Trial(f"image {row}", image, task, question, lambda asked, answer: 100.0 * (answer == asked.references[0]))
        for row, (image, question) in enumerate(zip(images, questions, strict=True))
    ]


def question_trials(images: Sequence[Image.Image], labels: Sequence[Any]) -> list[Trial]:
    """A label is a Question, or its task and it."""
    unread: dict[type[Task], Task] = {kind: _unread(kind) for kind in (Choices, Classes, Pope, Vqa)}
    pairs = [(unread[_kind_of(label)], label) if isinstance(label, Question) else label for label in labels]
    if not all(
        isinstance(pair, tuple) and list(map(isinstance, pair, (Task, Question))) == [True] * 2 for pair in pairs
    ):
        raise TypeError("Give each image a class index, a Question, or a pair (task, question).")
    judges = {task: task.judge(_by_image(task.questions)) for task in {task for task, _ in pairs}}
    return [
        Trial(f"image {row}", image, task, question, judges[task])
        for row, (image, (task, question)) in enumerate(zip(images, pairs, strict=True))
    ]


def _kind_of(question: Question) -> type[Task]:
    if question.boxes or not question.bare_prompt or not question.references:
        raise ValueError("Captions and boxes are scored by their whole task; give the label as (task, question).")
    if question.options:
        return Classes if question.references[0] in question.options else Choices
    return Pope if question.references in (("yes",), ("no",)) else Vqa


def _unread(kind: type[Task]) -> Task:
    """A task with no file, which only judges answers."""
    task = kind.__new__(kind)
    task.questions = []
    return task


def _by_image(questions: Sequence[Question]) -> dict[str, list[Question]]:
    grouped = defaultdict(list)
    for question in questions:
        grouped[str(question.image)].append(question)
    return grouped
