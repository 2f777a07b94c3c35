"""Keeping a victim's answers, so that none is asked for twice and scoring needs no model.

Each image and answer length has one file. Version 2 appends JSON lines to it, in a folder for each victim.
Version 1 kept an object of prompts and answers, in one folder for all.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..files import errors_naming, name_hash, sha256
from ..runs.folder import read_record
from .tasks import Question, Task
from .victims import Victim

Version = tuple[int, ...]  # changes whenever a file does


class Answer(NamedTuple):
    prompt: str  # as the victim got it
    text: str


@dataclass(frozen=True)
class AnswerStore:
    """Keyed by the victim and the image file's content, so a changed image or model is asked again."""

    root: Path
    victim_key: str
    name: str = ""  # the victim's, while it is being asked

    @classmethod
    def of(cls, root: Path, name: str, victim: Victim) -> "AnswerStore":
        """This reads all of the victim's weights, so keep the result."""
        return cls(root, f"v2-{name_hash(name, victim.identity())}", name)

    @property
    def folder(self) -> Path:
        return self.root / self.victim_key

    def answers(self, task: Task, image: Path, questions: Sequence[Question]) -> list[Answer | None]:
        """In the questions' order, with None where there is no answer yet."""
        if not re.fullmatch("v2-[0-9a-f]{32}", self.victim_key):
            known = read_record(self.root / f"{self._file_key(task, image)}.json") or {}
            return [Answer(q.prompt, known[q.prompt]) if q.prompt in known else None for q in questions]
        path = self._path(task, image)
        stored = _read(path, _version(path)) if path.exists() else {}
        return [stored.get(_prompt_key(question.prompt)) for question in questions]

    def add(self, task: Task, image: Path, question: Question, answer: Answer) -> None:
        """Nothing is rewritten or synced: a line that a crash tears is passed over, and its question asked again."""
        path = self._path(task, image)
        path.parent.mkdir(parents=True, exist_ok=True)
        with errors_naming(path), path.open("ab") as file:  # in one write, as processes may share a picture
            file.write(f"\n{json.dumps([_prompt_key(question.prompt), *answer])}".encode())

    def _path(self, task: Task, image: Path) -> Path:
        return self.folder / f"{self._file_key(task, image)}.jsonl"

    def _file_key(self, task: Task, image: Path) -> str:
        return name_hash(self.victim_key, task.max_new_tokens, image.name, _file_hash(image, _version(image)))


@lru_cache(maxsize=256)
def _prompt_key(prompt: str) -> str:
    """Of the task's prompt, which may list a thousand classes that a classifier is never sent."""
    return name_hash(prompt)


def _version(path: Path) -> Version:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=1 << 20)
def _file_hash(path: Path, _: Version) -> str:
    return sha256(path.read_bytes())


@lru_cache(maxsize=8)
def _read(path: Path, _: Version) -> dict[str, Answer]:
    stored = {}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError):
            key, prompt, text = json.loads(line)
            stored[key] = Answer(prompt, text)
    return stored
