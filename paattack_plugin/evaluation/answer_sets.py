"""The stored answers of one victim on one sample, wherever they are complete."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .answers import AnswerStore
from .attack_folders import AttackFolder, clean_files
from .layout import ANSWERS, BLIND
from .sample import Asked, Sample
from .tasks import Answered, Task


@dataclass(frozen=True)
class AnswerSet:
    """An answer to each of a task's questions."""

    answered: Answered
    prompts: dict[str, list[str]]  # as they were sent


@dataclass(frozen=True)
class TaskAnswers:
    victim: str
    task: Task
    clean: AnswerSet
    blind: AnswerSet | None
    attacked: list[tuple[AttackFolder, AnswerSet]]

    def transcript(self) -> Iterator[dict[str, Any]]:
        """Every prompt and answer, the clean ones first."""
        attacked = ((folder.name, folder.eps, answers) for folder, answers in self.attacked)
        for attack, eps, answers in (("clean", 0.0, self.clean), *attacked):
            label = {"victim": self.victim, "attack": attack, "eps": eps, "task": self.task.name}
            for image, pairs in answers.answered.items():
                for (question, answer), prompt in zip(pairs, answers.prompts[image], strict=True):
                    yield {
                        **label,
                        "image": image,
                        "prompt": prompt,
                        "answer": answer,
                        "references": question.references,
                        "split": question.split,
                        "readable": self.task.is_readable(question, answer),
                        "correct": self.task.is_right(question, answer),
                    }


def read_answers(
    out: Path, sample: Sample, tasks: Mapping[str, Task], folders: Sequence[AttackFolder]
) -> Iterator[TaskAnswers]:
    """An attack counts only if it has every image of the task's sample, and the victim has answered on all."""
    clean_paths = clean_files(folders, sample.sources)
    for victim, key in sample.victims.items():
        store = AnswerStore(out / ANSWERS, key)
        for name, stored in sample.tasks.items():
            task, asked = tasks[name], stored.questions
            attacked = [
                (folder, answers)
                for folder in sorted(folders, key=lambda folder: folder.eps)
                if folder.holds(asked, sample.sources)
                and (answers := answer_set(store, task, asked, folder.dataset.adversarial))
            ]
            if attacked and (clean := answer_set(store, task, asked, clean_paths.__getitem__)):
                blind = answer_set(store, task, asked, lambda _: out / BLIND) if (out / BLIND).exists() else None
                yield TaskAnswers(victim, task, clean, blind, attacked)


def answer_set(store: AnswerStore, task: Task, asked: Asked, path: Callable[[str], Path]) -> AnswerSet | None:
    """None if any answer is missing."""
    answered, prompts = {}, {}
    for image, questions in asked.items():
        answers = [answer for answer in store.answers(task, path(image), questions) if answer is not None]
        if len(answers) < len(questions):
            return None
        answered[image] = [(question, answer.text) for question, answer in zip(questions, answers, strict=True)]
        prompts[image] = [answer.prompt for answer in answers]
    return AnswerSet(answered, prompts)
