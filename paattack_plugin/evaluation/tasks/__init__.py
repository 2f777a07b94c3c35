"""Annotations in, score out. Tasks know no models or attacks."""

from .captions import Captions
from .choices import Choices
from .pope import Pope
from .task import Question, Task
from .vqa import Vqa

# Each gets a flag of its name on `paattack evaluate`.
TASKS: tuple[type[Task], ...] = (Captions, Vqa, Pope, Choices)

__all__ = ["TASKS", "Captions", "Choices", "Pope", "Question", "Task", "Vqa"]
