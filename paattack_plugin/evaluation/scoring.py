"""From stored answers to the rows of results.json."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..attacks import EncoderAttack
from ..metrics.srr import PairedScores, bootstrap_interval, score_reduction_rate
from ..runs.dataset import AdversarialDataset
from .answers import AnswerStore
from .tasks import Question, Task
from .tasks.task import Answered

TaskQuestions = Sequence[tuple[Task, dict[str, list[Question]]]]


@dataclass(frozen=True)
class Condition:
    """One attack at one budget, and the folder that holds its images."""

    name: str
    attack: EncoderAttack
    dataset: AdversarialDataset


def score_condition(
    victim: str, store: AnswerStore, condition: Condition, tasks: TaskQuestions, seed: int
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A row for each task, and their average."""
    label = {"victim": victim, "attack": condition.name, "eps": condition.attack.eps}
    dataset = condition.dataset
    rows, defined = [], []
    for task, questions in tasks:
        tallies = [task.tally(_answered(store, task, questions, path)) for path in (dataset.clean, dataset.adversarial)]
        before, after = (np.sum(list(tally.values()), axis=0) for tally in tallies)
        paired = PairedScores(tallies[0], tallies[1], task.score)
        srr = score_reduction_rate(task.score(before), task.score(after))
        files = [record["row"] for name in questions if (record := dataset.record(name))]
        rows.append(
            {
                **label,
                "task": task.name,
                "metric": task.metric,
                "clean": task.score(before),
                "adversarial": task.score(after),
                "srr": srr,
                "interval": None if srr is None else bootstrap_interval([paired], seed),
                "images": len(questions),
                "questions": sum(map(len, questions.values())),
                "linf": max(file["linf"] for file in files),
                "steps": sum(condition.attack.settings()["steps"]),
                "seconds": sum(file["seconds"] for file in files),
                **{f"clean_{name}": value for name, value in task.details(before).items()},
                **task.details(after),
            }
        )
        if srr is not None:
            defined.append((task.name, srr, paired))
    average = {
        **label,
        "tasks": [name for name, _, _ in defined],
        "srr": sum(srr for _, srr, _ in defined) / len(defined) if defined else None,
        "interval": bootstrap_interval([paired for _, _, paired in defined], seed),
    }
    return rows, average


def transcript(
    victim: str, store: AnswerStore, conditions: Sequence[Condition], tasks: TaskQuestions
) -> Iterator[dict[str, Any]]:
    """Every prompt and answer, the clean ones first."""
    for name, eps, path in image_sets(conditions):
        for task, questions in tasks:
            for image, pairs in _answered(store, task, questions, path).items():
                for question, answer in pairs:
                    label = {"victim": victim, "attack": name, "eps": eps, "task": task.name, "image": image}
                    yield {
                        **label,
                        "prompt": question.prompt,
                        "answer": answer,
                        "references": question.references,
                    }


def image_sets(conditions: Sequence[Condition]) -> list[tuple[str, float, Callable[[str], Path]]]:
    """The name, budget and files of the clean images and of each condition's."""
    attacked = [(each.name, each.attack.eps, each.dataset.adversarial) for each in conditions]
    return [("clean", 0.0, conditions[0].dataset.clean), *attacked]


def _answered(
    store: AnswerStore, task: Task, questions: dict[str, list[Question]], path: Callable[[str], Path]
) -> Answered:
    known = {image: store.answers(task, path(image)) for image in questions}
    return {
        image: [(question, known[image][question.prompt]) for question in asked] for image, asked in questions.items()
    }
