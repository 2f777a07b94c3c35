"""The victims of one command, and all that is asked of them."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..encoders import Encoder
from ..images import open_image
from ..runs import shards
from .answer_sets import answer_set
from .answers import AnswerStore
from .asking import ask_victim, check_stored_answers, probe
from .sample import Asked
from .tasks import Answered, Question, Task
from .victims import Victim, as_victim

TaskQuestions = Sequence[tuple[Task, Asked]]
Files = Callable[[str], Path]  # from an image's name
_MOST_UNREADABLE = 0.5
_EXAMPLES = 3
_FEWEST_TO_JUDGE = 10  # fewer questions may all be hard ones


class Panel:
    def __init__(self, victims: Mapping[str, Any], root: Path, batch_size: int) -> None:
        self.victims: dict[str, Victim] = {name: as_victim(victim) for name, victim in victims.items()}
        self.stores: dict[str, AnswerStore] = {}
        self._root = root
        self._batch_size = batch_size

    def meet(self, encoder: Encoder, keep_size: bool, questions: TaskQuestions, clean: Files) -> None:
        """Every victim answers a question of every task, so that no error waits for another victim's work."""
        for name, victim in self.victims.items():
            for task, asked in questions:
                image, (question, *_) = next(iter(asked.items()))
                victim = victim.facing(encoder, keep_size, open_image(clean(image)))
                probe(name, victim, task, question, open_image(clean(image)))
            self.victims[name] = victim
        self.stores = {name: AnswerStore.of(self._root, name, victim) for name, victim in self.victims.items()}

    def ask(self, questions: TaskQuestions, files: Files) -> None:
        for name, victim in self.victims.items():
            ask_victim(victim, self.stores[name], [files], questions, self._batch_size)

    def check_stored(self, questions: TaskQuestions, files: Files) -> None:
        for name, victim in self.victims.items():
            check_stored_answers(victim, self.stores[name], files, questions)

    def has_answered(self, questions: TaskQuestions, files: Files) -> bool:
        return all(answer_set(store, task, asked, files) for store in self.stores.values() for task, asked in questions)

    def ask_clean(self, name: str, questions: TaskQuestions, clean: Files) -> list[dict[str, list[str]]]:
        """One victim's answers, for each task by image. It stops the run if no attack could show in them."""
        store = self.stores[name]
        is_new = shards.on_leader(lambda: not store.folder.exists())
        ask_victim(self.victims[name], store, [clean], questions, self._batch_size)
        answered = [
            (task, found.answered) for task, asked in questions if (found := answer_set(store, task, asked, clean))
        ]
        if fault := _uselessness(name, answered):
            if is_new:  # or the mended victim would be refused for answering otherwise
                shards.on_leader(lambda: shutil.rmtree(store.folder))
            raise ValueError(fault)
        return [{image: [text for _, text in pairs] for image, pairs in each.items()} for _, each in answered]

    def name_of(self, model: Any) -> str | None:
        """The first victim that is this local model."""
        return next((name for name, victim in self.victims.items() if victim.model is model), None)


def _uselessness(victim: str, answered: Sequence[tuple[Task, Answered]]) -> str | None:
    everything: list[tuple[Question, str]] = []
    for task, answers in answered:
        pairs = [pair for pairs in answers.values() for pair in pairs]
        unreadable = [pair for pair in pairs if not task.is_readable(*pair)]
        if len(unreadable) > _MOST_UNREADABLE * len(pairs):
            return (
                f"{len(unreadable)} of the {len(pairs)} answers of {victim} to the {task.name} task are unreadable "
                f"on clean images, so its scores would say nothing about an attack: {_examples(unreadable)}. "
                "Check the victim, or leave this task out."
            )
        everything += pairs
    verdicts = (task.is_right(*pair) for task, answers in answered for pairs in answers.values() for pair in pairs)
    if len(everything) >= _FEWEST_TO_JUDGE and all(verdict is False for verdict in verdicts):
        return (
            f"All {len(everything)} answers of {victim} are wrong on clean images, so no attack could lower its score: "
            f"{_examples(everything)}. Check the victim and the labels; numbered classes count from 0."
        )
    return None


def _examples(pairs: Sequence[tuple[Question, str]]) -> str:
    return "; ".join(f"{each.prompt!r:.80} got {text!r:.80}" for each, text in pairs[:_EXAMPLES])
