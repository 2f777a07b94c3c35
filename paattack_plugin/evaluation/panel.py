"""The victims of one command, and all that is asked of them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..encoders import Encoder
from ..images import open_image
from .answer_sets import answer_set
from .answers import AnswerStore
from .asking import ask_victim, probe
from .sample import Asked
from .tasks import Task
from .victims import Victim, as_victim

TaskQuestions = Sequence[tuple[Task, Asked]]
Files = Callable[[str], Path]  # from an image's name
_MOST_UNREADABLE = 0.5
_EXAMPLES = 3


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

    def has_answered(self, questions: TaskQuestions, files: Files) -> bool:
        return all(answer_set(store, task, asked, files) for store in self.stores.values() for task, asked in questions)

    def ask_clean(self, name: str, questions: TaskQuestions, clean: Files) -> list[dict[str, list[str]]]:
        """One victim's answers, for each task by image. Mostly unreadable ones stop the run."""
        ask_victim(self.victims[name], self.stores[name], [clean], questions, self._batch_size)
        found = []
        for task, asked in questions:
            answers = answer_set(self.stores[name], task, asked, clean)
            assert answers is not None
            pairs = [pair for pairs in answers.answered.values() for pair in pairs]
            unreadable = [pair for pair in pairs if not task.is_readable(*pair)]
            if len(unreadable) > _MOST_UNREADABLE * len(pairs):
                examples = "; ".join(f"{each.prompt!r:.80} got {text!r:.80}" for each, text in unreadable[:_EXAMPLES])
                raise ValueError(
                    f"{len(unreadable)} of the {len(pairs)} answers of {name} to the {task.name} task are unreadable "
                    f"on clean images, so its scores would say nothing about an attack: {examples}. "
                    "Check the victim, or leave this task out."
                )
            found.append({image: [text for _, text in pairs] for image, pairs in answers.answered.items()})
        return found

    def name_of(self, model: Any) -> str | None:
        """The first victim that is this local model."""
        return next((name for name, victim in self.victims.items() if victim.model is model), None)
