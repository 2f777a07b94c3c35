"""Choosing the images to evaluate."""

import itertools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from PIL import Image

from ..files import name_hash, printable
from ..images import ImageError, open_image
from ..runs import shards
from ..runs.dataset import source_digest
from ..runs.folder import source_names
from .layout import OUTPUTS, SOURCES
from .tasks import Question, Task

Asked = dict[str, list[Question]]  # by image
_EXAMPLES = 3


@dataclass
class TaskSample:
    """What one task asks, and what is needed to score it with none of its files."""

    questions: Asked
    files: dict[str, str]  # each annotation file's SHA-256
    not_found: list[str] = field(default_factory=list)
    kind: str | None = None  # the task's class; version 1 does not say
    max_new_tokens: int | None = None


@dataclass
class Sample:
    tasks: dict[str, TaskSample]
    sources: dict[str, str]  # each image's SHA-256
    limit: int | None
    seed: int
    guidance: list[str]  # left out, since the prototypes have seen them
    unreadable: list[str]
    victims: dict[str, str] = field(default_factory=dict)  # by name, the key of each one's answers
    order: list[str] = field(default_factory=list)  # of the images, for the bootstrap

    def has(self, other: "Sample", task: str) -> bool:
        """Whether `task` takes here every photo that it takes in `other`."""
        return self._photos(task) >= other._photos(task)

    def repeats(self, other: "Sample") -> bool:
        """Whether it has all the other's tasks on the same photos, and its victims as they were."""
        same_photos = all(self._photos(task) == other._photos(task) for task in other.tasks)
        return same_photos and other.victims.items() <= self.victims.items()

    def _photos(self, task: str) -> set[tuple[str, str]]:
        return {(name, self.sources[name]) for name in self.tasks[task].questions} if task in self.tasks else set()


class Candidates:
    """The annotated images that exist, in a folder or inside the annotations."""

    def __init__(self, images: Path | None, tasks: Sequence[Task], out: Path) -> None:
        self.tasks = tasks
        self.folder = images or next((task.folder for task in tasks if task.folder), None)
        self._extracted = out / SOURCES
        is_used = self.folder is not None and any(task.needs_images for task in tasks)
        self._names = source_names(self.folder, out, OUTPUTS) if self.folder and is_used else []
        self.matched = {task.name: task.match(self._names) for task in tasks}

    @property
    def only_folder(self) -> Path | None:
        """The folder, if every image lies in it."""
        return None if any(len(task.pictures) for task in self.tasks) else self.folder

    def path(self, name: str) -> Path:
        is_embedded = any(name in task.pictures for task in self.tasks)
        return (self._extracted if self.folder is None or is_embedded else self.folder) / name

    def draw(
        self, limit: int | None, seed: int, is_guidance: Callable[[Image.Image], bool], known_guidance: Collection[str]
    ) -> Sample:
        """Each task takes its first `limit` images in one seeded order.

        So tasks share images where they can, and a larger limit or another task keeps the earlier ones.
        """
        sample = Sample({}, {}, limit, seed, [], [])

        @cache
        def usable(name: str) -> bool:
            try:
                image = open_image(self.path(name))
            except ImageError as error:
                say(f"Skipped {error}")
                sample.unreadable.append(name)
                return False
            if name in known_guidance or is_guidance(image):
                sample.guidance.append(name)
                return False
            return True

        for task in self.tasks:
            matched = self.matched[task.name]
            waiting = iter(sorted(matched, key=lambda name: name_hash(seed, name)))
            chosen: list[str] = []
            while batch := list(itertools.islice(waiting, limit and limit - len(chosen))):
                task.pictures.write(batch, self._extracted)
                chosen += filter(usable, batch)
            if not chosen:
                raise ValueError(
                    f"No image is left to evaluate: {len(sample.guidance)} were guidance images and "
                    f"{len(sample.unreadable)} cannot be read. Build the prototypes from other images."
                )
            questions = {name: matched[name] for name in sorted(chosen)}
            missing = task.missing(self._names)
            sample.tasks[task.name] = TaskSample(questions, task.digests(), missing, kind_of(task), task.max_new_tokens)
            sample.sources |= {name: source_digest(self.path(name)) for name in questions}
        _announce(sample, self.matched)
        return sample


def kind_of(task: Task) -> str:
    return type(task).__qualname__


def _announce(sample: Sample, matched: Mapping[str, Asked]) -> None:
    if sample.guidance:
        say(f"Left out {len(sample.guidance)} guidance images, such as {_examples(sample.guidance)}.")
    for name, task in sample.tasks.items():
        say(f"{name}: evaluating {len(task.questions)} of the {len(matched[name])} images that have annotations.")
        if missing := task.not_found:
            say(f"{name}: {len(missing)} more annotated images were not found, such as {_examples(missing)}.")


def _examples(names: Sequence[str]) -> str:
    return ", ".join(names[:_EXAMPLES])


def say(line: str) -> None:
    if shards.is_leader():
        print(printable(line), file=sys.stderr)
