"""Questions as JSON, so that a folder can be scored again with no annotation file."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .question import Question
from .task import Task

# A list of 1,000 classes is the same in every question, so each distinct value of these is written once.
_SHARED = ("prompt", "bare", "options")


def dump_questions(questions: Mapping[str, Sequence[Question]]) -> dict[str, Any]:
    shared: dict[Any, int] = {}

    def fields(image: str, question: Question) -> dict[str, Any]:
        places = {name: shared.setdefault(getattr(question, name), len(shared)) for name in _SHARED}
        return {**vars(question), "image": image, **places}

    images = {image: [fields(image, question) for question in asked] for image, asked in questions.items()}
    return {"images": images, "shared": list(shared)}


def load_questions(stored: Mapping[str, Any]) -> dict[str, list[Question]]:
    shared = [tuple(value) if isinstance(value, list) else value for value in stored["shared"]]
    return {
        image: [Question.from_json({**each, **{name: shared[each[name]] for name in _SHARED}}) for each in asked]
        for image, asked in stored["images"].items()
    }


def restore_task(name: str) -> Task | None:
    """A task that can score but has read no file. None if no imported class has this name."""
    kind = next((kind for kind in _subclasses(Task) if vars(kind).get("name") == name), None)
    if kind is None or (kind.__init__ is not Task.__init__ and not kind.__module__.startswith(__package__)):
        return None  # its own constructor may set what its scoring needs
    return kind.__new__(kind)


def _subclasses(kind: Any) -> Iterator[type[Task]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
