"""What an attack needs beside the image: apgd its questions, and vt its clean caption."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from .panel import Files, Panel
from .sample import say
from .tasks import Captions, Question, Task, restore_task
from .tasks.captions import PROMPT


class _Questions(tuple[Question, ...]):
    """An image is attacked again when its label's repr changes, so that names the victim too."""

    victim_key = ""

    def __repr__(self) -> str:
        return repr((self.victim_key, *self))


class WhiteBox:
    """The attacked model as a victim, whose loss apgd raises."""

    def __init__(self, panel: Panel, model: Any) -> None:
        self._panel = panel
        self._model = model

    def victim(self) -> str:
        """Its name, or the refusal."""
        if (name := self._panel.name_of(self._model)) is None:
            raise ValueError("apgd attacks the whole model, so the attacked model must be one of the victims.")
        return name

    def loss(self, photo: Tensor, questions: Sequence[Question]) -> Tensor:
        return self._panel.victims[self.victim()].loss(photo, questions)

    def label(self, task: Task, image: str, questions: Sequence[Question]) -> Sequence[Question]:
        label = _Questions(replace(q, image=image, references=(task.target(q),), split="", id="") for q in questions)
        label.victim_key = self._panel.stores[self.victim()].victim_key
        return label


def choose_white_box_task(tasks: Sequence[Task], wanted: str | None, earlier: str | None) -> Task:
    by_name = {task.name: task for task in tasks}
    if earlier and wanted not in (None, earlier):
        raise ValueError(f"In this folder apgd attacks the {earlier} task; use another folder for {wanted}.")
    if (name := wanted or earlier or tasks[0].name) not in by_name:
        raise ValueError(f"apgd is to attack the {name} task, which is not among those given: {', '.join(by_name)}.")
    return by_name[name]


def clean_captions(panel: Panel, sources: Mapping[str, str], clean: Files, known: dict[str, str]) -> dict[str, str]:
    """The first victim's. They are kept in `known`, by digest, so that a later victim gets the same attacked images."""
    if asked := {name: [Question(name, PROMPT, (), bare="")] for name in sources if sources[name] not in known}:
        task, victim = restore_task(Captions.name), next(iter(panel.victims))
        assert task is not None
        say(f"Asking {victim} for the clean captions that the attack needs.")
        (answers,) = panel.ask_clean(victim, [(task, asked)], clean)
        known |= {sources[name]: caption for name, (caption,) in answers.items()}
    return {name: known[digest] for name, digest in sources.items()}
