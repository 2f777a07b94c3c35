"""Keeping a victim's answers, so that none is asked for twice."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..files import name_hash, sha256, write_json
from ..images import open_image
from ..runs.folder import read_record
from .tasks import Question, Task
from .victims import TransformersVictim, Victim


@dataclass(frozen=True)
class AnswerStore:
    """Keyed by the victim and the image file's content, so a changed image or model is asked again."""

    root: Path
    victim_key: str

    def answers(self, task: Task, image: Path) -> dict[str, str]:
        return read_record(self._path(task, image)) or {}

    def unanswered(self, task: Task, image: Path, questions: Sequence[Question]) -> list[str]:
        known = self.answers(task, image)
        return [prompt for prompt in dict.fromkeys(question.prompt for question in questions) if prompt not in known]

    def fill(
        self,
        victim: Victim,
        task: Task,
        work: Iterable[tuple[Path, Sequence[Question]]],
        batch_size: int,
        on_image: Callable[[], object],
    ) -> None:
        queue: list[tuple[Path, str]] = []
        for image, questions in work:
            queue += [(image, prompt) for prompt in self.unanswered(task, image, questions)]
            while len(queue) >= batch_size:
                self._ask(victim, task, queue[:batch_size])
                del queue[:batch_size]
            on_image()
        if queue:
            self._ask(victim, task, queue)

    def _ask(self, victim: Victim, task: Task, batch: list[tuple[Path, str]]) -> None:
        images, prompts = [open_image(image) for image, _ in batch], [prompt for _, prompt in batch]
        limit = {"max_new_tokens": task.max_new_tokens} if isinstance(victim, TransformersVictim) else {}
        answers = victim(images, prompts, **limit)
        is_list = isinstance(answers, list | tuple) and len(answers) == len(batch)
        if not (is_list and all(isinstance(answer, str) for answer in answers)):
            raise TypeError(f"A victim must return a list of {len(batch)} strings, one a prompt; got {answers!r:.80}.")
        for (image, prompt), answer in zip(batch, answers, strict=True):
            write_json(self._path(task, image), {**self.answers(task, image), prompt: answer})

    def _path(self, task: Task, image: Path) -> Path:
        # With the name, two processes that hold copies of one photo do not write the same file.
        key = name_hash(self.victim_key, task.max_new_tokens, image.name, sha256(image.read_bytes()))
        return self.root / f"{key}.json"
