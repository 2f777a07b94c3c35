"""The stored answers behind a sample's figures, and what is missing of them."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..store import Answer, AnswerLog, ImageFile, QuestionSet, Store, TaskEntry, VictimEntry, answer_key
from ..tasks import Task
from .labels import Labels, places
from .samples import Figure, Sample


@dataclass(frozen=True)
class AnswerSet:
    """An answer to each question of a task, under each draw."""

    images: Sequence[ImageFile]
    draws: list[list[Answer]]


@dataclass(frozen=True)
class Attacked:
    figure: Figure
    label: str
    model: str
    answers: AnswerSet

    @property
    def threat(self) -> str:
        """What the attacker knew of this victim and this task."""
        folder, victim = self.figure.folder, self.figure.victim
        if folder.is_control:
            return "control"
        if folder.goal.is_white_box:
            knew = folder.victim == victim.key and folder.task in (None, self.figure.task)
            return "white-box" if knew and folder.defence == victim.defence else "transfer"
        return "encoder" if victim.runs_encoder and folder.defence == victim.defence else "transfer"


@dataclass(frozen=True)
class Block:
    """All that one victim said on one task."""

    names: dict[str, Any]  # `victim` and `defence`, as in its rows
    victim: VictimEntry
    task: Task
    entry: TaskEntry
    questions: QuestionSet
    clean: AnswerSet
    blind: AnswerSet | None
    attacked: list[Attacked]

    def texts(self, answers: AnswerSet) -> list[list[str]]:
        """For each draw, as the task scores them."""
        questions, scale = [question for _, question in self.questions], self.victim.box_scale
        return [
            [each.as_scored(self.task, question, scale) for question, each in zip(questions, draw, strict=True)]
            for draw in answers.draws
        ]


@dataclass
class Missing:
    files: dict[str, None] = field(default_factory=dict)  # whose figures stand, from the stored answers
    figures: dict[str, None] = field(default_factory=dict)  # a sentence for each that cannot be given


class AnswerReader:
    def __init__(self, store: Store, tasks: Sequence[Task]) -> None:
        self._store = store
        self._tasks = tasks
        self._logs: dict[str, AnswerLog] = {}
        self._places = places(store.runs())
        cause = "has lost its settings.json, or no stored command names it with the questions that it was made for."
        self.missing = Missing(figures={f"{name} {cause}": None for name in store.unlisted_folders()})

    def blocks(self, sample: Sample) -> Iterator[Block]:
        labels = Labels(sample.figures)

        def block_of(figure: Figure) -> tuple:
            victim = (self._places["victim", figure.name], labels.victim(figure), labels.defence(figure) or "")
            return victim, self._places["task", figure.task]

        for _, group in itertools.groupby(sorted(sample.figures, key=block_of), block_of):
            if block := self._block(list(group), labels):
                yield block

    def _block(self, figures: list[Figure], labels: Labels) -> Block | None:
        latest, store = figures[0], self._store
        names = {"victim": labels.victim(latest), "defence": labels.defence(latest)}
        whose = f"{names['victim']} on {latest.task}"
        if (questions := store.question_set(latest.entry.questions)) is None:
            self.missing.figures[f"{whose} lacks {store.question_set_file(latest.entry.questions)}."] = None
            return None
        if (clean := self._answers(latest, questions, store.clean_images(questions), f"{whose}, clean,")) is None:
            return None
        attacked = {}
        for each in sorted(figures, key=lambda each: (self._places["attack", each.folder.name], labels.attack(each))):
            images, label = store.attacked_images(questions, each.folder, each.goals), labels.attack(each)
            if answers := self._answers(each, questions, images, f"{whose}, under {each.folder.dataset.root.name},"):
                attacked[label, each.folder.eps] = Attacked(each, label, labels.attacked(each), answers)
        grey = [store.clean(latest.entry.grey or "")] * len(clean.images)
        blind = self._complete(latest.victim, questions, grey, latest.victim.scoring_draws)
        task = questions.scorer(self._tasks)
        return (
            Block(names, latest.victim, task, latest.entry, questions, clean, blind, [*attacked.values()])
            if attacked
            else None
        )

    def _answers(self, figure: Figure, questions: QuestionSet, images: Sequence[Any], whose: str) -> AnswerSet | None:
        root = os.fspath(self._store.root)
        files = dict.fromkeys(each.file for each in images if each)
        files |= dict.fromkeys(file.replace("/adversarial/", "/clean/", 1) for file in files)
        self.missing.files |= {file: None for file in files if not os.path.exists(f"{root}/{file}")}
        if absent := list(dict.fromkeys(name for (name, _), each in zip(questions, images, strict=True) if not each)):
            self.missing.figures[f"{whose} lacks the attacked images of {len(absent)} photos, such as {absent[0]}."] = (
                None
            )
            return None
        victim = figure.victim
        answers = self._complete(victim, questions, images, [*victim.scoring_draws, *victim.choosing_draws])
        if answers is None:
            log = self._logs[victim.key].folder.relative_to(root).as_posix()
            self.missing.figures[f"{whose} lacks answers in {log}, or has image files that were changed."] = None
        return answers

    def _complete(
        self, victim: VictimEntry, questions: QuestionSet, images: Sequence[ImageFile], draws: Sequence[int]
    ) -> AnswerSet | None:
        if victim.key not in self._logs:
            self._logs[victim.key] = self._store.answers(victim.key)
        stored, length = self._logs[victim.key].get, questions.max_new_tokens
        found: Any = [
            [
                stored(answer_key(image.key, each.prompt, length, draw))
                for (_, each), image in zip(questions, images, strict=True)
            ]
            for draw in draws
        ]
        return AnswerSet(images, found) if all(map(all, found)) else None
