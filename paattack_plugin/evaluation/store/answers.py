"""One victim's answers, so that none is asked for twice and scoring needs no model.

Each process appends JSON lines to a file of its own. Nothing is rewritten or synced: a line that a crash tears is
passed over, and its question is asked again.
"""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ...files import errors_naming, name_hash
from ..tasks import Question, Task

AnswerKey = tuple[str, str]  # an image's key, and a request's


class Answer(NamedTuple):
    prompt: str  # as the victim got it
    text: str
    seen: tuple[int, int] | None = None  # for boxes: the width and height at which it saw the image

    def as_scored(self, task: Task, question: Question, box_scale: str) -> str:
        return self.text if self.seen is None else task.on_common_scale(question, self.text, box_scale, self.seen)


def answer_key(image: str, prompt: str, max_new_tokens: int, draw: int = 0) -> AnswerKey:
    return image, _request_key(prompt, max_new_tokens, draw)


@lru_cache(maxsize=2**17)
def _request_key(prompt: str, max_new_tokens: int, draw: int) -> str:
    return f"{name_hash(prompt)} {max_new_tokens} {draw}"


class AnswerLog:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._own = folder / f"{time.time_ns()}-{os.getpid()}.log"
        self._written_prompts: dict[str, int] = {}
        self._answers: dict[AnswerKey, Answer] = {}
        self._alike: dict[Answer, Answer] = {}  # most answers repeat, and are held once
        self._progress: dict[Path, tuple[int, list[str]]] = {}  # for each file: the bytes read, and its prompts
        self.refresh()

    def get(self, key: AnswerKey) -> Answer | None:
        return self._answers.get(key)

    def __len__(self) -> int:
        return len(self._answers)

    def add(self, answers: Iterable[tuple[AnswerKey, Answer]]) -> None:
        """A prompt may list a thousand classes, so it gets one line, and answers give its number."""
        lines: list[object] = []
        for key, answer in answers:
            if answer.prompt not in self._written_prompts:
                self._written_prompts[answer.prompt] = len(self._written_prompts)
                lines.append(answer.prompt)
            lines.append([*key, self._written_prompts[answer.prompt], answer.text, answer.seen])
        self.folder.mkdir(parents=True, exist_ok=True)
        with errors_naming(self._own), self._own.open("ab") as file:
            file.write("".join(json.dumps(line) + "\n" for line in lines).encode())

    def refresh(self) -> None:
        """Read what has been added, by any process."""
        for path in sorted(self.folder.glob("*.log")):
            offset, prompts = self._progress.get(path, (0, []))
            with path.open("rb") as file:
                file.seek(offset)
                for line in file:
                    if line.endswith(b"\n"):
                        offset += len(line)
                        self._read(line, prompts)
            self._progress[path] = offset, prompts

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read(self, line: bytes, prompts: list[str]) -> None:
        with suppress(ValueError, TypeError, IndexError):
            if isinstance(entry := json.loads(line.decode()), str):
                prompts.append(entry)
                return
            image, request, prompt, text, seen = entry
            answer = Answer(prompts[prompt], text, seen and tuple(seen))
            self._answers[sys.intern(image), sys.intern(request)] = self._alike.setdefault(answer, answer)
