from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...metrics.boxes import Box


@dataclass(frozen=True)
class Question:
    image: str | int  # a path, a file name with or without its suffix, or a COCO id
    prompt: str
    references: tuple[str, ...]
    bare: str | None = None  # the prompt less our instruction, where they differ
    options: tuple[str, ...] = ()  # the texts of A, B, ..., or the classes
    split: str = ""
    boxes: tuple[Box, ...] = ()
    rule: str = ""  # where a task scores in more than one way
    id: str = ""  # the file's own
    group: str = ""  # questions of one image and split that share it count together

    @property
    def bare_prompt(self) -> str:
        """For models that take no instruction."""
        return self.prompt if self.bare is None else self.bare

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Question":
        """The inverse of `dataclasses.asdict` and JSON."""
        lists = {name: tuple(fields.get(name, ())) for name in ("references", "options")}
        return cls(**{**fields, **lists, "boxes": tuple(Box(*box) for box in fields.get("boxes", ()))})


def grouped(pairs: Iterable[tuple[Question, str]]) -> Iterable[list[tuple[Question, str]]]:
    """One image's answers by group. A question with no group is one of its own."""
    groups: dict[object, list[tuple[Question, str]]] = {}
    for place, pair in enumerate(pairs):
        groups.setdefault((pair[0].split, pair[0].group) if pair[0].group else place, []).append(pair)
    return groups.values()


Answered = Mapping[str, Sequence[tuple[Question, str]]]  # by image
