"""Annotations in, score out. Tasks know no models or attacks."""

from .captions import Captions
from .choices import Choices
from .classes import Classes
from .detection import Detection
from .pope import Pope
from .question import Answered, Question
from .stored import dump_questions, load_questions, restore_task
from .task import Scored, Task
from .vqa import Vqa

# Each gets a flag of its name on `paattack evaluate`.
TASKS: tuple[type[Task], ...] = (Captions, Vqa, Pope, Choices, Classes, Detection)

__all__ = [
    "TASKS",
    "Answered",
    "Captions",
    "Choices",
    "Classes",
    "Detection",
    "Pope",
    "Question",
    "Scored",
    "Task",
    "Vqa",
    "dump_questions",
    "load_questions",
    "restore_task",
]
