"""How far each task's score falls under each attack."""

from .run import evaluate
from .tasks import Captions, Choices, Pope, Task, Vqa
from .victims import TransformersVictim

__all__ = ["Captions", "Choices", "Pope", "Task", "TransformersVictim", "Vqa", "evaluate"]
